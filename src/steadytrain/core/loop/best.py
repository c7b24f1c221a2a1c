"""Follow `eval_loss`: keep the best weights, end a run that has stopped improving, and name the best step."""

import math
from collections.abc import Mapping

from steadytrain.core.checkpoints.evaluations import Evaluations
from steadytrain.core.checkpoints.folder import OutputFolder
from steadytrain.core.checkpoints.manager import Checkpointer
from steadytrain.core.checkpoints.manifest import Manifest
from steadytrain.core.checkpoints.names import BEST_FOLDER
from steadytrain.core.checkpoints.state import TrainingState
from steadytrain.core.console import first_few, say, warn
from steadytrain.core.data.fingerprints import changed_parts
from steadytrain.core.data.sampler import Samples
from steadytrain.core.engine.ranks import Ranks
from steadytrain.core.tracking.eval_parts import EvalParts
from steadytrain.core.tracking.metrics import METRICS_FILE, read_metrics


class BestStep:
    """All ranks create it, once the output folder is the run's own."""

    def __init__(self, state: TrainingState, checkpoints: Checkpointer, folder: OutputFolder, ranks: Ranks) -> None:
        self._state, self._checkpoints, self._folder, self._ranks = state, checkpoints, folder, ranks
        self._progress, self._options = state.progress, state.progress.options
        self._has_seen_data = False
        self._logged_at_stop: set[str] = set()
        # A checkpoint is written before its step is evaluated, and the oldest ones record no evaluation.
        logged, self._kept = ranks.on_main(lambda: (self._logged_losses(), folder.best()))
        for step, loss in logged.items():
            if step not in self._progress.evaluations.losses:
                self._progress.evaluations.add(step, loss)
        # A finished run's files stay as they are. Only a last evaluation that it never got to may still count.
        self._began_finished = checkpoints.continues_this_folder and not self._progress.steps_left
        self._is_closed = self._began_finished and self._progress.step in self._progress.evaluations.losses

    def measures_on(self, samples: Samples[object]) -> None:
        """Start the comparison anew if a resumed run's held-out data is not what it was."""
        if self._has_seen_data:
            return
        self._has_seen_data, data = True, self._ranks.on_main(samples.fingerprint)
        parts = changed_parts(self._progress.evaluations.data, data)
        self._is_closed |= self._began_finished and bool(parts)
        if self._is_closed:
            return
        if parts:
            say(f"The held-out data has changed ({first_few(parts)}), so the best step is sought from here on.")
            self._progress.evaluations = Evaluations(first_step=self._progress.step)
            if self._kept:
                self._ranks.on_main(self._folder.archive_best)
            self._kept = None
        self._progress.evaluations.data = data

    def unlogged(self, values: Mapping[str, float]) -> dict[str, float]:
        """A script evaluates its last step, which in a run that stops early has just been evaluated."""
        return {name: value for name, value in values.items() if name not in self._logged_at_stop}

    def evaluated(self, values: Mapping[str, float]) -> None:
        if "eval_loss" not in values or self._is_closed:
            return
        progress, options, loss = self._progress, self._options, values["eval_loss"]
        if options.watches_eval_loss:
            loss = self._ranks.gather(loss)[0]  # the ranks must decide alike
        progress.evaluations.add(progress.step, loss)
        if options.keep_best and progress.evaluations.losses[progress.step] < _loss_of_kept(self._kept):
            self._kept = self._checkpoints.save_best(self._state)
        if progress.steps_left and progress.evaluations.exhaust(options.early_stopping_patience):
            say(
                f"Stopping early at step {progress.step} of {progress.total_steps}: eval_loss has not improved in "
                f"{options.early_stopping_patience} evaluation{'s' * (options.early_stopping_patience != 1)}."
            )
            progress.total_steps, self._logged_at_stop = progress.step, set(values)

    def announce(self) -> None:
        evaluations, kept, place = self._progress.evaluations, self._kept, self._folder.path / BEST_FOLDER
        if not self._ranks.is_main:
            return
        if (step := evaluations.best_step) is None:
            if self._options.watches_eval_loss and not self._progress.steps_left:
                warn("The run logged no finite eval_loss, so it has no best step.")
            return
        if home := self._folder.weights_by_step().get(step):
            where = "Its weights are the result." if home == self._folder.path else f"Its weights are in {home}."
        else:
            where = "Its weights were not kept" + ("." if self._options.keep_best else "; --keep_best would keep them.")
        if step == 0 and len(evaluations.losses) > 1:
            where = "Training has not improved on the model that it began with."
        other = f" {place} holds step {kept.step}." if kept and kept.step != step else ""
        parts, loss = EvalParts.read(self._folder.path), f"{evaluations.losses[step]:.4f}"
        if parts.held_out(step) == 0:
            say(
                f"eval_loss is lowest at step {step}, with {loss}. It was measured on training data, so it cannot "
                f"tell which step is best; --eval_fraction 0.1 holds some out.{f' {where}{other}' if kept else ''}"
            )
            return
        logged = self._logged_losses().items()
        losses = {at: value for at, value in logged if isinstance(value, float) and at >= evaluations.first_step}
        if ties := parts.ties(step, losses | {step: evaluations.losses[step]}):
            other += f" It cannot be told apart from step{'s' * (len(ties) > 1)} {first_few(list(map(str, ties)))}."
        say(f"The best step is {step}, with eval_loss {loss}. {where}{other}")

    def _logged_losses(self) -> dict[int, float | None]:
        path, step = self._folder.path / METRICS_FILE, self._progress.step
        rows = read_metrics(path) if path.exists() else ()
        return {row["step"]: row["eval_loss"] for row in rows if "eval_loss" in row and row["step"] <= step}


def _loss_of_kept(kept: Manifest | None) -> float:
    return Evaluations.from_records(kept.options).losses.get(kept.step, math.inf) if kept else math.inf
