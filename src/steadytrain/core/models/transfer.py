"""Copies from the host to the device."""

import torch


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy without waiting, where that is safe: Apple's MPS would read a temporary after it has been freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")
