"""A frozen linear layer that stores its weight in 8-bit floats, and multiplies in the run's precision."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from steadytrain.core.errors import InputError

FP8 = torch.float8_e4m3fn
SMALLEST_FP8_SCALE = 2.0**-24  # the smallest number of fp16


class Fp8Linear(nn.Linear):
    """The weight is typed as bytes, so that no library casts it, copies its type for an adapter or refuses to send it.

    Each row has a scale, or most of a model's weights would lie below fp8's full precision. It is a power of two,
    which makes the widened weight the same in every precision.
    """

    scale: Tensor

    def __init__(self, weight: Tensor, bias: nn.Parameter | None) -> None:
        super().__init__(weight.shape[1], len(weight), bias=False, device="meta")
        largest = weight.abs().amax(dim=1, keepdim=True).float()
        scale = (largest / torch.finfo(FP8).max).clamp(min=SMALLEST_FP8_SCALE).log2().ceil().exp2().to(weight.dtype)
        self.weight = nn.Parameter((weight / scale).to(FP8).view(torch.uint8), requires_grad=False)
        self.register_parameter("bias", bias)
        self.register_buffer("scale", scale)

    def forward(self, inputs: Tensor) -> Tensor:
        return Fp8Product.apply(inputs, self.weight, self.scale, self.bias)


class Fp8Product(torch.autograd.Function):
    """Widens the weight again for the backward pass. Autograd would keep every widened weight until then."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(codes, scale)
        return linear(inputs, widen_fp8(codes, scale), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        for_inputs, _, _, for_bias = context.needs_input_grad
        return (
            gradient @ widen_fp8(*context.saved_tensors).to(gradient.dtype) if for_inputs else None,
            None,
            None,
            gradient.reshape(-1, gradient.shape[-1]).sum(0) if for_bias else None,
        )


def widen_fp8(codes: Tensor, scale: Tensor) -> Tensor:
    return codes.view(FP8).to(scale.dtype).mul_(scale)


def require_fp8_storage(device: torch.device) -> None:
    """Apple's GPUs have no 8-bit floats in older releases of torch."""
    try:
        torch.ones(1, device=device).to(FP8).float()
    except (TypeError, RuntimeError) as error:
        raise InputError(f"--quantize_base fp8 does not work on {device.type} ({error}). Use nf4.") from error
