"""Quantize a frozen model in place, so that its parameters keep their names."""

from collections.abc import Callable
from typing import Any

import torch

from steadytrain.core.errors import import_extra
from steadytrain.core.models.compile import repeated_blocks
from steadytrain.core.models.fp8 import Fp8Linear
from steadytrain.core.options.quantization import Quantization

WEIGHTS_A_PIECE = 2**18  # a whole number of bitsandbytes' blocks


def quantize_blocks(
    model: torch.nn.Module,
    kind: str | Quantization,
    device: torch.device,
    read: Callable[[str], torch.Tensor] | None = None,
) -> None:
    """Replace the plain linear layers of the transformer blocks by quantized ones, on `device`, one at a time.

    `read` gives a tensor by its name, for a model that has no weights yet. Embeddings, convolutions and the output
    layers keep their precision: they are small, and sensitive.
    """
    settings = Quantization(kind) if isinstance(kind, str) else kind
    in_blocks = {id(module) for block in repeated_blocks(model) for module in block.modules()}
    names = [name for name, layer in model.named_modules() if id(layer) in in_blocks and type(layer) is torch.nn.Linear]
    for name in names:
        if not any(f".{skipped}." in f".{name}." for skipped in settings.skipped):
            dense = model.get_submodule(name)
            if read:
                dense.load_state_dict({part: read(f"{name}.{part}") for part in dense.state_dict()}, assign=True)
            model.set_submodule(name, _quantized_linear(dense, settings, device))
    if settings.kind != "fp8":  # peft picks its layer classes by these marks
        vars(model)["is_loaded_in_8bit" if settings.kind == "int8" else "is_loaded_in_4bit"] = True


def shrink_outlier_threshold(part: torch.nn.Module, factor: float) -> None:
    """int8 knows an outlier by its size. If a part's inputs are scaled down, its layers must expect smaller ones."""
    layer: Any
    for layer in part.modules():
        if type(layer).__name__ == "Linear8bitLt":
            layer.state.threshold /= factor


def _quantized_linear(dense: Any, settings: Quantization, device: torch.device) -> torch.nn.Module:
    weight, sizes = dense.weight.data, (dense.in_features, dense.out_features, dense.bias is not None)
    if settings.kind == "fp8":
        return Fp8Linear(weight.to(device), dense.bias).to(device)
    bnb = import_extra("bitsandbytes", "--quantize_base")
    layers = bnb.nn
    if settings.kind == "int8":
        layer = layers.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=settings.threshold, device="meta")
        layer.weight = layers.Int8Params(weight, requires_grad=False, has_fp16_weights=False)
    else:
        form: dict[str, Any] = {"quant_type": settings.kind, "compress_statistics": settings.double}
        layer = layers.Linear4bit(*sizes, weight.dtype, **form, device="meta")
        if device.type == "cpu":
            weight, layer.quant_state = _four_bits_in_pieces(bnb.functional, weight, settings)
            form |= {"quant_state": layer.quant_state, "bnb_quantized": True}
        layer.weight = layers.Params4bit(weight, **form, module=layer)
        # On such a CPU, the first evaluation would repack the weight for good, for a kernel that passes no gradient.
        layer.support_avx512bf16_for_cpu = False
        layer.register_forward_pre_hook(_autocast_input)
    layer.bias = dense.bias
    return layer.to(device)


def _autocast_input(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """A 4-bit layer answers in its input's type. After a norm, which CUDA's autocast runs in float32, that is wide."""
    kind = inputs[0].device.type
    return (inputs[0].to(torch.get_autocast_dtype(kind)),) if torch.is_autocast_enabled(kind) else inputs


def _four_bits_in_pieces(functional: Any, weight: torch.Tensor, settings: Quantization) -> tuple[torch.Tensor, Any]:
    """Give what `quantize_4bit` gives, which on a CPU takes nine times a half-precision weight's memory for it."""
    pieces = weight.flatten().split(WEIGHTS_A_PIECE)
    codes, states = zip(*(functional.quantize_4bit(piece, quant_type=settings.kind) for piece in pieces), strict=True)
    scales, nested = torch.cat([state.absmax for state in states]), {}
    if settings.double:
        nested["offset"] = scales.mean()
        scales, nested["state2"] = functional.quantize_blockwise(scales - nested["offset"], blocksize=256)
    form = {name: getattr(states[0], name) for name in ("code", "blocksize", "quant_type", "dtype")}
    return torch.cat(codes), functional.QuantState(scales, weight.shape, **form, **nested)
