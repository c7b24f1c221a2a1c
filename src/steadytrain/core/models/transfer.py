"""Bring tensors to the device, and into parameters for a while."""

import contextlib
from collections.abc import Iterable, Iterator

import torch


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy without waiting, where that is safe: Apple's MPS would read a temporary after it has been freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


@contextlib.contextmanager
def swapped_values(parameters: Iterable[torch.Tensor], values: Iterable[torch.Tensor]) -> Iterator[None]:
    """Let the parameters hold other tensors for a while, without copying or touching their own."""
    parameters = list(parameters)
    originals = [parameter.data for parameter in parameters]
    try:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.data = value
        yield
    finally:
        for parameter, original in zip(parameters, originals, strict=True):
            parameter.data = original
