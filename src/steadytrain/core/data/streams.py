"""Data without a length, which is read in its own order and resumed from its `state_dict`.

Every rank reads the whole stream and trains on its share of each step. So one state serves any number of ranks.
"""

import io
import itertools
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, default_collate

from steadytrain.core.data.fingerprints import digest_rows, fingerprint_rows
from steadytrain.core.data.sampler import Position, Samples, StepPlan, as_samples
from steadytrain.core.errors import InputError
from steadytrain.core.randomness import Draw, derive_seed, preserved_randomness, seed_globally

ITEMS_TRIED = 8


class StreamedSample(int):
    """A sample's number in the run. It brings its item along, as no loader worker could look that up."""

    item: Any


class Stream(Samples[Any]):
    """Any iterable with `state_dict` and `load_state_dict`. When it ends, it is put back to its first state."""

    def __init__(self, source: Any, collate: Callable[[list[Any]], Any] = default_collate) -> None:
        if any(map(_has_shuffle_buffer, [source, *getattr(source, "__dict__", {}).values()])):
            raise InputError(
                "A run cannot resume exactly after `shuffle` of `datasets`, which leaves its shuffle buffer out of the "
                "state. Use --streaming, which shuffles by itself, or shuffle the data before it is stored."
            )
        self.source, self.collate = source, collate
        self.description = f"a stream of {type(source).__name__}"
        self._start = self._state()

    def __len__(self) -> int:
        raise InputError(f"A length is needed here, and {self.description} has none.")

    def __bool__(self) -> bool:
        return True

    def name(self, index: int) -> str:
        return f"item {index} of the stream"

    def batch(self, draws: Sequence[Draw]) -> Any:
        return self.collate([item_of(draw.sample) for draw in draws])

    def fingerprint(self) -> dict[str, str]:
        return fingerprint_rows(ITEMS_TRIED, {"its first items": self._first_digests.__getitem__})

    def row_digests(self) -> str:
        return digest_rows(ITEMS_TRIED, str, self._first_digests.__getitem__)

    def steps_from(self, start: Position, seed: int, size: int) -> Iterator[tuple[list[Draw], Position]]:
        """Yield each step's draws and the position after it, without end. The offset counts through all epochs."""
        epoch, offset, state = start
        items = self._items(epoch, state or self._start)
        while True:
            draws = []
            for number in range(offset, offset := offset + size):
                seed_globally(derive_seed(seed, "stream", number), devices=False)  # for a source that augments
                sample = StreamedSample(number)
                epoch, sample.item = next(items)
                draws.append(Draw(sample, derive_seed(seed, 0, number)))
            yield draws, Position(epoch, offset, self._state())

    def _items(self, first_epoch: int, state: bytes) -> Iterator[tuple[int, Any]]:
        for epoch in itertools.count(first_epoch):
            self.source.load_state_dict(self._parsed(state))
            if hasattr(self.source, "set_epoch"):
                self.source.set_epoch(epoch)
            is_empty = epoch > first_epoch  # the first may have been resumed at its very end
            for item in self.source:
                is_empty = False
                yield epoch, item
            if is_empty:
                raise InputError(f"There is nothing to train on in {self.description}.")
            state = self._start

    def _state(self) -> bytes:
        torch.save(self.source.state_dict(), content := io.BytesIO())
        return content.getvalue()

    def _parsed(self, state: bytes) -> Any:
        try:
            return torch.load(io.BytesIO(state), weights_only=True)
        except pickle.UnpicklingError as error:
            raise InputError(
                "A stream's `state_dict` may hold only tensors, and Python's own numbers, strings, lists and dicts."
            ) from error

    @cached_property
    @preserved_randomness()
    def _first_digests(self) -> list[str]:
        """Read the first items, and half of them again from the state before them: a resume must give the same."""

        def read(start: Position) -> list[tuple[str, Position]]:
            steps = itertools.islice(self.steps_from(start, 0, 1), ITEMS_TRIED - start.offset)
            return [(_digest_item(item_of(draw.sample)), end) for (draw,), end in steps]

        digests, ends = zip(*read(Position()), strict=True)
        half = ITEMS_TRIED // 2
        if tuple(digest for digest, _ in read(ends[half - 1])) != digests[half:]:
            raise InputError(
                f"A run cannot resume exactly on {self.description}: after `load_state_dict`, it does not go on with "
                "the item that was next. The state must cover any buffer and any generator, and must count an item "
                "before `yield` gives it."
            )
        return list(digests)


@dataclass(frozen=True)
class StreamPlan(StepPlan):
    samples: Stream

    @property
    def steps_per_epoch(self) -> int:
        """The true number is not known. One step shows all that an epoch could, as every step is full."""
        return 1

    def position_after(self, steps: int) -> Position:
        return Position(0, steps * self.step_size)

    def steps_from(self, start: Position) -> Iterator[tuple[list[Draw], Position]]:
        return self.samples.steps_from(start, self.seed, self.step_size)


def plan_steps(data: Any, seed: int, step_size: int) -> StepPlan:
    """Take `Samples`, a Dataset, or an iterable that has a `state_dict`."""
    if hasattr(data, "state_dict") and hasattr(data, "__iter__") and not isinstance(data, DataLoader):
        data = Stream(data)
    return (StreamPlan if isinstance(data, Stream) else StepPlan)(as_samples(data), seed, step_size)  # type: ignore[arg-type]


def item_of(sample: int) -> Any:
    assert isinstance(sample, StreamedSample)
    return sample.item


def _has_shuffle_buffer(part: Any) -> bool:
    """Trying would not tell, as `datasets` loses nothing until it has read its first block of rows."""
    if not type(part).__module__.startswith("datasets."):
        return False
    inner = [vars(part).get("_ex_iterable"), vars(part).get("ex_iterable"), *vars(part).get("ex_iterables", ())]
    return type(part).__name__ == "BufferShuffledExamplesIterable" or any(map(_has_shuffle_buffer, inner))


def _digest_item(item: Any) -> str:
    """An object of the script's own may print its address, so only its class counts."""
    digest = xxhash.xxh3_64()
    for leaf in tree_leaves(item):
        if isinstance(leaf, torch.Tensor):
            leaf = leaf.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
        if isinstance(leaf, np.ndarray | Image.Image):
            digest.update(leaf.tobytes())
        else:
            is_plain = isinstance(leaf, str | bytes | int | float | np.generic)
            digest.update(ascii(leaf if is_plain else type(leaf).__name__).encode())
    return digest.hexdigest()
