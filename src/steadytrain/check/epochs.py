"""Follow which samples the script's DataLoaders give out."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from steadytrain.isolation.patching import intercept

# These give each sample once in an epoch, and know nothing of a resume.
PLAIN_SAMPLERS = ("SequentialSampler", "RandomSampler", "SeedableRandomSampler", "DistributedSampler")


@dataclass
class Epoch:
    """One iteration over a DataLoader. Workers draw batches ahead, and accelerate fetches one ahead."""

    size: int  # of the data set
    length: int  # in batches, or 0 if that is unknown
    is_plain: bool
    is_whole: bool  # whether its sampler skips nothing
    drawn: list[list[int]] = field(default_factory=list)
    fetched: int = 0
    used: dict[int, None] = field(default_factory=dict)  # the batches that were the newest at a backward pass

    def samples(self) -> list[int]:
        return [index for batch in self.used for index in self.drawn[batch]]


class Epochs:
    def __init__(self) -> None:
        self.current: Epoch | None = None  # of the batch that was fetched last
        self._epochs: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()
        intercept(_BaseDataLoaderIter, "__init__", self._start_epoch)
        intercept(_BaseDataLoaderIter, "_next_index", self._draw)
        intercept(_BaseDataLoaderIter, "__next__", self._fetch)
        intercept(_BaseDataLoaderIter, "_reset", self._restart)

    def samples_to_the_end(self, epoch: Epoch) -> list[int]:
        """Give those that were trained on, and those still to come, which are neither read nor used up."""
        batches = epoch.drawn[max(epoch.used) + 1 :]
        for iterator in [iterator for iterator, its_epoch in self._epochs.items() if its_epoch is epoch]:
            iterator._sampler_iter, undrawn = itertools.tee(iterator._sampler_iter)
            batches += undrawn
        return epoch.samples() + [int(index) for batch in batches for index in batch]

    def _start_epoch(self, start: Any, iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        if hasattr(loader.dataset, "__len__") and loader.batch_sampler is not None:
            sampler = loader.batch_sampler
            batching = {type(sampler).__name__}
            while hasattr(sampler, "batch_sampler"):
                sampler = sampler.batch_sampler
                batching.add(type(sampler).__name__)
            order = getattr(sampler, "sampler", None)
            is_plain = type(order).__name__ in PLAIN_SAMPLERS and not getattr(order, "replacement", False)
            is_plain = is_plain and type(order).__module__.startswith(("torch.", "accelerate."))
            is_listed = isinstance(order, (list, range)) and len(set(order)) == len(order)
            is_whole = is_plain and batching <= {"BatchSampler", "BatchSamplerShard"}
            with contextlib.suppress(TypeError):
                length = len(loader) if hasattr(order, "__len__") else 0
                self._epochs[iterator] = Epoch(len(loader.dataset), length, is_plain or is_listed, is_whole)
        start(iterator, loader, *args, **kwargs)

    def _draw(self, draw: Any, iterator: Any) -> Any:
        indices = draw(iterator)
        if epoch := self._epochs.get(iterator):
            try:
                epoch.drawn.append([int(index) for index in indices])
            except (TypeError, ValueError):
                del self._epochs[iterator]
        return indices

    def _fetch(self, fetch: Any, iterator: Any) -> Any:
        batch = fetch(iterator)
        self.current = self._epochs.get(iterator)
        if self.current:
            self.current.fetched += 1
        return batch

    def _restart(self, reset: Any, iterator: Any, *args: Any, **kwargs: Any) -> None:
        """Persistent workers keep one iterator for all epochs."""
        if epoch := self._epochs.get(iterator):
            self._epochs[iterator] = Epoch(epoch.size, epoch.length, epoch.is_plain, epoch.is_whole)
        reset(iterator, *args, **kwargs)
