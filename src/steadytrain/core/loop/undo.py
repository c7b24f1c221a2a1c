"""Take back a forward and backward pass that failed midway, so that making it again gives the same result."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steadytrain.core.checkpoints.state import TrainingState


class BeforePass(NamedTuple):
    batch: Any  # a copy, as a loss may change what it is given
    gradients: list[Tensor | None]  # of the step's earlier batches
    kept: dict[str, Any]
    tensors: list[tuple[Tensor, Tensor]]  # each with a copy


class PassUndo:
    """A pass adds to gradients, and its loss may change what the script keeps, buffers and frozen modules it added."""

    def __init__(self, state: TrainingState) -> None:
        self._parameters, self._kept = state.engine.parameters, state.kept
        names = {name for name, item in state.weights.extra_tensors().items() if not item.requires_grad}
        for role, model in state.weights.models.items():
            names |= set() if vars(model).get("_loaded_frozen") else {name for name, _ in model.named_buffers(role)}
        paths = (name.rpartition(".") for name in names)
        self._places = [(state.models.roles.get_submodule(owner), name) for owner, _, name in paths]

    def size(self) -> int:
        """Count the bytes that `save` takes on the device."""
        tensors = (*self._kept.tensors(), *(getattr(*place) for place in self._places))
        return sum(item.nbytes for item in tensors if not item.is_cpu)

    @torch.no_grad()
    def save(self, batch: Any) -> BeforePass | None:
        """Set the gradients aside until `commit` or `restore`. None: something cannot be copied."""
        try:
            batch, kept = copy.deepcopy((batch, {name: item.state_dict() for name, item in self._kept.things.items()}))
            tensors = [(item := getattr(*place), item.clone()) for place in self._places]
        except (RuntimeError, TypeError):
            return None
        saved = BeforePass(batch, [item.grad for item in self._parameters], kept, tensors)
        for item in self._parameters:
            item.grad = None
        return saved

    def commit(self, saved: BeforePass) -> None:
        """These are the sums that autograd would have made."""
        pairs = [(old, item.grad) for item, old in zip(self._parameters, saved.gradients, strict=True)]
        if both := [(old, new) for old, new in pairs if old is not None and new is not None]:
            torch._foreach_add_([old for old, _ in both], [new for _, new in both])
        for item, (old, new) in zip(self._parameters, pairs, strict=True):
            item.grad = new if old is None else old

    @torch.no_grad()
    def restore(self, saved: BeforePass) -> None:
        for item, old in zip(self._parameters, saved.gradients, strict=True):
            item.grad = old
        for (module, name), (tensor, value) in zip(self._places, saved.tensors, strict=True):
            setattr(module, name, tensor.copy_(value))
        for name, values in saved.kept.items():
            self._kept.things[name].load_state_dict(values)
