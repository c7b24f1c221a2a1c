"""Z-Image: a flow transformer that reads Qwen3 unpadded, counts time from noise to image, and patches by itself."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steadytrain.diffusion.data.batch import ImageBatch
from steadytrain.diffusion.encoders.chat import ChatTextEncoder
from steadytrain.diffusion.encoders.latents import LatentSpace
from steadytrain.diffusion.encoders.text import CachedTextEncoder
from steadytrain.diffusion.families.flow import FlowFamily
from steadytrain.diffusion.generation import Distillation
from steadytrain.diffusion.kohya.flow_models import Z_IMAGE_LAYOUT
from steadytrain.diffusion.pretrained.single_file import SingleFileLayout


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
