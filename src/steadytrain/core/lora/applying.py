"""Put a saved adapter on a loaded model, for a while or for good, as stock diffusers would."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer

from steadytrain.core.errors import InputError
from steadytrain.core.lora.format import AdapterFile, canonical_adapter_key, layer_patterns
from steadytrain.core.models.weights import copy_strictly


def adapted_modules(adapter: AdapterFile, role: str, model: torch.nn.Module) -> dict[str, str]:
    """Map the model's names to the adapter's, once each layer has proved to fit. The model needs no weights."""
    modules = model.named_modules()
    layers = {name: item for name, item in modules if isinstance(item, torch.nn.Linear | torch.nn.Conv2d)}
    names = {canonical_adapter_key(f"{role}.{name}"): name for name in layers}
    for key in adapter.layers(role):
        if key not in names:
            raise InputError(f"{adapter.path} was trained on another base model: this one has no {key}.")
        layer, (down, up, *_) = layers[names[key]], adapter.tensors_of(key).values()
        # A quantized weight has lost its shape.
        is_linear = isinstance(layer, torch.nn.Linear)
        ours = [layer.out_features, layer.in_features] if is_linear else list(layer.weight.shape)
        if (theirs := [len(up), *down.shape[1:]]) != ours:
            raise InputError(
                f"{adapter.path} was trained on another base model: {key} has shape {theirs} there and {ours} here."
            )
    return {names[key]: key for key in adapter.layers(role)}


@contextlib.contextmanager
def adapter_applied(adapter: AdapterFile, role: str, model: Any, strength: float) -> Iterator[list[LoraLayer]]:
    """Give the adapted layers. At strength 0 there are none, as DoRA's magnitudes would still act."""
    if not (keys := adapted_modules(adapter, role, model)) or not strength:
        yield []
        return
    config = LoraConfig(
        r=1,
        lora_alpha=1,
        rank_pattern=layer_patterns({name: adapter.rank(key) for name, key in keys.items()}, 1),
        alpha_pattern=layer_patterns({name: adapter.alphas[key] for name, key in keys.items()}, 1),
        use_dora=any("lora_magnitude_vector" in adapter.tensors_of(key) for key in keys.values()),
        target_modules=list(keys),
    )
    inject_adapter_in_model(config, model).requires_grad_(False).eval()
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}
    try:
        saved = {key: tensor for key, tensor in adapter.tensors.items() if key.startswith(f"{role}.")}
        live = {canonical_adapter_key(name): item for name, item in model.named_parameters(role)}
        try:
            copy_strictly({key: item for key, item in live.items() if key in saved}, saved)
        except InputError as error:
            raise InputError(f"Cannot use {adapter.path}: {error}.") from error
        for layer in layers.values():
            layer.set_scale("default", strength)
        yield list(layers.values())
    finally:
        for name, layer in layers.items():
            model.set_submodule(name, layer.get_base_layer())
        del model.peft_config


def merge_adapter(adapter: AdapterFile, role: str, model: Any, strength: float) -> None:
    """Add the adapter's update to the model's weights, each in float32."""
    with adapter_applied(adapter, role, model, strength) as layers:
        for layer in layers:
            dtype = layer.get_base_layer().weight.dtype
            layer.float().merge()
            layer.to(dtype)
