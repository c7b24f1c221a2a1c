"""Trained tensors in fp16 or bf16."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from steadytrain.check.cpu_fp16 import GradScaler
from steadytrain.check.report import Finding, Place, Unchecked, counted
from steadytrain.check.training import Training, with_gradient
from steadytrain.check.watchers.watcher import Watcher
from steadytrain.isolation.patching import ImportHooks, intercept

HALF_COSTS = {
    torch.float16: 'Small updates are lost, and a loss scaler stops with "Attempting to unscale FP16 gradients".',
    torch.bfloat16: "An update below about 0.3% of a weight is rounded away, so many weights never move.",
}
UPCAST = "for p in model.parameters():\n    if p.requires_grad: p.data = p.data.float()"


class PrecisionWatcher(Watcher):
    kind = "half_precision_weights"

    def __init__(self, training: Training, imports: ImportHooks, asked_for: str | None) -> None:
        super().__init__(training)
        self._asked_for, self._accelerator_has = asked_for, "no"
        self._finding: Finding | None = None
        self._casts: dict[torch.Tensor, Place] = {}
        self._was_full: set[torch.Tensor] = set()
        self.saw_validation = False
        intercept(torch.nn.Module, "_apply", self._convert)
        intercept(GradScaler, "unscale_", self._unscale)
        imports.intercept("accelerate.accelerator:Accelerator.__init__", self._create_accelerator)

    def after_backward(self, leaves: list[torch.Tensor]) -> None:
        """The step may never come, if the loss scaler skips it."""
        self.before_step(self.training.held_among(leaves))

    def before_step(self, tensors: list[torch.Tensor]) -> None:
        half = [tensor for tensor in with_gradient(tensors) if tensor.dtype in HALF_COSTS]
        if half and not self._finding:
            first = half[0]
            if first in self._casts or first in self._was_full:
                when, place = "They were cast after it was made.", self._casts.get(first, self.names.here())
                fix = "Cast only the frozen models there, or a copy. Or afterwards:"
            else:
                when, place = "They are so from the start.", self.training.held[first].given_at
                fix = "Before the optimizer is made, whatever the precision and wherever it was set:"
            self.found(half, when, fix, place)
        self._was_full.update(tensor for tensor in tensors if tensor.dtype not in HALF_COSTS)

    def found(self, half: list[torch.Tensor], when: str, fix: str, place: Place) -> None:
        dtype = half[0].dtype
        summary = f"The optimizer updates {counted(len(half), 'tensor')} in {str(dtype).replace('torch.', '')}. {when}"
        finding = Finding(self.kind, summary, HALF_COSTS[dtype], f"{fix}\n{UPCAST}", self.names.listed(half))
        self._finding = self._finding or finding.at(place)

    def cast_at(self, tensor: torch.Tensor) -> Place | None:
        return self._casts.get(tensor)

    def verdict(self) -> Iterator[Finding | Unchecked]:
        if self._finding:
            yield self._finding
        elif self._asked_for not in (None, "no", self._accelerator_has):
            yield Unchecked(self.kind, "--mixed_precision reached no Accelerator. Use the script's own setting for it.")
        elif not (self.saw_validation or self.training.has_ended):
            yield Unchecked(self.kind, "The weights were sound in these steps, but no validation came between them.")

    def _create_accelerator(self, create: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        create(accelerator, *args, **kwargs)
        self._accelerator_has = accelerator.mixed_precision

    def _unscale(self, unscale: Any, scaler: GradScaler, optimizer: torch.optim.Optimizer) -> None:
        """The scaler would end the run here. With the fix applied, it goes on and shows its other faults."""
        if scaler.is_enabled():
            self.before_step(tensors := self.training.hold(optimizer))
            for tensor in tensors:
                if tensor.dtype == torch.float16 and (gradient := tensor.grad) is not None:
                    tensor.data = tensor.data.float()
                    tensor.grad = gradient.float()
        unscale(scaler, optimizer)

    def _convert(self, convert: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        """`to`, `half` and their like come through here, once for each part of a model."""
        held = self.training.held
        full = [item for item in module.parameters(recurse=False) if item in held and item.dtype not in HALF_COSTS]
        result = convert(module, *args, **kwargs)
        self._casts.update({tensor: self.names.here() for tensor in full if tensor.dtype in HALF_COSTS})
        return result
