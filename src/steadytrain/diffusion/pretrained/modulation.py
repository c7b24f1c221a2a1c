"""`--offload_modulation`: keep on the host the frozen layers that turn the timestep into scales and shifts.

They see one row a sample, and all the same one. When the first is called, threads set out to compute them all in
order, and so work on later blocks while the GPU is busy with earlier ones.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from steadytrain.core.console import first_few
from steadytrain.core.errors import InputError
from steadytrain.core.launcher import local_process_count
from steadytrain.core.lora.adapters import Adapters, split_commas
from steadytrain.core.lora.layers import adaptable_layers, expand_layer_presets, layers_ending_in, lies_in
from steadytrain.core.models.compile import repeated_blocks
from steadytrain.core.models.transfer import to_device
from steadytrain.core.options.fields import BaseOptions, option

ADAPTIVE_NORMS = ("AdaLayerNormZero", "AdaLayerNormZeroSingle", "SD35AdaLayerNormZeroX")
EMBEDDER = "time_text_embed"  # of the row that they see
ONLY_FROZEN = "--offload_modulation computes the modulation layers on the host, where no gradient passes"
MOST_THREADS = 8  # by then, memory sets the pace
Derived = TypeVar("Derived")


@dataclass(kw_only=True)
class ModulationOptions(BaseOptions):
    """Speed and memory."""

    offload_modulation: bool = option(
        False,
        "Compute on the host the frozen layers that see only the timestep, a quarter to a third of the model.",
        per_launch=False,  # it changes the rounding, and what --quantize_base covers
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.offload_modulation and getattr(self, "train_text_encoder", False):
            raise InputError(f"{ONLY_FROZEN}, but --train_text_encoder trains their input. Drop either flag.")


def modulation_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Map each such layer's name to the activation before it."""
    in_blocks = {module for block in repeated_blocks(model) for module in block.modules()}
    found: dict[str, Any] = {}
    for name, module in model.named_modules():
        if module in in_blocks and type(module).__name__ in ADAPTIVE_NORMS:
            found[f"{name}.linear"] = module.silu
        elif module in in_blocks and name.endswith(("img_mod", "txt_mod")):
            found[f"{name}.1"] = module[0]
    return found


def require_unadapted_modulation(model: nn.Module, role: str, adapters: Adapters) -> None:
    """The model may be without weights."""
    layers = adaptable_layers(model)
    chosen = expand_layer_presets(split_commas(adapters.options.lora_layers), model, layers)
    adapted = layers_ending_in(layers, chosen, role, strict=False)
    adapted += adapters.start.layers(role) if adapters.start else ()
    modules = [EMBEDDER, *modulation_layers(model)]
    if reached := [name for name in adapted if lies_in(name, modules)]:
        raise InputError(f"{ONLY_FROZEN}, but the adapter has {first_few(reached, 2)}. Drop the flag, or those layers.")


def keep_modulation_on_host(model: nn.Module) -> None:
    """Call this before the model goes to its device. Parameters keep their names."""
    layers: list[Any] = []
    for name, activation in modulation_layers(model).items():
        layers.append(layer := model.get_submodule(name))
        activation.__class__, layer.__class__ = SharedSiLU, HostLinear
        vars(layer)["group"] = layers


class SharedSiLU(nn.SiLU):
    """Gives all blocks the very same tensor, by which `HostLinear` knows that its result is on the way."""

    @torch.compiler.disable
    def forward(self, embedding: Tensor) -> Tensor:
        if embedding.requires_grad:
            raise InputError(f"{ONLY_FROZEN}, but their input depends on something that is trained. Drop the flag.")
        return _once_for(embedding, "silu", lambda: silu(embedding))


class HostLinear(nn.Linear):
    group: list["HostLinear"]

    def _apply(self, *_: Any, **__: Any) -> Self:
        """`model.to(device)` passes it by."""
        return self

    @torch.compiler.disable
    def forward(self, rows: Tensor) -> Tensor:
        if rows.requires_grad or any(item.requires_grad for item in self.parameters()):
            raise InputError(f"{ONLY_FROZEN}, but the script trains them or their input. Drop the flag.")
        result = _once_for(rows, id(self.group), lambda: self._start_group(rows))[self].result()
        return to_device(result.pin_memory() if rows.is_cuda else result, rows.device)

    def _start_group(self, rows: Tensor) -> dict["HostLinear", Future[Tensor]]:
        on_host, threads = rows.to("cpu", self.weight.dtype), ThreadPoolExecutor(_thread_count())
        results = {layer: threads.submit(linear, on_host, layer.weight, layer.bias) for layer in self.group}
        threads.shutdown(wait=False)
        return results


def _thread_count() -> int:
    """The launchers limit each of torch's operators to one core. One more is left for feeding the GPU."""
    spare_cores = (os.cpu_count() or 1) // local_process_count() - 1
    return max(1, min(MOST_THREADS, spare_cores // torch.get_num_threads()))


def _once_for(tensor: Tensor, purpose: object, make: Callable[[], Derived]) -> Derived:
    """The result lives as long as the tensor, and so is still there for a block that is recomputed."""
    known = vars(tensor).setdefault("derived", {})
    key = purpose, None if tensor.is_inference() else tensor._version
    if key not in known:
        known[key] = make()
    return known[key]
