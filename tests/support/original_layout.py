"""Write a diffusers pipeline's weights under the names that single-file releases of SD, SDXL and SD3 use."""

import re

import torch

RESNET_NAMES = {
    r"\.norm1\.": ".in_layers.0.",
    r"\.conv1\.": ".in_layers.2.",
    r"\.time_emb_proj\.": ".emb_layers.1.",
    r"\.norm2\.": ".out_layers.0.",
    r"\.conv2\.": ".out_layers.3.",
    r"\.conv_shortcut\.": ".skip_connection.",
}
OPEN_CLIP_NAMES = {
    r"^embeddings\.position_embedding\.weight": "positional_embedding",
    r"^embeddings\.": "",
    r"^encoder\.layers": "transformer.resblocks",
    r"^final_layer_norm": "ln_final",
    r"layer_norm(\d)": r"ln_\1",
    r"self_attn\.qkv\.": "attn.in_proj_",
    r"self_attn": "attn",
    r"fc1": "c_fc",
    r"fc2": "c_proj",
}
MMDIT_NAMES = {
    r"^pos_embed\.proj": "x_embedder.proj",
    r"^pos_embed\.": "",
    r"^time_text_embed\.timestep_embedder\.linear_(\d)": lambda m: f"t_embedder.mlp.{2 * int(m[1]) - 2}",
    r"^time_text_embed\.text_embedder\.linear_(\d)": lambda m: f"y_embedder.mlp.{2 * int(m[1]) - 2}",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    r"^proj_out": "final_layer.linear",
    r"^transformer_blocks": "joint_blocks",
    r"norm1_context\.linear": "context_block.adaLN_modulation.1",
    r"norm1\.linear": "x_block.adaLN_modulation.1",
    r"(attn2?)\.(qkv|norm_[qk]|to_out\.0)": r"x_block.\1.\2",
    r"attn\.(added_qkv|norm_added_[qk]|to_add_out)": r"context_block.attn.\1",
    r"added_qkv": "qkv",
    r"norm_(?:added_)?([qk])": r"ln_\1",
    r"to_out\.0|to_add_out": "proj",
    r"\.ff\.": ".x_block.mlp.",
    r"\.ff_context\.": ".context_block.mlp.",
    r"net\.0\.proj": "fc1",
    r"net\.2": "fc2",
}
Z_IMAGE_NAMES = {r"^all_(\w+)\.2-1": r"\1", r"to_out\.0": "out", r"norm_([qk])\.": r"\1_norm."}
FLUX_SINGLE_NAMES = {
    r"single_transformer_blocks": "single_blocks",
    r"proj_mlp|attn\.to_qkv_mlp_proj": "linear1",
    r"proj_out|attn\.to_out": "linear2",
    r"norm\.linear": "modulation.lin",
    r"attn\.norm_q\.weight": "norm.query_norm.scale",
    r"attn\.norm_k\.weight": "norm.key_norm.scale",
}
FLUX_NAMES = {
    r"^transformer_blocks": "double_blocks",
    r"\.attn\.(added_qkv|to_add_out|norm_added_.)": r".txt_attn.\1",
    r"\.attn\.": ".img_attn.",
    r"added_qkv": "qkv",
    r"to_add_out|to_out\.0": "proj",
    r"norm_(added_)?q\.weight": "norm.query_norm.scale",
    r"norm_(added_)?k\.weight": "norm.key_norm.scale",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
    r"net\.0\.proj|linear_in": "0",
    r"net\.2|linear_out": "2",
    r"norm1\.linear": "img_mod.lin",
    r"norm1_context\.linear": "txt_mod.lin",
    r"(modulation\w*)\.linear": r"\1.lin",
    r"^time_\w+\.timestep_embedder": "time_in",
    r"^time_\w+\.guidance_embedder": "guidance_in",
    r"^time_\w+\.text_embedder": "vector_in",
    r"linear_1": "in_layer",
    r"linear_2": "out_layer",
    r"^x_embedder": "img_in",
    r"^context_embedder": "txt_in",
    r"^proj_out": "final_layer.linear",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
}


def original_tensors(pipeline, open_clip=False):
    """`open_clip` chooses SD 2.x's layout over SD 1.x's."""
    parts = {"first_stage_model.": vae_tensors(pipeline.vae)}
    if hasattr(pipeline, "transformer"):
        parts["model.diffusion_model."] = mmdit_tensors(pipeline.transformer)
        parts["text_encoders.clip_l.transformer."] = clip_tensors(pipeline.text_encoder)
        parts["text_encoders.clip_g.transformer."] = clip_tensors(pipeline.text_encoder_2)
        parts["text_encoders.t5xxl.transformer."] = pipeline.text_encoder_3.state_dict()
    else:
        parts["model.diffusion_model."] = unet_tensors(pipeline.unet)
        if hasattr(pipeline, "text_encoder_2"):
            parts["conditioner.embedders.0.transformer."] = clip_tensors(pipeline.text_encoder)
            parts["conditioner.embedders.1.model."] = open_clip_tensors(pipeline.text_encoder_2)
        elif open_clip:
            parts["cond_stage_model.model."] = open_clip_tensors(pipeline.text_encoder)
        else:
            parts["cond_stage_model.transformer."] = clip_tensors(pipeline.text_encoder)
    return {prefix + key: value.contiguous().clone() for prefix, part in parts.items() for key, value in part.items()}


def renamed(tensors, rules, only=""):
    def rename(key):
        for pattern, replacement in rules.items():
            key = re.sub(pattern, replacement, key)
        return key

    return {rename(key) if only in key else key: value for key, value in tensors.items()}


def fused(tensors, pattern, name):
    """Stack the q, k and v projections whose names fit the pattern."""
    for key in [key for key in tensors if pattern.format("q") in key]:
        rows = [tensors.pop(key.replace(pattern.format("q"), pattern.format(letter))) for letter in "qkv"]
        tensors[key.replace(pattern.format("q"), name)] = torch.cat(rows)
    return tensors


def unet_tensors(unet):
    stride = unet.config.layers_per_block + 1

    def block(side, offset):
        return lambda m: f"{side}.{offset + stride * int(m[1]) + int(m[3])}.{int(m[2] == 'attentions')}"

    def upsampler(m):
        return f"output_blocks.{stride * (int(m[1]) + 1) - 1}.{1 + hasattr(unet.up_blocks[int(m[1])], 'attentions')}"

    rules = {
        r"^conv_in": "input_blocks.0.0",
        r"^conv_norm_out": "out.0",
        r"^conv_out": "out.2",
        r"^time_embedding\.linear_(\d)": lambda m: f"time_embed.{2 * int(m[1]) - 2}",
        r"^add_embedding\.linear_(\d)": lambda m: f"label_emb.0.{2 * int(m[1]) - 2}",
        r"^down_blocks\.(\d)\.(resnets|attentions)\.(\d)": block("input_blocks", 1),
        r"^up_blocks\.(\d)\.(resnets|attentions)\.(\d)": block("output_blocks", 0),
        r"^down_blocks\.(\d)\.downsamplers\.0\.conv": lambda m: f"input_blocks.{stride * (int(m[1]) + 1)}.0.op",
        r"^up_blocks\.(\d)\.upsamplers\.0": upsampler,
        r"^mid_block\.resnets\.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
        r"^mid_block\.attentions\.0": "middle_block.1",
    }
    return renamed(renamed(unet.state_dict(), RESNET_NAMES, only="resnets"), rules)


def vae_tensors(vae):
    last = len(vae.decoder.up_blocks) - 1
    rules = {
        r"conv_norm_out": "norm_out",
        r"conv_shortcut": "nin_shortcut",
        r"mid_block\.resnets\.(\d)": lambda m: f"mid.block_{int(m[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1",
        r"group_norm": "norm",
        r"to_out\.0": "proj_out",
        r"to_([qkv])": r"\1",
        r"down_blocks": "down",
        r"up_blocks\.(\d)": lambda m: f"up.{last - int(m[1])}",
        r"resnets": "block",
        r"samplers\.0": "sample",
    }
    tensors = renamed(vae.state_dict(), rules)
    # The original attention is made of 1 x 1 convolutions.
    return {key: value[..., None, None] if value.dim() == 2 else value for key, value in tensors.items()}


def clip_tensors(encoder):
    return renamed(encoder.state_dict(), {r"^(?!text_)": "text_model."})


def open_clip_tensors(encoder):
    tensors = fused(renamed(encoder.state_dict(), {r"^text_model\.": ""}), ".{}_proj.", ".qkv.")
    if "text_projection.weight" in tensors:
        tensors["text_projection"] = tensors.pop("text_projection.weight").T
    return renamed(tensors, OPEN_CLIP_NAMES)


def flow_tensors(transformer):
    """Name a FLUX, klein, Qwen-Image or Z-Image transformer's tensors as ComfyUI's files do."""
    tensors, kind = dict(transformer.state_dict()), type(transformer).__name__
    if kind.startswith("ZImage"):
        tensors = renamed(fused(tensors, ".to_{}.", ".qkv."), Z_IMAGE_NAMES)
    elif kind.startswith("Flux"):
        tensors = fused(fused(tensors, ".to_{}.", ".qkv."), ".add_{}_proj.", ".added_qkv.")
        for key in list(tensors):
            if ".proj_mlp." in key:
                qkv = tensors.pop(key.replace("proj_mlp", "attn.qkv"))
                tensors[key] = torch.cat([qkv, tensors[key]])
            elif key.startswith("norm_out."):
                tensors[key] = tensors[key].roll(len(tensors[key]) // 2, 0)
        tensors = renamed(renamed(tensors, FLUX_SINGLE_NAMES, only="single_transformer"), FLUX_NAMES)
    return {key: value.contiguous().clone() for key, value in tensors.items()}


def mmdit_tensors(transformer):
    tensors = fused(fused(transformer.state_dict(), ".to_{}.", ".qkv."), ".add_{}_proj.", ".added_qkv.")
    # The two closing norms have the shift first in the original, and the scale first in diffusers.
    closing = ("norm_out.", f"transformer_blocks.{transformer.config.num_layers - 1}.norm1_context.")
    tensors = {
        key: value.roll(len(value) // 2, 0) if key.startswith(closing) else value for key, value in tensors.items()
    }
    return renamed(tensors, MMDIT_NAMES)


def in_fp8(tensors, scale_name=None):
    """Store the blocks' matrices in fp8, with a scale each if it has a name. Also return what they stand for."""
    stored, meant = dict(tensors), dict(tensors)
    for key, weight in tensors.items():
        if weight.dim() == 2 and re.search(r"(blocks|layers)\.\d", key):
            scale = weight.abs().max() / 448 if scale_name else 1
            stored[key] = (weight / scale).to(torch.float8_e4m3fn)
            meant[key] = stored[key].float() * scale
            if scale_name:
                stored[key.removesuffix("weight") + scale_name] = scale
    return stored, meant
