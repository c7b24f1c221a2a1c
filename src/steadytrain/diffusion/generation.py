"""Draw with a family's stock pipeline, and tell it what the user has chosen of a sample."""

import contextlib
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from PIL import Image
from torch import Tensor

from steadytrain.core.errors import InputError
from steadytrain.core.stages import stage
from steadytrain.diffusion.options import ImageOptions
from steadytrain.diffusion.pretrained.pipeline import import_pipeline_class
from steadytrain.diffusion.pretrained.widening import with_extra_input

SAMPLE_SIDE_MULTIPLE = 8  # the UNet pipelines insist on it, whatever their VAE


class Distillation(NamedTuple):
    """How a model that was distilled to few steps is meant to be sampled."""

    steps: int
    arguments: Mapping[str, Any]  # of the stock pipeline, which turn guidance off

    def describe(self, base_lora: str | None) -> str:
        if base_lora:
            return f"to {self.steps} steps. It trains under --base_lora {base_lora}, and is sampled without that."
        return (
            f"to {self.steps} steps without guidance. Training wears that away, and such samples then turn blurry. "
            "Give --base_lora an adapter that undoes the distillation meanwhile, or train the undistilled model."
        )


class SampleSettings(NamedTuple):
    """None leaves a setting to the model. The flags are these names behind a prefix."""

    negative_prompt: str | None = None
    guidance_scale: float | None = None
    width: int | None = None
    height: int | None = None

    @classmethod
    def of_validation(cls, options: Any) -> Self:
        if not isinstance(options, ImageOptions):
            return cls()
        return cls(*(getattr(options, f"validation_{name}") for name in cls._fields))

    @property
    def size(self) -> tuple[int, int] | None:
        """One side alone gives a square."""
        side = self.width or self.height
        return (self.width or side, self.height or side) if side else None


@stage("generating images")
@torch.no_grad()
def generate_with_stock_pipeline(
    model: Any,
    denoiser: Any,
    prompt: str,
    seeds: Sequence[int],
    steps: int,
    pipeline_class: str | None = None,
    components: Mapping[str, Any] | None = None,
    extra_input: Tensor | None = None,
    **arguments: Any,
) -> list[Image.Image]:
    """Run a stock pipeline's denoising loop between our own text encoding and VAE decoding.

    `components` are the further models of another `pipeline_class`. `extra_input` fills a widened input.
    """
    kind, downscale = pipeline_class or model.pipeline_class, model.space.downscale
    parts = model.pipeline_components() | dict(components or {})
    pipeline = model.pipeline.assemble(kind, denoiser, downscale, parts, **model.scheduling())
    if model.extra_channels and extra_input is None:
        raise InputError("A widened model generates only with `extra_input`, the content of its further channels.")
    if extra_input is not None:
        height, width = (cells * downscale for cells in extra_input.shape[2:])
        arguments = {"height": height, "width": width} | arguments
    if (negative := arguments.pop("negative_prompt", None)) is not None:
        encoded = model.generation_arguments([negative] * len(seeds)).items()
        arguments |= {f"negative_{key}": item for key, item in encoded if key.startswith(("prompt", "pooled"))}
    arguments = model.generation_arguments([prompt] * len(seeds)) | distilled_arguments(model) | arguments
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]  # as a user of the stock pipeline would
    with contextlib.nullcontext() if extra_input is None else with_extra_input(denoiser, extra_input):
        output = pipeline(**arguments, generator=generators, num_inference_steps=steps, output_type="latent")
    return model.vae.decode(model.generated_latents(output.images, arguments))


def stock_arguments(model: Any, settings: SampleSettings, prefix: str) -> dict[str, Any]:
    """Return a family's arguments for `generate`. What its pipeline would pass over or change is refused."""
    return _guidance_arguments(model, settings, prefix) | _size_arguments(model, settings, prefix)


def distilled_arguments(model: Any) -> dict[str, Any]:
    return dict(model.distillation.arguments) if model.distillation else {}


def _guidance_arguments(model: Any, settings: SampleSettings, prefix: str) -> dict[str, Any]:
    negative, scale = settings.negative_prompt, settings.guidance_scale
    if negative is None and scale is None:
        return {}
    if (name := model.guidance_argument(negative is not None)) is None:
        flag = prefix + ("guidance_scale" if negative is None else "negative_prompt")
        raise InputError(f"{flag}: this model is distilled to draw without guidance. Drop the flag.")
    if scale is None:
        scale = inspect.signature(import_pipeline_class(model.pipeline_class).__call__).parameters[name].default
        scale = distilled_arguments(model).get(name, scale)
    if negative is None:
        return {name: scale}
    if scale <= model.unguided_scale:
        raise InputError(
            f"{prefix}negative_prompt acts on {model.title} only with {prefix}guidance_scale above "
            f"{model.unguided_scale}. Give one."
        )
    return {name: scale, "negative_prompt": negative}


def _size_arguments(model: Any, settings: SampleSettings, prefix: str) -> dict[str, int]:
    patch, most_tokens = model.token_grid(model.config)
    token = model.space.downscale * patch
    multiple = math.lcm(token, SAMPLE_SIDE_MULTIPLE)
    for name, side in (("width", settings.width), ("height", settings.height)):
        if side and side % multiple:
            raise InputError(f"{prefix}{name} must be a multiple of {multiple} for this model, not {side}.")
        if side and most_tokens and side > most_tokens * token:
            raise InputError(f"{prefix}{name} must be at most {most_tokens * token} for this model, not {side}.")
    return dict(zip(("width", "height"), settings.size, strict=True)) if settings.size else {}
