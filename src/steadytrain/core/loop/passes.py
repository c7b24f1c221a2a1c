"""Make a batch's forward and backward pass, as the flags for recomputing and compiling ask."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from steadytrain.core.checkpoints.state import TrainingState
from steadytrain.core.console import say
from steadytrain.core.engine.ddp import Losses
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError
from steadytrain.core.loop import fitting
from steadytrain.core.loop.step import Step
from steadytrain.core.models.compile import CompileSettings
from steadytrain.core.models.recompute import checkpointed_blocks, recompute_fraction


class Passes:
    def __init__(self, state: TrainingState, runtime: Runtime, compiling: CompileSettings | None) -> None:
        self._engine, self._fitted = state.engine, None
        self._uses_cuda_graphs = bool(compiling and compiling.uses_cuda_graphs)
        if (fraction := state.progress.options.gradient_checkpointing_fraction) is None:
            return
        models = list(dict.fromkeys([*state.weights.models.values(), *runtime.placed]))
        if not recompute_fraction(models, 1 if fraction == "auto" else float(fraction)):
            raise InputError(
                "--gradient_checkpointing_fraction finds no blocks to choose from. The script must switch its model's "
                "gradient checkpointing on before `run.prepare`."
            )
        if fraction == "auto" and (memory := fitting.card_memory(runtime.device)):
            self._fitted = fitting.FittedPasses(state, runtime.ranks, checkpointed_blocks(models), memory)
        elif fraction == "auto":
            say("--gradient_checkpointing_fraction auto can measure only CUDA's memory, so every block is recomputed.")

    def make(self, step: Step[Any], compute: Callable[[Any], Losses], batch: Any, share: float, is_last: bool) -> None:
        if self._fitted:
            losses = self._fitted.make(step, compute, batch, share, is_last)
        elif self._uses_cuda_graphs:
            losses = self._with_cuda_graphs(functools.partial(compute, batch), share, is_last)
        else:
            losses = self._engine.backward(functools.partial(compute, batch), share, is_last)
        step.passes.append((functools.partial(compute, batch), {name: item.detach() for name, item in losses.items()}))

    def _with_cuda_graphs(self, compute: Callable[[], Losses], share: float, is_last: bool) -> Losses:
        """The next pass overwrites all that the graphs gave, so the losses and any new gradients are copied out."""
        # Unmarked, a block that is recomputed in the backward pass would count as the beginning of the next.
        torch.compiler.cudagraph_mark_step_begin()
        bare = [item for item in self._engine.parameters if item.grad is None]
        losses = self._engine.backward(compute, share, is_last)
        if is_last:
            return losses
        for item in bare:
            item.grad = None if item.grad is None else item.grad.clone()
        return {name: item.detach().clone() for name, item in losses.items()}
