"""Tell whether tensors have changed, without keeping a copy of them."""

from collections.abc import Iterable

import torch

INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksums(tensors: Iterable[torch.Tensor]) -> list[int]:
    return read_sums(bit_sums(tensors))


@torch.no_grad()
def bit_sums(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Add up each tensor's bits where it lies. A sum of floats would round a small change away."""
    sums = []
    for tensor in tensors:
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor  # this rank's rows under FSDP2
        values = torch.view_as_real(local) if local.is_complex() else local
        kind = INTEGERS_BY_SIZE[values.element_size()]
        sums.append(values.view(kind).sum(dtype=kind))
    return sums


def read_sums(sums: list[torch.Tensor]) -> list[int]:
    """This waits for the device, once."""
    return torch.stack([item.to(sums[0].device) for item in sums]).tolist() if sums else []
