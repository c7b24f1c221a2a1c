"""Hold a saved adapter against a model's weights, and add it to them."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from steadytrain.core.errors import InputError
from steadytrain.core.lora.format import AdapterFile, canonical_adapter_key


def fitted_layers(
    adapter: AdapterFile, role: str, shapes: Mapping[str, Sequence[int]], allow_missing: bool = False
) -> dict[str, str]:
    """Map the model's names of layers to the adapter's, once each has proved to have the shape of its weight."""
    names, fitted = {canonical_adapter_key(f"{role}.{name}"): name for name in shapes}, {}
    mismatch = f"{adapter.path} was trained on another base model"
    for layer in adapter.layers(role):
        if layer in names:
            down, up, *_ = adapter.tensors_of(layer).values()
            if (theirs := [len(up), *down.shape[1:]]) != (ours := list(shapes[names[layer]])):
                raise InputError(f"{mismatch}: {layer} has shape {theirs} there and {ours} here.")
            fitted[names[layer]] = layer
        elif not allow_missing:
            raise InputError(f"{mismatch}: this one has no {layer}.")
    return fitted


def merged_weights(
    adapter: AdapterFile, role: str, weights: Mapping[str, Tensor], strength: float = 1
) -> Iterator[tuple[str, Tensor]]:
    """Yield the entries of a state dict that the adapter changes. At strength 0 not even DoRA's magnitudes act."""
    if any(name.endswith(".weight") and not tensor.is_floating_point() for name, tensor in weights.items()):
        raise InputError(f"The base model's {role} is quantized. To merge, name an unquantized one with --base_model.")
    shapes = {name.removesuffix(".weight"): tensor.shape for name, tensor in weights.items()}
    layers = fitted_layers(adapter, role, shapes)
    for name, layer in layers.items() if strength else ():
        scale = strength * adapter.alphas[layer] / adapter.rank(layer)
        yield f"{name}.weight", merged_layer(weights[f"{name}.weight"], adapter.tensors, layer, scale)


def merged_layer(weight: Tensor, adapter: Mapping[str, Tensor], layer: str, scale: float) -> Tensor:
    """Give the weight of a linear or convolution layer with its update added, in float32."""
    down, up = (adapter[f"{layer}.lora_{half}.weight"].float().flatten(1) for half in "AB")
    rows = weight.float().flatten(1) + up @ down * scale
    if (magnitude := adapter.get(f"{layer}.lora_magnitude_vector")) is not None:
        rows *= (magnitude.flatten() / rows.norm(dim=1))[:, None]
    return rows.view(weight.shape)
