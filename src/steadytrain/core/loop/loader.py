"""Read the steps of a run ahead of time, in worker processes if there are any."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset
from torch.utils.data._utils.pin_memory import pin_memory as pin_tensors

from steadytrain.core.data.sampler import MicroBatch, Position, Samples, read_batch
from steadytrain.core.errors import InputError, Stopped
from steadytrain.core.loop.stopping import STOP_SIGNALS
from steadytrain.core.stages import stage


class LoadedStep(NamedTuple):
    """One rank's part of a step. A bad file travels as a message, so that all ranks can stop together."""

    plan: list[MicroBatch]
    end: Position
    batches: list[Any]
    problem: str | None = None


class StepReader(Dataset[LoadedStep]):
    def __init__(self, samples: Samples[Any]) -> None:
        self.samples = samples

    @stage("reading data")
    def __getitem__(self, step: tuple[list[MicroBatch], Position]) -> LoadedStep:
        plan, end = step
        try:
            return LoadedStep(plan, end, [read_batch(self.samples, part.draws) for part in plan])
        except InputError as error:
            return LoadedStep(plan, end, [], str(error))


class PackedStep:
    """A step on its way from a worker. Bare tensors would go through shared memory, of which Docker gives 64 MB."""

    def __init__(self, step: LoadedStep) -> None:
        self._bytes = pickle.dumps(step, pickle.HIGHEST_PROTOCOL)

    def unpack(self) -> LoadedStep:
        return pickle.loads(self._bytes)

    def pin_memory(self) -> LoadedStep:
        """torch's loader calls this in a thread of its own."""
        return pin_tensors(self.unpack())


def load_steps(
    samples: Samples[Any], steps: Iterable[tuple[list[MicroBatch], Position]], workers: int, pin_memory: bool
) -> Generator[LoadedStep]:
    """Yield the steps in order. One loader serves the whole run, so workers neither restart nor idle between epochs."""
    if multiprocessing.current_process().daemon:  # a member of a pool may not have children
        workers = 0
    # Python 3.14 no longer forks by default, and any other way imports the script again and pickles the samples.
    forks = workers and sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "spawn"
    failures: list[BaseException] = []

    def until_failure() -> Iterable[tuple[list[MicroBatch], Position]]:
        """A stream is read as its steps are laid out. A failure inside `iter` would leave the workers behind."""
        try:
            yield from steps
        except (Exception, Stopped) as error:
            failures.append(error)

    loader = DataLoader(
        StepReader(samples),
        sampler=until_failure(),
        batch_size=None,
        collate_fn=PackedStep if workers else _unchanged_step,  # type: ignore[arg-type]
        num_workers=workers,
        pin_memory=pin_memory,
        worker_init_fn=_end_only_with_the_parent,
        multiprocessing_context="fork" if forks else None,
    )
    iterator: Any = iter(loader)
    try:
        for step in iterator:
            yield step.unpack() if isinstance(step, PackedStep) else step
        if failures:
            raise failures[0]
    finally:
        # Left to itself, Python would send the workers SIGTERM at exit, which they ignore, and wait for ever.
        if workers:
            iterator._shutdown_workers()
            for worker in iterator._workers:
                worker.kill()


def _unchanged_step(step: Any) -> Any:
    return step


def _end_only_with_the_parent(worker: int) -> None:
    """Ctrl-C and schedulers signal every process. A worker that died of it would break the saving parent."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_after_the_parent, daemon=True).start()


def _exit_after_the_parent() -> None:
    """An orphan would hold on to the memory and the open files of a run that was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
