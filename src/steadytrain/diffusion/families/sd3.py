"""Stable Diffusion 3 and 3.5: a flow transformer that reads two CLIPs and, if the model has it, T5."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor
from torch.nn.functional import pad

from steadytrain.core.console import say
from steadytrain.core.errors import InputError
from steadytrain.core.loop.run import Run
from steadytrain.core.lora.adapters import Adapters, split_commas
from steadytrain.core.lora.format import AdapterFile
from steadytrain.core.options.fields import option
from steadytrain.diffusion.data.batch import ImageBatch
from steadytrain.diffusion.encoders.text import (
    CachedTextEncoder,
    Encoded,
    penultimate_states_and_pooled,
)
from steadytrain.diffusion.families.family import Family
from steadytrain.diffusion.families.sd3_rescue import CLIP_ROLES, has_misplaced_encoder, rescue_text_encoders
from steadytrain.diffusion.kohya.names import KohyaNames, OriginalLayer, in_each_block, joint_attention_layers
from steadytrain.diffusion.options import BaseModelOptions
from steadytrain.diffusion.pretrained.single_file import SingleFileLayout

SD3_PUBLISHED_WIDTHS = (1536, 2432)  # Medium and Large
_SD3_LAYER = re.compile(
    r"transformer\.(transformer_blocks\.\d+\.(attn2?|ff|ff_context|norm1|norm1_context)\..+"
    r"|(pos_embed|time_text_embed|norm_out)\..+|context_embedder|proj_out)"
)
SD3_JOINT_BLOCK = joint_attention_layers("x_block.attn", "context_block.attn") | {
    "x_block.attn2.qkv": "attn2.to_q attn2.to_k attn2.to_v",
    "x_block.attn2.proj": "attn2.to_out.0",
    "x_block.mlp.fc1": "ff.net.0.proj",
    "x_block.mlp.fc2": "ff.net.2",
    "x_block.adaLN_modulation.1": "norm1.linear",
    "context_block.mlp.fc1": "ff_context.net.0.proj",
    "context_block.mlp.fc2": "ff_context.net.2",
    "context_block.adaLN_modulation.1": "norm1_context.linear",
}
_SD3_CLIP_PROJECTION = "text_encoders.clip_l.transformer.text_projection.weight"


@dataclass(kw_only=True)
class SD3Options(BaseModelOptions):
    """Stable Diffusion 3."""

    max_sequence_length: int = option(256, "Tokens that T5 reads of a prompt.", at_least=1, at_most=512, formerly=77)
    lora_blocks: str | None = option(None, "Numbers of the transformer blocks to adapt, joined by commas.")
    recover_checkpoint: bool = option(
        False, "Resume from what survives in a checkpoint that has lost text encoders.", per_launch=True
    )


def _restore_clip_projection(pipeline: Any, file: Any, guessed_config: bool) -> None:
    """diffusers puts the identity there, whatever the file holds."""
    if _SD3_CLIP_PROJECTION in file.keys():  # noqa: SIM118 - it is no dict
        pipeline.text_encoder.text_projection.weight.data.copy_(file.get_tensor(_SD3_CLIP_PROJECTION))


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
        shape = (self.options.max_sequence_length, self._config["joint_attention_dim"])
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

    def idle_layers(self) -> dict[str, list[str]]:
        """The last block's text tokens are only attended to; what they would ask is thrown away."""
        return {"transformer": [f"transformer_blocks.{self._config['num_layers'] - 1}.attn.add_q_proj"]}

    def adapted_blocks(self) -> list[str]:
        return numbered_blocks(self.options.lora_blocks, self._config["num_layers"])

    def review_adapters(self, run: Run, adapters: Adapters) -> None:
        rescue_text_encoders(run, adapters, bool(self.adapted_encoders), self.options.recover_checkpoint)

    @classmethod
    def recognises_adapter(cls, adapter: AdapterFile, trained_with: Mapping[str, Any]) -> bool:
        """FLUX and Qwen-Image give their attention the same names, so a name that fits is not enough."""
        layers = adapter.layers("transformer")
        if not layers or not all(map(_SD3_LAYER.fullmatch, layers)):
            return False
        inputs = [adapter.tensors[f"{layer}.lora_A.weight"].shape[1] for layer in layers if ".attn." in layer]
        keys, outputs = (sum(layer.endswith(name) for layer in layers) for name in ("add_k_proj", "to_add_out"))
        return (
            "precondition_outputs" in trained_with  # 0.1 recorded no family, and had this flag for SD3 alone
            or "text_encoder_2" in adapter.roles
            or any(width in SD3_PUBLISHED_WIDTHS for width in inputs)
            or any(".attn2." in layer or ".pos_embed." in layer for layer in layers)
            or keys - 1 == outputs > 0  # the last block alone gives the text no output
        )

    @classmethod
    def kohya_names(cls, adapter: AdapterFile) -> KohyaNames:
        if has_misplaced_encoder(adapter):
            raise InputError(
                f"{adapter.path} has text encoder 2's adapter filed under encoder 1's name. Resume it with the SD3 "
                "trainer's --recover_checkpoint, and export what that saves."
            )
        if foreign := [layer for layer in adapter.layers("transformer") if not _SD3_LAYER.fullmatch(layer)]:
            raise InputError(f"{adapter.path} adapts {foreign[0]}, which {cls.title} does not have.")
        return KohyaNames(
            {"transformer": "lora_transformer", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"},
            {"ss_base_model_version": "sd3"},
            "ComfyUI loads this file, but A1111 1.10 loads no SD3 adapter in kohya's format.",
        )

    def original_layers(self, layers: Collection[str]) -> dict[str, OriginalLayer]:
        """The last block's norm of the text gives the shift first in the original, and the scale in diffusers."""
        depth = self._config["num_layers"]
        table = in_each_block(depth, "joint_blocks", "transformer_blocks", SD3_JOINT_BLOCK)
        last = f"joint_blocks.{depth - 1}.context_block.adaLN_modulation.1"
        return table | {last: table[last]._replace(swaps_halves=True)}

    @cached_property
    def _config(self) -> dict[str, Any]:
        return self.pipeline.config("transformer")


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
