"""A run's beginning and end: devices, the output folder, and saving however the run ends."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self, TypeVar

import torch
from accelerate import Accelerator

from steadytrain.core.checkpoints.folder import OutputFolder
from steadytrain.core.checkpoints.format import Checkpoint
from steadytrain.core.checkpoints.manager import Checkpointer
from steadytrain.core.checkpoints.progress import Progress
from steadytrain.core.checkpoints.state import TrainingState
from steadytrain.core.console import say, warn
from steadytrain.core.engine.accelerator import (
    create_accelerator,
    describe_precision,
    take_over_fsdp,
)
from steadytrain.core.engine.ranks import Ranks
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.engine.shards import ShardedModels
from steadytrain.core.errors import NumericalError, OutOfTime, import_extra, set_by
from steadytrain.core.loop.best import BestStep
from steadytrain.core.loop.resolve import resolve_options
from steadytrain.core.loop.stopping import StopSignals, TimeLimit
from steadytrain.core.models.precision import COMPUTE_DTYPES
from steadytrain.core.models.pretrained import hide_loading_bars
from steadytrain.core.options.shared import RunOptions
from steadytrain.core.randomness import seed_globally
from steadytrain.core.tracking.reporter import Reporter
from steadytrain.core.tracking.trackers import Trackers
from steadytrain.core.uploads import check_hub_access, upload_result

ENTERING_THE_RUN = "with Run(options) as run"
Loaded = TypeVar("Loaded")


class RunLifecycle:
    """The part of `Run` that lies around its steps."""

    accelerator: Accelerator = set_by(ENTERING_THE_RUN)
    runtime: Runtime = set_by(ENTERING_THE_RUN)
    seed: int = set_by(ENTERING_THE_RUN)
    resumed: Checkpoint | None = set_by(ENTERING_THE_RUN)
    checkpoints: Checkpointer = set_by(ENTERING_THE_RUN)
    trackers: Trackers = set_by(ENTERING_THE_RUN)
    progress: Progress = set_by("run.plan(samples)")
    state: TrainingState = set_by("run.prepare(weights, optimizer)")
    _best: BestStep = set_by("run.prepare(weights, optimizer)")
    _reporter: Reporter = set_by(ENTERING_THE_RUN)

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self.time_limit = TimeLimit(options.max_train_minutes)
        self.out_of_time = False
        self._signals = StopSignals()
        self._is_whole = False  # whether the state in memory is that of a completed step

    def __enter__(self) -> Self:
        options = self.options
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(self._signals.installed())
            hide_loading_bars()
            self._reporter = Reporter(options)
            self.trackers = self._reporter.trackers
            if options.use_8bit_adam:
                import_extra("bitsandbytes", "--use_8bit_adam")

            fsdp = cleanup.enter_context(take_over_fsdp())
            self.accelerator = create_accelerator(options)
            self._precision = describe_precision(self.accelerator, options)
            dtype = COMPUTE_DTYPES[self.accelerator.mixed_precision]
            self.runtime = Runtime(
                self.accelerator.device, dtype, Ranks(self.accelerator), deterministic=options.deterministic, fsdp=fsdp
            )
            self.runtime.cpu_kernels = not options.no_cpu_kernels

            self._folder = OutputFolder(Path(options.output_dir))
            self.ranks.on_main(lambda: cleanup.enter_context(self._folder.locked()))
            self.checkpoints = Checkpointer(options, self.ranks, self._folder)
            self.resumed = self.checkpoints.resumed
            resolve_options(options, self.accelerator, self.runtime, self.resumed, self.checkpoints.earlier)
            cleanup.enter_context(self._guard_options())
            self.seed = options.seed or 0
            seed_globally(self.seed)  # for the modules that a script creates
            if options.push_to_hub:
                self.ranks.on_main(lambda: check_hub_access(options))
            cleanup.callback(self._reporter.finish)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        with self._cleanup:
            if isinstance(error, OutOfTime):
                self._stop_in_time()
            elif error and self._has_unsaved_steps and (self.ranks.count == 1 or getattr(error, "on_all_ranks", False)):
                try:
                    self._save_for_later()  # which takes all ranks
                except Exception as failure:  # the first error is the one to report
                    warn(f"The steps after {self.checkpoints.saved_step} could not be saved. {failure}")
            if self.checkpoints.result and not isinstance(error, NumericalError):
                self.checkpoints.prune()
        if "_best" in vars(self):
            self._best.announce()
        if is_clean := error is None or isinstance(error, OutOfTime):
            self.accelerator.end_training()
        return is_clean

    @property
    def device(self) -> torch.device:
        return self.runtime.device

    @property
    def dtype(self) -> torch.dtype:
        return self.runtime.dtype

    @property
    def ranks(self) -> Ranks:
        return self.runtime.ranks

    @property
    def frozen(self) -> dict[str, torch.nn.Module]:
        return self.runtime.loaded

    @property
    def step(self) -> int:
        """The number of steps done."""
        return self.progress.step

    @property
    def finished(self) -> bool:
        return self.progress.steps_left == 0

    @contextlib.contextmanager
    def loaded_ahead(self, load: Callable[[], Loaded]) -> Iterator[Loaded]:
        """Give what `load` returns, for work before `prepare`. FSDP2 shards what it places. All ranks must enter."""
        runtime, earlier = self.runtime, len(self.runtime.to_shard)
        loaded = load()
        models, runtime.to_shard = runtime.to_shard[earlier:], runtime.to_shard[:earlier]
        with contextlib.ExitStack() as sharding:
            if runtime.fsdp and models:
                sharded = ShardedModels(models, runtime.fsdp, self.ranks, self.device)
                sharding.enter_context(self._signals.interruptible(False))
                sharding.enter_context(sharded.apart(self._signals.check))
            yield loaded

    def save_result(self, with_checkpoint: bool = False) -> None:
        """Write the trained weights to the output folder. Do this before anything else that could fail."""
        if self.out_of_time and self.checkpoints.result:
            return
        self.checkpoints.save_result(self.state)
        skipped = self.progress.skipped_steps
        overflows = f" {skipped} steps were skipped while the fp16 loss scale adapted." if skipped else ""
        say(f"Saved the result of step {self.step} in {self._folder.path}.{overflows}")
        if with_checkpoint:
            self.checkpoints.save(self.state)
        self.checkpoints.save_last_state(self.state)

    def publish(self, card: Callable[[], str], extra_files: Sequence[str] = ()) -> None:
        """With `--push_to_hub`, upload a finished run's result, its card and any further files of the output folder."""
        if self.options.push_to_hub and self.finished and (result := self.checkpoints.result):
            with self._signals.interruptible(self.ranks.count == 1):
                self.ranks.on_main(lambda: upload_result(self.options, [*result.files, *extra_files], card()))

    def _guard_options(self) -> contextlib.AbstractContextManager[None]:
        return self.options.read_only()

    def _claim_folder(self) -> None:
        ours = self.checkpoints.continues_this_folder
        self._folder.archive_superseded(
            self.step if ours else -1, self.progress.total_steps, self._reporter.metrics.path
        )
        if self.progress.steps_left or not ours:
            self._folder.rewind_best(self.resumed, self.options.keep_best)
        self._reporter.start(self.progress, keep_history=ours)

    @property
    def _has_unsaved_steps(self) -> bool:
        return self._is_whole and self.checkpoints.result is None

    def _stop_in_time(self) -> None:
        self.out_of_time = True
        say(f"The time of {self.options.flag('max_train_minutes')} is nearly up.")
        if self._has_unsaved_steps:
            self._save_for_later()
            self.save_result()
        elif self.checkpoints.result:
            left = "The last validation and the upload are" if self.options.push_to_hub else "The last validation is"
            say(f"{left} not done. The same command with --resume_from_checkpoint latest does only that.")

    def _save_for_later(self) -> None:
        self._is_whole = False  # once is enough, also if it fails
        self._reporter.close_bar()
        self.checkpoints.save(self.state)
        self.checkpoints.prune()
        if self.step:
            is_here = (self._folder.path / f"checkpoint-{self.step}").is_dir()
            where = "latest" if is_here or not self.resumed else self.resumed.path
            say(f"Step {self.step} is saved. To continue, use --resume_from_checkpoint {where}")
