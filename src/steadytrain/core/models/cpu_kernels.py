"""Faster linear layers and convolutions on an x86 CPU.

torch multiplies matrices with MKL. On AMD's AVX-512 processors that has half the rate of oneDNN, which torch also ships
with; on those with only AVX2, MKL is the faster. And torch repacks a convolution's weights at every call, which
deep in a UNet takes longer than the convolution itself.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, unfold

SMALLEST_WIDE_LAYER = 256  # narrower layers, such as an adapter's, gain less than the detour costs


def use_cpu_kernels(model: nn.Module) -> None:
    """Give the model's wide layers the forward passes below. Parameters and their names stay as they are."""
    if not has_cpu_kernels():
        return
    for layer in model.modules():
        if type(layer) not in (nn.Linear, nn.Conv2d):
            continue
        assert isinstance(layer, nn.Linear | nn.Conv2d)
        if not layer.weight.is_cpu or min(layer.weight.shape[:2]) < SMALLEST_WIDE_LAYER:
            continue
        if isinstance(layer, nn.Linear):
            layer.__class__ = OneDnnLinear if onednn_pays_off() else nn.Linear
        elif layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
            layer.__class__ = PatchConv2d


def has_cpu_kernels() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def onednn_pays_off() -> bool:
    """Go by the hardware and not by a timing, so that a resumed run rounds as the first one did."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and has_onednn_product()


@functools.cache
def has_onednn_product() -> bool:
    """The operator is private to torch, so any release may drop it or change what it takes."""
    rows = torch.ones(2, 3, dtype=torch.float32, device="cpu")
    try:
        with torch.autocast("cpu", enabled=False):
            return OneDnnProduct.apply(rows, rows, rows[0, :2]).tolist() == [[4, 4], [4, 4]]
    except (AttributeError, RuntimeError):
        return False


def cpu_computes_in(precision: str) -> bool:
    """Tell whether this CPU has fast kernels for 'fp16' or 'bf16'. Without them a step can take 100 times as long."""
    is_supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{precision}_supported", lambda: True)  # private too
    return torch.backends.mkldnn.is_available() and is_supported()


class OneDnnLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return _onednn_linear(inputs, self.weight, self.bias)


class PatchConv2d(nn.Conv2d):
    def forward(self, images: Tensor) -> Tensor:
        if not _is_eager_on_cpu(images) or images.dim() != 4:
            return super().forward(images)
        geometry: Any = (self.kernel_size, self.dilation, self.padding, self.stride)
        height, width = (
            (side + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for side, kernel, dilation, padding, stride in zip(images.shape[2:], *geometry, strict=True)
        )
        # With few pixels for so many weights, it is cheaper to lay out the patches than to repack the weights.
        through_onednn = onednn_pays_off()
        if self.kernel_size == self.stride == (1, 1) and self.padding == (0, 0):
            patches = images.flatten(2)
        elif len(images) * height * width <= self.out_channels // (2 if through_onednn else 4):
            patches = unfold(images, *geometry)
        else:
            return super().forward(images.contiguous())
        if through_onednn:
            outputs = _onednn_linear(patches.mT.contiguous(), self.weight.flatten(1), self.bias)
            return outputs.unflatten(1, (height, width)).permute(0, 3, 1, 2)
        weight, columns = self.weight.flatten(1), patches.transpose(0, 1).flatten(1)
        outputs = weight @ columns if self.bias is None else torch.addmm(self.bias[:, None], weight, columns)
        return outputs.unflatten(1, (len(images), height, width)).transpose(0, 1).contiguous()


class OneDnnProduct(torch.autograd.Function):
    """`rows @ weight.T + bias`. torch has the oneDNN operator for its compiler, and gives it no derivative."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows if context.needs_input_grad[1] else None, weight)
        return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = context.saved_tensors
        for_rows, for_weight, for_bias = context.needs_input_grad
        return (
            OneDnnProduct.apply(gradient, weight.T, None) if for_rows else None,
            OneDnnProduct.apply(gradient.T, rows.T, None) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_float32 = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (_is_eager_on_cpu(inputs) and is_float32):  # torch itself sends half precision to oneDNN
        return linear(inputs, weight, bias)
    # Each pass hands one of the two to oneDNN as it lies, and its fast kernels need a dense layout.
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    return OneDnnProduct.apply(rows, weight.contiguous(), bias).view(*inputs.shape[:-1], -1)


def _is_eager_on_cpu(inputs: Tensor) -> bool:
    """A compiler chooses its own kernels."""
    return not torch.compiler.is_compiling() and inputs.is_cpu and inputs.numel() > 0
