"""What the flow transformers after SD3 share: tokens of 2 x 2 latent cells, and a shift that may follow the size."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import diffusers
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from PIL import Image
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError
from steadytrain.core.options.fields import option
from steadytrain.diffusion.data.batch import ImageBatch
from steadytrain.diffusion.data.pairs import whole_view
from steadytrain.diffusion.families.family import Family
from steadytrain.diffusion.kohya.flow_models import FLOW_LAYOUT
from steadytrain.diffusion.options import BaseModelOptions

PATCH_SIDE = 2
NATIVE_CELLS_A_SIDE = 128


@dataclass(kw_only=True)
class FlowModelOptions(BaseModelOptions):
    """The base model."""

    max_sequence_length: int = option(512, "Tokens of a prompt that the model reads.", at_least=1, at_most=1024)
    guidance_scale: float = option(
        1.0, "The guidance that a model with such an input is told while it trains.", formerly=3.5
    )
    timestep_shift: str | None = option(
        None, "Favour high noise by this factor, or with 'auto' by the model's own at that size. Else as the scheduler."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            is_valid = self.timestep_shift in (None, "auto") or 0 < float(self.timestep_shift or "") < math.inf
        except ValueError:
            is_valid = False
        if not is_valid:
            raise InputError(f"--timestep_shift takes a number above 0, or auto, not {self.timestep_shift!r}.")


class FlowFamily(Family):
    denoiser_role = "transformer"
    kohya = FLOW_LAYOUT
    options_class: ClassVar[type[FlowModelOptions]] = FlowModelOptions
    oldest_diffusers: ClassVar[tuple[int, int]] = (0, 35)
    source_mark: ClassVar[int | None] = None  # the first position id of an image to edit; None: the model takes none

    def __init__(self, runtime: Runtime, options: Any, extra_channels: int = 0) -> None:
        super().__init__(runtime, options, extra_channels)
        if tuple(map(int, diffusers.__version__.split(".")[:2])) < self.oldest_diffusers:
            needed = ".".join(map(str, self.oldest_diffusers))
            raise InputError(f"{self.title} needs diffusers {needed} or later: run `pip install --upgrade diffusers`.")
        if not self.has_guidance_input():
            options.note_unused("as this model has no guidance input", "guidance_scale")

    def has_guidance_input(self) -> bool:
        return False

    def noise_scheduler(self) -> Any:
        return FlowMatchEulerDiscreteScheduler.from_config(self.pipeline.config("scheduler"))

    def input_channels(self) -> int:
        return PATCH_SIDE**2 * self.space.channels

    @classmethod
    def token_grid(cls, config: Mapping[str, Any]) -> tuple[int, int | None]:
        return PATCH_SIDE, None

    def timestep_shift(self, batch: ImageBatch) -> float | None:
        """Return what `--timestep_shift` asks for at this batch's size. None leaves the scheduler's table as it is."""
        if (asked := self.options.timestep_shift) != "auto":
            return None if asked is None else float(asked)
        settings = self.scheduler.config
        if not settings.use_dynamic_shifting:
            return float(settings.shift)
        mu = self.auto_mu(math.prod(batch.views[0].target) // (PATCH_SIDE * self.space.downscale) ** 2)
        return math.exp(mu) if settings.time_shift_type == "exponential" else mu

    def auto_mu(self, tokens: int) -> float:
        settings = self.scheduler.config
        place = (tokens - settings.base_image_seq_len) / (settings.max_image_seq_len - settings.base_image_seq_len)
        return float(settings.base_shift + place * (settings.max_shift - settings.base_shift))

    def encode_sources(self, batch: ImageBatch) -> Tensor | None:
        """Return the latents of the images that the batch's are edits of, if it has such."""
        return self.encode_images(batch.sources) if batch.sources else None

    def append_sources(self, tokens: Tensor, ids: Tensor, sources: Tensor | None) -> tuple[Tensor, Tensor]:
        """Let the tokens and position ids of these latents follow those of the noisy ones."""
        if sources is None:
            return tokens, ids
        if self.source_mark is None:
            raise InputError(f"{self.title} takes no image to edit.")
        own = position_ids(ids.device, 1, *token_counts(sources), *[1] * (ids.shape[-1] - 3)).to(ids.dtype)
        own[:, 0] = self.source_mark
        return (
            torch.cat([tokens, pack_tokens(sources).to(tokens.dtype).expand(len(tokens), -1, -1)], dim=1),
            torch.cat([ids, own.expand(*ids.shape[:-2], -1, -1)], dim=-2),
        )

    def fit_source(self, image: Image.Image, interpolation: str = "bilinear") -> Image.Image:
        """Resize an image to edit to about the area of the run's samples, uncropped."""
        view = whole_view(image.size, math.prod(self.sample_size().values()), PATCH_SIDE * self.space.downscale)
        return view.render(image, interpolation)

    def generate(
        self, prompt: str, seeds: Sequence[int], steps: int, source: Image.Image | None = None, **arguments: Any
    ) -> list[Image.Image]:
        """`source` is an image to edit, as `fit_source` gives it. The result has its size, unless told another."""
        if source is None:
            return super().generate(prompt, seeds, steps, **arguments)
        latents = self.vae.encode_picture(source)

        def append(_: Any, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
            """Given the image itself, a stock pipeline would resize it, and need a VAE of its own."""
            tokens, ids = self.append_sources(named["hidden_states"], named["img_ids"], latents)
            return inputs, named | {"hidden_states": tokens, "img_ids": ids}

        arguments = {"width": source.width, "height": source.height} | self.sample_arguments | arguments
        with (vars(self).get("denoiser") or self.load_denoiser()).register_forward_pre_hook(append, with_kwargs=True):
            return super().generate(prompt, seeds, steps, **arguments)

    def generation_arguments(self, captions: Sequence[str]) -> dict[str, Any]:
        return super().generation_arguments(captions) | self.sample_size()

    def sample_size(self) -> dict[str, int]:
        """A run samples at its own resolution, and so needs no more memory for that than for a step."""
        cells = self.options.resolution // self.space.downscale or NATIVE_CELLS_A_SIDE
        return dict.fromkeys(("height", "width"), cells // PATCH_SIDE * PATCH_SIDE * self.space.downscale)

    def generated_latents(self, output: Tensor, arguments: Mapping[str, Any]) -> Tensor:
        return output if output.dim() == 4 else unpack_tokens(output, arguments["height"] // self.space.downscale)


def pack_tokens(latents: Tensor) -> Tensor:
    """Tokens run row by row, and each lists channel, then patch row, then patch column."""
    return pixel_unshuffle(latents, PATCH_SIDE).flatten(2).transpose(1, 2)


def unpack_tokens(tokens: Tensor, height: int) -> Tensor:
    return pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (height // PATCH_SIDE, -1)), PATCH_SIDE)


def token_counts(latents: Tensor) -> tuple[int, int]:
    return latents.shape[2] // PATCH_SIDE, latents.shape[3] // PATCH_SIDE


def position_ids(device: torch.device, *counts: int) -> Tensor:
    """List the places of a grid with so many along each axis."""
    return torch.cartesian_prod(*(torch.arange(count, dtype=torch.float32, device=device) for count in counts))
