"""The backward pass and the optimizer step, on one device or under DDP."""

import contextlib
import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from accelerate import Accelerator

from steadytrain.core.engine.optimizer import optimized_parameters
from steadytrain.core.models.precision import COMPUTE_DTYPES, autocast_to, loss_scaler

Losses = dict[str, torch.Tensor]


class TrainedModels(torch.nn.Module):
    """All trained models as one module, whose forward pass is whatever function it is handed.

    DeepSpeed takes a single model, and DDP must see each forward pass. This way the script calls its models directly.
    """

    def __init__(self, models: Mapping[str, torch.nn.Module], accelerator: Accelerator) -> None:
        super().__init__()
        self.roles = torch.nn.ModuleDict(models)
        self.precision = (COMPUTE_DTYPES[accelerator.mixed_precision], accelerator.device)

    def forward(self, compute: Callable[[], Losses]) -> Losses:
        with autocast_to(*self.precision):
            return compute()


class Engine:
    """Accumulates, unscales, clips and steps. `DeepSpeedEngine` and `FsdpEngine` do the same on shards."""

    is_sharded = False  # whether a call of a model takes all ranks
    has_whole_parameters = True  # whether every rank holds all of what is trained
    keeps_gradients = True  # whether they lie in each parameter's `grad` until the step
    figures: Mapping[str, float] = MappingProxyType({})  # further ones of the last step, for its row of metrics

    def __init__(
        self, accelerator: Accelerator, models: TrainedModels, optimizer: torch.optim.Optimizer, max_grad_norm: float
    ) -> None:
        self.accelerator = accelerator
        self.parameters = optimized_parameters(optimizer)
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        # DDP takes one kind of device, and frozen layers may have been left on the host.
        away = [name for name, item in models.named_parameters() if item.device.type != accelerator.device.type]
        vars(models)["_ddp_params_and_buffers_to_ignore"] = away
        self.module = accelerator.prepare(models)
        self._scaler = loss_scaler(accelerator)

    def backward(self, compute: Callable[[], Losses], share: float, is_last: bool) -> Losses:
        """Add one micro-batch's gradient. Ranks exchange gradients only with the step's last."""
        with contextlib.nullcontext() if is_last else self.accelerator.no_sync(self.module):
            losses = self.module(compute)
            # The exchange takes the mean over ranks, and the shares ask for the sum.
            self._scaler.scale(losses["loss"] * (share * self.accelerator.num_processes)).backward()
        return losses

    def step(self, rates: list[float]) -> float:
        """Update the weights if the gradient is finite, and return its norm before clipping."""
        norm = self._unscaled_norm()
        length = norm.item()
        if math.isfinite(length):
            if 0 < self.max_grad_norm < length:
                torch.nn.utils.clip_grads_with_norm_(self.parameters, self.max_grad_norm, norm)
            self._set_rates(rates)
            self.optimizer.step()
        self._scaler.update()
        return length

    def clear_gradients(self) -> None:
        self.optimizer.zero_grad(set_to_none=True)

    def loss_scale(self) -> float:
        return self._scaler.get_scale()

    def gradients(self) -> list[torch.Tensor | None]:
        """Return this rank's part of the gradient of each of `parameters`."""
        return [parameter.grad for parameter in self.parameters]

    def optimized(self, parameter: torch.nn.Parameter) -> torch.nn.Parameter:
        """Return the optimizer's parameter for one that a forward pass has used."""
        return parameter

    def in_lockstep(self, check_for_stop: Callable[[], None] = lambda: None) -> contextlib.AbstractContextManager[None]:
        """Enclose calls of the models outside a step. All ranks must enter, and if sharded make the same calls."""
        return contextlib.nullcontext()

    def full_precision(self) -> contextlib.AbstractContextManager[None]:
        """While this is open, the first rank's parameters are whole and in float32. All ranks must enter."""
        return contextlib.nullcontext()

    def optimizer_state(self) -> dict[str, Any]:
        """Return the state as an unsharded optimizer gives it. All ranks must call."""
        return self.optimizer.state_dict()

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)

    def scaler_state(self) -> dict[str, Any]:
        """Return the loss scaler's state in GradScaler's form; it is empty unless the run is in fp16."""
        return self._scaler.state_dict()

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        self._scaler.load_state_dict(self._scaler.state_dict() | state)

    def _unscaled_norm(self) -> torch.Tensor:
        self._scaler.unscale_(self.optimizer)
        return torch.nn.utils.get_total_norm([item.grad for item in self.parameters if item.grad is not None])

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
