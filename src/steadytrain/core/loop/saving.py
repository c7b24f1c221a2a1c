"""When a run's state and result go to disk: at the end of a step, and in each way in which a run can end."""

import contextlib

from steadytrain.core.checkpoints.folder import OutputFolder
from steadytrain.core.checkpoints.manager import Checkpointer
from steadytrain.core.checkpoints.state import TrainingState
from steadytrain.core.console import say, warn
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError, NumericalError
from steadytrain.core.loop.body import BodyWatch
from steadytrain.core.loop.unkept import UnkeptWatch


class Saver:
    """Saves only a state from which a resumed run goes on as this one would have. All ranks call."""

    def __init__(self, state: TrainingState, checkpoints: Checkpointer, folder: OutputFolder, runtime: Runtime) -> None:
        self._state, self._checkpoints, self._folder, self._ranks = state, checkpoints, folder, runtime.ranks
        self._progress, self._options = state.progress, state.progress.options
        self.body, self.unkept = BodyWatch(state), UnkeptWatch(state, runtime)

    def end_body(self) -> None:
        """The last step's checkpoint waits, as the result comes first."""
        if self.body.is_watched or self._is_due or not self._progress.steps_left:
            self._require_all_kept()
        self.body.end()
        if self._is_due and self._progress.steps_left:
            with self.body.at_stake():
                self._checkpoints.save(self._state)

    def leave_loop(self) -> None:
        """A script that changes its state may go on doing so, for example to export a target network."""
        if self.body.changes_state:
            with contextlib.suppress(InputError):  # it is tried again after the result
                self._checkpoints.save(self._state, as_checkpoint=self._is_due)
        self.body.leave_loop()

    def save_result(self, with_checkpoint: bool = False) -> None:
        self._end_broken_body()
        is_whole, step = self._is_whole(), self._progress.step
        self._checkpoints.save_result(self._state)
        skipped = self._progress.skipped_steps
        overflows = f" {skipped} steps were skipped while the fp16 loss scale adapted." if skipped else ""
        say(f"Saved the result of step {step} in {self._folder.path}.{overflows}")
        if is_whole:
            self._checkpoints.save_last_state(self._state, with_checkpoint)
        else:
            self._explain_loss()

    def save_unfinished(self) -> None:
        """Save a checkpoint and the result so far."""
        if self._checkpoints.result:
            left = "The last validation and the upload are" if self._options.push_to_hub else "The last validation is"
            say(f"{left} not done. The same command with --resume_from_checkpoint latest does only that.")
            return
        try:
            self._save_for_later()
        finally:  # a disk without room for the checkpoint may have it for the result
            self._checkpoints.save_result(self._state)
        say(f"Saved the result of step {self._progress.step} in {self._folder.path}.")

    def close(self, error: BaseException | None) -> None:
        checkpoints = self._checkpoints
        if error and not checkpoints.result and (self._ranks.count == 1 or getattr(error, "on_all_ranks", False)):
            try:
                self._save_for_later()  # which takes all ranks
            except Exception as failure:  # the first error is the one to report
                warn(f"The steps after {checkpoints.saved_step} could not be saved. {failure}")
        elif not error and not checkpoints.result:
            self._end_broken_body()
            if self._is_due and self._is_whole():
                checkpoints.save(self._state)  # the last step's, in a script that saves no result
        if not error:
            self.use_best_step()
        if checkpoints.result and not isinstance(error, NumericalError):
            checkpoints.prune()

    def use_best_step(self) -> int | None:
        if self._options.load_best_model_at_end and self._checkpoints.result and not self._progress.steps_left:
            self._checkpoints.make_best_the_result()
        return self._checkpoints.step_of_result

    @property
    def _is_due(self) -> bool:
        return self._progress.step % self._options.checkpointing_steps == 0

    def _is_whole(self) -> bool:
        return all(self._ranks.gather(self.body.is_whole))

    def _require_all_kept(self) -> None:
        with self.body.at_stake(), self._ranks.together():
            self._state.kept.require_storable()
            self.unkept.check()

    def _end_broken_body(self) -> None:
        """A body that is left by `break` ends there."""
        if self.body.awaits_end:
            self.body.end()

    def _save_for_later(self) -> None:
        if self.body.is_torn:
            return
        if not self._is_whole():
            self._explain_loss()
            return
        step, resumed = self._progress.step, self._checkpoints.resumed
        self._require_all_kept()
        with self.body.at_stake():
            self._checkpoints.save(self._state)
        self._checkpoints.prune()
        if step:
            where = "latest" if (self._folder.path / f"checkpoint-{step}").is_dir() or not resumed else resumed.path
            say(f"Step {step} is saved. To continue, use --resume_from_checkpoint {where}")

    def _explain_loss(self) -> None:
        step, saved = self._progress.step, self._checkpoints.saved_step
        if step != saved and self._ranks.is_main:
            warn(
                f"The state is not the one with which the loop's body ends step {step}, so it could not be resumed "
                f"exactly and is not saved. A resumed run goes on from step {saved}."
            )
