"""Give the fake device CUDA's ways where they change what is allocated: its autocast, and its fused kernels."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from steadytrain.diffusion.forecast.fake_gpu import FAKE_BACKEND

HALVED_BY_AUTOCAST = (
    *("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "scaled_dot_product_attention"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input"),
)
# A CPU's autocast leaves most of these in half precision.
WIDENED_BY_AUTOCAST = (
    *("layer_norm", "group_norm", "rms_norm", "softmax.int", "log_softmax.int", "sum", "sum.dim_IntList", "cumsum"),
    *("exp", "log", "rsqrt", "reciprocal", "softplus", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "linalg_vector_norm"),
    *("upsample_nearest2d", "_upsample_nearest_exact2d", "upsample_bilinear2d", "upsample_bicubic2d"),
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
)


@functools.cache
def register_fake_gpu(has_bf16: bool = True) -> list[Any]:
    """The cache keeps the libraries alive, and with them their kernels."""
    backends = importlib.import_module("torch.utils.backend_registration")
    module = backends._DummyBackendModule()
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module.get_rng_state = lambda *_: torch.zeros(1, dtype=torch.uint8)
    module.set_rng_state = module.empty_cache = module.synchronize = lambda *_: None
    module.max_memory_allocated = lambda *_: 0
    backends._setup_privateuseone_for_python_backend(FAKE_BACKEND, module)
    torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor(..., device=...)` would pass by the mode
    torch.autograd.set_multithreading_enabled(False)

    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in (*HALVED_BY_AUTOCAST, *WIDENED_BY_AUTOCAST):
        if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCUDA"):  # releases differ
            aten.impl(name, functools.partial(_autocast_call, name), "AutocastPrivateUse1")
    aten.impl("scaled_dot_product_attention", _fused_attention if has_bf16 else _older_attention, "AutogradPrivateUse1")
    aten.impl("rms_norm", lambda x, shape, weight=None, eps=None: FusedNorm.apply(x, weight), "AutogradPrivateUse1")
    aten.impl("_has_compatible_shallow_copy_type", lambda *_: True, "AutogradPrivateUse1")  # `weight.data = ...`
    return [others, aten]


def _autocast_call(name: str, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype(FAKE_BACKEND) if name in HALVED_BY_AUTOCAST else torch.float32

    def cast(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(cast, value))
        is_eligible = isinstance(value, Tensor) and value.is_floating_point() and not value.is_cpu
        return value.to(dtype) if is_eligible and value.dtype != torch.float64 else value

    packet, _, overload = name.partition(".")
    own_key = torch._C.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(own_key)):
        return getattr(getattr(torch.ops.aten, packet), overload or "default")(*map(cast, args), **kwargs)


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *_: Any, **__: Any) -> Any:
    """The kernel that every NVIDIA card has. It never holds the matrix of scores."""
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    if mask is not None:
        mask = mask.to(query.dtype).expand(*query.shape[:3], key.shape[2])
    has_backward = torch.is_grad_enabled() and any(part.requires_grad for part in (query, key, value))
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, mask, has_backward)[0]


def _older_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *_: Any, **__: Any) -> Any:
    """A card that only emulates bf16 keeps the scores in it."""
    if query.dtype != torch.bfloat16:
        return _fused_attention(query, key, value, mask)
    mask = None if mask is None else mask.to(query.dtype)
    return torch.ops.aten._scaled_dot_product_attention_math(query, key, value, mask, enable_gqa=True)[0]


class FusedNorm(torch.autograd.Function):
    """CUDA's RMS norm keeps only its input, where other devices keep every step in between."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        return x.new_empty(x.shape)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        inputs = zip(context.saved_tensors, context.needs_input_grad, strict=True)
        return tuple(item.new_empty(item.shape) if is_needed else None for item, is_needed in inputs)
