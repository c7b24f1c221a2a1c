"""Hold a frozen model's largest layers in 4 or 8 bits."""

import torch

from steadytrain.core.compiling import repeated_blocks
from steadytrain.core.optimizers import import_extra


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
