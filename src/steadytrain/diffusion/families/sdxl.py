"""Stable Diffusion XL: SD's UNet with two CLIPs side by side, a pooled text vector, and the image's size and crop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
from torch import Tensor

from steadytrain.core.errors import InputError
from steadytrain.core.models.transfer import to_device
from steadytrain.core.options.fields import option
from steadytrain.diffusion.data.batch import ImageBatch
from steadytrain.diffusion.encoders.text import CachedTextEncoder, penultimate_states, penultimate_states_and_pooled
from steadytrain.diffusion.families.sd import SD, UNET_FIRST_AND_LAST, declared_objective
from steadytrain.diffusion.kohya.unets import SDXL_LAYOUT
from steadytrain.diffusion.options import DenoisingModelOptions, ImageOptions
from steadytrain.diffusion.pretrained.single_file import SingleFileLayout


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
    kohya = SDXL_LAYOUT
    single_file = SingleFileLayout(
        marks=("model.diffusion_model.input_blocks.", ".label_emb."),
        # The refiner, Kolors, the upscaler and unCLIP, and Stable Video Diffusion.
        foreign_marks=(
            "conditioner.embedders.0.model.",
            ".encoder_hid_proj.",
            "cond_stage_model.model.",
            ".time_stack.",
        ),
        first_and_last=UNET_FIRST_AND_LAST,
        parts={
            "vae": ("first_stage_model.",),
            "text_encoder": ("conditioner.embedders.0.",),
            "text_encoder_2": ("conditioner.embedders.1.",),
        },
        schedule=declared_objective,
    )

    @classmethod
    def script_for(cls, classes: Mapping[str, str]) -> str:
        return "train_dreambooth_lora_sdxl.py" if "EDM" in classes.get("scheduler", "") else cls.script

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

    def unused_layers(self) -> dict[str, list[str]]:
        """The UNet reads the first encoder one layer before its end."""
        return {"text_encoder": [f"layers.{self.pipeline.config('text_encoder')['num_hidden_layers'] - 1}"]}


class SDXLWithEDM(SDXL):
    """Also takes a model with EDM's noise schedule, such as Playground 2.5, for a script that trains by `edm_terms`."""

    @property
    def has_edm_schedule(self) -> bool:
        return "EDM" in self.pipeline.classes.get("scheduler", "")

    def noise_scheduler(self) -> Any:
        if not self.has_edm_schedule:
            return super().noise_scheduler()
        noise_range = ("min_timestep", "max_timestep") if isinstance(self.options, ImageOptions) else ()
        for name in ("zero_terminal_snr", *noise_range):
            if self.options.changed(name):
                raise InputError(f"--{name} does not apply to this model, which has EDM's noise schedule. Drop it.")
        changes = {"prediction_type": self.options.prediction_type} if self.options.prediction_type else {}
        return diffusers.EDMEulerScheduler.from_config(self.pipeline.config("scheduler"), **changes)


def size_conditioning(batch: ImageBatch, device: torch.device) -> torch.Tensor:
    """Return SDXL's six numbers a row: original height and width, the crop's top and left, target height and width."""
    rows = [(*view.original[::-1], view.top, view.left, *view.target[::-1]) for view in batch.views]
    return to_device(torch.tensor(rows, dtype=torch.float32), device)
