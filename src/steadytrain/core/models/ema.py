"""An exponential moving average (EMA) of named parameters."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from diffusers.training_utils import EMAModel


class MovingAverage:
    """diffusers' EMA and its schedule. It starts at `initial`, or else at the parameters, which share a device."""

    def __init__(
        self,
        parameters: Mapping[str, torch.nn.Parameter],
        initial: Iterable[torch.Tensor] | None = None,
        foreach: bool = False,
        offload: bool = False,
    ) -> None:
        self.parameters = dict(parameters)
        self._device = next(iter(parameters.values())).device
        self._ema: Any = EMAModel([value.float() for value in initial or parameters.values()], foreach=foreach)
        self._offload = offload and self._device.type != "cpu"
        self._ema.to("cpu" if self._offload else self._device)
        if self._offload and self._device.type == "cuda":
            self._ema.pin_memory()

    def tensors(self) -> dict[str, torch.Tensor]:
        return dict(zip(self.parameters, self._ema.shadow_params, strict=True))

    def on_device(self) -> list[torch.Tensor]:
        """Moving a parameter to another device, even briefly, would cut it off from DDP's hooks. So these move."""
        return [shadow.to(self._device) for shadow in self._ema.shadow_params]

    def step(self) -> None:
        resting = self._ema.shadow_params
        if self._offload:
            self._ema.to(self._device, non_blocking=self._device.type == "cuda")
        self._ema.step(self.parameters.values())
        if self._offload:
            torch._foreach_copy_(resting, self._ema.shadow_params)
            self._ema.shadow_params = resting

    def settings(self) -> dict[str, Any]:
        """Return the schedule and the number of steps taken."""
        return {key: value for key, value in self._ema.state_dict().items() if key != "shadow_params"}

    def load_settings(self, settings: Mapping[str, Any]) -> None:
        self._ema.load_state_dict(settings)
