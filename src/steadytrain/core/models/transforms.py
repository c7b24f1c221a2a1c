"""Compiling, quantizing and activation checkpointing. All work in place, so parameters keep their names."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from steadytrain.core.errors import import_extra

# One compiled function serves blocks of several widths, each at every bucket's size until its shapes turn dynamic.
RECOMPILE_LIMIT = 64


class CompileSettings(NamedTuple):
    by_block: bool  # compile the repeated blocks, rather than whole models
    arguments: dict[str, Any]  # of torch.compile


def compile_models(models: Iterable[torch.nn.Module], settings: CompileSettings) -> None:
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, RECOMPILE_LIMIT)
    for model in models:
        for part in (repeated_blocks(model) if settings.by_block else []) or [model]:
            part.compile(**settings.arguments)


def repeated_blocks(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Find the transformer blocks. Models that list none for compiling, like SD3, name them as indivisible."""
    kinds = getattr(model, "_repeated_blocks", None) or getattr(model, "_no_split_modules", None) or ()
    return [module for module in model.modules() if type(module).__name__ in kinds]


def quantize_blocks(model: torch.nn.Module, kind: str, device: torch.device) -> None:
    """Replace the linear layers of the transformer blocks by bitsandbytes' `nf4` or `int8` ones, on `device`.

    Layers move one at a time, so the unquantized model never has to fit there. Embeddings, convolutions and the
    output layers keep their precision: they are small, and sensitive.
    """
    layers = import_extra("bitsandbytes", "--quantize_base").nn
    for parent in [module for block in repeated_blocks(model) for module in block.modules()]:
        for name, dense in list(parent.named_children()):
            if type(dense) is not torch.nn.Linear:
                continue
            sizes = (dense.in_features, dense.out_features, dense.bias is not None)
            if kind == "nf4":
                quantized = layers.Linear4bit(*sizes, dense.weight.dtype, quant_type="nf4", device="meta")
                quantized.weight = layers.Params4bit(dense.weight.data, quant_type="nf4", module=quantized)
            else:
                quantized = layers.Linear8bitLt(*sizes, has_fp16_weights=False, device="meta")
                quantized.weight = layers.Int8Params(dense.weight.data, requires_grad=False, has_fp16_weights=False)
            quantized.bias = dense.bias
            setattr(parent, name, quantized.to(device))
    # peft picks its layer classes by these marks.
    vars(model)["is_loaded_in_4bit" if kind == "nf4" else "is_loaded_in_8bit"] = True


def recompute_activations(model: Any) -> None:
    """Switch on the non-reentrant kind. transformers is renaming the method, and warns about the old name."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
