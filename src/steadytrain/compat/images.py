"""The parts from which 0.1's image scripts were built, and which `Family` has replaced."""

import contextlib
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from transformers import T5Config, T5EncoderModel

from steadytrain.core.cli.run_options import RunOptions
from steadytrain.core.console import say
from steadytrain.core.engine.optimizer import create_optimizer
from steadytrain.core.errors import InputError
from steadytrain.core.loop.losses import LossFunction
from steadytrain.core.loop.run import Run
from steadytrain.core.lora.adapters import Adapters
from steadytrain.core.randomness import derive_seed, seeded_generator
from steadytrain.core.stages import stage
from steadytrain.diffusion.data.crops import Size, View, crop_corner
from steadytrain.diffusion.data.sources import ImageSet
from steadytrain.diffusion.data.splits import ImageData, split_image_data, training_sizes
from steadytrain.diffusion.dreambooth import DreamBoothOptions, open_class_images
from steadytrain.diffusion.encoders.blockwise import EncoderByBlocks
from steadytrain.diffusion.encoders.latents import CachedVAE, LatentSpace
from steadytrain.diffusion.encoders.text import (
    BlockwiseTextEncoder,
    CachedTextEncoder,
    Encoded,
    encode_captions_ahead,
    final_states,
    penultimate_states,
    penultimate_states_and_pooled,
)
from steadytrain.diffusion.export.kohya import export_adapter
from steadytrain.diffusion.export.pipeline import PipelineWeights
from steadytrain.diffusion.families.family import Family, require_input_channels
from steadytrain.diffusion.families.sample_settings import SampleSettings
from steadytrain.diffusion.families.sd import SD
from steadytrain.diffusion.families.sd3 import SD3, SD3Options, join_sd3_text, numbered_blocks
from steadytrain.diffusion.families.sdxl import SDXL
from steadytrain.diffusion.generation.class_images import ClassImages
from steadytrain.diffusion.generation.validation import Validator
from steadytrain.diffusion.options import DenoisingModelOptions, ImageOptions
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline, import_pipeline_class
from steadytrain.diffusion.pretrained.placement import LazyModel, load_frozen, load_trainable

RELEASED_FAMILIES: dict[str, type[Family]] = {family.pipeline_class: family for family in (SD3, SDXL, SD)}
MODEL_FAMILIES = {
    family.pipeline_class: (role, family.title, family.script)
    for family, role in zip(RELEASED_FAMILIES.values(), ("transformer", "text_encoder_2", "unet"), strict=True)
}


class BaseModel(PretrainedPipeline):
    options: Any
    denoiser = "unet"

    def __init__(self, options: ImageOptions, pipeline_name: str, separate_vae: str | None = None) -> None:
        for name in ("clip_skip", "max_token_length", "zero_terminal_snr"):
            # A script that declares one of these itself also gives it a meaning.
            is_ours = options.__dataclass_fields__.get(name) is DenoisingModelOptions.__dataclass_fields__[name]
            if is_ours and options.changed(name):
                raise InputError(f"--{name} does not reach a script of release 0.1. Use today's script.")
        self.family = family = RELEASED_FAMILIES[pipeline_name]
        super().__init__(options, family.locate(options), family.denoiser_role, separate_vae)
        family.require_own(self)
        space = LatentSpace(self.config("vae"), torch.device("cpu"))
        require_input_channels(self, space.channels)
        self._downscale = space.downscale

    @property
    def pipeline_class(self) -> Any:
        return import_pipeline_class(self.family.pipeline_class)

    @property
    def downscale(self) -> int:
        return self._downscale

    outline = PretrainedPipeline.on_meta


def unpack_single_file(
    path: Path, pipeline_class: type, *, config: str | None, cache_root: Path, token: str | None
) -> Path:
    return RELEASED_FAMILIES[pipeline_class.__name__].unpack(path, config, cache_root, token)


def arrange_image_data(
    images: ImageSet, base: BaseModel, repeats: int = 1, default_caption: str | None = None
) -> ImageData:
    patch, most_tokens = base.family.token_grid(base.config(base.denoiser))
    sizes = training_sizes(base.options, base.downscale * patch, most_tokens)
    return split_image_data(images, base.options, sizes, repeats, default_caption)


def choose_view_with_dice(original: Size, target: Size, dice: random.Random | None, flipped: bool) -> View:
    return View(original, target, *crop_corner(original, target, dice), flipped)


def load_frozen_denoiser(run: Run, base: BaseModel, role: str, quantize: str | None = None) -> Any:
    return _joining_the_run(load_frozen(run.runtime, base, role, quantize), run, base)


def load_trainable_denoiser(run: Run, base: BaseModel, role: str, revision: str | None = None) -> Any:
    return _joining_the_run(load_trainable(run.runtime, base, role, revision), run, base)


def _joining_the_run(denoiser: Any, run: Run, base: BaseModel) -> Any:
    run.runtime.family = base.family.name
    if run.options.gradient_checkpointing:
        denoiser.enable_gradient_checkpointing()
    return denoiser


class OnDemand(LazyModel):
    def __init__(self, run: Run, base: BaseModel, role: str, dtype: torch.dtype) -> None:
        super().__init__(run.runtime, base, role, dtype)


class LatentCodec(CachedVAE):
    def __init__(self, run: Run, base: BaseModel) -> None:
        super().__init__(run.runtime, base, LatentSpace(base.config("vae"), run.device))
        self._run = run

    def serve(self, data: ImageData) -> None:
        self.precompute(data, self._run.upcoming_draws(), self._run.progress.epochs)


class TextEncoder(CachedTextEncoder):
    def __init__(
        self,
        run: Run,
        base: BaseModel,
        role: str,
        read: Callable[[Any, torch.Tensor], Encoded],
        length: int | None = None,
    ) -> None:
        super().__init__(run.runtime, base, role, read, length)
        self._run = run

    def for_training(self, gradient_checkpointing: bool = False) -> Any:
        return super().for_training(gradient_checkpointing or self._run.options.gradient_checkpointing)


class T5ByBlocks(EncoderByBlocks):
    def __init__(self, config: dict[str, Any], files: Sequence[Path], dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(lambda: T5EncoderModel(T5Config.from_dict(config)), files, dtype, device)

    def __call__(self, tokens: torch.Tensor) -> list[torch.Tensor]:
        return [states for (states,) in self.encode(final_states, tokens.split(1))]


class T5TextEncoder(BlockwiseTextEncoder):
    def __init__(self, run: Run, base: BaseModel, role: str, length: int) -> None:
        super().__init__(run.runtime, base, role, length)


class Conditioning(NamedTuple):
    """A vector for each token and, in SDXL and SD3, one for the whole prompt."""

    tokens: torch.Tensor
    pooled: torch.Tensor | None = None


class Prompts(ABC):
    encoders: list[Any]

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> Conditioning: ...

    def encode_ahead(self, texts: Sequence[str] | None) -> None:
        """Let the frozen encoders do all their work, one after the other, before the denoiser takes up memory."""
        encode_captions_ahead(self.encoders, texts)

    def unconditional(self, count: int) -> Conditioning:
        return self.encode([""] * count)

    def pipeline_arguments(self, texts: Sequence[str]) -> dict[str, torch.Tensor]:
        """Spell out both halves of classifier-free guidance for a pipeline that has no text encoders."""
        arguments = {}
        for prefix, (tokens, pooled) in (("", self.encode(texts)), ("negative_", self.unconditional(len(texts)))):
            # A pipeline keeps its latents in the precision of these.
            arguments[f"{prefix}prompt_embeds"] = tokens.float()
            if pooled is not None:
                arguments[f"{prefix}pooled_prompt_embeds"] = pooled.float()
        return arguments


class SDPrompts(Prompts):
    def __init__(self, run: Run, base: BaseModel) -> None:
        self.encoders = [TextEncoder(run, base, "text_encoder", final_states)]

    def encode(self, texts: Sequence[str]) -> Conditioning:
        return Conditioning(*self.encoders[0](texts))


class SDXLPrompts(Prompts):
    """Two CLIPs side by side, of which the second gives the pooled vector."""

    def __init__(self, run: Run, base: BaseModel) -> None:
        self.encoders = [
            TextEncoder(run, base, "text_encoder", penultimate_states),
            TextEncoder(run, base, "text_encoder_2", penultimate_states_and_pooled),
        ]
        self._zeros_for_no_prompt = base.index.get("force_zeros_for_empty_prompt", True)

    def encode(self, texts: Sequence[str]) -> Conditioning:
        (first,), (second, pooled) = (encoder(texts) for encoder in self.encoders)
        return Conditioning(torch.cat([first, second], dim=-1), pooled)

    def unconditional(self, count: int) -> Conditioning:
        """SDXL was trained with zeros in place of a missing prompt."""
        empty = super().unconditional(count)
        zeros = (torch.zeros_like(part) for part in empty if part is not None)
        return Conditioning(*zeros) if self._zeros_for_no_prompt else empty


class SD3Prompts(Prompts):
    """Two CLIPs side by side, widened with zeros to T5's width, and then T5's tokens."""

    def __init__(self, run: Run, base: BaseModel, t5_length: int) -> None:
        self._t5_shape = (t5_length, base.config("transformer")["joint_attention_dim"])
        roles = ("text_encoder", "text_encoder_2")
        self.clips = [TextEncoder(run, base, role, penultimate_states_and_pooled) for role in roles]
        self._t5 = None
        if base.has("text_encoder_3"):
            self._t5 = T5TextEncoder(run, base, "text_encoder_3", t5_length)
        else:
            say("The model has no T5 encoder, so zeros take its place, as they do in the pipeline.")
        self.encoders = [self._t5, *self.clips] if self._t5 else list(self.clips)

    def encode(self, texts: Sequence[str]) -> Conditioning:
        clips = [clip(texts) for clip in self.clips]
        return Conditioning(*join_sd3_text(clips, self._t5(texts)[0] if self._t5 else None, self._t5_shape))


class Painter:
    def __init__(self, base: BaseModel, denoiser: Any, prompts: Prompts, codec: LatentCodec, **scheduling: Any) -> None:
        self._base, self._denoiser, self._prompts, self._codec = base, denoiser, prompts, codec
        self._scheduling = scheduling

    @stage("generating images")
    def paint(self, prompt: str, seeds: Sequence[int], steps: int) -> list[Image.Image]:
        output = self._pipeline()(
            **self._prompts.pipeline_arguments([prompt] * len(seeds)),
            generator=[seeded_generator(seed) for seed in seeds],
            num_inference_steps=steps,
            output_type="latent",
        )
        return self._codec.decode(output.images)

    def _pipeline(self) -> Any:
        base = self._base
        return base.assemble(base.family.pipeline_class, self._denoiser, base.downscale, **self._scheduling)


class PainterValidator(Validator):
    def __init__(
        self,
        run: Run,
        data: ImageData,
        loss_of: LossFunction,
        painter: Painter,
        shown_weights: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        super().__init__(run, data, loss_of, self, shown_weights)
        self._painter = painter
        for name, value in SampleSettings.of_validation(run.options)._asdict().items():
            if value is not None:
                raise InputError(f"--validation_{name} needs a script of release 0.2 or later. Drop it, or use one.")

    def generate(self, prompt: str, seeds: Sequence[int], steps: int) -> list[Image.Image]:
        return self._painter.paint(prompt, seeds, steps)

    def _seed(self, number: int) -> int:
        return derive_seed(self._run.seed, "sample", number)  # a painter mixes it once more


class PaintedClassImages(ClassImages):
    def generate_missing(
        self, run: Run, base: BaseModel, prompts: Prompts, dtype: torch.dtype, batch_size: int
    ) -> bool:
        def load() -> Callable[..., list[Image.Image]]:
            prompts.encode_ahead([self._prompt, ""])
            return Painter(base, base.load(base.denoiser, dtype).to(run.device), prompts, LatentCodec(run, base)).paint

        return self.fill(run, load, dtype, batch_size)

    def _seed(self, number: int) -> int:
        return derive_seed(self._prompt, number)


class UNetWeights(PipelineWeights):
    def __init__(self, base: BaseModel, unet: Any, prediction_type: str) -> None:
        super().__init__(base, unet, prediction_type=prediction_type)

    start_average = PipelineWeights.start_ema
    averaged = PipelineWeights.ema_weights


def export_kohya(adapter: Path, destination: Path) -> None:
    export_adapter(adapter, destination, list(RELEASED_FAMILIES.values()))


IMAGE_STREAM_LAYERS = SD3.lora_layers[:4]
TEXT_STREAM_LAYERS = SD3.lora_layers[4:]


def chosen_blocks(options: SD3Options, depth: int) -> list[str]:
    return numbered_blocks(options.lora_blocks, depth)


def add_class_images(run: Run, options: DreamBoothOptions, base: BaseModel) -> ImageSet | None:
    return open_class_images(run, SD3(run.runtime, options))


def create_optimizer_for_adapters(adapters: Adapters, options: RunOptions) -> torch.optim.Optimizer:
    return create_optimizer(adapters, options)
