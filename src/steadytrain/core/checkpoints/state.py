"""Everything that a run needs in order to continue, and its way into and out of checkpoints."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from steadytrain.core.checkpoints.format import (
    EXTRA_OPTIMIZERS_FILE,
    OPTIMIZER_FILE,
    SCALER_FILE,
    SCHEDULER_FILE,
    Checkpoint,
)
from steadytrain.core.checkpoints.kept import KeptState
from steadytrain.core.checkpoints.progress import Progress
from steadytrain.core.console import say
from steadytrain.core.engine.backends import create_engine
from steadytrain.core.engine.ddp import TrainedModels
from steadytrain.core.engine.optimizer import LRSchedule, adopt_optimizer_state, optimized_parameters
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.engine.several import ExtraOptimizer
from steadytrain.core.errors import InputError
from steadytrain.core.models.nonfinite import require_finite_weights
from steadytrain.core.models.weights import EXTRA_FILE, Weights


class TrainingState:
    """The weights, the optimizers, the schedule and what is kept, restored from a checkpoint if there is one."""

    def __init__(
        self,
        accelerator: Accelerator,
        weights: Weights,
        optimizer: torch.optim.Optimizer,
        progress: Progress,
        resumed: Checkpoint | None,
        runtime: Runtime,
        kept: KeptState,
        extra: Mapping[str, ExtraOptimizer],
    ) -> None:
        options = progress.options
        self.weights, self.progress, self.kept = weights, progress, kept
        self._extra = {name: part.optimizer for name, part in extra.items()}
        self._names = {parameter: name for name, parameter in weights.parameters().items()}
        self.parameters = self._named(optimizer, *self._extra.values())
        self.size = sum(parameter.numel() for parameter in self.parameters.values())  # before any is sharded
        # A group whose learning rate has a flag of its own opts out of --scale_lr.
        factor = progress.plan.step_size if options.scale_lr else 1
        peak_rates = [group["lr"] * (1 if group.get("unscaled") else factor) for group in optimizer.param_groups]
        peak_rates += [group["lr"] for other in self._extra.values() for group in other.param_groups]
        self.schedule = LRSchedule(options, peak_rates, progress.total_steps)

        try:
            moments, scaler = self._read(resumed, optimizer) if resumed else (None, None)
        except InputError as error:
            raise InputError(f"Cannot resume from {resumed and resumed.path}: {error}.") from error
        if not resumed:
            weights.start_afresh()
        weights.start_averages()
        if runtime.ranks.count > 1:
            kept.add_buffers(weights.extra_tensors)
        if accelerator.ddp_handler and weights.extra_tensors():
            accelerator.ddp_handler.find_unused_parameters = True  # a script's own modules may sit out a batch
        self.models = TrainedModels(weights.models, accelerator)
        self.engine = create_engine(accelerator, self.models, optimizer, options, weights, runtime, extra)
        self.parameters = dict(zip(self.parameters, self.engine.parameters, strict=True))  # it may have replaced them
        self._names = {parameter: name for name, parameter in self.parameters.items()}
        if moments:
            self.engine.load_optimizer_state(moments)
        if scaler:
            self.engine.load_scaler_state(scaler)

    def checkpoint_writer(self) -> Callable[[Path], None]:
        """Collect the state from all ranks, and return the function with which the first rank writes it."""
        step, moments, scaler = self.progress.step, self.engine.optimizer_state(), self.engine.scaler_state()
        write_kept = self.kept.writer(step)
        extra = {
            name: {"class": type(other).__name__, "parameters": list(self._named(other)), "state": other.state_dict()}
            for name, other in self._extra.items()
        }

        def write(folder: Path) -> None:
            require_finite_weights(self.weights.parameters(), step)
            self.weights.save(folder)
            self._save_additions(folder)
            write_kept(folder)
            self.progress.write_seen(folder)
            torch.save(moments, folder / OPTIMIZER_FILE)
            torch.save(self.schedule.state_dict(step), folder / SCHEDULER_FILE)
            if scaler:
                torch.save(scaler, folder / SCALER_FILE)
            if extra:
                torch.save(extra, folder / EXTRA_OPTIMIZERS_FILE)

        return write

    def write_result(self, folder: Path) -> None:
        require_finite_weights(self.weights.parameters(), self.progress.step)
        self.weights.export(folder)
        with self.weights.ema_weights():
            self._save_additions(folder)

    def load_weights(self, folder: Path) -> None:
        self.weights.load(folder)
        Weights.load(self.weights, folder)  # see `_save_additions`

    def _named(self, *optimizers: torch.optim.Optimizer) -> dict[str, torch.nn.Parameter]:
        return {self._names[item]: item for optimizer in optimizers for item in optimized_parameters(optimizer)}

    def _save_additions(self, folder: Path) -> None:
        """A script's own subclass of `Weights` need not pass its calls on to the base class."""
        if not (folder / EXTRA_FILE).exists():
            Weights.save(self.weights, folder)

    def _read(self, checkpoint: Checkpoint, optimizer: torch.optim.Optimizer) -> tuple[Any, Any]:
        """Load the weights in place, and return the optimizer's and the loss scaler's state."""
        self.load_weights(checkpoint.path)
        if not checkpoint.has_optimizer:
            return None, None
        saved, elsewhere = checkpoint.read(OPTIMIZER_FILE), self._read_extra_optimizers(checkpoint)
        if checkpoint.manifest:
            names: Any = [name for name in checkpoint.manifest.parameters if name not in elsewhere]
        else:
            names = self.weights.upstream_order([len(group["params"]) for group in saved["param_groups"]])
            peak = saved["param_groups"][0].get("initial_lr", self.schedule.peak_rates[0])
            if peak != self.schedule.peak_rates[0]:
                say(f"  The learning rate was {peak} and is now {self.schedule.peak_rates[0]}.")
        moments = adopt_optimizer_state(optimizer.state_dict(), self._named(optimizer), saved, names)
        return moments, checkpoint.read(SCALER_FILE) if (checkpoint.path / SCALER_FILE).exists() else None

    def _read_extra_optimizers(self, checkpoint: Checkpoint) -> set[str]:
        """Restore them, and return the names of the parameters that they had."""
        saved = checkpoint.read(EXTRA_OPTIMIZERS_FILE) if (checkpoint.path / EXTRA_OPTIMIZERS_FILE).exists() else {}
        was = {name: part["class"] for name, part in saved.items()}
        if was != (now := {name: type(other).__name__ for name, other in self._extra.items()}):
            raise InputError(f"its further optimizers are {was or 'none'}, and this run's are {now or 'none'}")
        for name, other in self._extra.items():
            state, names = saved[name]["state"], saved[name]["parameters"]
            other.load_state_dict(adopt_optimizer_state(other.state_dict(), self._named(other), state, names))
        return {name for part in saved.values() for name in part["parameters"]}
