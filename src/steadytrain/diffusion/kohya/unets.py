"""How other tools name the layers of SD and SDXL, and how to tell the two families' adapters apart."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from steadytrain.core.lora.format import AdapterFile
from steadytrain.diffusion.kohya.names import KohyaLayout, KohyaNames, OriginalLayer

SD2_TEXT_WIDTH = 1024
SDXL_FIRST_WIDTH = 320
ORIGINAL_UNET_NAMES = {
    "conv_in": "input_blocks.0.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    # Within a ResNet.
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
# Size conditioning, and stacks of transformer blocks.
_LAYERS_BEYOND_SD = re.compile(r"add_embedding|transformer_blocks\.[1-9]")


def _sd_names(adapter: AdapterFile) -> KohyaNames:
    is_sd2 = _adapted_text_width(adapter) == SD2_TEXT_WIDTH
    header = {"ss_v2": "True"} if is_sd2 else {"ss_base_model_version": "sd_v1"}
    return KohyaNames({"unet": "lora_unet", "text_encoder": "lora_te"}, header)


def _sdxl_names(adapter: AdapterFile) -> KohyaNames:
    """sd-scripts knows the UNet's layers only by their original names. The other tools know those too."""
    depth = _resnets_a_block(adapter)
    layers = adapter.layers("unet") if depth else []
    return KohyaNames(
        {"unet": "lora_unet", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"},
        {"ss_base_model_version": "sdxl_base_v1-0", "modelspec.architecture": "stable-diffusion-xl-v1-base/lora"},
        renamed={layer: _original_unet_name(layer.removeprefix("unet."), depth) for layer in layers},
    )


def _is_sd_adapter(adapter: AdapterFile, trained_with: Mapping[str, Any]) -> bool:
    return set(adapter.roles) <= {"unet", "text_encoder"} and not _outgrows_sd(adapter, trained_with)


def _is_sdxl_adapter(adapter: AdapterFile, trained_with: Mapping[str, Any]) -> bool:
    return set(adapter.roles) <= {"unet", "text_encoder", "text_encoder_2"} and _outgrows_sd(adapter, trained_with)


def _original_layers(config: Mapping[str, Any], layers: Collection[str]) -> dict[str, OriginalLayer]:
    """An upsampler moves up by one place in a block that has no attention."""
    table = {_original_unet_name(layer, config["layers_per_block"]): OriginalLayer([layer]) for layer in layers}
    return table | {re.sub(r"\.2\.conv$", ".1.conv", name): layer for name, layer in table.items()}


SD_LAYOUT = KohyaLayout(_sd_names, _is_sd_adapter, _original_layers)
SDXL_LAYOUT = KohyaLayout(_sdxl_names, _is_sdxl_adapter, _original_layers)


def _adapted_text_width(adapter: AdapterFile) -> int:
    """Read the width of the text embeddings from the UNet's cross-attention; 0 if that is not adapted."""
    layers = (layer for layer in adapter.layers("unet") if layer.endswith(("attn2.to_k", "attn2.to_v")))
    return next((adapter.tensors[f"{layer}.lora_A.weight"].shape[1] for layer in layers), 0)


def _outgrows_sd(adapter: AdapterFile, trained_with: Mapping[str, Any]) -> bool:
    """Tell whether a UNet's adapter shows a larger model than SD 1 and 2."""
    return (
        "text_encoder_2" in adapter.roles
        or _adapted_text_width(adapter) > SD2_TEXT_WIDTH
        or any(map(_LAYERS_BEYOND_SD.search, adapter.layers("unet")))
        or "enable_npu_flash_attention" in trained_with  # only SDXL's trainers record this flag
    )


def _original_unet_name(layer: str, depth: int) -> str:
    """The original code numbers the ResNets and samplers of each side in one run. A down block has `depth` ResNets."""
    if match := re.fullmatch(r"(down|up)_blocks\.(\d+)\.(\w+)\.(\d+)\.(.+)", layer):
        side, block, kind, number, rest = match.groups()
        first = (depth + 1) * int(block) + (side == "down")
        if kind.endswith("samplers"):
            return f"input_blocks.{first + depth}.0.op" if side == "down" else f"output_blocks.{first + depth}.2.conv"
        home = f"{'input' if side == 'down' else 'output'}_blocks.{first + int(number)}.{int(kind == 'attentions')}"
    elif match := re.fullmatch(r"mid_block\.(\w+)\.(\d+)\.(.+)", layer):
        kind, number, rest = match.groups()
        home = f"middle_block.{2 * int(number) + (kind == 'attentions')}"
    else:
        return ORIGINAL_UNET_NAMES.get(layer, layer)
    return f"{home}.{ORIGINAL_UNET_NAMES.get(rest, rest)}"


def _resnets_a_block(adapter: AdapterFile) -> int:
    """Every published model has two. Another's layers show the number if they reach the ends of both sides; else 0."""
    layers = [layer for layer in adapter.layers("unet") if "_block" in layer]
    if all(len(adapter.tensors[f"{layer}.lora_B.weight"]) % SDXL_FIRST_WIDTH == 0 for layer in layers):
        return 2
    places = re.findall(r"(down|up)_blocks\.\d+\.(?:resnets|attentions)\.(\d+)", " ".join(layers))
    down, up = (max((int(number) for found, number in places if found == side), default=-1) for side in ("down", "up"))
    return up if up == down + 1 else 0
