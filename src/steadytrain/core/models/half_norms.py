"""Let a frozen model's norms and upsampling stay in half precision, as they do in inference.

CUDA's autocast runs them in float32, and with them all that follows up to the next product. That costs a cast each way
and twice the memory, and gains little: their kernels sum in float32 anyway.
"""

from typing import Any

import torch
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn


class KeepsHalf(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        inputs = args[0] if args else next(iter(kwargs.values()))
        # A weight of another type, such as one that a script trains, needs autocast.
        if inputs.dtype == torch.float32 or any(weight.dtype != inputs.dtype for weight in self.parameters()):
            return super().forward(*args, **kwargs)
        with torch.autocast(inputs.device.type, enabled=False):
            return super().forward(*args, **kwargs)


class HalfGroupNorm(KeepsHalf, nn.GroupNorm): ...


class HalfLayerNorm(KeepsHalf, nn.LayerNorm): ...


class HalfRMSNorm(KeepsHalf, nn.RMSNorm): ...


class HalfUpsample2D(KeepsHalf, Upsample2D): ...


IN_EITHER_HALF: dict[type, type] = {nn.LayerNorm: HalfLayerNorm, nn.RMSNorm: HalfRMSNorm, Upsample2D: HalfUpsample2D}
# Group norms in bf16 would add a tenth to the error of an adapter's gradient.
HALF_LAYERS = {torch.bfloat16: IN_EITHER_HALF, torch.float16: IN_EITHER_HALF | {nn.GroupNorm: HalfGroupNorm}}


def keep_norms_in_half(model: nn.Module, dtype: torch.dtype) -> None:
    """Parameters and their names stay as they are."""
    for layer in model.modules():
        if type(layer) in HALF_LAYERS.get(dtype, ()):
            layer.__class__ = HALF_LAYERS[dtype][type(layer)]
