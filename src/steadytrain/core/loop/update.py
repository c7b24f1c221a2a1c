"""The update of a step: agree with the other ranks, check, step, and log."""

from typing import Any

import torch

from steadytrain.core.checkpoints.manager import Checkpointer
from steadytrain.core.checkpoints.state import TrainingState
from steadytrain.core.engine.optimizer import learned_step_size
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.loop.edits import EditWatch
from steadytrain.core.loop.losses import mean_losses
from steadytrain.core.loop.step import DivergenceWatch, RankReport, Step
from steadytrain.core.loop.stopping import Stops
from steadytrain.core.tracking.reporter import Reporter
from steadytrain.core.tracking.usage import peak_memory_gb


class Updater:
    def __init__(self, state: TrainingState, runtime: Runtime, checkpoints: Checkpointer, edits: EditWatch) -> None:
        self._state, self._runtime, self._checkpoints, self._edits = state, runtime, checkpoints, edits
        self._divergence = DivergenceWatch(state, runtime.ranks, checkpoints)

    def update(self, step: Step[Any], stops: Stops, reporter: Reporter) -> None:
        state, progress, runtime = self._state, self._state.progress, self._runtime
        wishes = stops.signals.received, not stops.time_limit.allows_steps_of(step.seconds)
        usage = step.waited, max(peak_memory_gb(runtime.device), step.earlier_peak_gb)
        reports = runtime.ranks.gather(RankReport(step.loss_sums(), step.details, *wishes, *usage))
        losses = mean_losses([report.losses for report in reports])
        for key in self._edits.loss_keys:
            self._divergence.check_loss(step, key, losses.get(key, 0), runtime.loaded)

        rates = state.schedule.rates(progress.step)
        rate = rates[0] * learned_step_size(state.engine.optimizer)
        with self._edits.our_step():
            norm = state.engine.step(rates)
        if self._divergence.check_gradient(step, norm):
            state.weights.after_update()
            self._checkpoints.prune()
        state.engine.clear_gradients()
        progress.step, progress.position = step.number, step.loaded.end

        row = losses | {"lr": rate, "grad_norm": norm, **state.engine.figures, **step.figures, "seconds": step.seconds}
        row["data_wait_seconds"] = max(report.data_wait_seconds for report in reports)
        row["peak_memory_gb"] = max(report.peak_memory_gb for report in reports)
        if progress.epochs_done is not None:
            row["epoch"] = progress.epochs_done
        if runtime.dtype == torch.float16:
            row["skipped_steps"] = progress.skipped_steps
        details = {name: value for report in reports for name, value in report.details.items()}
        reporter.step_done(progress.step, row, details)
        if progress.steps_left:
            stops.agree(next(filter(None, (report.signal for report in reports)), None))
            stops.out_of_time = any(report.out_of_time for report in reports)
