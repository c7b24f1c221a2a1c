"""Gradient clipping that is called on none, or only some, of the trained tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from steadytrain.check.report import Finding, Place, Unchecked, counted
from steadytrain.check.training import Training, gradient_values, with_gradient
from steadytrain.check.watchers.watcher import Watcher
from steadytrain.isolation.patching import ImportHooks

# accelerate's come first in a call, and may fail or find nothing to do before they reach torch's.
CLIPPING_METHODS = ("clip_grad_norm_", "clip_grad_value_")
CLIPPING_FUNCTIONS = (*CLIPPING_METHODS, "clip_grads_with_norm_")


class Clipping(NamedTuple):
    tensors: set[torch.Tensor]
    after_pass: int
    place: Place


class ClippingWatcher(Watcher):
    kind = "clipping_misses_weights"

    def __init__(self, training: Training, imports: ImportHooks) -> None:
        super().__init__(training)
        self._finding: Finding | None = None
        self._calls: list[Clipping] = []
        self._clipped: set[torch.Tensor] = set()  # since their last gradient
        self._stepped: dict[torch.Tensor, int] = {}  # how many calls came before their last step
        self._was_judged = False
        for name in CLIPPING_FUNCTIONS:
            imports.intercept(f"torch.nn.utils:{name}", self._clip)
        for name in CLIPPING_METHODS:
            imports.intercept(f"torch.nn.utils.clip_grad:{name}", self._clip)
            imports.intercept(f"accelerate.accelerator:Accelerator.{name}", self._clip_by_method)

    def after_backward(self, leaves: list[torch.Tensor]) -> None:
        self._clipped.difference_update(leaves)

    def before_step(self, tensors: list[torch.Tensor]) -> None:
        """A call is meant for this step if it follows the same backward pass, or names any of its tensors.

        So a GAN may clip only one of its two models.
        """
        passes = self.training.passes
        recent = self._calls[max((self._stepped.get(tensor, 0) for tensor in tensors), default=0) :]
        calls = [call for call in recent if call.after_pass == passes or not call.tensors.isdisjoint(tensors)]
        if calls:
            self._was_judged = True
            self._finding = self._finding or self._judge(tensors, calls[-1])
        self._stepped.update(dict.fromkeys(tensors, len(self._calls)))

    def verdict(self) -> Iterator[Finding | Unchecked]:
        if self._finding:
            yield self._finding
        elif not self._was_judged:
            yield Unchecked(self.kind, "No clipping function of torch or accelerate was called before a step.")

    def _judge(self, tensors: list[torch.Tensor], call: Clipping) -> Finding | None:
        trained = with_gradient(tensors)
        missed = [tensor for tensor in trained if tensor not in self._clipped]
        if not any(gradient_values(tensor).any() for tensor in missed):
            return None
        summary = (
            f"Clipping misses {len(missed):,} of the {counted(len(trained), 'tensor')} that the optimizer updates."
        )
        if not call.tensors:
            summary = "Clipping is called on no tensors, as with an iterator that is already used up."
        elif call.tensors.issuperset(missed):
            summary = "Clipping does not come between the last backward pass and the step."
        cost = "Their gradients have no limit, so one bad batch can undo a long run."
        fix = (
            "After the backward pass, clip this list, with the tensors of any other optimizer added:\n"
            '[p for group in optimizer.param_groups for p in group["params"]]'
        )
        return Finding(self.kind, summary, cost, fix, self.names.listed(missed)).at(call.place)

    def _clip(self, clip: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        limit = args[0] if args else kwargs.get("max_norm")
        if limit != math.inf:  # which only measures the norm
            self._calls.append(Clipping(set(tensors), self.training.passes, self.names.here()))
            self._clipped.update(with_gradient(tensors))
        return clip(tensors, *args, **kwargs)

    def _clip_by_method(self, clip: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        return self._clip(clip.__get__(accelerator), *args, **kwargs)
