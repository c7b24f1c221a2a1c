"""Tiny FLUX, Qwen-Image and Z-Image pipelines of the real classes. Their latents' statistics are far from 0 and 1."""

import itertools

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.image_models import clip, clip_tokenizer, t5_tokenizer, tiny_vae

HEADS = {"attention_head_dim": 16, "num_attention_heads": 2}
LANGUAGE = {"vocab_size": 512, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
LANGUAGE |= {"initializer_range": 0.2}
CHAT = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' }}{% if not enable_thinking %}{{ '<think></think>' }}{% endif %}"
)
# One token each, so that Qwen-Image's system turn has the 34 tokens that its pipeline drops.
PREFIX_WORDS = "the image by detailing color shape size texture quantity text spatial relationships of objects and"
WHOLE_WORDS = ["system", "user", "assistant", "Describe", *(f"Ġ{w}" for w in [*PREFIX_WORDS.split(), "background"])]


def qwen_tokenizer():
    merges, words = [], [list(word) for word in WHOLE_WORDS]
    while pair := next((tuple(word[:2]) for word in words if len(word) > 1), None):
        merges.append(pair)
        for word, at in itertools.product(words, range(20)):
            if tuple(word[at : at + 2]) == pair:
                word[at : at + 2] = ["".join(pair)]
    tokens = dict.fromkeys([*sorted(ByteLevel.alphabet()), *map("".join, merges), "<|endoftext|>"])
    tokenizer = transformers.Qwen2Tokenizer(vocab={token: n for n, token in enumerate(tokens)}, merges=merges)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>"])
    tokenizer.chat_template = CHAT
    return tokenizer


def qwen3(kind, layers):
    sizes = {"hidden_size": 16, "head_dim": 8, "num_hidden_layers": layers}
    return kind(transformers.Qwen3Config(**LANGUAGE, **sizes, tie_word_embeddings=True))


def flow(**config):
    return diffusers.FlowMatchEulerDiscreteScheduler(**config)


def flux_vae():
    return tiny_vae(shift_factor=0.1159, scaling_factor=0.3611, use_quant_conv=False, use_post_quant_conv=False)


def flux_pipeline():
    text = {"joint_attention_dim": 48, "pooled_projection_dim": 32, "guidance_embeds": True}
    t5 = {"vocab_size": 128, "d_model": 48, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    return diffusers.FluxPipeline(
        scheduler=flow(shift=3.0, use_dynamic_shifting=True),
        vae=flux_vae(),
        text_encoder=clip(32, transformers.CLIPTextModel),
        tokenizer=clip_tokenizer(),
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**t5, feed_forward_proj="gated-gelu")),
        tokenizer_2=t5_tokenizer(),
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=16, num_layers=1, num_single_layers=1, axes_dims_rope=(4, 6, 6), **HEADS, **text
        ),
    )


def flux_kontext_pipeline():
    return diffusers.FluxKontextPipeline(**flux_pipeline().components)


def flux2_klein_pipeline():
    blocks = ("block_out_channels", "down_block_types", "up_block_types", "norm_num_groups", "latent_channels")
    vae = diffusers.AutoencoderKLFlux2(**{name: tiny_vae().config[name] for name in blocks}, layers_per_block=1)
    vae.bn.running_mean.uniform_(-0.5, 0.5)
    vae.bn.running_var.uniform_(2.0, 4.0)
    text = {"joint_attention_dim": 48, "timestep_guidance_channels": 32, "guidance_embeds": False}
    return diffusers.Flux2KleinPipeline(
        scheduler=flow(shift=3.0, use_dynamic_shifting=True),
        vae=vae,
        text_encoder=qwen3(transformers.Qwen3ForCausalLM, 31),
        tokenizer=qwen_tokenizer(),
        transformer=diffusers.Flux2Transformer2DModel(
            in_channels=16, num_layers=1, num_single_layers=1, axes_dims_rope=(4, 4, 4, 4), **HEADS, **text
        ),
    )


def qwen_image_pipeline():
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}
    text = {"hidden_size": 32, "num_hidden_layers": 2, "bos_token_id": None, "eos_token_id": None}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen2_5_VLConfig(
        text_config=LANGUAGE | text | {"rope_parameters": rope}, vision_config=vision
    )
    statistics = {"latents_mean": [-0.7, 0.1, 0.9, -0.3], "latents_std": [2.8, 1.4, 2.3, 1.2]}
    return diffusers.QwenImagePipeline(
        scheduler=flow(use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02),
        vae=diffusers.AutoencoderKLQwenImage(
            base_dim=8, z_dim=4, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[False], **statistics
        ),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=qwen_tokenizer(),
        transformer=diffusers.QwenImageTransformer2DModel(
            in_channels=16, out_channels=4, num_layers=2, joint_attention_dim=32, axes_dims_rope=(4, 6, 6), **HEADS
        ),
    )


def z_image_pipeline():
    sizes = {"dim": 48, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3, "cap_feat_dim": 16}
    transformer = diffusers.ZImageTransformer2DModel(in_channels=4, axes_dims=[4, 6, 6], **sizes)
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    text_encoder = qwen3(transformers.Qwen3Model, 3)
    return diffusers.ZImagePipeline(flow(shift=6.0), flux_vae(), text_encoder, qwen_tokenizer(), transformer)
