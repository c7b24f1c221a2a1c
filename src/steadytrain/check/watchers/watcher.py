"""What a `Session` tells the watcher of each kind of fault, and what it asks of it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

import torch

from steadytrain.check.report import Finding, Unchecked
from steadytrain.check.training import Training


class Watcher:
    kind: ClassVar[str]

    def __init__(self, training: Training) -> None:
        self.training, self.names = training, training.names

    def before_forward(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """This is not called for what activation checkpointing computes again."""

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        """`roots` are the losses."""

    def after_backward(self, leaves: list[torch.Tensor]) -> None:
        """`leaves` are the tensors that the pass has reached."""

    def before_step(self, tensors: list[torch.Tensor]) -> None:
        """`tensors` are the trainable ones of the optimizer that is about to step."""

    def wants_more_steps(self) -> bool:
        return False

    def verdict(self) -> Iterator[Finding | Unchecked]:
        """Yield nothing for a pass. This is asked after every step, and must not change anything."""
        raise NotImplementedError
