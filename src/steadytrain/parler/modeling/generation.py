"""Generating audio codes step by step."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from steadytrain.core.errors import InputError, NumericalError
from steadytrain.parler.modeling.attention import AttentionContext, KeyValueCache, TokenGrid, rotation_at
from steadytrain.parler.modeling.config import ParlerConfig
from steadytrain.parler.modeling.decoder import CodeDecoder, TextConditioning


@dataclass(frozen=True)
class SamplingSettings:
    """The defaults are those of transformers 4, on which the published `generation_config.json` files rely."""

    do_sample: bool = False
    temperature: float = 1.0
    top_k: int | None = 50
    top_p: float = 1.0
    max_length: int = 2580  # counts the start column, but not the prompt
    max_new_tokens: int | None = None
    min_new_tokens: int = 0

    @classmethod
    def choose(cls, stored: dict[str, Any], overrides: dict[str, Any]) -> Self:
        settings = cls(**{key.name: stored[key.name] for key in fields(cls) if stored.get(key.name) is not None})
        if "max_length" in overrides:
            settings = replace(settings, max_new_tokens=None)
        return replace(settings, **overrides)

    @property
    def columns(self) -> int:
        return self.max_length if self.max_new_tokens is None else self.max_new_tokens + 1

    def warpers(self) -> LogitsProcessorList:
        warpers = LogitsProcessorList([TemperatureLogitsWarper(float(self.temperature))])
        if self.top_k:
            warpers.append(TopKLogitsWarper(self.top_k))
        if self.top_p < 1:
            warpers.append(TopPLogitsWarper(self.top_p))
        return warpers


class IncrementalDecoder:
    """Feeds the decoder one column of tokens at a time, keeping the keys and values of the earlier ones."""

    def __init__(self, decoder: CodeDecoder, text: TextConditioning, columns: int) -> None:
        self.decoder, self.text = decoder, text
        self.visible = F.pad(text.prefix_mask, (0, columns), value=True)
        capacity = self.visible.shape[1]
        positions = decoder.stack.embed_positions
        self.position_table = None if positions is None else positions(capacity)
        self.caches = [(KeyValueCache(capacity), KeyValueCache(text.memory.shape[1])) for _ in decoder.stack.layers]
        self.length = 0

    def next_logits(self, column: Tensor) -> Tensor:
        """(batch, codebook) tokens in, (batch, codebook, vocabulary) logits out."""
        stack, config = self.decoder.stack, self.decoder.config
        states = stack.embed(column[:, None])
        if not self.length:
            states = torch.cat([self.text.prefix, states], dim=1)
        new = slice(self.length, self.length + states.shape[1])
        self.length = new.stop
        if self.position_table is not None:
            states = states + self.position_table[new]

        keys = torch.arange(self.length, device=column.device)
        queries = keys[new, None]
        # Padding sees itself, because a query that sees nothing gives NaN in some kernels.
        mask = (self.visible[:, None, None, : self.length] & (keys < queries)) | (keys == queries)
        rotation = rotation_at(queries.T, config) if config.rope_embeddings else None
        grid = TokenGrid(self.visible[:, new])
        context = AttentionContext(grid, rotation, self.text.memory, self.text.memory_mask[:, None, None], mask)
        tokens = grid.pack(states)
        for layer, caches in zip(stack.layers, self.caches, strict=True):
            tokens = layer(tokens, context, *caches)
        return self.decoder.logits(stack.layer_norm(grid.unpack(tokens)[:, -1]))


def generate_delayed_codes(
    decoder: CodeDecoder,
    text: TextConditioning,
    config: ParlerConfig,
    settings: SamplingSettings,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Return (batch, codebook, column) tokens in the delay pattern, beginning with the start column."""
    codebooks, end_token, limit = config.decoder.num_codebooks, config.decoder.eos_token_id, settings.columns
    if limit <= codebooks:
        raise InputError(f"max_length is {limit}, but the first frame of audio takes {codebooks + 1} steps. Raise it.")
    steps = IncrementalDecoder(decoder, text, limit)
    warpers = settings.warpers() if settings.do_sample else None
    codebook = torch.arange(codebooks, device=text.memory.device)
    columns = [torch.full((len(text.memory), codebooks), config.decoder_start_token_id, device=codebook.device)]
    ended = torch.zeros_like(columns[0], dtype=torch.bool)

    for column in range(1, limit):
        scores = steps.next_logits(columns[-1]).float()
        if not scores.isfinite().all():
            raise NumericalError(f"The model's logits are NaN or infinite at step {column} of generation.")
        # Codebooks end in order, one a step at most, so that each of them covers the same frames.
        may_end = (codebook <= ended.sum(dim=1, keepdim=True)) & (column > settings.min_new_tokens)
        scores[..., end_token].masked_fill_(~may_end, -torch.inf)
        if warpers is None:
            chosen = scores.argmax(dim=-1)
        else:
            chances = warpers(None, scores.flatten(0, 1)).softmax(dim=-1)
            chosen = torch.multinomial(chances, 1, generator=generator).view_as(ended)
        past_the_end = ended | (column > limit - codebooks + codebook)
        ended |= chosen == end_token
        chosen = chosen.masked_fill(past_the_end, config.pad_token_id)
        columns.append(chosen.masked_fill(column <= codebook, config.decoder_start_token_id))
        if ended.all():
            break
    return torch.stack(columns, dim=-1)
