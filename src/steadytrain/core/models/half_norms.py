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
        dtype, device = inputs.dtype, inputs.device.type
        # At small batches the host sets the pace, and `parameters()` and `torch.autocast` each cost it a cast's time.
        weights = self.parameters() if self._modules else self._parameters.values()
        # A weight of another type, such as one that a script trains, needs autocast.
        if dtype == torch.float32 or any(weight is not None and weight.dtype != dtype for weight in weights):
            return super().forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            with torch.autocast(device, enabled=False):
                return super().forward(*args, **kwargs)
        was_enabled = torch.is_autocast_enabled(device)
        torch.set_autocast_enabled(device, False)
        try:
            return super().forward(*args, **kwargs)
        finally:
            torch.set_autocast_enabled(device, was_enabled)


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
