"""How far a run has come, and what has changed around it since it stopped."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from steadytrain.core.checkpoints.evaluations import Evaluations
from steadytrain.core.checkpoints.format import SEEN_FILE, Checkpoint
from steadytrain.core.checkpoints.manifest import Manifest
from steadytrain.core.console import say
from steadytrain.core.data.fingerprints import hash_names, seen_first
from steadytrain.core.data.sampler import Position, StepPlan
from steadytrain.core.options.shared import RunOptions
from steadytrain.core.randomness import Draw

STREAM_FILE = "stream.bin"


class Progress:
    """How far the run has come, and how far it will go. Known as soon as the data is, before any model loads."""

    def __init__(self, options: RunOptions, plan: StepPlan, resumed: Checkpoint | None) -> None:
        self.options, self.plan = options, plan
        self.step = resumed.step if resumed else 0
        self.position = plan.position_after(self.step)
        self.skipped_steps = 0
        self.records: dict[str, Any] = {}  # facts that the manifest keeps among the options
        self._earlier = resumed.manifest if resumed else None
        self.evaluations = Evaluations.from_records(self._earlier.options if self._earlier else {})
        if resumed and (manifest := resumed.manifest):
            self.position, self.skipped_steps = Position(manifest.epoch, manifest.offset), manifest.skipped_steps
            if manifest.offset and resumed.has_optimizer:
                self._rejoin_epoch(resumed.path, manifest)
        # The result of a finished run, or the state of one that has stopped early.
        if resumed and (not resumed.has_optimizer or self.evaluations.exhaust(options.early_stopping_patience)):
            self.total_steps = self.step
        elif options.max_train_steps is None:
            self.total_steps = self.step + self.plan.steps_between(self.position, options.num_train_epochs)
        else:
            self.total_steps = options.max_train_steps
        self._seen_epoch, self._seen = self.position.epoch, np.empty(0, "<u8")

    @property
    def steps_left(self) -> int:
        return max(0, self.total_steps - self.step)

    @property
    def epochs(self) -> float:
        return self.total_steps / self.plan.steps_per_epoch

    @property
    def epochs_done(self) -> float | None:
        return self.position.epoch + self.position.offset / self.sample_count

    @property
    def sample_count(self) -> int:
        return len(self.plan.samples)

    def remaining_steps(self) -> Iterator[tuple[list[Draw], Position]]:
        return itertools.islice(self.plan.steps_from(self.position), self.steps_left)

    def description(self) -> dict[str, Any]:
        """Return the options and records behind the weights. A run that trains nothing leaves them as they were."""
        if self._earlier and self._earlier.step >= self.total_steps:
            return self._earlier.options
        return self.options.public_values() | self.records

    def manifest(self, parameters: list[str], protected: list[str]) -> Manifest:
        return Manifest(
            step=self.step,
            epoch=self.position.epoch,
            offset=self.position.offset,
            samples=self.sample_count,
            total_steps=self.total_steps,
            skipped_steps=self.skipped_steps,
            seed=self.plan.seed,
            parameters=parameters,
            options=self.description() | self.evaluations.as_records(),
            protected=protected,
        )

    def write_seen(self, folder: Path) -> None:
        """List the samples that this epoch has shown, by which a resumed run finds the rest in changed data."""
        epoch, offset, _ = self.position
        if offset:
            known = self._seen if epoch == self._seen_epoch else self._seen[:0]
            new = hash_names(self.plan.samples, self.plan.order(epoch)[len(known) : offset])
            self._seen_epoch, self._seen = epoch, np.concatenate([known, new])
            (folder / SEEN_FILE).write_bytes(self._seen.tobytes())

    def _rejoin_epoch(self, folder: Path, manifest: Manifest) -> None:
        (epoch, offset, _), count = self.position, self.sample_count
        if manifest.samples == count and manifest.options.get("reordered_epoch") != epoch:
            return
        if SEEN_FILE in manifest.files:
            seen = np.fromfile(folder / SEEN_FILE, "<u8")
            order, offset = seen_first(self.plan.samples, self.plan.order(epoch), seen)
            self.plan, self.records["reordered_epoch"] = replace(self.plan, orders={epoch: order}), epoch
        elif offset >= count:
            offset = 0
        self.position = Position(epoch, offset) if offset < count else Position(epoch + 1, 0)
        if manifest.samples != count:
            say(
                f"The data has {count:,} samples now, not {manifest.samples:,}; this epoch has {count - offset:,} left."
            )


class StreamProgress(Progress):
    """A stream's own state tells what it has shown."""

    epochs_done = None

    @property
    def sample_count(self) -> int:
        return max(1, self.position.offset)  # those so far

    def write_seen(self, folder: Path) -> None:
        (folder / STREAM_FILE).write_bytes(self.position.stream)

    def _rejoin_epoch(self, folder: Path, manifest: Manifest) -> None:
        if STREAM_FILE in manifest.files:
            self.position = self.position._replace(stream=(folder / STREAM_FILE).read_bytes())


def reaches_the_end(manifest: Manifest, options: RunOptions) -> bool:
    """Tell whether a run that stood there has done all that the options ask for."""
    if Evaluations.from_records(manifest.options).exhaust(options.early_stopping_patience):
        return True
    if options.max_train_steps is None:
        return manifest.epoch + manifest.offset / manifest.samples >= options.num_train_epochs
    return manifest.step >= options.max_train_steps
