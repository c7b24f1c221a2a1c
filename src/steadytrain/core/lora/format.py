"""Read and write LoRA files in diffusers' format.

Inside this package a key is `<role>.<layer>.lora_A.weight`, `.lora_B.weight` or `.lora_magnitude_vector`, and a CLIP
layer starts with `text_model.`. Stock diffusers loads that spelling under every version of transformers.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from steadytrain.core.errors import InputError

ADAPTER_FILE = "pytorch_lora_weights.safetensors"
ADAPTER_METADATA_KEY = "lora_adapter_metadata"
ADAPTER_KEY = re.compile(r"(?P<layer>\w+\..+)\.(?:lora_[AB]\.weight|lora_magnitude_vector)")
PEFT_ADAPTER_FILE = "adapter_model.safetensors"
KEY_RESPELLINGS = (
    # The file of a single model, from peft or `save_lora_adapter`, names no role.
    (r"^(base_model\.model\.)?(?=(down_blocks|mid_block|up_blocks)\.)", "unet."),
    (r"^(base_model\.model\.)?(?=(single_)?transformer_blocks\.)", "transformer."),
    (r"\.(lora_[AB]|lora_magnitude_vector)\.default\b", r".\1"),
    (r"\.lora_magnitude_vector\.weight$", ".lora_magnitude_vector"),
    (r"^(text_encoder\w*\..*)\.to_(q|k|v|out)_lora\.", r"\1.\2_proj.lora."),
    (r"(\.processor)?\.to_out_lora\.", ".to_out.0.lora."),
    (r"(\.processor)?\.(to_[qkv])_lora\.", r".\2.lora."),
    (r"\.lora(_linear_layer)?\.down\.", ".lora_A."),
    (r"\.lora(_linear_layer)?\.up\.", ".lora_B."),
    (r"^(text_encoder\w*)\.encoder\.layers\.", r"\1.text_model.encoder.layers."),
)


@dataclass(frozen=True)
class AdapterFile:
    """An adapter's tensors by key, and its alphas by `<role>.<layer>`."""

    path: Path
    tensors: dict[str, torch.Tensor]
    alphas: dict[str, float]

    @property
    def roles(self) -> list[str]:
        return sorted({layer.partition(".")[0] for layer in self.alphas})

    @property
    def uses_dora(self) -> bool:
        return any(key.endswith("lora_magnitude_vector") for key in self.tensors)

    def layers(self, role: str) -> list[str]:
        return [layer for layer in self.alphas if layer.startswith(f"{role}.")]

    def rank(self, layer: str) -> int:
        return self.tensors[f"{layer}.lora_A.weight"].shape[0]


def canonical_adapter_key(key: str) -> str:
    """Bring a key of any diffusers or peft release, or a live parameter's name, into this package's spelling."""
    for pattern, replacement in KEY_RESPELLINGS:
        key = re.sub(pattern, replacement, key)
    return key


def read_adapter(path: Path) -> AdapterFile:
    """Read an adapter file, or the one in a folder."""
    if path.is_dir():
        path /= next((name for name in (ADAPTER_FILE, PEFT_ADAPTER_FILE) if (path / name).exists()), ADAPTER_FILE)
    try:
        with safe_open(path, "pt") as file:
            tensors = {canonical_adapter_key(key): file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            config = json.loads((file.metadata() or {}).get(ADAPTER_METADATA_KEY, "{}"))
    except FileNotFoundError:
        raise InputError(f"There is no adapter file {path}") from None
    except (OSError, SafetensorError, ValueError) as error:
        raise InputError(f"{path} is not a whole safetensors file ({error})") from error

    if path.name == PEFT_ADAPTER_FILE:
        config = _peft_config(path.with_name("adapter_config.json"))
    stored_alphas = {key.removesuffix(".alpha"): tensors.pop(key) for key in list(tensors) if key.endswith(".alpha")}
    alphas = {}
    for key in tensors:
        match = ADAPTER_KEY.fullmatch(key)
        if not match or any(f"{match['layer']}.lora_{half}.weight" not in tensors for half in "AB"):
            raise InputError(f"{path} is not a LoRA adapter in diffusers' format: it holds {key}")
        layer = match["layer"]
        rank = tensors[f"{layer}.lora_A.weight"].shape[0]
        alphas[layer] = float(stored_alphas.get(layer, _configured_alpha(config, layer, rank)))
    if not tensors:
        raise InputError(f"{path} holds no tensors")
    return AdapterFile(path, tensors, alphas)


def write_adapter(path: Path, tensors: Mapping[str, torch.Tensor], rank: int, alpha: float) -> None:
    """Write an adapter that `pipe.load_lora_weights` applies at the strength with which it was trained."""
    # A header with one entry keeps the file's bytes reproducible: safetensors writes several in random order.
    metadata = {"format": "pt"}
    if alpha != rank:
        config: dict[str, Any] = {}
        for layer in sorted(key.removesuffix(".lora_A.weight") for key in tensors if key.endswith(".lora_A.weight")):
            role, _, name = layer.partition(".")
            config |= {f"{role}.r": rank, f"{role}.lora_alpha": alpha}
            config[f"{role}.rank_pattern"] = {}  # diffusers 0.35 fails without it
            config[f"{role}.use_dora"] = f"{layer}.lora_magnitude_vector" in tensors
            config.setdefault(f"{role}.target_modules", []).append(name.removeprefix("text_model."))
        metadata = {ADAPTER_METADATA_KEY: json.dumps(config)}
    # transformers passes over a text encoder's DoRA magnitudes in silence, unless their keys end in `.weight`.
    keys = (re.sub(r"^(text_encoder.*magnitude_vector)$", r"\1.weight", key) for key in tensors)
    save_file(
        {key: item.detach().cpu().contiguous() for key, item in zip(keys, tensors.values(), strict=True)},
        path,
        metadata,
    )


def _peft_config(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}, which holds the adapter's alpha, cannot be read") from error


def _configured_alpha(config: Mapping[str, Any], layer: str, rank: int) -> float:
    """Read a layer's alpha from the header, folding in rsLoRA so that the scale is always alpha / rank."""
    role = layer.partition(".")[0]
    config = {key.removeprefix(f"{role}."): value for key, value in config.items()}
    patterns = config.get("alpha_pattern") or {}
    matching = (value for pattern, value in patterns.items() if re.fullmatch(rf".*\.({pattern.lstrip('^')})", layer))
    alpha = next(matching, config.get("lora_alpha", rank))
    return alpha * rank**0.5 if config.get("use_rslora") else alpha
