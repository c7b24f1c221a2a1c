"""Export an adapter in kohya's format, which ComfyUI and A1111 load.

A layer's path is joined with underscores behind a prefix for its model, and the layer has the tensors
`lora_down.weight`, `lora_up.weight` and `alpha`. A loader adds `alpha / rank * up @ down` to the layer's weight.
"""

import re
from pathlib import Path

import safetensors.torch
import torch

from steadytrain.core.adapter_files import AdapterFile, read_adapter
from steadytrain.core.console import first_few, warn
from steadytrain.core.errors import InputError, NumericalError
from steadytrain.core.files import write_atomically
from steadytrain.diffusion.sd3_rescue import has_misplaced_encoder

_KOHYA_PREFIXES = {
    "sd1": {"unet": "lora_unet", "text_encoder": "lora_te"},
    "sd2": {"unet": "lora_unet", "text_encoder": "lora_te"},
    "sdxl": {"unet": "lora_unet", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"},
    "sd3": {"transformer": "lora_transformer", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"},
}
# A1111 sorts adapters by these, and hides those of another family than the loaded model.
_KOHYA_HEADERS = {
    "sd1": {"ss_base_model_version": "sd_v1"},
    "sd2": {"ss_v2": "True"},
    "sdxl": {"ss_base_model_version": "sdxl_base_v1-0"},
    "sd3": {"ss_base_model_version": "sd3"},
}
_FAMILY_BY_TEXT_WIDTH = {768: "sd1", 1024: "sd2", 2048: "sdxl"}
# SDXL's UNet alone has size conditioning and stacks of transformer blocks.
_SDXL_ONLY_LAYER = re.compile(r"add_embedding|transformer_blocks\.[1-9]")
_SD3_LAYER = re.compile(
    r"transformer\.(transformer_blocks\.\d+\.(attn2?|ff|ff_context|norm1|norm1_context)\..+"
    r"|(pos_embed|time_text_embed|norm_out)\..+|context_embedder|proj_out)"
)


def kohya_file_name(folder: Path) -> str:
    """Name the export, relative to the adapter's folder. The tools list adapters by file name."""
    return f"kohya/{folder.resolve().name}.safetensors"


def export_kohya(adapter: Path, destination: Path) -> None:
    """Write an SD, SDXL or SD3 adapter, given as its file or the folder that holds it, to a .safetensors file."""
    source = read_adapter(adapter)
    if destination.suffix != ".safetensors":
        raise InputError(f"{destination} must end in .safetensors, or ComfyUI and A1111 will not list it.")
    if destination.exists() and destination.samefile(source.path):
        raise InputError(f"{destination} is the adapter itself. Export it under another name.")
    if broken := [key for key, tensor in source.tensors.items() if not tensor.isfinite().all()]:
        raise NumericalError(
            f"{source.path} has NaN or infinite values in {first_few(broken)}. Use an earlier checkpoint."
        )

    if has_misplaced_encoder(source):
        raise InputError(
            f"{source.path} has text encoder 2's adapter filed under encoder 1's name. Resume it with the SD3 "
            "trainer's --recover_checkpoint, and export what that saves."
        )

    family = _adapter_family(source)
    data = safetensors.torch.save(_kohya_tensors(source, family), _KOHYA_HEADERS[family])
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(destination, data)
    except OSError as error:
        raise InputError(f"{destination} cannot be written: {error.strerror}.") from error
    _warn_of_loader_gaps(source, family)


def _adapter_family(source: AdapterFile) -> str:
    if "transformer" in source.roles:
        return "sd3"
    layers = source.layers("unet")
    if "text_encoder_2" in source.roles or any(map(_SDXL_ONLY_LAYER.search, layers)):
        return "sdxl"
    for layer in layers:
        if layer.endswith(("attn2.to_k", "attn2.to_v")):
            return _FAMILY_BY_TEXT_WIDTH.get(source.tensors[f"{layer}.lora_A.weight"].shape[1], "sd1")
    return "sd1"


def _kohya_tensors(source: AdapterFile, family: str) -> dict[str, torch.Tensor]:
    tensors = {}
    for layer, alpha in source.alphas.items():
        role, _, path = layer.partition(".")
        if role not in _KOHYA_PREFIXES[family] or (role == "transformer" and not _SD3_LAYER.fullmatch(layer)):
            raise InputError(
                f"{source.path} adapts {layer}. Only the UNet or transformer and the CLIP text encoders of SD, SDXL "
                "and SD3 can be exported."
            )
        name = f"{_KOHYA_PREFIXES[family][role]}_{path.replace('.', '_')}"
        down = tensors[f"{name}.lora_down.weight"] = source.tensors[f"{layer}.lora_A.weight"]
        tensors[f"{name}.lora_up.weight"] = source.tensors[f"{layer}.lora_B.weight"]
        tensors[f"{name}.alpha"] = torch.tensor(alpha, dtype=torch.float32)
        if (magnitude := source.tensors.get(f"{layer}.lora_magnitude_vector")) is not None:
            # The shape tells loaders that there is one magnitude for each output, rather than for each input.
            tensors[f"{name}.dora_scale"] = magnitude.reshape(-1, *[1] * (down.dim() - 1))
    return tensors


def _warn_of_loader_gaps(source: AdapterFile, family: str) -> None:
    if source.uses_dora:
        warn(
            "This is a DoRA adapter, and the tools normalise DoRA in their own ways: ComfyUI comes close to the "
            "trained model, and A1111 does not. For an exact match there, train without --use_dora."
        )
    if family == "sd3":
        warn("ComfyUI loads this file, but A1111 1.10 loads no SD3 adapter in kohya's format.")
    unknown_to_a1111 = ("unet.add_embedding.", "unet.up_blocks.0.upsamplers.")
    if family == "sdxl" and (skipped := [layer for layer in source.alphas if layer.startswith(unknown_to_a1111)]):
        warn(f"A1111 will skip {first_few(skipped)}. ComfyUI applies every layer.")
