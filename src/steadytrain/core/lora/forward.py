"""The forward pass of peft's linear LoRA layer, in half as many operators.

At small batches a GPU waits for the host, which pays for every operator. peft casts two float32 weights, multiplies
twice, scales and adds in each layer. Here a model's weights are cast and scaled together, and each sum is part of a
product. Parameters, their names and peft's switches stay as they are.

The host pays for Python too. A module's parts are therefore read from its dicts: as attributes, they would cost more
than the operators that are saved.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.nn.functional import linear


class Factors(NamedTuple):
    """An adapter's two matrices, and the number by which the second is multiplied."""

    down: Tensor
    up: Tensor
    scale: float

    def key(self, dtype: torch.dtype) -> tuple[Any, ...]:
        """All that their working copies depend on."""
        down, up, scale = self
        return id(down), id(up), scale, dtype, down.requires_grad, up.requires_grad, torch.is_grad_enabled()


class SharedCasts:
    """The working copies of a model's adapter weights. They last for one call of the model, so none can go stale.

    Outside such a call, as when a block is recomputed or called alone, each layer casts its own to the same values.
    """

    def __init__(self, layers: list["FoldedLoraLinear"]) -> None:
        self._layers = layers
        self._copies: dict[tuple[Any, ...], tuple[Tensor, Tensor]] | None = None

    def open(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._copies = {}

    def close(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._copies = None

    def get(self, factors: Factors, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if self._copies == {}:  # not before it is needed: a model may scale its adapters as its call begins
            every = list(filter(None, (layer.plain_factors() for layer in self._layers)))
            downs = _cast_together([(item.down, 1) for item in every], dtype)
            ups = _cast_together([(item.up, item.scale) for item in every], dtype)
            self._copies = {item.key(dtype): (down, up) for item, down, up in zip(every, downs, ups, strict=True)}
        copies = self._copies.get(factors.key(dtype)) if self._copies else None
        return copies or (factors.down.to(dtype), _scaled_cast(factors.up, factors.scale, dtype))


class AdaptedProduct(torch.autograd.Function):
    """A frozen layer and its adapter as one node. The adapter's part is added in place, forwards and backwards."""

    @staticmethod
    def forward(context: Any, rows: Tensor, down: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        inner = linear(rows, down)
        context.save_for_backward(rows, down, up, weight, inner)
        return linear(rows, weight, bias).addmm_(inner, up.T)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, down, up, weight, inner = context.saved_tensors
        if torch.is_grad_enabled():  # a gradient penalty must know where this came from
            inner = linear(rows, down)
        for_inner, for_rows = gradient @ up, None
        if context.needs_input_grad[0]:  # the cast is for a script that derives under autocast, which skips `addmm_`
            for_rows = (gradient @ weight).addmm_(for_inner, down.to(for_inner.dtype))
        return for_rows, for_inner.T @ rows, gradient.T @ inner, None, None


class FoldedLoraLinear(lora.Linear):
    shared_casts: SharedCasts

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # A compiler fuses the casts and sums by itself.
        if args or kwargs or torch.compiler.is_compiling() or not (factors := self.plain_factors()):
            return super().forward(x, *args, **kwargs)
        if torch.is_autocast_enabled(device := x.device.type) and x.dtype != torch.get_autocast_dtype(device):
            x = x.to(torch.get_autocast_dtype(device))  # once, for both the layer and its adapter
        parts: Any = self._modules
        base, dropout = parts["base_layer"], parts["lora_dropout"]._modules[self.active_adapters[0]]
        dropped = x if _is_bare(dropout, nn.Identity) else dropout(x)
        rows = dropped.reshape(-1, x.shape[-1])
        down, up = self.shared_casts.get(factors, x.dtype)
        if dropped is x and down.requires_grad and up.requires_grad and (frozen := _frozen_tensors(base, x)):
            result = AdaptedProduct.apply(rows, down, up, *frozen)
        else:
            result = torch.addmm(base(x).reshape(-1, len(up)), linear(rows, down), up.T)
        return result.view(*x.shape[:-1], result.shape[1])

    def plain_factors(self) -> Factors | None:
        """Return them if one ordinary adapter is at work. All the rest is left to peft."""
        names = self.active_adapters
        if len(names) != 1 or self.disable_adapters or self.merged or (name := names[0]) in self.lora_variant:
            return None
        parts: Any = self._modules
        down, down_bias = _bare_tensors(parts["lora_A"]._modules.get(name))
        up, up_bias = _bare_tensors(parts["lora_B"]._modules.get(name))
        if down is None or up is None or down_bias is not None or up_bias is not None:
            return None
        return Factors(down, up, scale) if isinstance(scale := self.scaling[name], (int, float)) else None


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


def _cast_together(scaled: list[tuple[Tensor, float]], dtype: torch.dtype) -> list[Tensor]:
    """Weights of one kind are cast as one tensor."""
    kinds = defaultdict(list)
    for place, (weight, scale) in enumerate(scaled):
        kinds[scale, weight.shape, weight.device, weight.requires_grad].append(place)
    copies: dict[int, Tensor] = {}
    for (scale, *_), places in kinds.items():
        stack = _scaled_cast(torch.stack([scaled[place][0] for place in places]), scale, dtype)
        copies.update(zip(places, stack.unbind(), strict=True))
    return [copies[place] for place in range(len(scaled))]


def _is_bare(layer: nn.Module, kind: type) -> bool:
    """A layer that has been replaced, wrapped or hooked must be called."""
    if type(layer) is not kind or "forward" in vars(layer):
        return False
    return not (layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)


def _bare_tensors(layer: Any) -> tuple[Tensor | None, Tensor | None]:
    """Return the weight and the bias of a linear layer that need not be called."""
    tensors = layer._parameters if _is_bare(layer, nn.Linear) else {}
    return (tensors.get("weight"), tensors["bias"]) if "bias" in tensors else (None, None)


def _frozen_tensors(base: nn.Module, x: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """Return what `AdaptedProduct` takes of the base layer, if it can stand in for that."""
    weight, bias = _bare_tensors(base)
    if weight is None or weight.dtype != x.dtype or weight.requires_grad or (bias is not None and bias.requires_grad):
        return None
    # torch.func and forward-mode derivatives, as in consistency training, need torch's own operators.
    is_transformed = torch._C._are_functorch_transforms_active() or unpack_dual(x).tangent is not None
    return None if is_transformed else (weight, bias)
