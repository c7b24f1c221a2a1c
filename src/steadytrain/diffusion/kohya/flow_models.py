"""How other tools name the layers of the flow transformers.

Each table maps a name in the model's original code to diffusers' layers. The parts of a fused layer are joined by
spaces. diffusers has converters too, but they lose some alphas and layers, and know only the published sizes.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from steadytrain.core.errors import InputError
from steadytrain.core.lora.format import AdapterFile
from steadytrain.diffusion.kohya.names import KohyaLayout, KohyaNames, OriginalLayer
from steadytrain.diffusion.sd3_rescue import has_misplaced_encoder


def _joint_attention(image: str, text: str) -> dict[str, str]:
    """Give the table of the attention over two streams, with `{}` in their names for qkv and proj."""
    return {
        image.format("qkv"): "attn.to_q attn.to_k attn.to_v",
        image.format("proj"): "attn.to_out.0",
        text.format("qkv"): "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
        text.format("proj"): "attn.to_add_out",
    }


SD3_PUBLISHED_WIDTHS = (1536, 2432)  # Medium and Large
_SD3_LAYER = re.compile(
    r"transformer\.(transformer_blocks\.\d+\.(attn2?|ff|ff_context|norm1|norm1_context)\..+"
    r"|(pos_embed|time_text_embed|norm_out)\..+|context_embedder|proj_out)"
)
SD3_JOINT_BLOCK = _joint_attention("x_block.attn.{}", "context_block.attn.{}") | {
    "x_block.attn2.qkv": "attn2.to_q attn2.to_k attn2.to_v",
    "x_block.attn2.proj": "attn2.to_out.0",
    "x_block.mlp.fc1": "ff.net.0.proj",
    "x_block.mlp.fc2": "ff.net.2",
    "x_block.adaLN_modulation.1": "norm1.linear",
    "context_block.mlp.fc1": "ff_context.net.0.proj",
    "context_block.mlp.fc2": "ff_context.net.2",
    "context_block.adaLN_modulation.1": "norm1_context.linear",
}
SD3_OUTSIDE_BLOCKS = {
    "x_embedder.proj": "pos_embed.proj",
    "t_embedder.mlp.0": "time_text_embed.timestep_embedder.linear_1",
    "t_embedder.mlp.2": "time_text_embed.timestep_embedder.linear_2",
    "y_embedder.mlp.0": "time_text_embed.text_embedder.linear_1",
    "y_embedder.mlp.2": "time_text_embed.text_embedder.linear_2",
}
FLUX_DOUBLE_BLOCK = _joint_attention("img_attn.{}", "txt_attn.{}") | {
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "img_mod.lin": "norm1.linear",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
    "txt_mod.lin": "norm1_context.linear",
}
FLUX_SINGLE_BLOCK = {
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
    "linear2": "proj_out",
    "modulation.lin": "norm.linear",
}
XLABS_DOUBLE_BLOCK = _joint_attention("processor.{}_lora1", "processor.{}_lora2")
XLABS_SINGLE_BLOCK = {"processor.qkv_lora": "attn.to_q attn.to_k attn.to_v", "processor.proj_lora": "proj_out"}
KLEIN_DOUBLE_BLOCK = _joint_attention("img_attn.{}", "txt_attn.{}") | {
    "img_mlp.0": "ff.linear_in",
    "img_mlp.2": "ff.linear_out",
    "txt_mlp.0": "ff_context.linear_in",
    "txt_mlp.2": "ff_context.linear_out",
}
KLEIN_SINGLE_BLOCK = {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}
KLEIN_MODULATIONS = ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation")
Z_IMAGE_BLOCK = {"attention.qkv": "attention.to_q attention.to_k attention.to_v", "attention.out": "attention.to_out.0"}
Z_IMAGE_OUTSIDE_BLOCKS = {
    "x_embedder": "all_x_embedder.2-1",
    "final_layer.linear": "all_final_layer.2-1.linear",
    "final_layer.adaLN_modulation.1": "all_final_layer.2-1.adaLN_modulation.1",
}
# Of SD3 and both FLUX. A closing norm gives the shift first in the original, and the scale first in diffusers.
FINAL_LAYER = {
    "final_layer.linear": OriginalLayer(["proj_out"]),
    "final_layer.adaLN_modulation.1": OriginalLayer(["norm_out.linear"], swaps_halves=True),
}


def _layers(table: Mapping[str, str], theirs: str = "", ours: str = "") -> dict[str, OriginalLayer]:
    return {theirs + name: OriginalLayer([ours + part for part in parts.split()]) for name, parts in table.items()}


def _in_each_block(count: int, theirs: str, ours: str, table: Mapping[str, str]) -> dict[str, OriginalLayer]:
    blocks = (_layers(table, f"{theirs}.{number}.", f"{ours}.{number}.") for number in range(count))
    return {name: layer for block in blocks for name, layer in block.items()}


def _sd3_layers(config: Mapping[str, Any], layers: Collection[str]) -> dict[str, OriginalLayer]:
    """The last block's norm of the text is a closing one."""
    table = _in_each_block(config["num_layers"], "joint_blocks", "transformer_blocks", SD3_JOINT_BLOCK)
    last = f"joint_blocks.{config['num_layers'] - 1}.context_block.adaLN_modulation.1"
    return table | {last: table[last]._replace(swaps_halves=True)} | _layers(SD3_OUTSIDE_BLOCKS) | FINAL_LAYER


def _bfl_layers(
    config: Mapping[str, Any], double: Mapping[str, str], single: Mapping[str, str], embedders: str
) -> dict[str, OriginalLayer]:
    """Both FLUX have blocks with two streams, then blocks with one. diffusers gathers their embedders in a module."""
    outside = {"img_in": "x_embedder", "txt_in": "context_embedder"}
    for theirs, ours in (("time", "timestep"), ("guidance", "guidance"), ("vector", "text")):
        outside[f"{theirs}_in.in_layer"] = f"{embedders}.{ours}_embedder.linear_1"
        outside[f"{theirs}_in.out_layer"] = f"{embedders}.{ours}_embedder.linear_2"
    first = _in_each_block(config["num_layers"], "double_blocks", "transformer_blocks", double)
    second = _in_each_block(config["num_single_layers"], "single_blocks", "single_transformer_blocks", single)
    return first | second | _layers(outside) | FINAL_LAYER


def _flux_layers(config: Mapping[str, Any], layers: Collection[str]) -> dict[str, OriginalLayer]:
    double, single = FLUX_DOUBLE_BLOCK | XLABS_DOUBLE_BLOCK, FLUX_SINGLE_BLOCK | XLABS_SINGLE_BLOCK
    return _bfl_layers(config, double, single, "time_text_embed")


def _klein_layers(config: Mapping[str, Any], layers: Collection[str]) -> dict[str, OriginalLayer]:
    modulations = _layers({f"{name}.lin": f"{name}.linear" for name in KLEIN_MODULATIONS})
    return _bfl_layers(config, KLEIN_DOUBLE_BLOCK, KLEIN_SINGLE_BLOCK, "time_guidance_embed") | modulations


def _z_image_layers(config: Mapping[str, Any], layers: Collection[str]) -> dict[str, OriginalLayer]:
    table = _layers(Z_IMAGE_OUTSIDE_BLOCKS)
    for block in (layer.removesuffix("attention.to_q") for layer in layers if layer.endswith("attention.to_q")):
        table |= _layers(Z_IMAGE_BLOCK, block, block)
    return table


def _diffusers_names(adapter: AdapterFile) -> KohyaNames:
    """Only by diffusers' names does ComfyUI find a part of its fused layers in all families after SD3."""
    return KohyaNames({"transformer": "transformer", "text_encoder": "text_encoder"}, {}, keeps_names=True)


def _is_sd3_adapter(adapter: AdapterFile, trained_with: Mapping[str, Any]) -> bool:
    """FLUX and Qwen-Image give their attention the same names, so a name that fits is not enough."""
    layers = adapter.layers("transformer")
    if not layers or not all(map(_SD3_LAYER.fullmatch, layers)):
        return False
    inputs = [adapter.tensors[f"{layer}.lora_A.weight"].shape[1] for layer in layers if ".attn." in layer]
    keys, outputs = (sum(layer.endswith(name) for layer in layers) for name in ("add_k_proj", "to_add_out"))
    return (
        "precondition_outputs" in trained_with  # of the runs that record no family, only SD3's have this flag
        or "text_encoder_2" in adapter.roles
        or any(width in SD3_PUBLISHED_WIDTHS for width in inputs)
        or any(".attn2." in layer or ".pos_embed." in layer for layer in layers)
        or keys - 1 == outputs > 0  # the last block alone gives the text no output
    )


def _sd3_names(adapter: AdapterFile) -> KohyaNames:
    if has_misplaced_encoder(adapter):
        raise InputError(
            f"{adapter.path} has text encoder 2's adapter filed under encoder 1's name. Resume it with the SD3 "
            "trainer's --recover_checkpoint, and export what that saves."
        )
    if foreign := [layer for layer in adapter.layers("transformer") if not _SD3_LAYER.fullmatch(layer)]:
        raise InputError(f"{adapter.path} adapts {foreign[0]}, which SD3 does not have.")
    return KohyaNames(
        {"transformer": "lora_transformer", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"},
        {"ss_base_model_version": "sd3"},
        "ComfyUI loads this file, but A1111 1.10 loads no SD3 adapter in kohya's format.",
    )


SD3_LAYOUT = KohyaLayout(_sd3_names, _is_sd3_adapter, _sd3_layers)
FLOW_LAYOUT = KohyaLayout(_diffusers_names)
FLUX_LAYOUT = KohyaLayout(_diffusers_names, original_layers=_flux_layers)
KLEIN_LAYOUT = KohyaLayout(_diffusers_names, original_layers=_klein_layers)
Z_IMAGE_LAYOUT = KohyaLayout(_diffusers_names, original_layers=_z_image_layers)
