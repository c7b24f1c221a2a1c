"""Read the steps of a run ahead of time, in worker processes if there are any."""

import signal
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset

from steadytrain.core.data.sampler import MicroBatch, Position, Samples
from steadytrain.core.errors import InputError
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
            return LoadedStep(plan, end, [self.samples.batch(part.draws) for part in plan])
        except InputError as error:
            return LoadedStep(plan, end, [], str(error))


def load_steps(
    samples: Samples[Any], steps: Iterable[tuple[list[MicroBatch], Position]], workers: int, pin_memory: bool
) -> Generator[LoadedStep]:
    """Yield the steps in order. One loader serves the whole run, so workers neither restart nor idle between epochs."""
    loader = DataLoader(
        StepReader(samples),
        sampler=steps,
        batch_size=None,
        collate_fn=_unchanged_step,
        num_workers=workers,
        pin_memory=pin_memory,
        worker_init_fn=_ignore_stop_signals,
    )
    iterator: Any = iter(loader)
    try:
        yield from iterator
    finally:
        # Left to itself, Python would send the workers SIGTERM at exit, which they ignore, and wait for ever.
        if workers:
            iterator._shutdown_workers()
            for worker in iterator._workers:
                worker.kill()


def _unchanged_step(step: Any) -> Any:
    return step


def _ignore_stop_signals(worker: int) -> None:
    """Ctrl-C and schedulers signal every process. A worker that died of it would break the saving parent."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
