"""Qwen-Image: a flow transformer that reads Qwen2.5-VL under a mask, on the latents of a video VAE."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch import Tensor

from steadytrain.core.models.transfer import to_device
from steadytrain.diffusion.data.batch import ImageBatch
from steadytrain.diffusion.encoders.chat import ChatTextEncoder, padded_conditioning
from steadytrain.diffusion.encoders.latents import LatentSpace
from steadytrain.diffusion.encoders.text import CachedTextEncoder
from steadytrain.diffusion.families.flow import FlowFamily, pack_tokens, token_counts, unpack_tokens
from steadytrain.diffusion.pretrained.single_file import SingleFileLayout

# The model was trained behind this very text. All before the caption is dropped from the encoder's output.
QWEN_IMAGE_TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
QWEN_IMAGE_PREFIX_TOKENS = 34


def image_vae_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Say in an AutoencoderKL's words what the video VAE's config says."""
    widths = [config["base_dim"] * factor for factor in config["dim_mult"]]
    return {**config, "block_out_channels": widths, "latent_channels": config["z_dim"], "scaling_factor": 1.0}


class StillImageVAE(torch.nn.Module):
    """The video VAE as an AutoencoderKL, for videos of one frame."""

    use_tiling, tile_sample_min_size, tile_latent_min_size = False, 256, 32

    def __init__(self, video: Any) -> None:
        super().__init__()
        self.video, self.config = video, SimpleNamespace(**image_vae_config(video.config))

    @property
    def dtype(self) -> torch.dtype:
        return self.video.dtype

    def encode(self, pixels: Tensor) -> Any:
        moments = self._on_one_frame(self.video.encode, pixels).latent_dist.parameters
        return SimpleNamespace(latent_dist=DiagonalGaussianDistribution(moments.squeeze(2)))

    def decode(self, latents: Tensor) -> Any:
        return SimpleNamespace(sample=self._on_one_frame(self.video.decode, latents).sample.squeeze(2))

    def _on_one_frame(self, method: Any, images: Tensor) -> Any:
        side = self.tile_sample_min_size
        self.video.enable_tiling(side, side, side * 3 // 4, side * 3 // 4)
        self.video.use_tiling = self.use_tiling
        try:
            return method(images.unsqueeze(2))
        finally:
            self.video.use_tiling = False


class VideoLatentSpace(LatentSpace):
    vae_wrapper = StillImageVAE


class QwenImageTextEncoder(ChatTextEncoder):
    def _chat(self, text: str) -> str:
        return QWEN_IMAGE_TEMPLATE.format(text)


class QwenImage(FlowFamily):
    name, title, script = "qwen_image", "Qwen-Image", "train_dreambooth_lora_qwen_image.py"
    pipeline_class, denoiser_class = "QwenImagePipeline", "QwenImageTransformer2DModel"
    oldest_diffusers = (0, 37)
    text_encoder_roles = ("text_encoder",)
    lora_layers = ("to_q", "to_k", "to_v", "to_out.0")
    single_file = SingleFileLayout(
        marks=("transformer_blocks.0.img_mod.1.", "txt_norm."),
        foreign_marks=("__index_timestep_zero__", ".addition_t_embedding."),  # of the editing and the layered model
        usual_config="Qwen/Qwen-Image",
    )

    def latent_space(self) -> LatentSpace:
        return VideoLatentSpace(image_vae_config(self.pipeline.config("vae")), self.runtime.device)

    def text_encoders(self) -> list[CachedTextEncoder]:
        prefix = QWEN_IMAGE_PREFIX_TOKENS
        length = prefix + self.options.max_sequence_length
        return [QwenImageTextEncoder(self.runtime, self.pipeline, "text_encoder", [-1], length, skipped=prefix)]

    def encode_text(self, captions: Sequence[str]) -> dict[str, Tensor]:
        return padded_conditioning(self.encoders["text_encoder"], captions)

    def predict(self, noisy: Tensor, level: Tensor, text: dict[str, Tensor], batch: ImageBatch, **extra: Any) -> Tensor:
        mask = text["prompt_embeds_mask"]
        tokens = self.denoiser(
            pack_tokens(noisy),
            timestep=level,
            encoder_hidden_states=text["prompt_embeds"],
            # Even a mask that hides nothing rules out the fastest attention kernel.
            encoder_hidden_states_mask=None if mask.all() else to_device(mask, noisy.device),
            img_shapes=[[(1, *token_counts(noisy))]] * len(noisy),
            **extra,
        ).sample
        return unpack_tokens(tokens, noisy.shape[2])

    def generation_arguments(self, captions: Sequence[str]) -> dict[str, Any]:
        arguments = super().generation_arguments(captions)
        masks = [name for name in arguments if name.endswith("_mask")]
        return arguments | {name: arguments[name].to(self.runtime.device, torch.bool) for name in masks}

    def guidance_argument(self, has_negative_prompt: bool) -> str:
        return "true_cfg_scale"

    def unused_layers(self) -> dict[str, list[str]]:
        """The last block's text tokens are only attended to."""
        last = f"transformer_blocks.{self.config['num_layers'] - 1}"
        return {"transformer": [f"{last}.{name}" for name in ("attn.add_q_proj", "attn.to_add_out", "txt_mlp")]}
