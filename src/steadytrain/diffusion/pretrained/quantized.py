"""Recognise weights that a quantizer has written. Unless a config explains them, they would load without scales."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from steadytrain.core.errors import InputError

UNQUANTIZED_REMEDY = "Use the model in fp16, bf16 or fp32; --quantize_base then quantizes it for training."
# The factor by which an fp8 weight is multiplied, in ComfyUI's two spellings.
FP8_SCALE = re.compile(r"\.(scale_weight|weight_scale)$")
_OTHER_QUANTIZERS = re.compile(r"\.(quant_state|weight_scale_|weight\._data|_?weight_qdata)")


def quantized_keys(dtypes: Mapping[str, str]) -> list[str]:
    """List the tensors that show quantization: scales, a quantizer's state, and weights that are whole numbers."""
    return [
        key
        for key, dtype in dtypes.items()
        if FP8_SCALE.search(key) or _OTHER_QUANTIZERS.search(key) or (key.endswith("weight") and dtype[0] in "IU")
    ]


def refuse_quantized_files(paths: Iterable[Path]) -> None:
    for path in paths:
        # A pickle or a damaged file is left to the loader.
        with contextlib.suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            dtypes = {key: file.get_slice(key).get_dtype() for key in file.offset_keys()}
            if signs := quantized_keys(dtypes):
                raise InputError(f"{path} is already quantized (it holds {signs[0]}). {UNQUANTIZED_REMEDY}")
            refuse_scales(path, [key.removesuffix(".weight") for key in dtypes if dtypes[key][:2] == "F8"], dtypes)


def refuse_scales(path: Path, layers: Iterable[str], keys: Iterable[str]) -> None:
    """Quantizers differ in what they call a scale, but a plain layer has only a weight and a bias."""
    layers = set(layers)
    for key in keys:
        layer, _, name = key.replace(".weight.", ".").rpartition(".")
        if layer in layers and name not in ("weight", "bias"):
            raise InputError(f"{path} is already quantized (it holds {key}). {UNQUANTIZED_REMEDY}")
