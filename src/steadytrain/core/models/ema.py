"""An exponential moving average (EMA) of named parameters."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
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
        self.on_swap: Callable[[], None] | None = None  # under FSDP2, it drops the gathered copies of the parameters
        self._ema: Any = EMAModel([value.float() for value in initial or parameters.values()], foreach=foreach)
        self._may_offload = offload
        self.hold(self._ema.shadow_params)

    def hold(self, values: list[torch.Tensor]) -> None:
        """Continue from these values, on whatever device the parameters are now."""
        self._device = next(iter(self.parameters.values())).device
        self._offload = self._may_offload and self._device.type != "cpu"
        self._ema.shadow_params = values
        self._ema.to("cpu" if self._offload else self._device)
        if self._offload and self._device.type == "cuda":
            self._ema.pin_memory()

    def tensors(self) -> dict[str, torch.Tensor]:
        return dict(zip(self.parameters, self._ema.shadow_params, strict=True))

    def pairs(self) -> list[tuple[torch.nn.Parameter, torch.Tensor]]:
        return list(zip(self.parameters.values(), self._ema.shadow_params, strict=True))

    def on_device(self) -> list[torch.Tensor]:
        """Moving a parameter to another device, even briefly, would cut it off from DDP's hooks. So these move."""
        return [shadow.to(parameter.device) for parameter, shadow in self.pairs()]

    @contextlib.contextmanager
    def copied_in(self) -> Iterator[None]:
        """Write the average into the parameters' own memory for a while, as that is where FSDP2 reads them."""
        assert self.on_swap is not None
        self.on_swap()
        targets = [parameter.data for parameter in self.parameters.values()]
        originals = [target.to("cpu", copy=True) for target in targets]
        try:
            torch._foreach_copy_(targets, self._ema.shadow_params)
            yield
        finally:
            torch._foreach_copy_(targets, originals)
            self.on_swap()

    @contextlib.contextmanager
    def showing(self, values: list[torch.Tensor]) -> Iterator[None]:
        """Stand for a while as the unsharded average with these values, to be saved."""
        before = self._ema.shadow_params, self.on_swap
        self._ema.shadow_params, self.on_swap = values, None
        try:
            yield
        finally:
            self._ema.shadow_params, self.on_swap = before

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
