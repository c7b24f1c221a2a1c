"""Put a saved adapter on a loaded model for a while, as stock diffusers would."""

import contextlib
from collections.abc import Iterator
from typing import Any

from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer

from steadytrain.core.errors import InputError
from steadytrain.core.lora.format import AdapterFile, canonical_adapter_key, layer_patterns
from steadytrain.core.lora.layers import layer_shapes
from steadytrain.core.lora.merging import fitted_layers
from steadytrain.core.models.weights import copy_strictly


@contextlib.contextmanager
def adapter_applied(adapter: AdapterFile, role: str, model: Any, strength: float) -> Iterator[None]:
    """At strength 0 the model stays as it is, as DoRA's magnitudes would still act."""
    if not (keys := fitted_layers(adapter, role, layer_shapes(model))) or not strength:
        yield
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
        yield
    finally:
        for name, layer in layers.items():
            model.set_submodule(name, layer.get_base_layer())
        del model.peft_config
