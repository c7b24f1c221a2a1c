"""Tensors in an optimizer that get no gradient, and tensors with a gradient that are in no optimizer."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from steadytrain.check.report import Finding, Place, Unchecked, counted
from steadytrain.check.training import Training, gradient_values, with_gradient
from steadytrain.check.watchers.watcher import Watcher


class UntrainedWatcher(Watcher):
    kind = "weights_not_trained"

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._learning: set[torch.Tensor] = set()  # they have had a gradient other than zero
        self._outside: dict[torch.Tensor, tuple[float, Place]] = {}  # with their sum and line when first seen
        self._has_master_copies = False
        self._zeros_block = True

    def after_backward(self, leaves: list[torch.Tensor]) -> None:
        held = self.training.trained()
        for leaf in with_gradient(leaves):
            if leaf not in self._learning and gradient_values(leaf).any():
                if leaf in held:
                    self._learning.add(leaf)
                elif held and isinstance(leaf, torch.nn.Parameter):  # not a probe before training, nor an input
                    self._learning.add(leaf)
                    self._outside[leaf] = (_checksum(leaf), self.names.here())
        self.names.learn(self._outside)

    def before_step(self, tensors: list[torch.Tensor]) -> None:
        given = [tensor for tensor in with_gradient(tensors) if gradient_values(tensor).any()]
        self._learning.update(given)
        self._has_master_copies |= bool(given) and self.training.reached.isdisjoint(given)
        if not self._learning.issuperset(tensors):
            self._zeros_block = any(map(self._blocks, with_gradient(self.training.held)))

    def wants_more_steps(self) -> bool:
        """A branch may be taken only now and then, and one optimizer may step less often than another."""
        return any(not held.steps or item not in self._learning for item, held in self.training.trained().items())

    def verdict(self) -> Iterator[Finding | Unchecked]:
        yield from self._without_gradient()
        yield from self._never_stepped()
        yield from self._in_no_optimizer()

    def _blocks(self, tensor: torch.Tensor) -> bool:
        """Zeros that are about to move, as in LoRA's B, still cut off the gradient of what lies before them."""
        gradient = tensor.grad.to_dense()  # type: ignore[union-attr]
        underflows = self.training.uses_fp16 and tensor.abs().max() < torch.finfo(torch.float16).tiny
        return bool(gradient.any() if underflows else ((tensor == 0) & (gradient != 0)).any())

    def _without_gradient(self) -> Iterator[Finding | Unchecked]:
        training = self.training
        idle = [item for item, held in training.held.items() if held.steps and item not in self._learning]
        idle = [tensor for tensor in idle if tensor.numel()]
        if self._zeros_block and (waiting := [tensor for tensor in idle if tensor in training.reached]):
            idle = [tensor for tensor in idle if tensor not in training.reached]
            reason = "may only be waiting for weights that start at zero. Use more --steps, or no warm-up."
            yield Unchecked(self.kind, f"{counted(len(waiting), 'tensor')} with a gradient of zero {reason}")
        if idle:
            summary = f"{counted(len(idle), 'tensor')} in the optimizer got no gradient other than zero."
            cost = "They learn nothing, though they are saved as if trained. Unused ones also stop DDP with an error."
            fix = (
                "If the loss should depend on them, look for a detach(), a no_grad() or a copy of the model.\n"
                "If not, leave them out of the adapter, or call requires_grad_(False) on them before this line."
            )
            yield Finding(self.kind, summary, cost, fix, self.names.listed(idle)).at(training.held[idle[0]].given_at)

    def _never_stepped(self) -> Iterator[Finding | Unchecked]:
        training = self.training
        if not (tensors := [tensor for tensor, held in training.trained().items() if not held.steps]):
            return
        summary = f"The optimizer of {counted(len(tensors), 'tensor')} took no step."
        if training.has_ended and training.steps and not self._learning.isdisjoint(tensors):
            finding = Finding(
                self.kind, summary, "They keep their first values.", "Call its step() and zero_grad() too."
            )
            finding.tensors = self.names.listed(tensors)
            yield finding.at(training.held[tensors[0]].given_at)
        else:
            yield Unchecked(self.kind, summary)

    def _in_no_optimizer(self) -> Iterator[Finding | Unchecked]:
        """One that changes all the same is updated by hand, or as a moving average."""
        held = self.training.trained()
        left = [item for item, (total, _) in self._outside.items() if item not in held and _checksum(item) == total]
        if not (left and self.training.steps):
            return
        if self._has_master_copies:
            yield Unchecked(self.kind, "The optimizer updates copies, which cannot be matched to the model's tensors.")
            return
        summary = f"The backward pass gives a gradient to {counted(len(left), 'tensor')} that no optimizer holds."
        cost = "They never change, and their gradients take time and memory."
        fix = (
            'To train them: optimizer.add_param_group({"params": list(module.parameters())})\n'
            "To freeze them: module.requires_grad_(False)"
        )
        yield Finding(self.kind, summary, cost, fix, self.names.listed(left)).at(self._outside[left[0]][1])


def _checksum(tensor: torch.Tensor) -> float:
    values = tensor.detach().flatten()
    return values[:: 1 + len(values) // 4096].cpu().double().abs().nansum().item()
