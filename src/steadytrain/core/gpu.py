"""What this machine's GPU can compute in. torch is imported late, as the options ask here too."""

from typing import Any

FIRST_WITH_BF16, FIRST_WITH_FP8 = (8, 0), (8, 9)
# Beside tensors, a card holds CUDA's context, the kernels' workspaces and the allocator's gaps.
CUDA_CONTEXT_BYTES, GAPS_SHARE = 0.6e9, 0.08
CARDS_WITHOUT_BF16 = "a T4, a V100, an RTX 20 or an older card"
CARDS_WITH_FP8 = "compute capability 8.9 or later (RTX 40, L4, H100)"


def is_older_than(capability: tuple[int, int], device: Any = None) -> bool:
    """Tell whether a device, or else the GPU in use, is one of NVIDIA's below this compute capability."""
    import torch

    is_nvidia = torch.cuda.is_available() and not torch.version.hip and (device is None or device.type == "cuda")
    return is_nvidia and torch.cuda.get_device_capability(device) < capability


def best_half_precision() -> str:
    """An older card only emulates bf16, and has no fused attention for it."""
    return "fp16" if is_older_than(FIRST_WITH_BF16) else "bf16"
