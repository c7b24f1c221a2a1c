"""FLUX.2 klein: a flow transformer that reads three layers of Qwen3, on latents with a batch norm's statistics."""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from steadytrain.core.console import say
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError
from steadytrain.core.options.fields import option
from steadytrain.diffusion.data.batch import ImageBatch
from steadytrain.diffusion.encoders.chat import ChatTextEncoder
from steadytrain.diffusion.encoders.latents import LatentSpace
from steadytrain.diffusion.encoders.text import CachedTextEncoder
from steadytrain.diffusion.families.flow import (
    PATCH_SIDE,
    FlowFamily,
    FlowModelOptions,
    pack_tokens,
    position_ids,
    token_counts,
    unpack_tokens,
)
from steadytrain.diffusion.generation import Distillation
from steadytrain.diffusion.kohya.flow_models import KLEIN_LAYOUT
from steadytrain.diffusion.pretrained.pipeline import import_pipeline_class
from steadytrain.diffusion.pretrained.single_file import SingleFileLayout

KLEIN_TEXT_LAYERS = (9, 18, 27)  # those that sampling reads; 0 is the embedding
KLEIN_SAMPLING_STEPS = 50


@dataclass(kw_only=True)
class Flux2KleinOptions(FlowModelOptions):
    """The base model."""

    text_encoder_out_layers: list[int] | None = option(
        None, "The text encoder's layers to read; else 9 18 27, as sampling does.", at_least=0, formerly=[10, 20, 30]
    )
    auto_shift: str = option(
        "training",
        "What --timestep_shift auto follows: the shift that klein was trained with, or the higher one of sampling.",
        choices=("training", "sampling"),
        formerly="sampling",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.text_encoder_out_layers = self.text_encoder_out_layers or list(KLEIN_TEXT_LAYERS)
        if self.timestep_shift != "auto":
            self.note_unused("without --timestep_shift auto", "auto_shift")


class StandardisedPatches(LatentSpace):
    """Each channel has other statistics at each place within a patch."""

    is_sampled = False

    def __init__(self, config: Mapping[str, Any], device: torch.device, load_vae: Callable[[], Any]) -> None:
        super().__init__(config, device)
        self._device, self._load_vae = device, load_vae

    @functools.cached_property
    def _statistics(self) -> tuple[Tensor, Tensor]:
        vae = self._load_vae()
        mean, variance = (item.view(1, -1, 1, 1).to(self._device) for item in (vae.bn.running_mean, vae.bn.running_var))
        return mean, (variance + vae.config.batch_norm_eps).sqrt()

    def normalize(self, latents: Tensor) -> Tensor:
        mean, deviation = self._statistics
        return pixel_shuffle((pixel_unshuffle(latents, PATCH_SIDE) - mean) / deviation, PATCH_SIDE)

    def denormalize(self, latents: Tensor) -> Tensor:
        mean, deviation = self._statistics
        return pixel_shuffle(pixel_unshuffle(latents, PATCH_SIDE) * deviation + mean, PATCH_SIDE)


class Flux2Klein(FlowFamily):
    name, title, script = "flux2_klein", "FLUX.2 klein", "train_dreambooth_lora_flux2_klein.py"
    pipeline_class, denoiser_class = "Flux2KleinPipeline", "Flux2Transformer2DModel"
    oldest_diffusers = (0, 37)
    source_mark = 10
    text_encoder_roles = ("text_encoder",)
    lora_layers = ("to_q", "to_k", "to_v", "to_out.0", "to_qkv_mlp_proj", "attn.to_out")
    options_class = Flux2KleinOptions
    kohya = KLEIN_LAYOUT
    single_file = SingleFileLayout(
        marks=("double_stream_modulation_img.",),
        foreign_marks=("guidance_in.", "guidance_embedder."),  # FLUX.2-dev's
        usual_config="black-forest-labs/FLUX.2-klein-base-4B",
    )

    def __init__(self, runtime: Runtime, options: Any, extra_channels: int = 0) -> None:
        super().__init__(runtime, options, extra_channels)
        self._layers = tuple(options.text_encoder_out_layers)
        encoder = self.pipeline.config("text_encoder")
        count, depth = self.config["joint_attention_dim"] // encoder["hidden_size"], encoder["num_hidden_layers"]
        if len(self._layers) != count or max(self._layers) > depth:
            raise InputError(f"--text_encoder_out_layers must name {count} layers from 0 to {depth} for this model.")
        if self._layers != KLEIN_TEXT_LAYERS:
            say(f"To use the adapter, give the pipeline text_encoder_out_layers={self._layers} too.")

    @classmethod
    def fits(cls, classes: Mapping[str, str]) -> bool:
        """FLUX.2-dev has the same transformer, behind another text encoder."""
        return super().fits(classes) and classes["text_encoder"].startswith("Qwen3")

    def latent_space(self) -> LatentSpace:
        load = functools.partial(self.pipeline.load, "vae", torch.float32)
        return StandardisedPatches({"latent_channels": 32} | self.pipeline.config("vae"), self.runtime.device, load)

    def text_encoders(self) -> list[CachedTextEncoder]:
        layers, length = self._layers, self.options.max_sequence_length
        return [ChatTextEncoder(self.runtime, self.pipeline, "text_encoder", layers, length, thinks=False, pads=True)]

    def encode_text(self, captions: Sequence[str]) -> dict[str, Tensor]:
        return {"prompt_embeds": self.encoders["text_encoder"](captions)[0]}

    def predict(
        self,
        noisy: Tensor,
        level: Tensor,
        text: dict[str, Tensor],
        batch: ImageBatch,
        sources: Tensor | None = None,
        **extra: Any,
    ) -> Tensor:
        ids = position_ids(noisy.device, 1, *token_counts(noisy), 1)
        tokens, image_ids = self.append_sources(pack_tokens(noisy), ids, sources)
        tokens = self.denoiser(
            tokens,
            timestep=level,
            encoder_hidden_states=text["prompt_embeds"],
            img_ids=image_ids,
            txt_ids=position_ids(noisy.device, 1, 1, 1, text["prompt_embeds"].shape[1]),
            **extra,
        ).sample
        return unpack_tokens(tokens[:, : len(ids)], noisy.shape[2])

    def auto_mu(self, tokens: int) -> float:
        home = importlib.import_module(import_pipeline_class(self.pipeline_class).__module__)
        if self.options.auto_shift == "sampling":
            return float(home.compute_empirical_mu(tokens, KLEIN_SAMPLING_STEPS))
        return super().auto_mu(tokens)  # FLUX.1's rule, which klein's scheduler holds and its pipeline passes over

    def pipeline_components(self) -> dict[str, Any]:
        """Even to return latents the pipeline applies its VAE's statistics, so it gets some that change nothing."""
        neutral = SimpleNamespace(running_mean=torch.zeros(1), running_var=torch.ones(1))
        config = SimpleNamespace(**self.pipeline.config("vae") | {"batch_norm_eps": 0})
        vae = SimpleNamespace(bn=neutral, config=config, __module__=__name__)
        return {"vae": vae, "is_distilled": bool(self.distillation)}

    def find_distillation(self) -> Distillation | None:
        return Distillation(4, {"guidance_scale": 1.0}) if self.pipeline.index.get("is_distilled") else None

    def guidance_argument(self, has_negative_prompt: bool) -> str | None:
        return None if self.distillation else "guidance_scale"
