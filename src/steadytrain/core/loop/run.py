"""`Run` does a training script's bookkeeping, and leaves the loop and the loss to the script."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from accelerate import Accelerator
from torch.utils.data import Dataset

from steadytrain.core.checkpoints.evaluations import Evaluations
from steadytrain.core.checkpoints.folder import OutputFolder
from steadytrain.core.checkpoints.format import Checkpoint
from steadytrain.core.checkpoints.manager import Checkpointer
from steadytrain.core.checkpoints.progress import Progress
from steadytrain.core.checkpoints.state import TrainingState
from steadytrain.core.console import first_few, say, warn
from steadytrain.core.data.sampler import Samples, StepPlan, as_samples, deal_to_rank, read_batch, split_step
from steadytrain.core.engine.accelerator import (
    create_accelerator,
    describe_devices,
    describe_precision,
    take_over_compiling,
    take_over_fsdp,
)
from steadytrain.core.engine.backends import without_engine
from steadytrain.core.engine.ddp import Losses
from steadytrain.core.engine.optimizer import create_optimizer, learned_step_size
from steadytrain.core.engine.ranks import Ranks
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import CallOrderError, InputError, NumericalError, OutOfTime, Stopped, import_extra, set_by
from steadytrain.core.loop.best import BestStep
from steadytrain.core.loop.edits import EditWatch
from steadytrain.core.loop.loader import load_steps
from steadytrain.core.loop.losses import LossFunction, loss_sums, mean_losses, named_losses
from steadytrain.core.loop.resolve import resolve_length, resolve_options
from steadytrain.core.loop.same_run import describe_inputs, require_same_start, review_changes
from steadytrain.core.loop.step import DivergenceWatch, RankReport, Step
from steadytrain.core.loop.stopping import Paced, StopSignals, TimeLimit
from steadytrain.core.models.compile import compile_models
from steadytrain.core.models.cpu_kernels import use_cpu_kernels
from steadytrain.core.models.precision import COMPUTE_DTYPES, autocast_to
from steadytrain.core.models.pretrained import hide_loading_bars
from steadytrain.core.models.weights import Weights
from steadytrain.core.options.shared import RunOptions
from steadytrain.core.randomness import Draw, derive_seed, preserved_randomness, seed_globally
from steadytrain.core.stages import stage
from steadytrain.core.tracking.reporter import Reporter, describe_steps, print_table
from steadytrain.core.tracking.trackers import Trackers
from steadytrain.core.tracking.usage import peak_memory_gb
from steadytrain.core.uploads import Upload

OptimizerFactory = Callable[[Any, Any], torch.optim.Optimizer]
ENTERING_THE_RUN = "with Run(options) as run"
Loaded = TypeVar("Loaded")


class Run:
    """One training run. A script uses it in this order:

    with Run(options) as run:
        run.plan(samples)
        run.prepare(weights, optimizer)
        for step in run.steps():
            for batch in step:
                run.backward(loss_of, batch)
            run.update()
        run.save_result()
    """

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
    _step: Step[Any] = set_by("for step in run.steps()")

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
            if self.resumed:
                require_same_start(options, self.resumed)
            earlier = self.checkpoints.earlier
            self._records = resolve_options(options, self.accelerator, self.runtime, self.resumed, earlier)
            cleanup.enter_context(options.read_only())
            self.seed = options.seed or 0
            seed_globally(self.seed)  # for the modules that a script creates
            self._upload = Upload(options, self.checkpoints.earlier if self.checkpoints.continues_this_folder else None)
            self.ranks.on_main(self._upload.check)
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
            elif not error and self._has_unsaved_steps and self.step % self.options.checkpointing_steps == 0:
                self.checkpoints.save(self.state)  # the last step's, in a script that saves no result
            if error is None or isinstance(error, OutOfTime):
                self.use_best_step()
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
    def step(self) -> int:
        """The number of steps done."""
        return self.progress.step

    @property
    def finished(self) -> bool:
        return self.progress.steps_left == 0

    def plan(self, samples: Samples[Any] | Dataset[Any]) -> None:
        """Lay out the steps over the training data, and print the run's summary."""
        options, samples = self.options, as_samples(samples)
        step_size = options.train_batch_size * options.gradient_accumulation_steps * self.ranks.count
        if self.resumed:
            say(f"Resuming from {self.resumed.path}, at step {self.resumed.step}.")
        self.progress = resolve_length(options, StepPlan(samples, self.seed, step_size), self.resumed)
        self.progress.records |= self._records
        earlier, resumed = self.checkpoints.earlier, self.resumed
        if before := resumed or (earlier and Checkpoint(self._folder.path, earlier.step, earlier)):
            self.progress.records |= self.ranks.on_main(lambda: describe_inputs(self.progress, self.runtime, resumed))
            if self.ranks.on_main(lambda: review_changes(self.progress, before)):
                self.checkpoints.carry_over()
                self.ranks.on_main(self._upload.check_as_new_run)
                self.progress.evaluations = Evaluations(first_step=self.step)
        print_table(
            {
                "Device": describe_devices(self.accelerator, self.runtime.fsdp is not None),
                "Precision": self._precision,
                **({"Prediction": self.runtime.prediction_type} if self.runtime.prediction_type else {}),
                "Data": samples.description,
                "Steps": describe_steps(self.progress, self.ranks.count),
                "Seed": str(self.seed),
            }
        )
        if options.lr_scheduler != "constant" and options.lr_warmup_steps > self.progress.total_steps > 0:
            say(f"The run ends before the {options.lr_warmup_steps} steps of {options.flag('lr_warmup_steps')} do.")

    def upcoming_draws(self) -> Iterator[Draw]:
        """Foresee every draw that the run has left, on all ranks."""
        return (draw for draws, _ in self.progress.remaining_steps() for draw in draws)

    def prepare(self, weights: Weights, optimizer: torch.optim.Optimizer | OptimizerFactory = create_optimizer) -> None:
        """Restore the checkpoint, if any, and get the models ready to train.

        Give an optimizer or a function that makes one from the weights and the options, or leave it to the flags.
        """
        if not weights.parameters():
            raise CallOrderError("`run.prepare` has nothing to train. `model.attach(adapters)` must come first.")
        if "state" in vars(self) or isinstance(optimizer, list | tuple | dict):
            raise CallOrderError(
                "A run has one optimizer. `weights.add(name, module, lr=...)` sets a module's own rate."
            )
        weights.move_to(self.device, leaving=self.runtime.to_shard)
        if callable(optimizer):
            optimizer = optimizer(weights, self.options)
        self._edits = EditWatch(weights, optimizer)
        for model in weights.models.values():
            model.train()
            if self.runtime.cpu_kernels and (self.device.type == "cpu" or model not in self.runtime.to_shard):
                use_cpu_kernels(model)
        if settings := take_over_compiling(self.accelerator, self.options):
            compile_models(weights.models.values(), settings)
        self.ranks.gather(None)  # a rank that is still downloading must not keep the others waiting inside NCCL
        state = TrainingState(self.accelerator, weights, optimizer, self.progress, self.resumed, self.runtime)
        self._signals.immediate = False
        self.state, self._divergence = state, DivergenceWatch(state, self.ranks, self.checkpoints)

        print_table({"Trainable": f"{state.size:,} parameters in {first_few(list(weights.models))}"})
        if not self.resumed:  # not in `plan`, as a dry run needs no weights
            self.progress.records |= self.ranks.on_main(lambda: describe_inputs(self.progress, self.runtime, None))
        if self.resumed and self.finished:
            say(f"The run has already reached step {self.step}; there is nothing left to train.")
        self.ranks.on_main(self._claim_folder)
        self._best = BestStep(state, self.checkpoints, self._folder, self.ranks)
        self._is_whole = True

    @property
    def ended_epoch(self) -> int | None:
        """The epoch, counted from 0, that the last step completed, if it completed one."""
        position = self.progress.position
        return position.epoch - 1 if position.epoch and not position.offset else None

    def due(self, every: int | None) -> bool:
        """Tell whether periodic work falls on this step: step 0, each multiple of `every`, and the last."""
        return bool(every and (self.step % every == 0 or self.finished))

    def steps(self) -> Iterator[Step[Any]]:
        """Yield the steps that are left, until the run is finished or out of time."""
        options, ranks, plan = self.options, self.ranks, self.state.progress.plan
        mine = (
            (deal_to_rank(split_step(plan.samples, draws, options.train_batch_size), ranks.index, ranks.count), end)
            for draws, end in self.progress.remaining_steps()
        )
        pin_memory = options.dataloader_pin_memory and self.device.type == "cuda"
        loader = load_steps(plan.samples, mine, options.dataloader_num_workers, pin_memory)
        self._cleanup.callback(loader.close)
        watch = self._cleanup.enter_context(self._edits.watch_optimizers())
        while not self.finished and not self.out_of_time:
            started = time.perf_counter()
            with self._signals.interruptible(ranks.count == 1):
                loaded = next(loader)
            waited = time.perf_counter() - started
            with ranks.together():
                if loaded.problem:
                    raise InputError(loaded.problem)
            self._step = Step(self.step + 1, loaded, derive_seed(self.seed, self.step, ranks.index), started, waited)
            self._edits.begin_step()
            seed_globally(derive_seed(self.seed, self.step, ranks.index, "step"))
            yield self._step
            if self.step < self._step.number:
                raise CallOrderError(f"Step {self._step.number} was left without `run.update()`.")
        loader.close()
        watch.remove()
        self._reporter.close_bar()

    @stage("the forward and backward pass")
    def backward(self, loss_of: LossFunction, batch: Any) -> None:
        """Compute `loss_of(batch)` in the run's precision, and add its share to the step's gradient."""
        engine, (seed, share, is_last) = self.state.engine, self._step.next_pass()

        def compute() -> Losses:
            seed_globally(seed)  # dropout draws from the global generators
            losses = named_losses(loss_of(batch))
            if torch.is_grad_enabled():  # which it is not in the replay that looks for a NaN
                self._edits.before_backward(losses["loss"])
            return losses

        # Until the update, the state is still that of the last step, so a lone process can drop this one and save.
        with self._signals.interruptible(self.ranks.count == 1), self._edits.one_batch():
            losses = engine.backward(compute, share, is_last)
        self._step.passes.append((compute, {name: value.detach() for name, value in losses.items()}))

    def track(self, values: Mapping[str, float]) -> None:
        """Send further values of the step under way to the trackers, from any rank."""
        self._step.details.update(values)

    @stage("the optimizer step")
    def update(self) -> None:
        """End the step: check, clip, update the weights, log, and write a checkpoint if one is due."""
        progress, state, step = self.progress, self.state, self._step
        step.end()
        self._edits.end_step(state.engine)
        self._is_whole = False
        out_of_time = not self.time_limit.allows_steps_of(step.seconds)
        usage = step.waited, peak_memory_gb(self.device)
        reports = self.ranks.gather(
            RankReport(step.loss_sums(), step.details, self._signals.received, out_of_time, *usage)
        )
        losses = mean_losses([report.losses for report in reports])
        self._divergence.check_loss(step, losses["loss"], self.runtime.loaded)

        rates = state.schedule.rates(self.step)
        rate = rates[0] * learned_step_size(state.engine.optimizer)
        with self._edits.our_step():
            norm = state.engine.step(rates)
        if self._divergence.check_gradient(step, norm):
            state.weights.after_update()
            self.checkpoints.prune()
        state.engine.clear_gradients()
        progress.step, progress.position = step.number, step.loaded.end

        row = losses | {"lr": rate, "grad_norm": norm, "seconds": step.seconds}
        row["data_wait_seconds"] = max(report.data_wait_seconds for report in reports)
        row["peak_memory_gb"] = max(report.peak_memory_gb for report in reports)
        row["epoch"] = progress.position.epoch + progress.position.offset / len(progress.plan.samples)
        if self.dtype == torch.float16:
            row["skipped_steps"] = progress.skipped_steps
        self._reporter.step_done(
            self.step, row, {name: value for report in reports for name, value in report.details.items()}
        )
        if self.step % self.options.checkpointing_steps == 0 and not self.finished:  # then the result comes first
            self.checkpoints.save(state)
        self._is_whole = True
        if not self.finished and (signal_number := next(filter(None, (report.signal for report in reports)), None)):
            raise Stopped(signal_number)
        if not self.finished and any(report.out_of_time for report in reports):
            self._stop_in_time()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Look at the models without changing the run: no dropout, no gradients, no compiling. All ranks must enter."""
        modes = [(module, module.training) for module in self.state.models.modules()]
        self.state.models.eval()
        try:
            with (
                self.ranks.together(),
                self.state.engine.in_lockstep(self._signals.check),
                torch.no_grad(),
                preserved_randomness(),
                torch.compiler.set_stance("force_eager"),
                autocast_to(self.dtype, self.device),
                self._signals.interruptible(not self.state.engine.is_sharded),
            ):
                seed_globally(derive_seed("evaluation"))
                yield
        finally:
            for module, training in modes:
                module.training = training

    def paced(self, work: Iterable[Paced]) -> Iterable[Paced]:
        """Let `--max_train_minutes` end the run between pieces of an evaluation, once it has taken a step."""
        return self.time_limit.pace(work) if self.step else work

    @stage("evaluation")
    def evaluate(
        self, loss_of: LossFunction, samples: Samples[Any] | Dataset[Any], batch_size: int
    ) -> dict[str, float]:
        """Return the mean losses over `samples`, as `eval_loss` and so on. Every call draws the same numbers."""
        samples, parts = as_samples(samples), []
        self._best.measures_on(samples)
        draws = [Draw(index, derive_seed("evaluation", index)) for index in range(len(samples))]
        batches = split_step(samples, draws, batch_size)
        with self.evaluating():
            for part in self.paced(deal_to_rank(batches, self.ranks.index, self.ranks.count) if batches else ()):
                batch = read_batch(samples, part.draws)
                seed_globally(part.draws[0].seed)
                parts.append((named_losses(loss_of(batch)), part.share))
        parts = [(losses, share) for losses, share in parts if share]  # the others only kept the ranks in step
        return {f"eval_{name}": value for name, value in mean_losses(self.ranks.gather(loss_sums(parts))).items()}

    def log(self, values: Mapping[str, float]) -> None:
        """Add a row for the present step to metrics.jsonl and the trackers.

        `--keep_best` and `--early_stopping_patience` go by its `eval_loss`. With them, all ranks must call.
        """
        if "_best" not in vars(self) or not (values := self._best.unlogged(values)):
            return
        self._reporter.evaluated(self.step, values)
        self._best.evaluated(values)
        # Earlier, the next step would tell whether the model is at fault.
        if self.finished and not math.isfinite(loss := values.get("eval_loss", 0)):
            raise NumericalError(
                f"The last eval_loss is {loss}, so the model is probably unusable. "
                f"Try an earlier checkpoint, or a lower {self.options.flag('learning_rate')}."
            )

    @contextlib.contextmanager
    def loaded_ahead(self, load: Callable[[], Loaded]) -> Iterator[Loaded]:
        """Give what `load` returns, for work before `prepare`. All ranks must enter, and make the same calls."""
        with (
            without_engine(self.runtime, load, self._signals.check) as loaded,
            self._signals.interruptible(self._signals.immediate and not self.runtime.fsdp),
        ):
            yield loaded

    def save_result(self, with_checkpoint: bool = False) -> None:
        """Write the trained weights to the output folder. Do this before anything else that could fail."""
        if self.out_of_time and self.checkpoints.result:
            return
        self.checkpoints.save_result(self.state)
        skipped = self.progress.skipped_steps
        overflows = f" {skipped} steps were skipped while the fp16 loss scale adapted." if skipped else ""
        say(f"Saved the result of step {self.step} in {self._folder.path}.{overflows}")
        self.checkpoints.save_last_state(self.state, with_checkpoint)

    def use_best_step(self) -> int | None:
        """With `--load_best_model_at_end`, make the best weights a finished run's result. All ranks must call.

        This comes after the last evaluation. Returns the step whose weights the result holds, if it is not the last.
        """
        if self.options.load_best_model_at_end and self.checkpoints.result and self.finished:
            self.checkpoints.make_best_the_result()
        return self.checkpoints.step_of_result

    def load_best_weights(self) -> bool:
        """Put the weights of `use_best_step` into the models, for the last samples. Sharded ones cannot take them."""
        if not self.state.engine.has_whole_parameters:
            say("There are no samples of the result, as its model is sharded. `steadytrain sample` draws some.")
            return False
        self.state.load_weights(self._folder.path)
        return True

    def publish(self, card: Callable[[], str], extra_files: Sequence[str] = ()) -> None:
        """With `--push_to_hub`, upload a finished run's result, its card and any further files of the output folder."""
        self.use_best_step()
        if self.options.push_to_hub and self.finished and (result := self.checkpoints.result):
            with self._signals.interruptible(self.ranks.count == 1):
                self.ranks.on_main(lambda: self._upload.send([*result.files, *extra_files], card))

    def _claim_folder(self) -> None:
        ours = self.checkpoints.continues_this_folder
        self._folder.archive_superseded(
            self.step if ours else -1, self.progress.total_steps, self._reporter.metrics.path
        )
        if self.progress.steps_left or not ours:
            self._folder.rewind_best(None if self.checkpoints.is_carried_over else self.resumed, self.options.keep_best)
        if not ours or self.checkpoints.is_carried_over:
            self._upload.forget_earlier_run()
        self._reporter.start(self.progress, keep_history=ours)

    @property
    def _has_unsaved_steps(self) -> bool:
        return self._is_whole and self.checkpoints.result is None

    def _stop_in_time(self) -> None:
        self.out_of_time = True
        say(f"The time of {self.options.flag('max_train_minutes')} is nearly up.")
        if self._has_unsaved_steps:
            try:
                self._save_for_later()
            except InputError:  # a disk without room for the checkpoint may have it for the result
                self.checkpoints.save_result(self.state)
                raise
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
