"""Put a pipeline's components on the device for their part in the run, and take them off again."""

from typing import Any

import torch
from diffusers.training_utils import free_memory

from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.models.cpu_kernels import use_cpu_kernels
from steadytrain.core.models.divisors import skip_divisions_by_one
from steadytrain.core.models.fp8_products import multiply_in_fp8
from steadytrain.core.models.half_norms import keep_norms_in_half
from steadytrain.core.models.quantize import quantize_blocks
from steadytrain.core.options.quantization import Quantization
from steadytrain.diffusion.pretrained.modulation import keep_modulation_on_host, modulation_layers
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline


class LazyModel:
    """A frozen component that is loaded when it is needed, and leaves memory when its work is done."""

    def __init__(
        self, runtime: Runtime, pipeline: PretrainedPipeline, role: str, dtype: torch.dtype, wrapper: Any = None
    ) -> None:
        self._wrapper = wrapper
        self._runtime, self._pipeline, self._role, self._dtype = runtime, pipeline, role, dtype

    def get(self) -> Any:
        loaded = self._runtime.loaded
        if self._role not in loaded:
            model = self._pipeline.load(self._role, self._dtype)
            loaded[self._role] = (self._wrapper(model) if self._wrapper else model).to(self._runtime.device)
            skip_divisions_by_one(loaded[self._role])
            if self._runtime.cpu_kernels:
                use_cpu_kernels(loaded[self._role])
        return loaded[self._role]

    def release(self) -> None:
        if self._runtime.loaded.pop(self._role, None) is not None:
            free_memory()


def load_quantized(
    pipeline: PretrainedPipeline, role: str, dtype: torch.dtype, kind: str | Quantization | None, device: torch.device
) -> Any:
    """Load a frozen component. Each layer goes quantized to `device` as soon as it is read; the rest is on the CPU."""
    offloads = role == pipeline.denoiser and getattr(pipeline.options, "offload_modulation", False)

    def quantize(model: Any, read: Any = None) -> None:
        settings = Quantization(kind) if isinstance(kind, str) else kind
        if settings:
            on_host = modulation_layers(model) if offloads else ()
            quantize_blocks(model, settings._replace(skipped=(*settings.skipped, *on_host)), device, read)

    model = pipeline.load(role, dtype, shrink=quantize) if kind else pipeline.load(role, dtype)
    quantize(model)  # for files that could only be read whole, such as pickles
    if offloads:
        keep_modulation_on_host(model)
    return model


def load_frozen(
    runtime: Runtime, pipeline: PretrainedPipeline, role: str, quantize: str | Quantization | None = None
) -> Any:
    """Return a component in the run's precision and on its device."""
    model = load_quantized(pipeline, role, runtime.dtype, quantize, runtime.device)
    skip_divisions_by_one(model)
    keep_norms_in_half(model, runtime.dtype)
    if role == pipeline.denoiser and getattr(pipeline.options, "do_fp8_training", False):
        multiply_in_fp8(model, skipped=modulation_layers(model))  # on one row, the casts would cost more
    runtime.place(model)
    if runtime.device.type == "cuda" and runtime.dtype != torch.float32:
        model.to(memory_format=torch.channels_last)  # the layout in which tensor cores convolve
    return model


def load_trainable(runtime: Runtime, pipeline: PretrainedPipeline, role: str, revision: str | None = None) -> Any:
    """Return a component in float32 and on the run's device, with every weight trainable."""
    model = pipeline.load(role, torch.float32, revision)
    skip_divisions_by_one(model)
    model._loaded_frozen = False
    return runtime.place(model).requires_grad_(True)
