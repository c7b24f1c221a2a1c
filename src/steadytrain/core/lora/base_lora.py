"""`--base_lora`: a frozen adapter that acts only while a model trains.

It hooks into the model's own layers, below peft. So it is in no state dict, file or merge, the trained adapter needs
no second name, and a quantized weight is not rounded again.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear

from steadytrain.core.errors import InputError
from steadytrain.core.lora.format import ADAPTER_FILE, AdapterFile, read_adapter, refuse_earlier_result
from steadytrain.core.lora.layers import layer_shapes
from steadytrain.core.lora.merging import fitted_layers
from steadytrain.core.models.nonfinite import first_nonfinite_tensor
from steadytrain.core.options.shared import AdapterOptions, RunOptions


class FrozenUpdate:
    """A forward hook that adds one layer of an adapter to the output."""

    is_on: ClassVar[bool] = True

    def __init__(self, layer: Any, adapter: AdapterFile, key: str, dtype: torch.dtype) -> None:
        down, up, *magnitude = (item.to(layer.weight.device).float() for item in adapter.tensors_of(key).values())
        self.scale, pixel = adapter.alphas[key] / adapter.rank(key), [1] * (down.dim() - 2)
        self.tensors = [down.to(dtype), up.reshape(*up.shape[:2], *pixel).to(dtype)]
        if magnitude:  # DoRA rescales each output but for its bias
            rows = _dense_weight(layer, dtype).flatten(1) + up.flatten(1) @ down.flatten(1) * self.scale
            gain = magnitude[0].flatten() / rows.norm(dim=1)
            shift = (1 - gain) * (0 if layer.bias is None else layer.bias.detach())
            self.tensors += [gain.view(-1, *pixel), shift.view(-1, *pixel)]

    def __call__(self, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not FrozenUpdate.is_on:
            return output
        down, up, *dora = self.tensors
        if isinstance(layer, nn.Linear):
            update = linear(linear(inputs[0].to(down.dtype), down), up)
        else:
            update = conv2d(conv2d(inputs[0].to(down.dtype), down, None, layer.stride, layer.padding), up)
        result = output.add(update, alpha=self.scale)
        return (result * dora[0] + dora[1] if dora else result).to(output.dtype)

    def move_to(self, device: torch.device) -> None:
        self.tensors = [tensor.to(device) for tensor in self.tensors]


def read_base_lora(
    options: AdapterOptions, translate: Callable[[AdapterFile], AdapterFile] | None = None
) -> AdapterFile | None:
    if not options.base_lora:
        return None
    result = Path(options.output_dir, ADAPTER_FILE).resolve() if isinstance(options, RunOptions) else None
    try:
        adapter = read_adapter(Path(options.base_lora).expanduser())
        if adapter.path.resolve() == result:
            raise InputError("this run's result would replace it. Use another --output_dir")
        refuse_earlier_result(adapter.path)
        if spoiled := first_nonfinite_tensor(adapter.tensors):
            raise InputError(f"{spoiled} holds NaN or infinite values")
        return translate(adapter) if translate else adapter
    except InputError as error:
        raise InputError(f"Cannot use --base_lora: {error}.") from error


def hook_base_lora(adapter: AdapterFile, role: str, model: nn.Module) -> list[FrozenUpdate]:
    """Call this before the model gets the adapter that is trained."""
    updates = []
    for name, key in fitted_layers(adapter, role, layer_shapes(model)).items():
        layer = model.get_submodule(name)
        dense = (item for owner in (layer, model) for item in owner.parameters() if item.is_floating_point())
        updates.append(FrozenUpdate(layer, adapter, key, next(dense).dtype))
        layer.register_forward_hook(updates[-1])
    return updates


@contextlib.contextmanager
def without_base_lora() -> Iterator[None]:
    """Open a block in which the models compute as they will for the users of the result."""
    was_on, FrozenUpdate.is_on = FrozenUpdate.is_on, False
    try:
        yield
    finally:
        FrozenUpdate.is_on = was_on


@torch.no_grad()
def _dense_weight(layer: Any, dtype: torch.dtype) -> Tensor:
    """A quantized layer of any kind shows its weight when it is given the identity."""
    if layer.weight.is_floating_point():
        return layer.weight.float()
    identity = torch.eye(layer.in_features, dtype=dtype, device=layer.weight.device)
    return (layer(identity).float() - (0 if layer.bias is None else layer.bias.float())).T
