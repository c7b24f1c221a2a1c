"""The configs of the published models, without weights, and data to forecast a run on.

The sizes are the published ones. The tokenizers are stand-ins of single bytes, which changes no tensor's shape unless a
model reads its captions unpadded.
"""

import json
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from benchmark_workloads import Scale, clip_config, clip_tokenizer, random_t5, random_vae
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

CAPTION = "a photo of sks dog in a bucket, in front of an orange wall"
CHAT_TEMPLATE = "{% for message in messages %}user: {{ message['content'] }}{% endfor %}"
FLUX_LATENTS = {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False, "shift_factor": 0.1159}
REAL = Scale("full")


def clips(kind: Any, second_kind: Any = None) -> dict[str, Any]:
    first = {"text_encoder": kind(clip_config(REAL, 768, 12, 12))}
    return first | ({"text_encoder_2": second_kind(clip_config(REAL, 1280, 32, 20))} if second_kind else {})


def qwen3(kind: Any, width: int, inner_width: int) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": inner_width, "num_hidden_layers": 36, "head_dim": 128}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return kind(transformers.Qwen3Config(**sizes, **heads, tie_word_embeddings=width < 4096))


def sd_parts() -> dict[str, Any]:
    unet = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    return {"unet": unet, "vae": random_vae(128), **clips(transformers.CLIPTextModel)}


def sdxl_parts() -> dict[str, Any]:
    unet = diffusers.UNet2DConditionModel(
        sample_size=128,
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    encoders = clips(transformers.CLIPTextModel, transformers.CLIPTextModelWithProjection)
    return {"unet": unet, "vae": random_vae(128), **encoders}


def sd3_parts(depth: int = 24, **settings: Any) -> dict[str, Any]:
    sizes = {"num_layers": depth, "num_attention_heads": depth, "caption_projection_dim": 64 * depth}
    return {
        "transformer": diffusers.SD3Transformer2DModel(**sizes, pos_embed_max_size=192, **settings),
        "vae": random_vae(128, **FLUX_LATENTS),
        **clips(transformers.CLIPTextModelWithProjection, transformers.CLIPTextModelWithProjection),
        "text_encoder_3": random_t5(REAL, 4096, 10_240),
    }


def flux_parts() -> dict[str, Any]:
    return {
        "transformer": diffusers.FluxTransformer2DModel(guidance_embeds=True),
        "vae": random_vae(128, **FLUX_LATENTS),
        **clips(transformers.CLIPTextModel),
        "text_encoder_2": random_t5(REAL, 4096, 10_240),
    }


def klein_parts(double: int, single: int, heads: int, text_width: int, text_inner_width: int) -> dict[str, Any]:
    sizes = {"num_layers": double, "num_single_layers": single, "num_attention_heads": heads}
    return {
        "transformer": diffusers.Flux2Transformer2DModel(
            **sizes, joint_attention_dim=3 * text_width, guidance_embeds=False
        ),
        "vae": diffusers.AutoencoderKLFlux2(),
        "text_encoder": qwen3(transformers.Qwen3ForCausalLM, text_width, text_inner_width),
    }


def qwen_image_parts() -> dict[str, Any]:
    text = {"hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28, "num_attention_heads": 28}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    vision = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text | {"num_key_value_heads": 4, "rope_parameters": rope}, vision_config=vision
    )
    return {
        "transformer": diffusers.QwenImageTransformer2DModel(),
        "vae": diffusers.AutoencoderKLQwenImage(),
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(config),
    }


def z_image_parts() -> dict[str, Any]:
    return {
        "transformer": diffusers.ZImageTransformer2DModel(),
        "vae": random_vae(128, **FLUX_LATENTS),
        "text_encoder": qwen3(transformers.Qwen3Model, 2560, 9728),
    }


PUBLISHED_MODELS = {
    "SD 1.5": ("StableDiffusionPipeline", sd_parts),
    "SDXL": ("StableDiffusionXLPipeline", sdxl_parts),
    "SD3 Medium": ("StableDiffusion3Pipeline", sd3_parts),
    "SD3.5 Large": ("StableDiffusion3Pipeline", lambda: sd3_parts(38, qk_norm="rms_norm")),
    "FLUX.1": ("FluxPipeline", flux_parts),
    "FLUX.2 klein 4B": ("Flux2KleinPipeline", lambda: klein_parts(5, 20, 24, 2560, 9728)),
    "FLUX.2 klein 9B": ("Flux2KleinPipeline", lambda: klein_parts(8, 24, 32, 4096, 12_288)),
    "Qwen-Image": ("QwenImagePipeline", qwen_image_parts),
    "Z-Image": ("ZImagePipeline", z_image_parts),
}


def write_configs(name: str, folder: Path) -> Path:
    pipeline, build = PUBLISHED_MODELS[name]
    with torch.device("meta"):
        parts = build()
    for role in [role for role in parts if role.startswith("text_encoder")]:
        own = role.replace("text_encoder", "tokenizer")
        parts[own] = stand_in_tokenizer(type(parts[role]).__name__, folder / own)
    parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler()
    if "unet" in parts:
        parts["scheduler"] = diffusers.DDIMScheduler(clip_sample=False, steps_offset=1)
    index: dict[str, Any] = {"_class_name": pipeline}
    for role, part in parts.items():
        index[role] = [type(part).__module__.partition(".")[0], type(part).__name__]
        saved = part.config if role.startswith("text_encoder") else part
        (getattr(saved, "save_config", None) or saved.save_pretrained)(folder / role)
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def stand_in_tokenizer(encoder_class: str, folder: Path) -> Any:
    if encoder_class.startswith("CLIP"):
        return clip_tokenizer(folder)
    if encoder_class.startswith("T5"):
        return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>")], extra_ids=0)
    tokens = {token: number for number, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
    return transformers.Qwen2Tokenizer(vocab=tokens, merges=[], chat_template=CHAT_TEMPLATE)


def write_squares(folder: Path, count: int = 4) -> Path:
    """Write captioned pictures, each of which is also its own hint."""
    folder.mkdir(parents=True)
    names = [f"{number}.png" for number in range(count)]
    for number, name in enumerate(names):
        Image.new("RGB", (1024, 1024), (40 * number, 90, 160)).save(folder / name)
    rows = [json.dumps({"file_name": name, "conditioning_image": name, "text": CAPTION}) + "\n" for name in names]
    (folder / "metadata.jsonl").write_text("".join(rows))
    return folder
