"""Keep the processes of a job in agreement, so that trouble on one ends all and none is left waiting."""

import contextlib
import datetime
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch.distributed
from accelerate import Accelerator

from steadytrain.core.errors import OutOfTime, RunError, Stopped

Gathered = TypeVar("Gathered")


class Ranks:
    """This process among the others.

    They talk over a gloo group of their own. It has no practical time limit, so that waiting for a long validation
    does not trip NCCL's watchdog, and it fails at once when a peer dies.
    """

    def __init__(self, accelerator: Accelerator | None = None) -> None:
        self.index: int = accelerator.process_index if accelerator else 0
        self.count: int = accelerator.num_processes if accelerator else 1
        self.is_main = self.index == 0
        self._group: Any = None
        if self.count > 1:
            self._group = torch.distributed.new_group(backend="gloo", timeout=datetime.timedelta(days=7))

    def gather(self, value: Gathered) -> list[Gathered]:
        """Return every rank's value, in rank order, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            torch.distributed.all_gather_object(values, value, group=self._group)
        return values

    def union(self, numbers: Sequence[int], limit: int) -> set[int]:
        """Return the numbers, all below `limit`, that any rank has. It is one small message."""
        marks = torch.zeros(limit, dtype=torch.int32)
        marks[list(numbers)] = 1
        torch.distributed.all_reduce(marks, group=self._group)
        return {number for number, count in enumerate(marks.tolist()) if count}

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Leave the block when all ranks have. If it failed on any, it fails on all, with the same cause."""
        own = None
        try:
            yield
        except (RunError, Stopped, OutOfTime) as error:
            own, error.on_all_ranks = error, True
        if failures := [failure for failure in self.gather(own) if failure is not None]:
            raise min(failures, key=lambda failure: isinstance(failure, OutOfTime))  # the only one that ends well

    def on_main(self, work: Callable[[], Gathered]) -> Gathered:
        """Do the work on the first rank alone, and give its result or its failure to all."""
        with self.together():
            result: Any = work() if self.is_main else None
        return self.gather(result)[0]
