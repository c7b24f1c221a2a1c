"""Which samples each step trains on, and how a step is dealt out to ranks and micro-batches.

A step's samples depend only on the seed, the position in the run and the size of the whole step.
An epoch shows every sample once, so its last step may be short.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, default_collate

from steadytrain.core.data.fingerprints import digest_rows, fingerprint_rows
from steadytrain.core.errors import InputError
from steadytrain.core.randomness import Draw, derive_seed, seed_globally

BatchType = TypeVar("BatchType")


class Samples(ABC, Generic[BatchType]):
    """Data as `Run` sees it. Loader workers get a pickled copy."""

    description: str
    noun: str = "sample"  # what the plan calls one

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """Name a sample for messages."""

    @abstractmethod
    def batch(self, draws: Sequence[Draw]) -> BatchType:
        """Read one micro-batch, on the CPU. Randomness must come from the draws, or the global generators."""

    def showings_in_epoch(self) -> tuple[float, float]:
        """How often an epoch shows the rarest item, and the most frequent one."""
        return 1, 1

    def held_out_count(self) -> int:
        """For evaluation: the number of different items, or 0 if they are also trained on."""
        return len(self)

    def fingerprint(self) -> dict[str, str]:
        """Digest each part of the data, so that a resumed run can say which has changed."""
        return fingerprint_rows(len(self), {"the names": self.name})

    def row_digests(self) -> str:
        """Digest what each sample holds, so that a resumed run can tell a set that grew from another set."""
        return digest_rows(len(self), self.name, self.name)

    def arrange(self, order: np.ndarray, step_size: int, rng: np.random.Generator) -> np.ndarray:
        """Reorder a shuffled epoch, to bring samples of like shape into the same step."""
        return order

    def shape(self, index: int) -> Hashable:
        """Samples share a micro-batch only if this is equal."""
        return None

    def weight(self, index: int) -> float:
        """How many terms the sample adds to the mean that is the step's loss."""
        return 1.0

    def padded_length(self, step: Sequence[Draw]) -> int:
        """For a model whose result depends on padding: the length for the whole step, however it is then split."""
        return 0


class DatasetSamples(Samples[Any]):
    """A map-style torch Dataset, or any sequence."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] = default_collate) -> None:
        if isinstance(dataset, DataLoader | IterableDataset) or not hasattr(dataset, "__len__"):
            raise InputError(
                f"A run cannot resume exactly on a {type(dataset).__name__}. Give it a Dataset with a length and "
                "`__getitem__`, or an iterable of single items with `state_dict` and `load_state_dict`: the run "
                "batches and reads ahead by itself."
            )
        if not len(dataset):
            raise InputError(f"The {type(dataset).__name__} has no items.")
        self.dataset, self.collate = dataset, collate
        self.description = f"{len(dataset):,} items of {type(dataset).__name__}"

    def __len__(self) -> int:
        return len(self.dataset)

    def name(self, index: int) -> str:
        return f"item {index}"

    def batch(self, draws: Sequence[Draw]) -> Any:
        return self.collate([self.dataset[draw.sample] for draw in draws])


def as_samples(data: Any) -> Samples[Any]:
    return data if hasattr(data, "arrange") else DatasetSamples(data)


class _SeedingDraws(list[Draw]):
    """A loop over these seeds the global generators for each, so a sample is the same in whatever batch it comes."""

    loops: int | None = 0  # each gets other numbers; None once the batch is read

    def __iter__(self) -> Iterator[Draw]:
        if (loop := self.loops) is not None:
            self.loops = loop + 1
        for draw in super().__iter__():
            if loop is not None:
                seed_globally(derive_seed(draw.seed, "read", loop), devices=False)
            yield draw


def read_batch(samples: Samples[BatchType], draws: Sequence[Draw]) -> BatchType:
    """Read a micro-batch such that even augmentations which know nothing of draws follow the run's seed."""
    seed_globally(derive_seed("read", *(draw.seed for draw in draws)), devices=False)
    batch = samples.batch(seeding := _SeedingDraws(draws))
    seeding.loops = None
    return batch


class Position(NamedTuple):
    """A place in the run: the epoch, and how many of its samples have been used."""

    epoch: int = 0
    offset: int = 0
    stream: bytes = b""  # its state, if the data is one


class MicroBatch(NamedTuple):
    """Samples for one forward pass, and the share that their mean loss has in the whole step's."""

    draws: list[Draw]
    share: float


@dataclass(frozen=True)
class StepPlan:
    """The sequence of steps over one set of samples."""

    samples: Samples[Any]
    seed: int
    step_size: int
    orders: Mapping[int, np.ndarray] = field(default_factory=dict)  # of epochs during which the data changed

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.samples) / self.step_size)

    def position_after(self, steps: int) -> Position:
        epoch, rest = divmod(steps, self.steps_per_epoch)
        return Position(epoch, rest * self.step_size)

    def steps_between(self, start: Position, epochs: float) -> int:
        """Count the steps from `start` until `epochs` epochs are done."""
        left_in_epoch = math.ceil((len(self.samples) - start.offset) / self.step_size)
        done = (start.epoch + 1) * self.steps_per_epoch - left_in_epoch
        return max(0, math.ceil(round(epochs * self.steps_per_epoch, 6)) - done)

    def order(self, epoch: int) -> np.ndarray:
        if epoch in self.orders:
            return self.orders[epoch]
        rng = np.random.default_rng(derive_seed(self.seed, "order", epoch))
        return self.samples.arrange(rng.permutation(len(self.samples)), self.step_size, rng)

    def steps_from(self, start: Position) -> Iterator[tuple[list[Draw], Position]]:
        """Yield each step's draws and the position after it, without end."""
        count = len(self.samples)
        for epoch in itertools.count(start.epoch):
            order = self.order(epoch)
            for first in range(start.offset if epoch == start.epoch else 0, count, self.step_size):
                end = min(first + self.step_size, count)
                draws = [Draw(int(order[slot]), derive_seed(self.seed, epoch, slot)) for slot in range(first, end)]
                yield draws, Position(epoch, end) if end < count else Position(epoch + 1, 0)


def split_step(samples: Samples[Any], draws: Sequence[Draw], batch_size: int) -> list[MicroBatch]:
    """Cut a step into micro-batches of one shape each."""
    total = sum(samples.weight(draw.sample) for draw in draws)
    if length := samples.padded_length(draws):
        draws = [draw._replace(padded_length=length) for draw in draws]
    batches = []
    for _, group in itertools.groupby(draws, key=lambda draw: samples.shape(draw.sample)):
        while part := list(itertools.islice(group, batch_size)):
            batches.append(MicroBatch(part, sum(samples.weight(draw.sample) for draw in part) / total))
    return batches


def deal_to_rank(batches: Sequence[MicroBatch], rank: int, ranks: int) -> list[MicroBatch]:
    """Return one rank's micro-batches. All ranks must take as many backward passes, so fillers of no weight pad."""
    filler = MicroBatch(batches[0].draws[:1], share=0.0)
    mine = list(batches[rank::ranks])
    return mine + [filler] * (math.ceil(len(batches) / ranks) - len(mine))
