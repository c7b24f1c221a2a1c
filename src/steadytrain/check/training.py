"""The facts of a run that all watchers share: which tensors the optimizers hold, and what has happened to each."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from steadytrain.check.names import Names
from steadytrain.check.report import Place


@dataclass
class Held:
    """A trainable tensor in an optimizer."""

    optimizer: weakref.ref[torch.optim.Optimizer]
    given_at: Place
    steps: int = 0


class Training:
    """Dicts and sets tell tensors apart by identity, which is what all watchers want."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.held: dict[torch.Tensor, Held] = {}
        self.reached: set[torch.Tensor] = set()  # by any backward pass
        self.passes = 0
        self.is_watched = True
        self.uses_fp16 = False
        self.has_ended = False  # by itself and without an error, so that there is no more to see

    @property
    def steps(self) -> int:
        return max((held.steps for held in self.held.values()), default=0)

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """What the check itself does to the models is not the script's behaviour."""
        self.is_watched = False
        try:
            yield
        finally:
            self.is_watched = True

    def trained(self) -> dict[torch.Tensor, Held]:
        """Leave out the tensors of an optimizer that was dropped unused."""
        return {tensor: held for tensor, held in self.held.items() if held.steps or held.optimizer()}

    def held_among(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """In the optimizers' order."""
        given = set(tensors)
        return [tensor for tensor in self.held if tensor in given]

    def hold(self, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
        """Note and return its trainable tensors. Frozen ones are often passed along, and it skips them."""
        every = (tensor for group in optimizer.param_groups for tensor in group["params"])
        tensors = [tensor for tensor in every if tensor.requires_grad or tensor.grad is not None or tensor in self.held]
        place, owner = self.names.here(), weakref.ref(optimizer)
        for tensor in tensors:
            self.held.setdefault(tensor, Held(owner, place)).optimizer = owner
        self.names.learn(tensors)
        return tensors


def with_gradient(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor.grad is not None]


def gradient_values(tensor: torch.Tensor) -> torch.Tensor:
    assert tensor.grad is not None
    return tensor.grad.coalesce().values() if tensor.grad.is_sparse else tensor.grad
