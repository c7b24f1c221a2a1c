"""An exponential moving average (EMA) of named parameters."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from diffusers.training_utils import EMAModel
from torch import Tensor
from torch.nn import Parameter

from steadytrain.core.errors import InputError
from steadytrain.core.models.transfer import swapped_values, to_device

Swap = Callable[[Iterable[Tensor], Iterable[Tensor]], AbstractContextManager[None]]


class MovingAverage:
    """diffusers' EMA, with its warm-up or a constant `decay`. It starts at the parameters."""

    def __init__(
        self,
        parameters: Mapping[str, Parameter],
        foreach: bool = False,
        offload: bool = False,
        decay: float | None = None,
    ) -> None:
        if decay is not None and not 0 <= decay <= 1:
            raise InputError(f"An EMA's decay must lie between 0 and 1, not {decay}.")
        self.parameters, self._offload = dict(parameters), offload
        constant: dict[str, Any] = {}
        if decay is not None:
            constant = {"decay": float(decay), "min_decay": float(decay), "update_after_step": -1}
        values = [value.float() for value in parameters.values()]
        self._ema: Any = EMAModel(values, foreach=foreach, **constant)
        self.follow(parameters.values(), self._ema.shadow_params)

    def follow(self, parameters: Iterable[Parameter], values: Iterable[Tensor], swap: Swap = swapped_values) -> None:
        """Continue from these values, as the average of these parameters. `swap` lets them hold it for a while."""
        self.parameters, self._swap = dict(zip(self.parameters, parameters, strict=True)), swap
        self._ema.shadow_params = [self._at_rest(*pair) for pair in zip(values, self.parameters.values(), strict=True)]

    def tensors(self) -> dict[str, Tensor]:
        return dict(zip(self.parameters, self._ema.shadow_params, strict=True))

    def applied(self) -> AbstractContextManager[None]:
        """Open a block in which the parameters hold the average."""
        return self._swap(self.parameters.values(), self._on_device())

    def step(self) -> None:
        resting = self._ema.shadow_params
        if self._offload:
            self._ema.shadow_params = list(self._on_device())
        self._ema.step(self.parameters.values())
        if self._offload:
            torch._foreach_copy_(resting, self._ema.shadow_params)
            self._ema.shadow_params = resting

    def settings(self) -> dict[str, Any]:
        """Return the schedule and the number of steps taken."""
        return {key: value for key, value in self._ema.state_dict().items() if key != "shadow_params"}

    def load_settings(self, settings: Mapping[str, Any]) -> None:
        """Take only the number of steps. The decay stays as the script asks, as a learning rate does."""
        self._ema.optimization_step = settings.get("optimization_step", 0)

    def _at_rest(self, value: Tensor, parameter: Parameter) -> Tensor:
        if not self._offload:
            return value.to(parameter.device)
        return value.cpu().pin_memory() if parameter.is_cuda else value.cpu()

    def _on_device(self) -> Iterator[Tensor]:
        """Moving a parameter to another device, even briefly, would cut it off from DDP's hooks. So these move."""
        return (to_device(value, self.parameters[name].device) for name, value in self.tensors().items())
