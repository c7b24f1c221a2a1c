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
from steadytrain.core.checkpoints.kept import KeptState
from steadytrain.core.checkpoints.manager import Checkpointer
from steadytrain.core.checkpoints.progress import Progress
from steadytrain.core.checkpoints.state import TrainingState
from steadytrain.core.console import first_few, say
from steadytrain.core.data.sampler import Samples, as_samples, deal_to_rank, split_step
from steadytrain.core.data.streams import plan_steps
from steadytrain.core.engine.accelerator import (
    create_accelerator,
    describe_devices,
    describe_precision,
    take_over_compiling,
    take_over_fsdp,
)
from steadytrain.core.engine.backends import require_room_for_optimizers, without_engine
from steadytrain.core.engine.ddp import Losses
from steadytrain.core.engine.optimizer import create_optimizer, leave_out
from steadytrain.core.engine.ranks import Ranks
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.engine.several import ExtraOptimizer
from steadytrain.core.errors import CallOrderError, InputError, NumericalError, OutOfTime, Stopped, import_extra, set_by
from steadytrain.core.loop.best import BestStep
from steadytrain.core.loop.edits import EditWatch
from steadytrain.core.loop.evaluation import evaluation_mode, held_out_batches, held_out_sums, in_dealt_order
from steadytrain.core.loop.loader import load_steps
from steadytrain.core.loop.losses import LossFunction, mean_losses, named_losses
from steadytrain.core.loop.passes import Passes
from steadytrain.core.loop.resolve import resolve_length, resolve_options
from steadytrain.core.loop.same_run import describe_inputs, require_same_start, review_changes
from steadytrain.core.loop.saving import Saver
from steadytrain.core.loop.step import Step
from steadytrain.core.loop.stopping import Paced, Stops
from steadytrain.core.loop.update import Updater
from steadytrain.core.models.compile import compile_models
from steadytrain.core.models.cpu_kernels import use_cpu_kernels
from steadytrain.core.models.precision import COMPUTE_DTYPES
from steadytrain.core.models.pretrained import hide_loading_bars
from steadytrain.core.models.weights import Weights
from steadytrain.core.options.shared import RunOptions
from steadytrain.core.randomness import Draw, derive_seed, seed_globally
from steadytrain.core.stages import stage
from steadytrain.core.tracking.eval_parts import eval_parts_row
from steadytrain.core.tracking.plan import describe_own_optimizer, describe_training
from steadytrain.core.tracking.reporter import Reporter, print_table
from steadytrain.core.tracking.trackers import Trackers
from steadytrain.core.uploads import Upload

OptimizerFactory = Callable[[Any, Any], torch.optim.Optimizer]
ENTERING_THE_RUN = "with Run(options) as run"
Loaded = TypeVar("Loaded")
Kept = TypeVar("Kept")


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
    _passes: Passes = set_by("run.prepare(weights, optimizer)")
    _saver: Saver = set_by("run.prepare(weights, optimizer)")
    _kept: KeptState = set_by(ENTERING_THE_RUN)
    _reporter: Reporter = set_by(ENTERING_THE_RUN)
    _step: Step[Any] = set_by("for step in run.steps()")

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self._stops = Stops(options.max_train_minutes)
        self._signals, self.time_limit = self._stops.signals, self._stops.time_limit
        self._extra_optimizers: dict[str, ExtraOptimizer] = {}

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
            self._kept = KeptState(self.runtime, self.resumed)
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
            self._reporter.close_bar()
            if isinstance(error, OutOfTime):
                self._stop_in_time()
            if "_saver" in vars(self):
                self._saver.close(None if isinstance(error, OutOfTime) else error)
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

    @property
    def out_of_time(self) -> bool:
        return self._stops.out_of_time

    def plan(self, samples: Samples[Any] | Dataset[Any] | Iterable[Any]) -> None:
        """Lay out the steps over the training data, and print the run's summary."""
        options = self.options
        step_size = options.train_batch_size * options.gradient_accumulation_steps * self.ranks.count
        if self.resumed:
            say(f"Resuming from {self.resumed.path}, at step {self.resumed.step}.")
        plan = plan_steps(samples, self.seed, step_size)
        self.progress = resolve_length(options, plan, self.resumed, self.ranks)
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
                **self.runtime.plan_lines,
                **describe_training(self.progress, self.ranks.count),
                "Seed": str(self.seed),
            }
        )
        if options.lr_scheduler != "constant" and options.lr_warmup_steps > self.progress.total_steps > 0:
            say(f"The run ends before the {options.lr_warmup_steps} steps of {options.flag('lr_warmup_steps')} do.")

    def upcoming_draws(self) -> Iterator[Draw]:
        """Foresee every draw that the run has left, on all ranks."""
        return (draw for draws, _ in self.progress.remaining_steps() for draw in draws)

    def keep(self, name: str, thing: Kept) -> Kept:
        """Save a frozen module, a tensor or anything with a `state_dict` in checkpoints. A resume restores it here."""
        if "_step" in vars(self):
            raise CallOrderError("`run.keep` must come before the loop.")
        self._kept.add(name, thing)
        return thing

    def add_optimizer(self, name: str, optimizer: torch.optim.Optimizer, max_grad_norm: float | None = None) -> None:
        """Train some of the weights on the loss function's `<name>_loss`, and on nothing else."""
        require_room_for_optimizers(self.accelerator, self.runtime)
        if "state" in vars(self) or name in self._extra_optimizers:
            raise CallOrderError("`run.add_optimizer` must come before `run.prepare`, and once for each name.")
        limit = self.options.max_grad_norm if max_grad_norm is None else max_grad_norm
        self._extra_optimizers[name] = ExtraOptimizer(optimizer, limit)

    def prepare(self, weights: Weights, optimizer: torch.optim.Optimizer | OptimizerFactory = create_optimizer) -> None:
        """Restore the checkpoint, if any, and get the models ready to train.

        Give an optimizer or a function that makes one from the weights and the options, or leave it to the flags.
        """
        if not weights.parameters():
            raise CallOrderError("`run.prepare` has nothing to train. `model.attach(adapters)` must come first.")
        if "state" in vars(self) or isinstance(optimizer, list | tuple | dict):
            raise CallOrderError("`run.prepare` takes one optimizer, once. `run.add_optimizer` takes further ones.")
        extra, has_own_optimizer = self._extra_optimizers, optimizer is not create_optimizer
        weights.move_to(self.device, leaving=self.runtime.to_shard)
        if callable(optimizer):
            optimizer = optimizer(weights, self.options)
            leave_out(optimizer, (part.optimizer for part in extra.values()))
        self._edits = EditWatch(weights, optimizer, extra)
        for model in weights.models.values():
            model.train()
            if self.runtime.cpu_kernels and (self.device.type == "cpu" or model not in self.runtime.to_shard):
                use_cpu_kernels(model)
        if settings := take_over_compiling(self.accelerator, self.options):
            compile_models(weights.models.values(), settings)
        self.ranks.gather(None)  # a rank that is still downloading must not keep the others waiting inside NCCL
        state = TrainingState(
            self.accelerator, weights, optimizer, self.progress, self.resumed, self.runtime, self._kept, extra
        )
        self._signals.immediate = False
        self._passes = Passes(state, self.runtime, settings)
        self.state, self._updater = state, Updater(state, self.runtime, self.checkpoints, self._edits)

        if has_own_optimizer:
            print_table({"Optimizer": describe_own_optimizer(optimizer, state.schedule.peak_rates)})
        print_table({"Trainable": f"{state.size:,} parameters in {first_few(list(weights.models))}"})
        if not self.resumed:  # not in `plan`, as a dry run needs no weights
            self.progress.records |= self.ranks.on_main(lambda: describe_inputs(self.progress, self.runtime, None))
        if self.resumed and self.finished:
            say(f"The run has already reached step {self.step}; there is nothing left to train.")
        self.ranks.on_main(self._claim_folder)
        self._best = BestStep(state, self.checkpoints, self._folder, self.ranks)
        self._saver = Saver(state, self.checkpoints, self._folder, self.runtime)
        self._stops.body = self._saver.body

    @property
    def ended_epoch(self) -> int | None:
        """The epoch, counted from 0, that the last step completed, if it completed one."""
        position = self.progress.position
        return position.epoch - 1 if position.epoch and not position.offset else None

    def due(self, every: int | None) -> bool:
        """Tell whether periodic work falls on this step: step 0, each multiple of `every`, and the last."""
        return bool(every and (self.step % every == 0 or self.finished))

    def steps(self) -> Iterator[Step[Any]]:
        """Yield the steps that are left, until the run is finished or out of time. A step ends with its body."""
        options, ranks, plan, body = self.options, self.ranks, self.state.progress.plan, self._saver.body
        self._kept.require_all_restored()
        if body.awaits_end:  # an earlier loop was left by `break`
            self._end_body()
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
            with ranks.together():
                with self._signals.interruptible(ranks.count == 1):
                    loaded = next(loader)
                waited = time.perf_counter() - started
                if loaded.problem:
                    raise InputError(loaded.problem)
            self._step = Step(self.step + 1, loaded, derive_seed(self.seed, self.step, ranks.index), started, waited)
            body.begin()
            self._edits.begin_step(body.is_watched)
            seed_globally(derive_seed(self.seed, self.step, ranks.index, "step"))
            yield self._step
            if self.step < self._step.number:
                raise CallOrderError(f"Step {self._step.number} was left without `run.update()`.")
            self._end_body()
        loader.close()
        watch.remove()
        self._reporter.close_bar()
        self._saver.leave_loop()

    @stage("the forward and backward pass")
    def backward(self, loss_of: LossFunction, batch: Any) -> None:
        """Compute `loss_of(batch)` in the run's precision, and add its share to the step's gradient."""
        passes, (seed, share, is_last) = self._passes, self._step.next_pass()

        def compute(batch: Any) -> Losses:
            seed_globally(seed)  # dropout draws from the global generators
            with self._saver.unkept.noting_calls(self._saver.body.is_watched):
                losses = named_losses(loss_of(batch), self._edits.loss_keys[1:])
            if torch.is_grad_enabled():  # which it is not in the replay that looks for a NaN
                self._edits.before_backward(losses)
            return losses

        # Until the update, the state is still that of the last step, so a lone process can drop this one and save.
        with self._stops.interruptible(self.ranks.count == 1), self._edits.one_batch():
            passes.make(self._step, compute, batch, share, is_last)

    def track(self, values: Mapping[str, float]) -> None:
        """Send further values of the step under way to the trackers, from any rank."""
        self._step.details.update(values)

    @stage("the optimizer step")
    def update(self) -> None:
        """Check, clip, update the weights and log. A checkpoint, or a stop, waits for the end of the loop's body."""
        self._step.end()
        self._edits.end_step(self.state.engine)
        with self._saver.body.updating():
            self._updater.update(self._step, self._stops, self._reporter)

    def skippable(self) -> contextlib.AbstractContextManager[None]:
        """Let a signal or the time limit end an evaluation in this block, and the run only after the loop's body."""
        return self._stops.skippable()

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        """Look at the models without changing the run: no dropout, no gradients, no compiling. All ranks must enter."""
        return evaluation_mode(self.state, self.runtime, self._stops)

    def paced(self, work: Iterable[Paced]) -> Iterable[Paced]:
        """Let `--max_train_minutes` end the run between pieces of an evaluation, once it has taken a step."""
        return self.time_limit.pace(work) if self.step and self._stops.may_be_now else work

    @stage("evaluation")
    def evaluate(
        self, loss_of: LossFunction, samples: Samples[Any] | Dataset[Any], batch_size: int
    ) -> dict[str, float]:
        """Return the mean losses over `samples`, as `eval_loss` and so on. Every call draws the same numbers."""
        self._best.measures_on(samples := as_samples(samples))
        with self._kept.preserved(), self.evaluating():
            mine = held_out_sums(loss_of, samples, self.paced(held_out_batches(samples, batch_size, self.ranks)))
        sums, parts = zip(*self.ranks.gather(mine), strict=True)
        if means := mean_losses(list(sums)):
            self._reporter.measured(means["loss"], eval_parts_row(in_dealt_order(parts), samples.held_out_count()))
        return {f"eval_{name}": value for name, value in means.items()}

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
        if not (self.out_of_time and self.checkpoints.result):
            self._saver.save_result(with_checkpoint)

    def use_best_step(self) -> int | None:
        """With `--load_best_model_at_end`, make the best weights a finished run's result. All ranks must call.

        This comes after the last evaluation. Returns the step whose weights the result holds, if it is not the last.
        """
        return self._saver.use_best_step()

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

    def _end_body(self) -> None:
        self._saver.end_body()
        if self.finished:  # which it may be by now, if it stops early
            self._stops.out_of_time = False
        elif self._stops.agreed_signal:
            raise Stopped(self._stops.agreed_signal)
        elif self.out_of_time:
            self._stop_in_time()

    def _stop_in_time(self) -> None:
        self._stops.out_of_time = True
        self._reporter.close_bar()
        say(f"The time of {self.options.flag('max_train_minutes')} is nearly up.")
        if "_saver" in vars(self):
            self._saver.save_unfinished()
