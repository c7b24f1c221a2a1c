"""Keep whole parameters alike on all ranks, where DDP cannot."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from steadytrain.core.engine.ranks import Ranks


def broadcast_from_first_rank(parameters: Sequence[Parameter]) -> None:
    if parameters:
        _exchange_as_one([item.data for item in parameters], lambda flat: torch.distributed.broadcast(flat, src=0))


def average_gradients(parameters: Sequence[Parameter], ranks: Ranks) -> None:
    """A module that sat out on every rank keeps no gradient, so that the optimizer leaves it alone."""
    own = [place for place, item in enumerate(parameters) if item.grad is not None]
    reached = ranks.union(own, len(parameters)) if parameters else ()
    if not (used := [parameters[place] for place in sorted(reached)]):
        return
    gradients = [torch.zeros_like(item) if item.grad is None else item.grad for item in used]
    _exchange_as_one(gradients, lambda flat: torch.distributed.all_reduce(flat.div_(ranks.count)))
    for item, gradient in zip(used, gradients, strict=True):
        item.grad = gradient


def _exchange_as_one(tensors: list[Tensor], exchange: Callable[[Tensor], object]) -> None:
    exchange(flat := torch.cat([tensor.flatten() for tensor in tensors]))
    parts = zip(flat.split([tensor.numel() for tensor in tensors]), tensors, strict=True)
    torch._foreach_copy_(tensors, [part.view(tensor.shape) for part, tensor in parts])
