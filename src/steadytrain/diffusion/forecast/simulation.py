"""Run a script's own `main` on the fake device: its encoders, one step on its largest batch, and one sample image."""

import contextlib
import copy
import dataclasses
import itertools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState, GradientState

from steadytrain.core.checkpoints.manager import Checkpointer
from steadytrain.core.data.cache import TensorCache
from steadytrain.core.data.sampler import split_step
from steadytrain.core.errors import InputError
from steadytrain.core.loop.run import Run
from steadytrain.core.models import quantize
from steadytrain.core.randomness import Draw
from steadytrain.diffusion.class_images import ClassImages
from steadytrain.diffusion.data import check
from steadytrain.diffusion.data.dataset import TrainingImages
from steadytrain.diffusion.data.splits import ImageData
from steadytrain.diffusion.encoders.latents import CachedVAE
from steadytrain.diffusion.encoders.text import CachedTextEncoder
from steadytrain.diffusion.forecast.fake_gpu import FakeGpu
from steadytrain.diffusion.forecast.gpu_kernels import register_fake_gpu
from steadytrain.diffusion.forecast.weightless import weightless_models
from steadytrain.diffusion.options import ImageOptions
from steadytrain.diffusion.validation import Validator

STEP_STAGE, VAE_STAGE, TEXT_STAGE, SAMPLE_STAGE = "a step", "VAE encoding", "text encoding", "sample images"
CLASS_STAGE = "class images"
STEPS_SEARCHED = 1000  # for the largest batch
FEWEST_SAMPLING_STEPS = 2  # that every scheduler can take
SIMULATION_SETTINGS = {
    **dict.fromkeys(["dry_run", "push_to_hub", "compile", "do_fp8_training"], False),
    **dict.fromkeys(["resume_from_checkpoint", "max_train_minutes"]),
    "report_to": "none",
    "logging_dir": "logs",
    "dataloader_num_workers": 0,
    "no_cpu_kernels": True,
    "validation_inference_steps": FEWEST_SAMPLING_STEPS,
}


class StepMemory(NamedTuple):
    """The parts of a step's peak."""

    frozen: int
    trained: int
    optimizer: int
    activations: int  # with the gradients

    @property
    def resting(self) -> int:
        return self.frozen + self.trained + self.optimizer


class Forecast(NamedTuple):
    """Bytes of tensors on the device."""

    peaks: dict[str, int]  # by stage
    step: StepMemory
    batch_size: int  # of the largest batch, which a small data set may not fill
    precision: str

    @property
    def peak(self) -> int:
        return max(self.peaks.values())


class Machine(NamedTuple):
    """What the process that simulates cannot see for itself."""

    several_devices: bool = False
    half: str = "bf16"  # the half precision that suits its GPU


class SimulationOver(BaseException):
    """It passes through the script's `except Exception`."""


def simulate(main: Callable[[Any], None], options: ImageOptions, machine: Machine) -> Forecast:
    """This changes torch for good: see `simulations` for a process in which that does no harm."""
    register_fake_gpu(has_bf16=machine.half == "bf16")
    options = copy.copy(options)
    with tempfile.TemporaryDirectory() as scratch, FakeGpu() as gpu:
        vars(options).update(SIMULATION_SETTINGS, output_dir=scratch, seed=options.seed or 0)
        vars(options).update(num_validation_images=min(1, options.num_validation_images))
        try:
            _forget_accelerator()
            with weightless_models(), Simulation(gpu, options, machine.several_devices).stand_ins():
                main(options)
        except SimulationOver as over:
            return over.args[0]
        finally:
            _forget_accelerator()
    raise InputError("The script ends before `run.update()`.")


def _forget_accelerator() -> None:
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def _around(original: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
    """A mock would keep its arguments, and with them tensors that the run lets go of."""
    return lambda *args, **kwargs: stand_in(original, *args, **kwargs)


def _without_outliers(original: Any, dense: Any, settings: Any, device: torch.device) -> Any:
    """It would take values to find them."""
    return original(dense, settings._replace(threshold=0.0), device)


class Simulation:
    """Each method that `stand_ins` lists takes the place of another, which it gets as its first argument."""

    def __init__(self, gpu: FakeGpu, options: ImageOptions, several_devices: bool) -> None:
        self._gpu, self._options, self._keeps_gradients = gpu, options, several_devices
        self._peaks: dict[str, int] = {}
        self._stage, self._draws, self._validator = "loading", list[Draw](), None
        self._longest_caption: str | None = None
        self._cached: dict[str, tuple[torch.Tensor, ...]] = {}
        self._cached_bytes, self._texts_an_entry = 0.0, 0.0
        self._parts = StepMemory(0, 0, 0, 0)

    @contextlib.contextmanager
    def stand_ins(self) -> Iterator[None]:
        stand_in: Any
        with contextlib.ExitStack() as stack:
            for owner, name, stand_in in [
                (Accelerator, "__init__", self._start_accelerator),
                (TensorCache, "__contains__", lambda _, cache, key: key in self._cached),
                (TensorCache, "get", lambda _, cache, key: self._cached.get(key)),
                (TensorCache, "put", self._store),
                (ClassImages, "fill", self._generate_class_images),
                (Run, "plan", self._plan),
                (ImageData, "captions_ahead", self._captions_ahead),
                (TrainingImages, "batch", self._batch),
                (CachedTextEncoder, "encode_ahead", self._during(TEXT_STAGE)),
                (CachedVAE, "_encode_ahead", self._encode_ahead),
                (CachedVAE, "_encode_pixels", self._during(VAE_STAGE)),
                (quantize, "_quantized_linear", _without_outliers),
                (Run, "prepare", self._prepare),
                (Validator, "check", lambda _, validator: setattr(self, "_validator", validator)),
                (Run, "update", self._update),
                (Checkpointer, "save", lambda *_: None),
            ]:
                stack.enter_context(patch.object(owner, name, _around(getattr(owner, name), stand_in)))
            # The run itself opens every file, which can take minutes. Here they are read as those of a large set are.
            stack.enter_context(patch.object(check, "MAX_IMAGES_CHECKED_AT_START", 0))
            yield

    def _begin(self, stage: str) -> None:
        gpu = self._gpu
        self._peaks[self._stage] = max(gpu.peak, self._peaks.get(self._stage, 0))
        self._stage, gpu.peak = stage, gpu.allocated()

    def _during(self, stage: str) -> Callable[..., Any]:
        def call(original: Any, *args: Any, **kwargs: Any) -> Any:
            before = self._stage
            self._begin(stage)
            result = original(*args, **kwargs)
            self._begin(before)
            return result

        return call

    def _start_accelerator(self, original: Any, accelerator: Accelerator, **settings: Any) -> None:
        """Accelerate refuses fp16 on a device that it does not know."""
        original(accelerator, **settings | {"cpu": True})
        accelerator.state.device = PartialState().device = self._gpu.device

    def _store(self, _: Any, cache: TensorCache, key: str, tensors: Sequence[torch.Tensor]) -> None:
        """A text stands for all the others. If they would overfill the cache, its encoder has to stay."""
        if self._stage == TEXT_STAGE:
            self._cached_bytes += self._texts_an_entry * sum(tensor.nbytes for tensor in tensors)
            cache.is_full = self._cached_bytes > cache.limit_bytes
        if not cache.is_full:
            self._cached[key] = tuple(tensors)

    def _generate_class_images(self, original: Any, images: Any, run: Run, load: Any, dtype: Any, size: int) -> bool:
        """Generate one batch of those that are missing, or enough to fill a training batch, in the scratch folder."""
        if not (missing := len(images._missing_numbers())):
            return False
        size = min(size, missing)
        images._folder = Path(self._options.output_dir, "class images")
        images._count = min(images._count, max(size, self._options.train_batch_size))

        def load_hasty() -> Any:
            generate = load()
            return lambda prompt, seeds, _: generate(prompt, seeds, FEWEST_SAMPLING_STEPS)

        return self._during(CLASS_STAGE)(original, images, run, load_hasty, dtype, size)

    def _plan(self, original: Any, run: Run, samples: Any) -> None:
        original(run, samples)
        plan, size = run.progress.plan, run.options.train_batch_size
        steps = itertools.islice(run.progress.remaining_steps(), min(STEPS_SEARCHED, plan.steps_per_epoch))
        splits = [split_step(plan.samples, draws, size) for draws, _ in steps]
        if not splits:
            raise InputError("The run takes no step.")
        self._keeps_gradients |= any(len(parts) > 1 for parts in splits)

        def pixels(draws: list[Draw]) -> int:
            shape = plan.samples.shape(draws[0].sample)
            return len(draws) * (math.prod(shape) if isinstance(shape, tuple) else 1)

        self._draws = max((part.draws for parts in splits for part in parts), key=pixels)

    def _captions_ahead(self, original: Any, data: ImageData, run: Run) -> list[str] | None:
        if not (captions := original(data, run)):
            return captions
        self._longest_caption = max(captions, key=len)
        prompts = [*self._sample_prompts(), *filter(None, [self._options.validation_negative_prompt]), ""]
        chosen = list({self._longest_caption, *prompts} & set(captions))
        self._texts_an_entry = len(set(captions)) / len(chosen)
        return chosen

    def _sample_prompts(self) -> list[str]:
        return (self._options.sample_prompts + self._options.final_prompts)[: self._options.num_validation_images]

    def _batch(self, original: Any, images: TrainingImages, draws: Sequence[Draw]) -> Any:
        batch = original(images, draws)
        longest = self._longest_caption
        return batch if longest is None else dataclasses.replace(batch, captions=[longest] * len(batch.captions))

    def _encode_ahead(self, original: Any, vae: CachedVAE, training: TrainingImages, draws: list[Draw]) -> None:
        """One image that is cropped anew each time keeps the VAE in memory."""
        each_once = {training.name(draw.sample): draw for draw in draws}.values()
        uncached = (draw for draw in each_once if not training.latents_are_kept(draw))
        original(vae, training, [*self._draws, *itertools.islice(uncached, 1)])

    def _prepare(self, original: Any, run: Run, *args: Any, **kwargs: Any) -> None:
        """Start from where a later pass does: with the optimizer's state, and any gradients of earlier batches."""
        original(run, *args, **kwargs)
        self._begin(STEP_STAGE)
        gpu, optimizer, trained = self._gpu, run.state.engine.optimizer, run.state.parameters.values()
        vars(run.progress)["remaining_steps"] = lambda: iter([(self._draws, run.progress.plan.position_after(1))])
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        for group in optimizer.param_groups:
            if type(optimizer) is torch.optim.AdamW and not (args[1:] or "optimizer" in kwargs):
                group["fused"] = True  # as on CUDA
        weights = sum(parameter.nbytes for parameter in trained)
        before = gpu.allocated()
        optimizer.step()
        state = gpu.allocated() - before
        self._parts = StepMemory(before - 2 * weights, weights, state, 0)
        if not self._keeps_gradients:
            optimizer.zero_grad()
        gpu.peak = gpu.allocated()

    def _update(self, original: Any, run: Run) -> None:
        original(run)
        self._begin(SAMPLE_STAGE)
        validator: Any = self._validator
        if validator and validator._generate_samples("validation", self._sample_prompts()):
            self._begin(SAMPLE_STAGE)
        step = self._parts._replace(activations=self._peaks[STEP_STAGE] - self._parts.resting)
        raise SimulationOver(Forecast(self._peaks, step, len(self._draws), run.accelerator.mixed_precision))
