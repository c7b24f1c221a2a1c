"""Give a denoiser further input channels, for a mask or for the latents of a second image."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def widen_input(denoiser: Any, layer_name: str, channels: int) -> None:
    """The new channels start at zero, so the model at first predicts as before. Their layer becomes trainable."""
    if denoiser.config.get("out_channels", 0) is None:  # which would follow the input
        denoiser.register_to_config(out_channels=denoiser.config.in_channels)
    layer = denoiser.get_submodule(layer_name)
    weight = layer.weight.new_zeros(len(layer.weight), channels, *layer.weight.shape[2:])
    weight[:, : layer.in_channels] = layer.weight.detach()
    layer.weight, layer.in_channels = torch.nn.Parameter(weight), channels
    layer.requires_grad_(True)
    denoiser.register_to_config(in_channels=channels)


@contextlib.contextmanager
def with_extra_input(denoiser: Any, extra: torch.Tensor) -> Iterator[None]:
    """Let a stock pipeline, which knows only latents, drive a widened denoiser."""

    def append(_: Any, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        latents = inputs[0] if inputs else named["hidden_states"]
        joined = torch.cat([latents, extra.to(latents).repeat(len(latents) // len(extra), 1, 1, 1)], dim=1)
        return ((joined, *inputs[1:]), named) if inputs else (inputs, named | {"hidden_states": joined})

    channels = denoiser.config.in_channels
    with denoiser.register_forward_pre_hook(append, with_kwargs=True):
        denoiser.register_to_config(in_channels=channels - extra.shape[1])
        try:
            yield
        finally:
            denoiser.register_to_config(in_channels=channels)
