"""Stable Diffusion XL: SD's UNet with two CLIPs side by side, a pooled text vector, and the image's size and crop."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
from torch import Tensor

from steadytrain.core.errors import InputError
from steadytrain.core.lora.format import AdapterFile
from steadytrain.core.models.transfer import to_device
from steadytrain.core.options.fields import option
from steadytrain.diffusion.data.batch import ImageBatch
from steadytrain.diffusion.encoders.text import CachedTextEncoder, penultimate_states, penultimate_states_and_pooled
from steadytrain.diffusion.families.sd import SD, declared_objective, outgrows_sd
from steadytrain.diffusion.kohya.names import KohyaNames, OriginalLayer
from steadytrain.diffusion.options import DenoisingModelOptions
from steadytrain.diffusion.pretrained.single_file import SingleFileLayout

SDXL_FIRST_WIDTH = 320
ORIGINAL_UNET_NAMES = {
    "conv_in": "input_blocks.0.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    # Within a ResNet.
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}


@dataclass(kw_only=True)
class SDXLOptions(DenoisingModelOptions):
    """The base model."""

    pretrained_vae_model_name_or_path: str | None = option(None, "A VAE to use instead of the base model's own.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.note_unused("on SDXL, which always reads the last layer but one", "clip_skip")
        self.clip_skip = 1  # or exports and the model card would tell users to skip


class SDXL(SD):
    name, title, script = "sdxl", "Stable Diffusion XL", "train_text_to_image_lora_sdxl.py"
    pipeline_class = "StableDiffusionXLPipeline"
    controlnet_pipeline_class = "StableDiffusionXLControlNetPipeline"
    text_encoder_roles = clip_roles = ("text_encoder", "text_encoder_2")
    options_class = SDXLOptions
    single_file = SingleFileLayout(
        marks=("model.diffusion_model.input_blocks.", ".label_emb."),
        parts={
            "vae": ("first_stage_model.",),
            "text_encoder": ("conditioner.embedders.0.",),
            "text_encoder_2": ("conditioner.embedders.1.",),
        },
        schedule=declared_objective,
    )

    def separate_vae(self) -> str | None:
        return self.options.pretrained_vae_model_name_or_path

    def text_encoders(self) -> list[CachedTextEncoder]:
        return [
            self.text_encoder("text_encoder", penultimate_states),
            self.text_encoder("text_encoder_2", penultimate_states_and_pooled),
        ]

    def encode_text(self, captions: Sequence[str]) -> dict[str, Tensor]:
        (first,), (second, pooled) = (self.encoders[role](captions) for role in self.clip_roles)
        return {"prompt_embeds": torch.cat([first, second], dim=-1), "pooled_prompt_embeds": pooled}

    def unconditional(self, count: int) -> dict[str, Tensor]:
        """SDXL was trained with zeros in place of a missing prompt."""
        empty = super().unconditional(count)
        if self.pipeline.index.get("force_zeros_for_empty_prompt", True):
            return {name: torch.zeros_like(value) for name, value in empty.items()}
        return empty

    def predict(self, noisy: Tensor, level: Tensor, text: dict[str, Tensor], batch: ImageBatch, **extra: Any) -> Tensor:
        added = {"text_embeds": text["pooled_prompt_embeds"], "time_ids": size_conditioning(batch, noisy.device)}
        return super().predict(noisy, level, text, batch, added_cond_kwargs=added, **extra)

    def idle_layers(self) -> dict[str, list[str]]:
        """The UNet reads the first encoder one layer before its end."""
        return {"text_encoder": [f"layers.{self.pipeline.config('text_encoder')['num_hidden_layers'] - 1}"]}

    @classmethod
    def recognises_adapter(cls, adapter: AdapterFile, trained_with: Mapping[str, Any]) -> bool:
        return set(adapter.roles) <= {"unet", *cls.clip_roles} and outgrows_sd(adapter, trained_with)

    @classmethod
    def kohya_names(cls, adapter: AdapterFile) -> KohyaNames:
        """sd-scripts knows the UNet's layers only by their original names. The other tools know those too."""
        depth = _resnets_a_block(adapter)
        layers = adapter.layers("unet") if depth else []
        return KohyaNames(
            {"unet": "lora_unet", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"},
            {"ss_base_model_version": "sdxl_base_v1-0", "modelspec.architecture": "stable-diffusion-xl-v1-base/lora"},
            renamed={layer: original_unet_name(layer.removeprefix("unet."), depth) for layer in layers},
        )

    def original_layers(self, layers: Collection[str]) -> dict[str, OriginalLayer]:
        depth = self.pipeline.config("unet")["layers_per_block"]
        return {original_unet_name(layer, depth): OriginalLayer([layer]) for layer in layers}


class SDXLWithEDM(SDXL):
    """Also takes a model with EDM's noise schedule, such as Playground 2.5, for a script that trains by `edm_terms`."""

    @property
    def has_edm_schedule(self) -> bool:
        return "EDM" in self.pipeline.classes.get("scheduler", "")

    def noise_scheduler(self) -> Any:
        if not self.has_edm_schedule:
            return super().noise_scheduler()
        for name in ("zero_terminal_snr", "min_timestep", "max_timestep"):
            if hasattr(self.options, name) and self.options.changed(name):
                raise InputError(f"--{name} does not apply to this model, which has EDM's noise schedule. Drop it.")
        changes = {"prediction_type": self.options.prediction_type} if self.options.prediction_type else {}
        return diffusers.EDMEulerScheduler.from_config(self.pipeline.config("scheduler"), **changes)


def size_conditioning(batch: ImageBatch, device: torch.device) -> torch.Tensor:
    """Return SDXL's six numbers a row: original height and width, the crop's top and left, target height and width."""
    rows = [(*view.original[::-1], view.top, view.left, *view.target[::-1]) for view in batch.views]
    return to_device(torch.tensor(rows, dtype=torch.float32), device)


def original_unet_name(layer: str, depth: int) -> str:
    """The original code numbers the ResNets and samplers of each side in one run. A down block has `depth` ResNets."""
    if match := re.fullmatch(r"(down|up)_blocks\.(\d+)\.(\w+)\.(\d+)\.(.+)", layer):
        side, block, kind, number, rest = match.groups()
        first = (depth + 1) * int(block) + (side == "down")
        if kind.endswith("samplers"):
            return f"input_blocks.{first + depth}.0.op" if side == "down" else f"output_blocks.{first + depth}.2.conv"
        home = f"{'input' if side == 'down' else 'output'}_blocks.{first + int(number)}.{int(kind == 'attentions')}"
    elif match := re.fullmatch(r"mid_block\.(\w+)\.(\d+)\.(.+)", layer):
        kind, number, rest = match.groups()
        home = f"middle_block.{2 * int(number) + (kind == 'attentions')}"
    else:
        return ORIGINAL_UNET_NAMES.get(layer, layer)
    return f"{home}.{ORIGINAL_UNET_NAMES.get(rest, rest)}"


def _resnets_a_block(adapter: AdapterFile) -> int:
    """Every published model has two. Another's layers show the number if they reach the ends of both sides; else 0."""
    layers = [layer for layer in adapter.layers("unet") if "_block" in layer]
    if all(len(adapter.tensors[f"{layer}.lora_B.weight"]) % SDXL_FIRST_WIDTH == 0 for layer in layers):
        return 2
    places = re.findall(r"(down|up)_blocks\.\d+\.(?:resnets|attentions)\.(\d+)", " ".join(layers))
    down, up = (max((int(number) for found, number in places if found == side), default=-1) for side in ("down", "up"))
    return up if up == down + 1 else 0
