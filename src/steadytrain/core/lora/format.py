"""Read and write LoRA files in diffusers' format.

Inside this package a key is `<role>.<layer>.lora_A.weight`, `.lora_B.weight` or `.lora_magnitude_vector`, and a CLIP
layer starts with `text_model.`. Stock diffusers loads that spelling under every version of transformers.
Other tools' files get the same endings, and keep their names of layers until a trainer translates them.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from steadytrain.core.checkpoints.reading import RunFolder
from steadytrain.core.errors import InputError

ADAPTER_FILE = "pytorch_lora_weights.safetensors"
ADAPTER_METADATA_KEY = "lora_adapter_metadata"
ADAPTER_KEY = re.compile(r"(?P<layer>.+)\.(?:lora_[AB]\.weight|lora_magnitude_vector)")
PEFT_ADAPTER_FILE = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
PARAMETER_RESPELLINGS = (
    (r"\.(lora_[AB]|lora_magnitude_vector)\.default\b", r".\1"),
    (r"\.lora_magnitude_vector\.weight$", ".lora_magnitude_vector"),
    (r"^(text_encoder\w*)\.encoder\.layers\.", r"\1.text_model.encoder.layers."),
)
FILE_RESPELLINGS = (
    (rf"^(\w+\.)?{re.escape(PEFT_PREFIX)}", r"\1"),
    (r"^(text_encoder\w*\..*)\.to_(q|k|v|out)_lora\.", r"\1.\2_proj.lora."),
    (r"(\.processor)?\.to_out_lora\.", ".to_out.0.lora."),
    (r"(\.processor)?\.(to_[qkv])_lora\.", r".\2.lora."),
    (r"\.(lora[._]|lora_linear_layer\.)?down\.weight$", ".lora_A.weight"),
    (r"\.(lora[._]|lora_linear_layer\.)?up\.weight$", ".lora_B.weight"),
    *PARAMETER_RESPELLINGS,
)


@dataclass(frozen=True)
class AdapterFile:
    """An adapter's tensors by key, and its alphas by `<role>.<layer>`."""

    path: Path
    tensors: dict[str, torch.Tensor]
    alphas: dict[str, float]
    header: dict[str, str] = field(default_factory=dict)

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

    def tensors_of(self, layer: str) -> dict[str, torch.Tensor]:
        """Return a layer's tensors by the endings of their keys."""
        endings = ("lora_A.weight", "lora_B.weight", "lora_magnitude_vector")
        return {ending: self.tensors[key] for ending in endings if (key := f"{layer}.{ending}") in self.tensors}

    def with_layers(self, layers: Iterable[tuple[str, Mapping[str, torch.Tensor], float]]) -> Self:
        """Replace the layers by these, each a name, the tensors by their endings, and an alpha."""
        tensors, alphas = dict[str, torch.Tensor](), dict[str, float]()
        for layer, own, alpha in layers:
            if layer in alphas:
                raise InputError(f"{self.path} adapts {layer} twice, under different names")
            tensors |= {f"{layer}.{ending}": tensor for ending, tensor in own.items()}
            alphas[layer] = alpha
        return replace(self, tensors=tensors, alphas=alphas)


def canonical_adapter_key(key: str, respellings: Iterable[tuple[str, str]] = PARAMETER_RESPELLINGS) -> str:
    """Bring the name of a live layer or parameter into this package's spelling."""
    for pattern, replacement in respellings:
        key = re.sub(pattern, replacement, key)
    return key


def read_adapter(path: Path) -> AdapterFile:
    """Read an adapter file, or the one in a folder."""
    if path.is_dir():
        path /= next((name for name in (ADAPTER_FILE, PEFT_ADAPTER_FILE) if (path / name).exists()), ADAPTER_FILE)
    try:
        with safe_open(path, "pt") as file:
            keys, header = file.keys(), file.metadata() or {}
            tensors = {canonical_adapter_key(key, FILE_RESPELLINGS): file.get_tensor(key).clone() for key in keys}
    except FileNotFoundError:
        raise InputError(f"There is no adapter file {path}") from None
    except (OSError, SafetensorError, ValueError) as error:
        raise InputError(f"{path} is not a whole safetensors file ({error})") from error
    if len(tensors) < len(keys):
        raise InputError(f"{path} holds a layer twice, under different names")

    config = _stored_config(path, header, is_pefts=any(key.startswith(PEFT_PREFIX) for key in keys))
    stored_alphas = {key.removesuffix(".alpha"): tensors.pop(key) for key in list(tensors) if key.endswith(".alpha")}
    if stray := [name for name in stored_alphas if re.search(r"\.lora(_\w+)?(\.|$)", name)]:  # it would not be applied
        raise InputError(f"{path} keeps its alphas under names that are not known here: it holds {stray[0]}.alpha")
    for layer in [key.removesuffix(".dora_scale") for key in tensors if key.endswith(".dora_scale")]:
        scale, up = tensors.pop(f"{layer}.dora_scale"), tensors.get(f"{layer}.lora_B.weight")
        if up is None or scale.shape[:1] != up.shape[:1] or scale.numel() != len(up):
            raise InputError(f"{path} has no DoRA magnitude for each output of {layer}, which is the kind peft knows")
        tensors[f"{layer}.lora_magnitude_vector"] = scale.view((1, -1, 1, 1) if up.dim() == 4 else -1)
    alphas = {}
    for key in tensors:
        match = ADAPTER_KEY.fullmatch(key)
        if not match or any(f"{match['layer']}.lora_{half}.weight" not in tensors for half in "AB"):
            raise InputError(f"{path} is not a LoRA adapter, or not that alone: it holds {key}")
        layer = match["layer"]
        down, up = (tensors[f"{layer}.lora_{half}.weight"] for half in "AB")
        if min(down.dim(), up.dim()) < 2 or not 0 < len(down) == up.shape[1] == math.prod(up.shape[1:]):
            raise InputError(f"{path} is not a LoRA adapter: the two halves of {layer} do not fit together")
        try:
            alpha = stored_alphas[layer] if layer in stored_alphas else _configured_alpha(config, layer, len(down))
            alphas[layer] = float(alpha)
        except (TypeError, ValueError, RuntimeError, OverflowError, re.error):
            alphas[layer] = math.nan
        if not 0 < alphas[layer] < math.inf:
            raise InputError(f"{path} gives {layer} an alpha that is no positive number")
        if (magnitude := tensors.get(f"{layer}.lora_magnitude_vector")) is not None and magnitude.numel() != len(up):
            raise InputError(f"{path} has no DoRA magnitude for each output of {layer}")
    if not tensors:
        raise InputError(f"{path} holds no tensors")
    return AdapterFile(path, tensors, alphas, header)


def refuse_earlier_result(path: Path) -> None:
    """An output folder keeps an earlier run's adapter in place until the last run has a result of its own."""
    if path.name == ADAPTER_FILE and RunFolder(path.parent).is_unfinished:
        raise InputError(
            f"{path} is from an earlier run, as the last one there has not finished. Name one of its checkpoints, or "
            "a copy of this file"
        )


def layer_patterns(values: Mapping[str, float], usual: float) -> dict[str, Any]:
    """Spell the ranks or alphas of a model's layers as peft's `rank_pattern` and `alpha_pattern` take them.

    There is one pattern for each value, as peft tries every pattern on every layer.
    """
    patterns = defaultdict(list)
    for name, value in values.items():
        if value != usual:
            name = name.removeprefix("text_model.")
            patterns[value].append(re.escape(name) if name.startswith("encoder.") else f"^{re.escape(name)}")
    return {"|".join(names): value for value, names in patterns.items()}


def write_adapter(
    path: Path, tensors: Mapping[str, torch.Tensor], rank: int, alpha: float, alphas: Mapping[str, float] | None = None
) -> None:
    """Write an adapter that `pipe.load_lora_weights` applies at the strength with which it was trained.

    `alphas` holds the layers that have one of their own.
    """
    # A header with one entry keeps the file's bytes reproducible: safetensors writes several in random order.
    metadata = diffusers_header(tensors, rank, alpha, alphas or {}) or {"format": "pt"}
    save_file({stored_key(key): item.detach().cpu().contiguous() for key, item in tensors.items()}, path, metadata)


def diffusers_header(
    tensors: Mapping[str, torch.Tensor], rank: int, alpha: float, alphas: Mapping[str, float]
) -> dict[str, str]:
    """Tell diffusers each layer's rank and alpha, unless all of them are `rank`."""
    ranks = {key.removesuffix(".lora_A.weight"): len(tensors[key]) for key in sorted(tensors) if ".lora_A." in key}
    alphas = {layer: alphas.get(layer, alpha) for layer in ranks}
    if {*ranks.values(), *alphas.values()} == {rank}:
        return {}
    config: dict[str, Any] = {}
    for role in sorted({layer.partition(".")[0] for layer in ranks}):
        own = {layer.partition(".")[2]: layer for layer in sorted(ranks) if layer.startswith(f"{role}.")}
        config |= {f"{role}.r": rank, f"{role}.lora_alpha": alpha}
        # diffusers 0.35 fails without this one, even if it is empty.
        config[f"{role}.rank_pattern"] = layer_patterns({name: ranks[own[name]] for name in own}, rank)
        if patterns := layer_patterns({name: alphas[own[name]] for name in own}, alpha):
            config[f"{role}.alpha_pattern"] = patterns
        config[f"{role}.use_dora"] = any(f"{layer}.lora_magnitude_vector" in tensors for layer in own.values())
        config[f"{role}.target_modules"] = [name.removeprefix("text_model.") for name in own]
    return {ADAPTER_METADATA_KEY: json.dumps(config)}


def stored_key(key: str) -> str:
    """transformers passes over a text encoder's DoRA magnitudes in silence, unless their keys end in `.weight`."""
    return re.sub(r"^(text_encoder.*magnitude_vector)$", r"\1.weight", key)


def _stored_config(path: Path, header: Mapping[str, str], is_pefts: bool) -> dict[str, Any]:
    """diffusers keeps the alpha in the header, and peft in a file beside the weights, which users may rename."""
    beside = path.with_name("adapter_config.json")
    source = beside if path.name == PEFT_ADAPTER_FILE or (is_pefts and beside.exists()) else path
    try:
        return dict(json.loads(beside.read_bytes() if source == beside else header.get(ADAPTER_METADATA_KEY, "{}")))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"The settings in {source}, which hold the adapter's alpha, cannot be read") from error


def _configured_alpha(config: Mapping[str, Any], layer: str, rank: int) -> float:
    """Read a layer's alpha from the header, folding in rsLoRA so that the scale is always alpha / rank."""
    role, _, name = layer.partition(".")
    config = {key.removeprefix(f"{role}."): value for key, value in config.items()}
    patterns = config.get("alpha_pattern") or {}
    spellings = (layer, name, name.removeprefix("text_model."))
    matching = (patterns[key] for key in patterns for name in spellings if re.fullmatch(rf"(.*\.)?({key})", name))
    alpha = next(matching, config.get("lora_alpha", rank))
    return alpha * rank**0.5 if config.get("use_rslora") else alpha
