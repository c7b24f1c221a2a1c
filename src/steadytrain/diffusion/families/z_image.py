"""Z-Image: a flow transformer that reads Qwen3 unpadded, counts time from noise to image, and patches by itself."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steadytrain.core.models.quantize import shrink_outlier_threshold
from steadytrain.diffusion.data.batch import ImageBatch
from steadytrain.diffusion.encoders.chat import ChatTextEncoder
from steadytrain.diffusion.encoders.latents import LatentSpace
from steadytrain.diffusion.encoders.text import CachedTextEncoder
from steadytrain.diffusion.families.flow import FlowFamily
from steadytrain.diffusion.generation import Distillation
from steadytrain.diffusion.kohya.flow_models import Z_IMAGE_LAYOUT
from steadytrain.diffusion.pretrained.single_file import SingleFileLayout

# Powers of two, so that dividing by them rounds nothing.
ATTENTION_SHRINKING, FEED_FORWARD_SHRINKING = 32, 128


class ZImage(FlowFamily):
    name, title, script = "z_image", "Z-Image", "train_dreambooth_lora_z_image.py"
    pipeline_class, denoiser_class = "ZImagePipeline", "ZImageTransformer2DModel"
    oldest_diffusers = (0, 36)
    unguided_scale = 0
    kohya = Z_IMAGE_LAYOUT
    text_encoder_roles = ("text_encoder",)
    lora_layers = ("to_q", "to_k", "to_v", "to_out.0")
    single_file = SingleFileLayout(marks=("cap_pad_token", "noise_refiner."), usual_config="Tongyi-MAI/Z-Image")

    def latent_space(self) -> LatentSpace:
        space = super().latent_space()
        space.is_sampled = False
        return space

    def find_distillation(self) -> Distillation | None:
        """Turbo's configs differ from the base model's only in the shift, which there is 6."""
        is_turbo = self.scheduler.config.shift == 3 and not self.scheduler.config.use_dynamic_shifting
        return Distillation(8, {"guidance_scale": 0.0}) if is_turbo else None

    def input_channels(self) -> int:
        return self.space.channels

    def load_denoiser(self, *arguments: Any, **named: Any) -> Any:
        """The model would build its table of rotations in its first call, in a way that cannot be compiled."""
        rope = super().load_denoiser(*arguments, **named).rope_embedder
        rope.freqs_cis = rope.precompute_freqs_cis(rope.axes_dims, rope.axes_lens, theta=rope.theta)
        return self.denoiser

    def fit_into_fp16(self, denoiser: Any) -> None:
        """Attention and feed-forward outputs overflow. Each goes into an RMS norm, which undoes any scaling of it."""
        for block in (*denoiser.noise_refiner, *denoiser.context_refiner, *denoiser.layers):
            block.feed_forward.forward = functools.partial(_shrunk_feed_forward, block.feed_forward)
            block.ffn_norm2.eps /= FEED_FORWARD_SHRINKING**2
            for layer in (block.feed_forward.w3, block.feed_forward.w2):
                shrink_outlier_threshold(layer, FEED_FORWARD_SHRINKING)
            if block.attention.norm_q is not None:  # queries and keys are normed too, so only the values shrink
                block.attention.register_forward_pre_hook(_shrink_attention_input)
                shrink_outlier_threshold(block.attention, ATTENTION_SHRINKING)
                for norm in (block.attention.norm_q, block.attention.norm_k, block.attention_norm2):
                    norm.eps /= ATTENTION_SHRINKING**2

    def text_encoders(self) -> list[CachedTextEncoder]:
        length = self.options.max_sequence_length
        return [ChatTextEncoder(self.runtime, self.pipeline, "text_encoder", [-2], length, thinks=True)]

    def encode_text(self, captions: Sequence[str]) -> dict[str, Any]:
        """The embeddings are a list, as each has its own length."""
        return {"prompt_embeds": [self.encoders["text_encoder"]([caption])[0][0] for caption in captions]}

    def predict(self, noisy: Tensor, level: Tensor, text: dict[str, Tensor], batch: ImageBatch, **extra: Any) -> Tensor:
        frames = self.denoiser(list(noisy.unsqueeze(2)), 1 - level, text["prompt_embeds"], **extra).sample
        return -torch.stack(frames).squeeze(2)

    def generation_arguments(self, captions: Sequence[str]) -> dict[str, Any]:
        negative = self.unconditional(len(captions))["prompt_embeds"]
        return self.encode_text(captions) | {"negative_prompt_embeds": negative} | self.sample_size()


def _shrink_attention_input(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return inputs[0] / ATTENTION_SHRINKING, *inputs[1:]


def _shrunk_feed_forward(layers: Any, states: Tensor) -> Tensor:
    return layers.w2(torch.nn.functional.silu(layers.w1(states)) * layers.w3(states / FEED_FORWARD_SHRINKING))
