"""Decide what a non-finite loss or gradient means for the run, and explain it."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from steadytrain.core.checkpointing import Checkpointer
from steadytrain.core.console import first_few, warn
from steadytrain.core.errors import NumericalError
from steadytrain.core.guards import first_nonfinite_tensor
from steadytrain.core.ranks import Ranks
from steadytrain.core.step import Step
from steadytrain.core.training_state import TrainingState

# A dynamic loss scale reaches 1 sooner than this; a fixed one never would.
MOST_OVERFLOWS_IN_A_ROW = 50


class DivergenceWatch:
    """All ranks see the same loss and gradient norm, so all of them call this and stop together."""

    def __init__(self, state: TrainingState, ranks: Ranks, checkpoints: Checkpointer) -> None:
        self._state, self._ranks, self._checkpoints = state, ranks, checkpoints
        self._is_fp16 = state.progress.options.mixed_precision == "fp16"
        self._overflows_in_a_row = 0

    def check_loss(self, step: Step[Any], loss: float, frozen: Mapping[str, torch.nn.Module]) -> None:
        """No loss scale can cure a fault of the forward pass, so the first one ends the run."""
        if not math.isfinite(loss):
            cause = step.explain_nonfinite_loss(self._state.progress.plan.samples, self._state.models, frozen)
            self._fail(next(filter(None, self._ranks.gather(cause)), f"The loss overflows at step {step.number}."))

    def check_gradient(self, step: Step[Any], norm: float) -> bool:
        """Tell whether the step was applied. An fp16 overflow is only counted, while a smaller scale could cure it."""
        if math.isfinite(norm):
            self._overflows_in_a_row = 0
            return True
        self._overflows_in_a_row += 1
        state = self._state
        if not self._is_fp16 or state.engine.loss_scale() <= 1 or self._overflows_in_a_row >= MOST_OVERFLOWS_IN_A_ROW:
            where = first_nonfinite_tensor({name: item.grad for name, item in reversed(state.parameters.items())})
            names = [
                name for part in self._ranks.gather(step.sample_names(state.progress.plan.samples)) for name in part
            ]
            repeats = f", after {self._overflows_in_a_row} overflows in a row" if self._is_fp16 else ""
            self._fail(
                f"At step {step.number} the loss is finite but its gradient is not{repeats}, on {first_few(names, 16)}."
                f"\nThe first non-finite value is in the backward pass{f', at or after {where}' if where else ''}."
            )
        if not state.progress.skipped_steps and self._ranks.is_main:
            warn(f"Step {step.number} overflowed fp16 and was skipped. A few such steps are normal.")
        state.progress.skipped_steps += 1
        return False

    def _fail(self, cause: str) -> NoReturn:
        flag = self._state.progress.options.flag
        remedy = f"Try a lower {flag('learning_rate')}, and check the base model."
        if self._is_fp16:
            remedy = f"Try bf16 ({flag('mixed_precision')}), which has the range of float32, or a lower learning rate."
        saved = self._checkpoints.saved_step
        kept = f"The checkpoint of step {saved} is kept." if saved else "No checkpoint had been written."
        raise NumericalError(f"{cause}\n{remedy}\nThis step was not applied. {kept}")
