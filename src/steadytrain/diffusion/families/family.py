"""A model family translates between one convention and its model's own. It has no loop and no loss.

The convention: latents are (batch, channels, height, width) and normalised. A flow model's level is sigma in [0, 1],
and it predicts `noise - latents`. A denoising model's level is its timestep. Packing, position ids, time scales and
signs stay inside the family.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from os import PathLike
from typing import Any, ClassVar, Self

import torch
from PIL import Image
from torch import Tensor

from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError, set_by
from steadytrain.core.loop.resolve import fill_in
from steadytrain.core.loop.run import Run
from steadytrain.core.lora.adapters import Adapters, split_commas
from steadytrain.core.models.precision import autocast_to
from steadytrain.core.options.shared import RunOptions
from steadytrain.diffusion.data.batch import ImageBatch
from steadytrain.diffusion.data.buckets import training_sizes
from steadytrain.diffusion.data.crops import Size
from steadytrain.diffusion.data.splits import ImageData
from steadytrain.diffusion.encoders.latents import CachedVAE, LatentSpace
from steadytrain.diffusion.encoders.text import BlockwiseTextEncoder, CachedTextEncoder, Encoded, encode_captions_ahead
from steadytrain.diffusion.generation import Distillation, SampleSettings, generate_with_stock_pipeline, stock_arguments
from steadytrain.diffusion.kohya.export import export_each_checkpoint
from steadytrain.diffusion.kohya.importing import in_diffusers_names
from steadytrain.diffusion.kohya.names import KohyaLayout
from steadytrain.diffusion.options import BaseModelOptions, ImageAdapterOptions, ImageOptions
from steadytrain.diffusion.pretrained.modulation import require_unadapted_modulation
from steadytrain.diffusion.pretrained.opening import open_pipeline, require_input_channels
from steadytrain.diffusion.pretrained.placement import load_frozen, load_trainable
from steadytrain.diffusion.pretrained.single_file import SingleFileLayout
from steadytrain.diffusion.pretrained.widening import widen_input

CLIP_ATTENTION_LAYERS = ("q_proj", "k_proj", "v_proj", "out_proj")


class Family(ABC):
    """A pretrained text-to-image model. Creating one reads only configs."""

    name: ClassVar[str]  # recorded with checkpoints and results
    title: ClassVar[str]
    script: ClassVar[str]  # to which its users are sent
    pipeline_class: ClassVar[str]
    other_pipelines: ClassVar[tuple[str, ...]] = ()  # of other families, whose models its script can train too
    denoiser_role: ClassVar[str]
    denoiser_class: ClassVar[str]  # with that and the roles of the text encoders, this tells the families apart
    text_encoder_roles: ClassVar[tuple[str, ...]]
    optional_roles: ClassVar[tuple[str, ...]] = ()  # those of them that a model may lack
    clip_roles: ClassVar[tuple[str, ...]] = ()  # those of them that can be adapted
    lora_layers: ClassVar[tuple[str, ...]]
    input_layer: ClassVar[str | None] = None  # the convolution that takes the latents; None: it cannot be widened
    unguided_scale: ClassVar[float] = 1  # the guidance at which the pipeline reads no negative prompt
    kohya: ClassVar[KohyaLayout] = KohyaLayout()
    options_class: ClassVar[type[BaseModelOptions]] = BaseModelOptions
    single_file: ClassVar[SingleFileLayout | None] = None  # None: single files are refused

    denoiser: Any = set_by("model.attach(adapters)` or `model.load_denoiser()")

    def __init__(self, runtime: Runtime, options: Any, extra_channels: int = 0) -> None:
        """`extra_channels` widens the denoiser's input, unless the base model already takes that many more."""
        self.runtime, self.options, self.extra_channels = runtime, options, extra_channels
        if extra_channels and not self.input_layer:
            raise InputError(f"The input of {self.title} cannot be widened.")
        self.pipeline = open_pipeline(self, imported_families())
        self.space = self.latent_space()
        require_input_channels(self.pipeline, self.input_channels(), extra_channels)
        self.scheduler = self.noise_scheduler()
        self.adapted_encoders: tuple[str, ...] = ()
        self.distillation = self.find_distillation()
        if self.distillation and isinstance(options, ImageOptions):
            runtime.plan_lines["Distilled"] = self.distillation.describe(getattr(options, "base_lora", None))
            if "validation_inference_steps" not in options.given:
                fill_in(options, {"validation_inference_steps": self.distillation.steps})
        self.sample_arguments = stock_arguments(self, SampleSettings.of_validation(options), "--validation_")
        roles = [role for role in self.pipeline.classes if role.startswith("text_encoder")]
        for role in filter(self.pipeline.has, (self.denoiser_role, "vae", *roles)):
            runtime.weight_files[role] = partial(self.pipeline.weight_files, role)
        runtime.family, runtime.base = self.name, self
        runtime.prediction_type = self.scheduler.config.get("prediction_type", "flow")

    @classmethod
    def from_pretrained(cls, name_or_path: str | PathLike[str], runtime: Runtime | None = None, **options: Any) -> Self:
        """Open a model with no run, to generate with. `options` are fields of `options_class`."""
        chosen = cls.options_class(pretrained_model_name_or_path=str(name_or_path), **options)
        return cls(runtime or Runtime.local(), chosen)

    # What a family must define.

    @abstractmethod
    def noise_scheduler(self) -> Any:
        """Return the forward process to train with."""

    @abstractmethod
    def text_encoders(self) -> list[CachedTextEncoder]:
        """Create the encoders, in the order in which they should work ahead: the largest first."""

    @abstractmethod
    def encode_text(self, captions: Sequence[str]) -> dict[str, Tensor]:
        """Return the conditioning, under the names that the stock pipeline takes."""

    @abstractmethod
    def predict(self, noisy: Tensor, level: Tensor, text: dict[str, Tensor], batch: ImageBatch, **extra: Any) -> Tensor:
        """Call the denoiser, with any further arguments. The result has the shape of `noisy`."""

    # What a family may override. The defaults suit an AutoencoderKL and classifier-free guidance.

    def separate_vae(self) -> str | None:
        return None

    def latent_space(self) -> LatentSpace:
        return LatentSpace(self.pipeline.config("vae"), self.runtime.device)

    def input_channels(self) -> int:
        """Return the `in_channels` of a denoiser that takes the latents and nothing else."""
        return self.space.channels

    @classmethod
    def token_grid(cls, config: Mapping[str, Any]) -> tuple[int, int | None]:
        """Tell from the denoiser's config how many latent cells make a token's side, and how many tokens an image's."""
        return 1, None

    def find_distillation(self) -> Distillation | None:
        """Tell from the configs whether this model was distilled to few steps."""
        return None

    def scheduling(self) -> dict[str, Any]:
        """Return what training changes in the config of the pipeline's scheduler."""
        return {}

    def pipeline_components(self) -> dict[str, Any]:
        """Return what the stock pipeline needs besides the denoiser and the scheduler."""
        return {}

    def unconditional(self, count: int) -> dict[str, Tensor]:
        return self.encode_text([""] * count)

    def generation_arguments(self, captions: Sequence[str]) -> dict[str, Any]:
        """Return the stock pipeline's arguments. It keeps its latents in the precision of the embeddings."""
        negative = {f"negative_{name}": value for name, value in self.unconditional(len(captions)).items()}
        return {name: value.float() for name, value in (self.encode_text(captions) | negative).items()}

    def guidance_argument(self, has_negative_prompt: bool) -> str | None:
        """Name the stock pipeline's argument for the strength of guidance. None: the model takes none."""
        return "guidance_scale"

    def generated_latents(self, output: Tensor, arguments: Mapping[str, Any]) -> Tensor:
        """Bring what the stock pipeline gave for these arguments into the convention."""
        return output

    def fit_into_fp16(self, denoiser: Any) -> None:  # noqa: B027
        """Change a denoiser whose activations exceed fp16's range so that they do not, and its output is the same."""

    def unused_layers(self) -> dict[str, list[str]]:
        """Name, by role, the modules that cannot reach the loss."""
        return {}

    def adapted_blocks(self) -> list[str]:
        """Name the only modules of the denoiser to adapt, or none for all."""
        return []

    def review_adapters(self, run: Run, adapters: Adapters) -> None:  # noqa: B027
        """Refuse or repair the adapter that the run continues from."""

    # What all families share.

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.pipeline.config(self.denoiser_role)

    @cached_property
    def encoders(self) -> dict[str, CachedTextEncoder]:
        return {encoder.role: encoder for encoder in self.text_encoders()}

    @cached_property
    def vae(self) -> CachedVAE:
        return CachedVAE(self.runtime, self.pipeline, self.space)

    def text_encoder(self, role: str, read: Callable[[Any, Tensor], Encoded]) -> CachedTextEncoder:
        return CachedTextEncoder(self.runtime, self.pipeline, role, read)

    def t5_encoder(self, role: str, length: int) -> CachedTextEncoder:
        return BlockwiseTextEncoder(self.runtime, self.pipeline, role, length)

    def training_sizes(self, options: ImageOptions) -> list[Size]:
        patch, most_tokens = self.token_grid(self.config)
        return training_sizes(options, self.space.downscale * patch, most_tokens)

    def use_denoiser_class(self, kind: type) -> None:
        """Load the denoiser as this subclass of the base model's. Whatever layers it adds are trained."""
        if self.denoiser_class not in [parent.__name__ for parent in kind.__mro__]:
            raise InputError(f"`use_denoiser_class`: {kind.__name__} is no subclass of {self.denoiser_class}.")
        if "denoiser" in vars(self):
            raise InputError("`use_denoiser_class` comes too late: call it before the denoiser is loaded.")
        if getattr(self.options, "quantize_base", None):
            raise InputError(f"--quantize_base would freeze layers that {kind.__name__} adds. Drop the flag.")
        self.pipeline.own_class = kind

    def create_adapters(self, run: Run, train_text_encoder: bool = False) -> Adapters:
        """Check the adapter options, and any adapter that the run continues from, before a model loads."""
        self.adapted_encoders = self.clip_roles if train_text_encoder else ()
        if train_text_encoder and not self.clip_roles:
            raise InputError(f"{self.title} has no text encoder that can be adapted.")
        if isinstance(self.options, ImageAdapterOptions) and self.options.export_kohya:
            export_each_checkpoint(run, self)
        adapters = Adapters(self.options, run.seed, run.resumed, partial(in_diffusers_names, self))
        self.review_adapters(run, adapters)
        adapters.require_roles([self.denoiser_role, *self.adapted_encoders], self.clip_roles)
        self.adapted_blocks()
        adapters.check_fit(self.denoiser_role, self.pipeline.on_meta, split_commas(adapters.options.lora_layers))
        if getattr(self.options, "offload_modulation", False):
            require_unadapted_modulation(self.pipeline.on_meta(self.denoiser_role), self.denoiser_role, adapters)
        for role in self.adapted_encoders:
            adapters.check_fit(role, self.pipeline.on_meta)
        return adapters

    def precompute(self, run: Run, data: ImageData) -> None:
        """Let the frozen encoders fill the cache and leave memory, one after the other, before the denoiser loads."""
        if frozen := [encoder for role, encoder in self.encoders.items() if role not in self.adapted_encoders]:
            encode_captions_ahead(frozen, data.captions_ahead(run))
        self.vae.precompute(data, run.upcoming_draws(), run.progress.epochs)

    def load_denoiser(self, trainable: bool = False, quantize: Any = None, revision: str | None = None) -> Any:
        """Load the denoiser: frozen in the run's precision, or in float32 with every weight trainable."""
        if trainable:
            self.denoiser = load_trainable(self.runtime, self.pipeline, self.denoiser_role, revision)
        else:
            self.denoiser = load_frozen(self.runtime, self.pipeline, self.denoiser_role, quantize)
        if self.runtime.dtype == torch.float16:
            self.fit_into_fp16(self.denoiser)
        if self.input_layer and self.extra_channels:
            widen_input(self.denoiser, self.input_layer, self.input_channels() + self.extra_channels)
        if self._recomputes:
            self.denoiser.enable_gradient_checkpointing()
        return self.denoiser

    def attach(self, adapters: Adapters) -> None:
        """Load the denoiser and adapt it, and the text encoders too if `create_adapters` was told so."""
        unused, role = self.unused_layers(), self.denoiser_role
        denoiser = self.load_denoiser(quantize=adapters.options.quantization)
        chosen = split_commas(adapters.options.lora_layers)
        adapters.attach(role, denoiser, self.lora_layers, chosen, unused.get(role, ()), self.adapted_blocks())
        for role in self.adapted_encoders:
            encoder = self.encoders[role].for_training(self._recomputes)
            adapters.attach(role, encoder, CLIP_ATTENTION_LAYERS, unused=unused.get(role, ()))

    def encode_images(self, batch: ImageBatch) -> Tensor:
        """Return a sample of each row's latents."""
        return self.vae.encode(batch)

    def encode_pixels(self, pixels: Tensor, sample: bool = True) -> Tensor:
        """Turn any images, in [-1, 1] or in uint8, into latents. Gradients pass."""
        return self.vae.encode_pixels(pixels, sample)

    def decode_latents(self, latents: Tensor) -> Tensor:
        """Turn latents into images near [-1, 1]. Gradients pass."""
        return self.vae.decode_latents(latents)

    def generate(self, prompt: str, seeds: Sequence[int], steps: int, **arguments: Any) -> list[Image.Image]:
        """Generate one image a seed. `arguments` go to the stock pipeline, and win over the validation flags."""
        denoiser = vars(self).get("denoiser") or self.load_denoiser()
        with autocast_to(self.runtime.dtype, self.runtime.device):
            return self.generate_with(denoiser, prompt, seeds, steps, **self.sample_arguments | arguments)

    def generate_with(
        self, denoiser: Any, prompt: str, seeds: Sequence[int], steps: int, **arguments: Any
    ) -> list[Image.Image]:
        return generate_with_stock_pipeline(self, denoiser, prompt, seeds, steps, **arguments)

    @classmethod
    def script_for(cls, classes: Mapping[str, str]) -> str:
        return cls.script

    @classmethod
    def fits(cls, classes: Mapping[str, str]) -> bool:
        """Tell whether a pipeline with these classes, by role, has the parts of this family."""
        encoders = {role for role in classes if role.startswith("text_encoder")} | set(cls.optional_roles)
        return classes.get(cls.denoiser_role) == cls.denoiser_class and encoders == set(cls.text_encoder_roles)

    @property
    def _recomputes(self) -> bool:
        return isinstance(self.options, RunOptions) and self.options.gradient_checkpointing


def imported_families(parent: type[Family] = Family) -> list[type[Family]]:
    """List the families that this program has imported. A variant without a name of its own is none."""
    descendants = (found for child in parent.__subclasses__() for found in (child, *imported_families(child)))
    return [family for family in descendants if "name" in vars(family)]
