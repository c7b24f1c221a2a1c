"""The forward pass of peft's linear LoRA layer, in half as many operators.

At small batches a GPU waits for the host, which pays for every operator. peft casts two float32 weights, multiplies
twice, scales and adds in each layer. Here a model's weights are cast and scaled together, and the sum is part of the
second product. Parameters, their names and peft's switches stay as they are.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn


class AdapterFactor(NamedTuple):
    """One of an adapter's two matrices, and the number by which it is multiplied."""

    weight: Tensor
    scale: float

    def kind(self, dtype: torch.dtype) -> tuple[Any, ...]:
        """Factors of one kind can be cast as one tensor."""
        weight = self.weight
        return weight.shape, weight.device, self.scale, dtype, weight.requires_grad and torch.is_grad_enabled()


class SharedCasts:
    """The working copies of a model's adapter weights. They last for one call of the model, so none can go stale.

    Outside such a call, as when a block is recomputed or called alone, each layer casts its own to the same values.
    """

    def __init__(self, layers: list["FoldedLoraLinear"]) -> None:
        self._layers = layers
        self._copies: dict[tuple[Any, ...], Tensor] | None = None

    def open(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._copies = {}

    def close(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._copies = None

    def get(self, factor: AdapterFactor, dtype: torch.dtype) -> Tensor:
        if self._copies == {}:  # not before it is needed: a model may scale its adapters as its call begins
            self._copies = self._cast_all(dtype)
        copy = self._copies.get((id(factor.weight), factor.kind(dtype))) if self._copies else None
        return _scaled_cast(factor.weight, factor.scale, dtype) if copy is None else copy

    def _cast_all(self, dtype: torch.dtype) -> dict[tuple[Any, ...], Tensor]:
        kinds = defaultdict(list)
        for layer in self._layers:
            for factor in layer.plain_factors():
                kinds[factor.kind(dtype)].append(factor)
        copies: dict[tuple[Any, ...], Tensor] = {}
        for kind, factors in kinds.items():
            stack = _scaled_cast(torch.stack([factor.weight for factor in factors]), factors[0].scale, dtype)
            copies |= {(id(factor.weight), kind): copy for factor, copy in zip(factors, stack.unbind(), strict=True)}
        return copies


class FoldedLoraLinear(lora.Linear):
    shared_casts: SharedCasts

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # A compiler fuses the casts and sums by itself.
        if args or kwargs or torch.compiler.is_compiling() or not (factors := self.plain_factors()):
            return super().forward(x, *args, **kwargs)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))  # once, for both the layer and its adapter
        result = self.base_layer(x)
        down, up = (self.shared_casts.get(factor, result.dtype) for factor in factors)
        rows = self.lora_dropout[self.active_adapters[0]](x).reshape(-1, x.shape[-1])
        return torch.addmm(result.reshape(-1, result.shape[-1]), rows @ down.T, up.T).view(result.shape)

    def plain_factors(self) -> tuple[AdapterFactor, ...]:
        """Return the two factors if one ordinary adapter is at work, and else nothing: all the rest is left to peft."""
        names = self.active_adapters
        if len(names) != 1 or self.disable_adapters or self.merged:
            return ()
        if (name := names[0]) not in self.lora_A or name in self.lora_variant:
            return ()
        down, up, scale = self.lora_A[name], self.lora_B[name], self.scaling[name]
        if not (_is_bare_product(down) and _is_bare_product(up) and isinstance(scale, int | float)):
            return ()
        return AdapterFactor(down.weight, 1), AdapterFactor(up.weight, scale)


def fold_adapters(model: nn.Module) -> None:
    """Give the model's linear LoRA layers the forward pass above. Quantized layers and convolutions keep peft's."""
    layers: list[Any] = [layer for layer in model.modules() if type(layer) is lora.Linear]
    casts = SharedCasts(layers)
    for layer in layers:
        layer.__class__, layer.shared_casts = FoldedLoraLinear, casts
    model.register_forward_pre_hook(casts.open)
    model.register_forward_hook(casts.close, always_call=True)


@contextlib.contextmanager
def adapter_casts_kept(part: nn.Module) -> Iterator[None]:
    """Cast once for many calls of a model's layers, as in generating token by token."""
    with contextlib.ExitStack() as stack:
        for casts in {layer.shared_casts for layer in part.modules() if isinstance(layer, FoldedLoraLinear)}:
            casts.open()
            stack.callback(casts.close)
        yield


def _scaled_cast(weight: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    return (weight if scale == 1 else weight * scale).to(dtype)


def _is_bare_product(half: nn.Module) -> bool:
    """A half that has been replaced, wrapped or hooked must be called."""
    hooks = half._forward_hooks or half._forward_pre_hooks or half._backward_hooks or half._backward_pre_hooks
    return type(half) is nn.Linear and half.bias is None and not hooks and "forward" not in vars(half)
