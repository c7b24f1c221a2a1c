"""The transformer that predicts audio codes. Attribute names are those of the tensors in a checkpoint.

Nothing on the training path logs, branches on a tensor's value or keeps a cache, so it compiles as one graph.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from steadytrain.parler.modeling.attention import (
    AttentionContext,
    CausalAttention,
    KeyValueCache,
    MemoryAttention,
    SinusoidalPositions,
    TokenGrid,
    rotation_at,
)
from steadytrain.parler.modeling.config import DecoderConfig
from steadytrain.parler.modeling.delay_pattern import LABEL_PADDING

# Skipping padding saves arithmetic, and costs copies around every attention. These are the least shares of a batch.
PADDING_WORTH_SKIPPING = 0.05
PADDING_WORTH_SKIPPING_ON_A_GPU = 0.25  # which multiplies much faster than it copies
FEWEST_SKIPPED_ON_A_GPU = 1024  # tokens; with fewer, it waits for the host to launch the copies


def steps_without_padding(labels: Tensor, prefix_mask: Tensor) -> Tensor | None:
    """Mark each row's steps up to its last label, or return None if the padding is not worth skipping."""
    if torch.compiler.is_compiling():  # one graph cannot hold shapes that depend on values
        return None
    places = labels.shape[0] * labels.shape[1] + prefix_mask.numel()
    least = PADDING_WORTH_SKIPPING * places
    if not labels.is_cpu:
        least = max(PADDING_WORTH_SKIPPING_ON_A_GPU * places, FEWEST_SKIPPED_ON_A_GPU)
    if least > places / 2:  # so much is rare, and counting it would wait for the device
        return None
    wanted = (labels != LABEL_PADDING).any(dim=-1).flip(1).cumsum(1).flip(1) > 0
    return wanted if places - int(wanted.sum() + prefix_mask.sum()) >= least else None


class TextConditioning(NamedTuple):
    """The two ways in which text reaches the decoder. Masks are true at real tokens."""

    memory: Tensor  # read by cross-attention
    memory_mask: Tensor
    prefix: Tensor  # goes in front of the audio; of length 0 when the prompt is part of the memory
    prefix_mask: Tensor


class CodeDecoderLayer(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.self_attn = CausalAttention(config, config.num_key_value_heads)
        self.self_attn_layer_norm = nn.LayerNorm(config.hidden_size)
        self.encoder_attn = MemoryAttention(config, config.num_cross_attention_key_value_heads)
        self.encoder_attn_layer_norm = nn.LayerNorm(config.hidden_size)
        self.fc1 = nn.Linear(config.hidden_size, config.ffn_dim, bias=False)
        self.fc2 = nn.Linear(config.ffn_dim, config.hidden_size, bias=False)
        self.final_layer_norm = nn.LayerNorm(config.hidden_size)
        self.activation = ACT2FN[config.activation_function]
        self.dropouts = (config.dropout, config.activation_dropout)

    def forward(
        self,
        tokens: Tensor,
        context: AttentionContext,
        self_cache: KeyValueCache | None = None,
        memory_cache: KeyValueCache | None = None,
    ) -> Tensor:
        drop = context.grid.dropout
        chance, inner_chance = self.dropouts if self.training else (0.0, 0.0)
        tokens = tokens + drop(self.self_attn(self.self_attn_layer_norm(tokens), context, self_cache), chance)
        tokens = tokens + drop(self.encoder_attn(self.encoder_attn_layer_norm(tokens), context, memory_cache), chance)
        widened = drop(self.activation(self.fc1(self.final_layer_norm(tokens))), inner_chance)
        return tokens + drop(self.fc2(widened), chance)


class CodeDecoderStack(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.gradient_checkpointing = False
        self._gradient_checkpointing_func = functools.partial(checkpoint, use_reentrant=False)  # as in diffusers
        self.embed_tokens = nn.ModuleList(
            nn.Embedding(config.vocab_size + 1, config.hidden_size) for _ in range(config.num_codebooks)
        )
        self.embed_positions = None if config.rope_embeddings else SinusoidalPositions(config)
        self.layers = nn.ModuleList(CodeDecoderLayer(config) for _ in range(config.num_hidden_layers))
        self.layer_norm = nn.LayerNorm(config.hidden_size)

    def embed(self, codes: Tensor) -> Tensor:
        """(batch, steps, codebook) to (batch, steps, width)."""
        first, *others = (table(codes[..., codebook]) for codebook, table in enumerate(self.embed_tokens))
        return sum(others, first)

    def forward(self, codes: Tensor, text: TextConditioning, wanted: Tensor | None = None) -> Tensor:
        """Return a state for each step of `codes`. With `wanted`, padding is skipped and its states are zero."""
        states = torch.cat([text.prefix, self.embed(codes)], dim=1)
        if self.embed_positions is not None:
            states = states + self.embed_positions(states.shape[1])

        # Move each row's padding to its end, where causality hides it. Self-attention then needs no mask, which lets
        # it use the fastest kernels. Positions travel with the tokens, since the format counts the padding in them.
        audio_mask = torch.ones_like(codes[..., 0], dtype=torch.bool) if wanted is None else wanted
        occupied = torch.cat([text.prefix_mask, audio_mask], dim=1)
        positions = (~occupied).to(torch.uint8).argsort(dim=1, stable=True)
        order = positions[..., None].expand_as(states)
        occupied = occupied.gather(1, positions)
        grid = TokenGrid(occupied, None if wanted is None else occupied.flatten().nonzero()[:, 0])

        rotation = rotation_at(positions, self.config) if self.config.rope_embeddings else None
        context = AttentionContext(grid, rotation, text.memory, text.memory_mask[:, None, None])
        tokens = grid.pack(F.dropout(states.gather(1, order), self.config.dropout, self.training))
        for layer in self.layers:
            tokens = self.run_layer(layer, tokens, context)
        moved = grid.unpack(self.layer_norm(tokens))
        return torch.zeros_like(moved).scatter(1, order, moved)[:, text.prefix.shape[1] :]

    def run_layer(self, layer: nn.Module, tokens: Tensor, context: AttentionContext) -> Tensor:
        if self.gradient_checkpointing and self.training:
            output = self._gradient_checkpointing_func(layer, tokens, context)
        else:
            output = layer(tokens, context)
        if self.training and self.config.layerdrop > 0:
            # Selected, not skipped: a random branch would break the graph and leave ranks with different gradients.
            return torch.where(torch.rand((), device=tokens.device) < self.config.layerdrop, tokens, output)
        return output


class CodeDecoder(nn.Module):
    """The stack, and an output head for each codebook."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.model = nn.ModuleDict({"decoder": CodeDecoderStack(config)})
        self.lm_heads = (
            nn.Linear(config.hidden_size, config.num_codebooks * config.vocab_size, bias=False)
            if config.use_fused_lm_heads
            else nn.ModuleList(
                nn.Linear(config.hidden_size, config.vocab_size, bias=False) for _ in range(config.num_codebooks)
            )
        )

    @property
    def stack(self) -> CodeDecoderStack:
        stack = self.model["decoder"]
        assert isinstance(stack, CodeDecoderStack)
        return stack

    def logits(self, states: Tensor) -> Tensor:
        """(..., width) to (..., codebook, vocabulary)."""
        if isinstance(self.lm_heads, nn.ModuleList):
            return torch.stack([head(states) for head in self.lm_heads], dim=-2)
        return self.lm_heads(states).unflatten(-1, (self.config.num_codebooks, -1))
