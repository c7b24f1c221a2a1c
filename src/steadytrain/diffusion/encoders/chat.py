"""A language model as a text encoder: it reads each caption as a user's turn in a chat."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError
from steadytrain.core.models.transfer import to_device
from steadytrain.diffusion.encoders.text import CachedTextEncoder, Encoded
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline


class ChatTextEncoder(CachedTextEncoder):
    """Its reader gets the ids and the mask as one tensor. Unless it `pads`, call it with one text at a time."""

    def __init__(
        self,
        runtime: Runtime,
        pipeline: PretrainedPipeline,
        role: str,
        read: Callable[[Any, Tensor], Encoded],
        length: int,
        thinks: bool = False,
        pads: bool = False,
    ) -> None:
        super().__init__(runtime, pipeline, role, read, length)
        self._thinks, self._pads = thinks, pads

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


def language_states(model: Any, tokens: Tensor) -> Sequence[Tensor]:
    """Return the embeddings and each layer's output. The head's logits, which are far larger, are never computed."""
    ids, mask = tokens
    return model.base_model(
        input_ids=ids, attention_mask=mask, output_hidden_states=True, use_cache=False
    ).hidden_states


def padded_conditioning(encoder: CachedTextEncoder, captions: Sequence[str]) -> dict[str, Tensor]:
    """Encode each caption at its own length, and pad with zeros under a mask."""
    rows = [encoder([caption])[0][0] for caption in captions]
    masks = [row.new_ones(len(row), dtype=torch.bool) for row in rows]
    return {"prompt_embeds": pad_sequence(rows, True), "prompt_embeds_mask": pad_sequence(masks, True)}
