"""When a run's state goes to disk, and which state it starts from. All ranks call; the first one writes."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from steadytrain.core.checkpoints.folder import OutputFolder
from steadytrain.core.checkpoints.format import Checkpoint
from steadytrain.core.checkpoints.manifest import Manifest
from steadytrain.core.checkpoints.names import WEIGHTS_OF_STEP
from steadytrain.core.checkpoints.progress import reaches_the_end
from steadytrain.core.checkpoints.state import TrainingState
from steadytrain.core.console import say, warn
from steadytrain.core.engine.ranks import Ranks
from steadytrain.core.errors import InputError
from steadytrain.core.options.shared import RunOptions
from steadytrain.core.stages import stage

MODEL_OPTIONS = ("name_or_path", "tokenizer_name", "file_config")  # how the names of the options for models end


class Checkpointer:
    """Finds the checkpoint to resume from, and writes the later ones and the result."""

    def __init__(self, options: RunOptions, ranks: Ranks, folder: OutputFolder) -> None:
        self._options, self._ranks, self._folder = options, ranks, folder
        self.resumed, self.earlier = ranks.on_main(self._find_start)
        manifest = self.resumed.manifest if self.resumed else None
        self.continues_this_folder = self.resumed is not None and folder.holds(self.resumed)
        before = manifest.options if manifest and self.continues_this_folder else {}
        ranks.on_main(lambda: self._require_models_elsewhere(before))
        self.protected: list[str] = list(manifest.protected) if manifest else []
        self.saved_step = self.resumed.step if self.resumed else 0
        self.result: Manifest | None = manifest if self.resumed and not self.resumed.has_optimizer else None
        self.after_saving: Callable[[Path, int], None] | None = None  # gets each checkpoint and its step
        self.is_carried_over = self._may_prune = False

    @stage("saving a checkpoint")
    def save(self, state: TrainingState, as_checkpoint: bool = True) -> None:
        """Write the state of the present step, as a checkpoint or as the run's last state, unless it is saved."""
        if state.progress.step == self.saved_step:
            return
        write, add = (
            state.checkpoint_writer(),
            self._folder.add_checkpoint if as_checkpoint else self._folder.add_last_state,
        )
        with state.engine.full_precision():
            path = self._ranks.on_main(lambda: add(write, self._manifest(state)))
        self.saved_step, self._may_prune = state.progress.step, True
        if as_checkpoint and (follow := self.after_saving):
            self._ranks.on_main(lambda: follow(path, self.saved_step))

    def prune(self) -> None:
        """Call this once the newest checkpoint has proved usable: finite weights can still give a non-finite loss."""
        if self._may_prune and self._ranks.is_main:
            self._folder.prune(self._options.checkpoints_total_limit, self.protected)
        self._may_prune = False

    @stage("saving the result")
    def save_result(self, state: TrainingState) -> None:
        if self.result is None:
            with state.engine.full_precision():
                manifest = self._manifest(state)
                self.result = self._ranks.on_main(lambda: self._folder.add_result(state.write_result, manifest))

    @stage("saving the best weights")
    def save_best(self, state: TrainingState) -> Manifest:
        with state.engine.full_precision():
            manifest = self._manifest(state)
            return self._ranks.on_main(lambda: self._folder.add_best(state.write_result, manifest))

    @property
    def step_of_result(self) -> int | None:
        """The step whose weights the result holds, if they are the best in place of the last."""
        return self.result.options.get(WEIGHTS_OF_STEP) if self.result else None

    def make_best_the_result(self) -> None:
        if (result := self.result) and self.step_of_result is None:
            self.result = self._ranks.on_main(lambda: self._folder.make_best_the_result(result))

    def save_last_state(self, state: TrainingState, as_checkpoint: bool) -> None:
        """Let a finished run be extended. The result is safe by now, so a failure here is worth only a warning."""
        try:
            self.save(state, as_checkpoint or state.progress.step % self._options.checkpointing_steps == 0)
        except InputError as error:
            if self.saved_step == state.progress.step:  # it is `after_saving` that has failed
                raise
            if self._ranks.is_main:
                cause = str(error).splitlines()[0]
                warn(f"The result is saved, but a longer run cannot continue from its last step. {cause}")

    def carry_over(self) -> None:
        """Note that the run goes on with another base or other data, and so must not prune the first run's states."""
        self.is_carried_over = True
        step = self.saved_step if self.continues_this_folder else -1
        self.protected += [path.name for number, path in self._ranks.on_main(self._folder.states) if number <= step]

    def _manifest(self, state: TrainingState) -> Manifest:
        return state.progress.manifest(list(state.parameters), self.protected)

    def _require_models_elsewhere(self, before: Mapping[str, Any]) -> None:
        """Parts of a model are read late, and a resume reads them again. A run that has begun so may go on."""
        for name, value in self._options.public_values().items():
            if not (name.endswith(MODEL_OPTIONS) and value and value != before.get(name)):
                continue
            if os.path.exists(path := os.path.expanduser(value)) and self._folder.replaces(Path(path)):  # noqa: PTH110, PTH111
                raise InputError(
                    f"{self._options.flag(name)} {value} lies where this run writes, so it would be moved or replaced "
                    "while it is still needed. Use another --output_dir, or copy the model out of it."
                )

    def _find_start(self) -> tuple[Checkpoint | None, Manifest | None]:
        """Return the state to resume, and the manifest of the run whose seed and split hold."""
        wanted = self._options.resume_from_checkpoint
        if wanted != "latest":
            named = self._folder.named(wanted) if wanted else None
            return named, named.manifest if named else None
        latest, result = self._folder.latest(), self._folder.result()
        finished = result.manifest if result and result.step >= (latest.step if latest else 1) else None
        if finished and reaches_the_end(finished, self._options):
            return result, finished
        if latest:
            return latest, latest.manifest
        seed = " It keeps the seed of the result that is there." if finished and self._options.seed is None else ""
        say(f"There is no whole checkpoint in {self._folder.path}, so the run starts afresh.{seed}")
        return None, finished
