"""CLIP on captions that are longer than its positions: it reads them in chunks, as ComfyUI and A1111 do."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.models.transfer import to_device
from steadytrain.diffusion.encoders.text import CachedTextEncoder, Encoded
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline

MOST_CLIP_CHUNKS = 3


def clip_token_limit(positions: int, max_token_length: int | None) -> int:
    """Count the tokens of a caption that CLIP reads. Two positions of each chunk mark its start and its end."""
    return min(max_token_length or positions - 2, MOST_CLIP_CHUNKS * (positions - 2))


class ChunkedCLIPEncoder(CachedTextEncoder):
    """The states of a text's chunks follow each other, and any pooled vector is the first chunk's.

    Each text has only the chunks that it needs, repeated up to one length for all. Attention to several copies of a
    sequence equals attention to one, so a short text means what it means to the stock pipeline. Padding would not.
    """

    def __init__(
        self,
        runtime: Runtime,
        pipeline: PretrainedPipeline,
        role: str,
        read: Callable[[Any, Tensor], Encoded],
        max_token_length: int,
    ) -> None:
        super().__init__(runtime, pipeline, role, read)
        self._limit = clip_token_limit(self._length, max_token_length)
        self._slots = math.lcm(*range(1, math.ceil(self._limit / (self._length - 2)) + 1))

    def __call__(self, texts: Sequence[str]) -> Encoded:
        chunked = [self._chunks(text) for text in texts]
        parts = super().__call__([chunk for chunks in chunked for chunk in chunks])
        counts = [len(chunks) for chunks in chunked]
        return tuple(torch.stack([self._joined(rows) for rows in part.split(counts)]) for part in parts)

    def encode_ahead(self, texts: Sequence[str]) -> None:
        super().encode_ahead([chunk for text in set(texts) for chunk in self._chunks(text)])

    def _joined(self, rows: Tensor) -> Tensor:
        return rows[0] if rows.dim() == 2 else rows.flatten(0, 1).repeat(self._slots // len(rows), 1)

    def _chunks(self, text: str) -> list[str]:
        """Spell each chunk as its tokens' numbers. These are the texts that are cached and encoded."""
        tokens = self._tokenizer(text, add_special_tokens=False, truncation=True, max_length=self._limit).input_ids
        width = self._length - 2
        return [" ".join(map(str, tokens[first : first + width])) for first in range(0, len(tokens) or 1, width)]

    def _tokenize(self, texts: Sequence[str]) -> Tensor:
        tokenizer = self._tokenizer
        rows = [[tokenizer.bos_token_id, *map(int, text.split()), tokenizer.eos_token_id] for text in texts]
        padded = [row + [tokenizer.pad_token_id] * (self._length - len(row)) for row in rows]
        return to_device(torch.tensor(padded), self._runtime.device)
