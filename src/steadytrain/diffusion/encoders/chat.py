"""A language model as a text encoder: it reads each caption as a user's turn in a chat."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError
from steadytrain.core.models.transfer import to_device
from steadytrain.diffusion.encoders.text import BlockwiseTextEncoder, CachedTextEncoder, Encoded
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline


class ChatTextEncoder(BlockwiseTextEncoder):
    """Gives the hidden states of `layers` side by side: 0 is the embedding, and -1 the model's output.

    Unless it `pads`, call it with one text at a time. The first `skipped` tokens are left out of the result.
    """

    def __init__(
        self,
        runtime: Runtime,
        pipeline: PretrainedPipeline,
        role: str,
        layers: Sequence[int],
        length: int,
        thinks: bool = False,
        pads: bool = False,
        skipped: int = 0,
    ) -> None:
        super().__init__(runtime, pipeline, role, length)
        config = pipeline.config(role)
        depth = (config.get("text_config") or config)["num_hidden_layers"]
        self._kept_states = tuple(layer % (depth + 1) for layer in layers)
        self._read = functools.partial(language_states, layers=self._kept_states, skipped=skipped)
        self._thinks, self._pads = thinks, pads

    @property
    def caption_tokens(self) -> int:
        return max(0, self._length - len(self._tokenizer(self._chat("")).input_ids))

    def _trimmed(self, model: Any) -> Any:
        """Leave out the head, any tower for images, and the layers past the last one that is read."""
        trunk = getattr(model.base_model, "language_model", model.base_model)
        if (depth := max(self._kept_states)) < len(trunk.layers):
            trunk.layers, trunk.norm = trunk.layers[: max(1, depth)], torch.nn.Identity()
        return trunk

    def _chat(self, text: str) -> str:
        if not self._tokenizer.chat_template:
            raise InputError("The model's tokenizer has no chat template. Restore its chat_template.jinja.")
        turn = [{"role": "user", "content": text}]
        return self._tokenizer.apply_chat_template(
            turn, tokenize=False, add_generation_prompt=True, enable_thinking=self._thinks
        )

    def _tokenize(self, texts: Sequence[str]) -> Tensor:
        padding = "max_length" if self._pads else False
        rows = self._tokenizer(list(map(self._chat, texts)), padding=padding, max_length=self._length, truncation=True)
        return to_device(torch.tensor([rows.input_ids, rows.attention_mask]), self._runtime.device)


def language_states(model: Any, tokens: Tensor, layers: Sequence[int], skipped: int) -> Encoded:
    ids, mask = tokens
    states = model(input_ids=ids, attention_mask=mask, output_hidden_states=True, use_cache=False).hidden_states
    return (torch.cat([states[layer][:, skipped:] for layer in layers], dim=-1),)


def padded_conditioning(encoder: CachedTextEncoder, captions: Sequence[str]) -> dict[str, Tensor]:
    """Encode each caption at its own length, and pad with zeros under a mask, which stays on the host."""
    rows = [encoder([caption])[0][0] for caption in captions]
    masks = [torch.ones(len(row), dtype=torch.bool) for row in rows]
    return {"prompt_embeds": pad_sequence(rows, True), "prompt_embeds_mask": pad_sequence(masks, True)}
