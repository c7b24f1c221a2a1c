"""Gradients that are left from another loss, or from the step before, when an optimizer steps."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from steadytrain.check.report import Finding, Place, Unchecked, counted
from steadytrain.check.training import Training, gradient_values, with_gradient
from steadytrain.check.watchers.watcher import Watcher


class Pass(NamedTuple):
    number: int
    place: Place
    reached: dict[int, int]  # the optimizers' ids, with the time at which the forward pass last used their tensors
    stepped: dict[int, int]  # those that have used its gradients, with the number of passes by then


class LeftoverWatcher(Watcher):
    kind = "leftover_gradients"

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._finding: Finding | None = None
        self._clock = itertools.count(1)
        self._used_at: dict[torch.Tensor, int] = {}
        self._passes: dict[torch.Tensor, list[Pass]] = {}  # that its gradient is the sum of
        self._applied: dict[torch.Tensor, Pass] = {}  # the last of those that it has been updated with

    def before_forward(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.is_grad_enabled():
            self._used_at.update((tensor, next(self._clock)) for tensor in module.parameters(recurse=False))

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        for tensor in list(self._passes):
            if tensor.grad is None or not gradient_values(tensor).any():
                del self._passes[tensor]
                self._applied.pop(tensor, None)

    def after_backward(self, leaves: list[torch.Tensor]) -> None:
        this = Pass(self.training.passes, self.names.here(), {}, {})
        for tensor in with_gradient(self.training.held_among(leaves)):
            optimizer = id(self.training.held[tensor].optimizer)
            this.reached[optimizer] = max(this.reached.get(optimizer, 0), self._used_at.get(tensor, 0))
            self._passes.setdefault(tensor, []).append(this)
        self._used_at.clear()

    def before_step(self, tensors: list[torch.Tensor]) -> None:
        optimizer = id(self.training.held[tensors[0]].optimizer)
        summed = {tensor: self._passes[tensor] for tensor in with_gradient(tensors) if tensor in self._passes}
        if again := [
            tensor for tensor, passes in summed.items() if self._applied.get(tensor, passes[-1]) is not passes[-1]
        ]:
            summary = "from the step before, because nothing has cleared them."
            self._found(again, summary, "After each step: optimizer.zero_grad()", self.names.here())
        foreign = {
            tensor: earlier
            for tensor, passes in summed.items()
            for earlier in passes
            if _is_for_another(earlier, passes[-1], optimizer)
        }
        if foreign:
            summary = "from this backward pass, which was for another optimizer."
            fix = "Call this optimizer's zero_grad() just before its own backward pass. With accumulation, freeze\n"
            fix += "its tensors with requires_grad_(False) while the other loss is computed."
            self._found(list(foreign), summary, fix, next(iter(foreign.values())).place)
        for tensor, passes in summed.items():
            self._applied[tensor] = passes[-1]
            for used in passes:
                used.stepped.setdefault(optimizer, self.training.passes)

    def verdict(self) -> Iterator[Finding | Unchecked]:
        if self._finding:
            yield self._finding
        elif self.training.steps < 2 or self.training.reached.isdisjoint(self.training.held):
            yield Unchecked(self.kind, "This needs two steps, with gradients straight from a backward pass.")

    def _found(self, tensors: list[torch.Tensor], source: str, fix: str, place: Place) -> None:
        summary = f"When their optimizer steps, {counted(len(tensors), 'tensor')} still hold gradients {source}"
        cost = "They follow a sum that nobody meant. A discriminator, for one, learns to help the generator."
        self._finding = self._finding or Finding(self.kind, summary, cost, fix, self.names.listed(tensors)).at(place)


def _is_for_another(earlier: Pass, last: Pass, optimizer: int) -> bool:
    """Another optimizer has stepped on the earlier loss, and then a different loss has come for this one.

    A trunk may well collect the losses of several heads. So if the last pass reaches fewer optimizers, the earlier one
    counts only if it went through these tensors to get to the others, as through a discriminator.
    """
    others = [other for other, passes in earlier.stepped.items() if other != optimizer and passes < last.number]
    if not others or not last.reached.keys() <= earlier.reached.keys():
        return False
    if last.reached.keys() == earlier.reached.keys():
        return last.place != earlier.place
    return any(earlier.reached.get(other, 0) < earlier.reached.get(optimizer, 0) for other in others)
