"""Everything that a run needs in order to continue, and its way into and out of checkpoints."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from steadytrain.core.checkpoints.format import OPTIMIZER_FILE, SCALER_FILE, SCHEDULER_FILE, Checkpoint, Manifest
from steadytrain.core.cli.run_options import RunOptions
from steadytrain.core.console import say
from steadytrain.core.data.sampler import Position, StepPlan
from steadytrain.core.engine.accelerator import uses_deepspeed
from steadytrain.core.engine.ddp import Engine, TrainedModels
from steadytrain.core.engine.deepspeed import DeepSpeedEngine
from steadytrain.core.engine.optimizer import LRSchedule, adopt_optimizer_state, optimized_parameters
from steadytrain.core.errors import InputError
from steadytrain.core.models.nonfinite import require_finite_weights
from steadytrain.core.models.weights import Weights
from steadytrain.core.randomness import Draw

# Their changes are plain to see, or are announced in other words.
UNANNOUNCED_OPTIONS = ("resume_from_checkpoint", "output_dir")


class Progress:
    """How far the run has come, and how far it will go. Known as soon as the data is, before any model loads."""

    def __init__(self, options: RunOptions, plan: StepPlan, resumed: Checkpoint | None) -> None:
        self.options, self.plan = options, plan
        self.step = resumed.step if resumed else 0
        self.position = plan.position_after(self.step)
        self.skipped_steps = 0
        self.records: dict[str, Any] = {}  # facts that the manifest keeps among the options
        if manifest := resumed and resumed.manifest:
            self.position, self.skipped_steps = Position(manifest.epoch, manifest.offset), manifest.skipped_steps
            if manifest.samples != len(plan.samples) and manifest.offset:
                say(f"The data has {len(plan.samples):,} samples now, not {manifest.samples:,}: a new epoch begins.")
                self.position = Position(manifest.epoch + 1, 0)
        if resumed and not resumed.has_optimizer:  # the result of a finished run
            self.total_steps = self.step
        elif options.max_train_steps is None:
            self.total_steps = self.step + plan.steps_between(self.position, options.num_train_epochs)
        else:
            self.total_steps = options.max_train_steps

    @property
    def steps_left(self) -> int:
        return max(0, self.total_steps - self.step)

    @property
    def epochs(self) -> float:
        return self.total_steps / self.plan.steps_per_epoch

    def remaining_steps(self) -> Iterator[tuple[list[Draw], Position]]:
        return itertools.islice(self.plan.steps_from(self.position), self.steps_left)

    def manifest(self, parameters: list[str], protected: list[str]) -> Manifest:
        return Manifest(
            step=self.step,
            epoch=self.position.epoch,
            offset=self.position.offset,
            samples=len(self.plan.samples),
            total_steps=self.total_steps,
            skipped_steps=self.skipped_steps,
            seed=self.plan.seed,
            parameters=parameters,
            options=self.options.public_values() | self.records,
            protected=protected,
        )


def reaches_the_end(manifest: Manifest, options: RunOptions) -> bool:
    """Tell whether a run that stood there has done all that the options ask for."""
    if options.max_train_steps is None:
        return manifest.epoch + manifest.offset / manifest.samples >= options.num_train_epochs
    return manifest.step >= options.max_train_steps


def announce_changes(manifest: Manifest, options: RunOptions) -> None:
    for flag, value in options.public_values().items():
        if flag not in UNANNOUNCED_OPTIONS and manifest.options.get(flag, value) != value:
            say(f"  --{flag} was {manifest.options[flag]!r} and is now {value!r}.")


class TrainingState:
    """The weights, the optimizer and the schedule, restored from a checkpoint if there is one."""

    def __init__(
        self,
        accelerator: Accelerator,
        weights: Weights,
        optimizer: torch.optim.Optimizer,
        progress: Progress,
        resumed: Checkpoint | None,
    ) -> None:
        options = progress.options
        self.weights, self.progress = weights, progress
        names = {parameter: name for name, parameter in weights.parameters().items()}
        self.parameters = {names[parameter]: parameter for parameter in optimized_parameters(optimizer)}
        # A group whose learning rate has a flag of its own opts out of --scale_lr.
        factor = progress.plan.step_size if options.scale_lr else 1
        peak_rates = [group["lr"] * (1 if group.get("unscaled") else factor) for group in optimizer.param_groups]
        self.schedule = LRSchedule(options, peak_rates, progress.total_steps)

        try:
            moments, scaler = self._read(resumed, optimizer) if resumed else (None, None)
        except InputError as error:
            raise InputError(f"Cannot resume from {resumed and resumed.path}: {error}.") from error
        self.models = TrainedModels(weights.models, accelerator)
        self.engine: Engine
        if uses_deepspeed(accelerator):
            self.engine = DeepSpeedEngine(accelerator, self.models, optimizer)
        else:
            self.engine = Engine(accelerator, self.models, optimizer, options.max_grad_norm)
        if moments:
            self.engine.load_optimizer_state(moments)
        if scaler:
            self.engine.load_scaler_state(scaler)

    def checkpoint_writer(self) -> Callable[[Path], None]:
        """Collect the state from all ranks, and return the function with which the first rank writes it."""
        step, moments, scaler = self.progress.step, self.engine.optimizer_state(), self.engine.scaler_state()

        def write(folder: Path) -> None:
            require_finite_weights(self.parameters, step)
            self.weights.save(folder)
            torch.save(moments, folder / OPTIMIZER_FILE)
            torch.save(self.schedule.state_dict(step), folder / SCHEDULER_FILE)
            if scaler:
                torch.save(scaler, folder / SCALER_FILE)

        return write

    def write_result(self, folder: Path) -> None:
        require_finite_weights(self.parameters, self.progress.step)
        self.weights.export(folder)

    def _read(self, checkpoint: Checkpoint, optimizer: torch.optim.Optimizer) -> tuple[Any, Any]:
        """Load the weights in place, and return the optimizer's and the loss scaler's state."""
        self.weights.load(checkpoint.path)
        if not checkpoint.has_optimizer:
            return None, None
        saved = checkpoint.read(OPTIMIZER_FILE)
        if checkpoint.manifest:
            names: Any = checkpoint.manifest.parameters
        else:
            names = self.weights.upstream_order([len(group["params"]) for group in saved["param_groups"]])
            peak = saved["param_groups"][0].get("initial_lr", self.schedule.peak_rates[0])
            if peak != self.schedule.peak_rates[0]:
                say(f"  The learning rate was {peak} and is now {self.schedule.peak_rates[0]}.")
        moments = adopt_optimizer_state(optimizer.state_dict(), self.parameters, saved, names)
        return moments, checkpoint.read(SCALER_FILE) if (checkpoint.path / SCALER_FILE).exists() else None
