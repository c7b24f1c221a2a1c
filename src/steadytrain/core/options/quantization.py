"""How a frozen base is quantized: by `--quantize_base`, or by a file of bitsandbytes' settings."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from steadytrain.core.console import did_you_mean
from steadytrain.core.errors import InputError

QUANTIZED_KINDS = ("fp8", "int8", "nf4", "fp4")
# The keys of BitsAndBytesConfig, with its defaults.
BNB_DEFAULTS: dict[str, Any] = {
    "load_in_4bit": False,
    "load_in_8bit": False,
    "bnb_4bit_quant_type": "fp4",
    "bnb_4bit_use_double_quant": False,
    "llm_int8_threshold": 6.0,
    "llm_int8_skip_modules": [],
    "llm_int8_has_fp16_weight": False,
    "llm_int8_enable_fp32_cpu_offload": False,
}
# The run's precision overrides the first, the second only relabels the bytes, and the rest come from `to_dict`.
BNB_WITHOUT_EFFECT = (
    *("bnb_4bit_compute_dtype", "bnb_4bit_quant_storage"),
    *("quant_method", "_load_in_4bit", "_load_in_8bit"),
)


class Quantization(NamedTuple):
    kind: str  # one of QUANTIZED_KINDS
    double: bool = True  # whether the scales of 4-bit weights are quantized in turn
    threshold: float = 6.0  # above which int8 multiplies an input's features in 16 bits; 0 for none
    skipped: tuple[str, ...] = ()  # modules that keep their precision, by any part of their path


def read_bnb_config(path: str, flag: str) -> Quantization:
    try:
        given = dict(json.loads(Path(path).expanduser().read_bytes()))
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{flag}: cannot read a JSON object from {path}: {error}") from error
    given = {key: value for key, value in given.items() if value is not None and key not in BNB_WITHOUT_EFFECT}
    config = BNB_DEFAULTS | given
    if fault := next(filter(None, (_bnb_fault(str(key), value) for key, value in given.items())), None):
        raise InputError(f"{flag}: in {path}, {fault}")
    if config["load_in_4bit"] == config["load_in_8bit"]:
        raise InputError(f"{flag}: {path} must set one of load_in_4bit and load_in_8bit.")
    return Quantization(
        config["bnb_4bit_quant_type"] if config["load_in_4bit"] else "int8",
        config["bnb_4bit_use_double_quant"],
        float(config["llm_int8_threshold"]),
        tuple(config["llm_int8_skip_modules"]),
    )


def _bnb_fault(key: str, value: Any) -> str | None:
    if key not in BNB_DEFAULTS:
        return f"{key} is no setting of bitsandbytes.{did_you_mean(key, [*BNB_DEFAULTS, *BNB_WITHOUT_EFFECT])}"
    if key == "bnb_4bit_quant_type":
        is_valid, wanted = value in ("nf4", "fp4"), '"nf4" or "fp4"'
    elif key == "llm_int8_threshold":
        is_valid, wanted = type(value) in (int, float) and 0 <= value < 1e30, "a number of at least 0"
    elif key == "llm_int8_skip_modules":
        is_valid, wanted = isinstance(value, list) and all(isinstance(name, str) for name in value), "a list of names"
    elif key in ("llm_int8_has_fp16_weight", "llm_int8_enable_fp32_cpu_offload"):
        is_valid, wanted = value is False, "false, as the base is held quantized and on one device"
    else:
        is_valid, wanted = isinstance(value, bool), "true or false"
    return None if is_valid else f"{key} must be {wanted}, not {json.dumps(value)}."
