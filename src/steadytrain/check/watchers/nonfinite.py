"""A loss or a gradient that is not finite, and the first module at fault."""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from steadytrain.check.cpu_fp16 import GradScaler
from steadytrain.check.report import Finding, Place, Unchecked
from steadytrain.check.training import Training, gradient_values, with_gradient
from steadytrain.check.watchers.watcher import Watcher
from steadytrain.isolation.patching import intercept

# With torch's own 0.5, a gradient that no loss scale can cure would take 17 steps to show itself.
BACKOFF = 1 / 16
MOST_BAD_PASSES = 100
NONFINITE_COST = "The weights turn to NaN, or every step is skipped, and the run may still exit with 0."


@dataclass
class Origin:
    module: torch.nn.Module
    dtype: torch.dtype
    is_input: bool
    place: Place
    depth: int  # of the call that has last returned the bad value


class NonfiniteWatcher(Watcher):
    kind = "nonfinite"

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self.finding: Finding | None = None
        self._origin: Origin | None = None
        self._first_nodes: list[int] = []  # from each of these numbers on, the graph's nodes are made by
        self._makers: list[torch.nn.Module | None] = []  # this module
        self._backward_origin: tuple[str, torch.nn.Module | None] | None = None
        self._scaled: tuple[Any, GradScaler] | None = None  # the loss and the scaler of this pass
        self._bad_forwards = self._bad_backwards = 0
        intercept(GradScaler, "scale", self._scale)

    def now_inside(self, module: torch.nn.Module | None) -> None:
        if torch.is_grad_enabled() and hasattr(torch.autograd, "_get_sequence_nr"):  # torch 2.0 does not number them
            self._first_nodes.append(torch.autograd._get_sequence_nr())
            self._makers.append(module)

    def after_forward(self, module: torch.nn.Module, inputs: Any, output: Any, depth: int) -> None:
        """A bad value is forgotten if a module around it copes, or if it goes away in a wider precision."""
        if (result := _activations(output)) is None:
            return
        self.training.uses_fp16 |= result.dtype == torch.float16
        origin, is_finite = self._origin, _is_finite(result)
        if origin and is_finite:
            if depth < origin.depth or (module is origin.module and result.dtype != origin.dtype):
                self._origin = None
        elif origin:
            origin.depth = min(origin.depth, depth)
        elif not is_finite:
            self._origin = Origin(module, result.dtype, not _is_finite(_activations(inputs)), self.names.here(), depth)
            self.names.learn([module])
        if depth == 0 and not is_finite and result.requires_grad:
            self._bad_forwards += 1
            if self._bad_forwards >= MOST_BAD_PASSES:
                self.finding = self._skipped_losses()

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        losses = [self._scaled[0]] if self._scaled else roots
        if not all(_is_finite(loss) for loss in losses):
            self.finding = self._forward_finding(f"The loss is not finite at step {self.training.steps + 1}.")
        self._origin, self._backward_origin, self._bad_forwards = None, None, 0

    def watch_node(self, node: Any) -> Any:
        place = bisect.bisect_right(self._first_nodes, node._sequence_nr()) if hasattr(node, "_sequence_nr") else 0
        module = self._makers[place - 1] if place else None
        return node.register_hook(functools.partial(self._after_node, node.name(), module))

    def after_backward(self, leaves: list[torch.Tensor]) -> None:
        """An fp16 gradient may overflow while the loss scale adapts, as long as the step is skipped."""
        scaler, self._scaled = self._scaled[1] if self._scaled else None, None
        self._first_nodes, self._makers = [], []
        # Gradients that no optimizer clears pile up and may overflow, without harm.
        bad = _with_bad_gradient(self.training.held_among(leaves) or leaves)
        self._bad_backwards = self._bad_backwards + 1 if bad else 0
        may_adapt = (
            scaler.get_scale() > 1 if scaler else self.training.uses_fp16 and self._bad_backwards < MOST_BAD_PASSES
        )
        if bad and not may_adapt:
            self.finding = self._backward_finding(bad)

    def before_step(self, tensors: list[torch.Tensor]) -> None:
        if bad := _with_bad_gradient(tensors):
            self.finding = self._backward_finding(bad)

    def verdict(self) -> Iterator[Finding | Unchecked]:
        if self.finding:
            yield self.finding
        elif self._bad_backwards:
            yield Unchecked(self.kind, "The last gradient overflowed, and a lower loss scale had not been tried yet.")

    def script_gave_up(self) -> None:
        """Many scripts test the loss themselves, and stop or skip the batch before any backward pass."""
        if self._bad_forwards:
            self.finding = self._skipped_losses()

    def _skipped_losses(self) -> Finding:
        return self._forward_finding("The trained model's output is not finite, and no backward pass follows.")

    def _forward_finding(self, summary: str) -> Finding:
        if not (origin := self._origin):
            fix = "Compute the loss in float32, and look for a division by zero, or a log or root of zero or less."
            summary += " All modules' outputs are finite, so the formula or its target is at fault."
            return Finding(self.kind, summary, NONFINITE_COST, fix).at(self.names.here())
        name = self.names.of(origin.module)
        side, dtype = "input" if origin.is_input else "output", str(origin.dtype).replace("torch.", "")
        summary += f" The first bad value is in the {side} of {name} ({type(origin.module).__name__}), in {dtype}."
        fix = "Check that module's weights and formula, and lower the learning rate if the first steps were finite."
        if origin.is_input:
            fix = "Check the data, and what is computed just before that module."
        elif origin.dtype == torch.float16:
            fix = "fp16 ends at 65504. Use bf16, or keep that model in float32 and call it outside autocast."
        tensors = [f"{name}.{key}" for key, _ in origin.module.named_parameters(recurse=False)]
        return Finding(self.kind, summary, NONFINITE_COST, fix, tensors, name).at(origin.place)

    def _backward_finding(self, bad: list[torch.Tensor]) -> Finding:
        operation, module = self._backward_origin or (None, None)
        self.names.learn([*bad, module] if module is not None else bad)
        name = None if module is None else self.names.of(module)
        summary = f"At step {self.training.steps + 1} the loss is finite, but its gradient is not."
        if operation:
            summary += f" The first bad value comes from {operation}{f', in {name}' if name else ''}."
        fix = "Look for a root, norm, log or division at zero, also in the unused branch of a where(). Add an epsilon."
        return Finding(self.kind, summary, NONFINITE_COST, fix, self.names.listed(bad), name).at(self.names.here())

    def _after_node(self, operation: str, module: torch.nn.Module | None, results: Any, given: Any) -> None:
        if not self._backward_origin and not all(map(_is_finite, results)):
            self._backward_origin = (operation, module)

    def _scale(self, scale: Any, scaler: GradScaler, outputs: Any) -> Any:
        if scaler.is_enabled():
            scaler.set_backoff_factor(BACKOFF)
            self._scaled = (_activations(outputs), scaler)
        return scale(scaler, outputs)


def _with_bad_gradient(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for tensor in with_gradient(tensors) if not _is_finite(gradient_values(tensor))]


def _is_finite(tensor: torch.Tensor | None) -> bool:
    # Meta, nested, sparse and 8-bit tensors cannot tell, nor can those inside vmap.
    with contextlib.suppress(RuntimeError):
        return tensor is None or bool(tensor.detach().isfinite().all())
    return True


def _activations(value: Any) -> torch.Tensor | None:
    """Pick the first floating tensor. Masks, which may well be infinite, come later."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return next((found for found in map(_activations, value) if found is not None), None)
    return value if isinstance(value, torch.Tensor) and value.is_floating_point() else None
