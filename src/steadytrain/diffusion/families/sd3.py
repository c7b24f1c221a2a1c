"""Stable Diffusion 3 and 3.5: a flow transformer that reads two CLIPs and, if the model has it, T5."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor
from torch.nn.functional import pad

from steadytrain.core.console import say
from steadytrain.core.errors import InputError
from steadytrain.core.loop.run import Run
from steadytrain.core.lora.adapters import Adapters, split_commas
from steadytrain.core.options.fields import option
from steadytrain.diffusion.data.batch import ImageBatch
from steadytrain.diffusion.encoders.text import CachedTextEncoder, Encoded, penultimate_states_and_pooled
from steadytrain.diffusion.families.family import Family
from steadytrain.diffusion.kohya.flow_models import SD3_LAYOUT
from steadytrain.diffusion.options import BaseModelOptions
from steadytrain.diffusion.pretrained.single_file import SingleFile, SingleFileLayout
from steadytrain.diffusion.sd3_rescue import CLIP_ROLES, rescue_text_encoders

_SD3_CLIP_PROJECTION = "text_encoders.clip_l.transformer.text_projection.weight"


@dataclass(kw_only=True)
class SD3Options(BaseModelOptions):
    """Stable Diffusion 3."""

    max_sequence_length: int = option(256, "Tokens that T5 reads of a prompt.", at_least=1, at_most=512, formerly=77)
    lora_blocks: str | None = option(None, "Numbers of the transformer blocks to adapt, joined by commas.")
    recover_checkpoint: bool = option(
        False, "Resume from what survives in a checkpoint that has lost text encoders.", per_launch=True
    )


def _restore_clip_projection(pipeline: Any, file: SingleFile) -> None:
    """diffusers puts the identity there, whatever the file holds."""
    for tensor in file.read(file.shapes.keys() & {_SD3_CLIP_PROJECTION}, file.dtype).values():
        pipeline.text_encoder.text_projection.weight.data.copy_(tensor)


class SD3(Family):
    name, title, script = "sd3", "Stable Diffusion 3", "train_dreambooth_lora_sd3.py"
    pipeline_class = "StableDiffusion3Pipeline"
    denoiser_role, denoiser_class = "transformer", "SD3Transformer2DModel"
    clip_roles, optional_roles = CLIP_ROLES, ("text_encoder_3",)
    text_encoder_roles = (*clip_roles, *optional_roles)
    lora_layers = (
        *("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0"),  # the image's stream
        *("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj", "attn.to_add_out"),  # the text's
    )
    input_layer = "pos_embed.proj"
    options_class = SD3Options
    kohya = SD3_LAYOUT
    single_file = SingleFileLayout(
        marks=("joint_blocks.",),
        parts={
            "vae": ("first_stage_model.",),
            "text_encoder": ("text_encoders.clip_l.",),
            "text_encoder_2": ("text_encoders.clip_g.",),
            "text_encoder_3": ("text_encoders.t5xxl.",),
        },
        optional_parts=optional_roles,
        mend=_restore_clip_projection,
    )

    def noise_scheduler(self) -> Any:
        return FlowMatchEulerDiscreteScheduler.from_config(self.pipeline.config("scheduler"))

    @classmethod
    def token_grid(cls, config: Mapping[str, Any]) -> tuple[int, int | None]:
        return config.get("patch_size", 1), config.get("pos_embed_max_size")

    def text_encoders(self) -> list[CachedTextEncoder]:
        clips = [self.text_encoder(role, penultimate_states_and_pooled) for role in self.clip_roles]
        if not self.pipeline.has("text_encoder_3"):
            say("The model has no T5 encoder, so zeros take its place, as they do in the pipeline.")
            return clips
        return [self.t5_encoder("text_encoder_3", self.options.max_sequence_length), *clips]

    def encode_text(self, captions: Sequence[str]) -> dict[str, Tensor]:
        clips = [self.encoders[role](captions) for role in self.clip_roles]
        t5 = self.encoders.get("text_encoder_3")
        shape = (self.options.max_sequence_length, self.config["joint_attention_dim"])
        tokens, pooled = join_sd3_text(clips, t5(captions)[0] if t5 else None, shape)
        return {"prompt_embeds": tokens, "pooled_prompt_embeds": pooled}

    def predict(self, noisy: Tensor, level: Tensor, text: dict[str, Tensor], batch: ImageBatch, **extra: Any) -> Tensor:
        return self.denoiser(
            noisy,
            timestep=level * self.scheduler.config.num_train_timesteps,
            encoder_hidden_states=text["prompt_embeds"],
            pooled_projections=text["pooled_prompt_embeds"],
            **extra,
        ).sample

    def unused_layers(self) -> dict[str, list[str]]:
        """The last block's text tokens are only attended to; what they would ask is thrown away."""
        return {"transformer": [f"transformer_blocks.{self.config['num_layers'] - 1}.attn.add_q_proj"]}

    def adapted_blocks(self) -> list[str]:
        return numbered_blocks(self.options.lora_blocks, self.config["num_layers"])

    def review_adapters(self, run: Run, adapters: Adapters) -> None:
        rescue_text_encoders(run, adapters, bool(self.adapted_encoders), self.options.recover_checkpoint)


def join_sd3_text(clips: Sequence[Encoded], t5: Tensor | None, t5_shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Lay the CLIPs side by side, widen them with zeros to T5's width, and append T5's tokens, or zeros for them."""
    states, pooled = zip(*clips, strict=True)
    tokens = torch.cat(states, dim=-1)
    t5 = tokens.new_zeros(len(tokens), *t5_shape) if t5 is None else t5
    return torch.cat([pad(tokens, (0, t5.shape[-1] - tokens.shape[-1])), t5], dim=1), torch.cat(pooled, dim=-1)


def numbered_blocks(lora_blocks: str | None, depth: int) -> list[str]:
    numbers = split_commas(lora_blocks)
    if not all(number.isdecimal() and int(number) < depth for number in numbers):
        raise InputError(f"--lora_blocks takes numbers from 0 to {depth - 1}, not {lora_blocks!r}.")
    return [f"transformer_blocks.{int(number)}" for number in numbers]
