"""Adding an adapter to its base model's tensors."""

from collections.abc import Mapping
from pathlib import Path

import xxhash
from torch import Tensor

from steadytrain.core.errors import InputError
from steadytrain.core.lora.format import read_adapter
from steadytrain.core.models.weights import read_extra_weights

PARLER_ROLE = "parler"
VALUES_IN_A_BASE_DIGEST = 4096


def base_digest(tensors: Mapping[str, Tensor]) -> str:
    """Tell a base from any other, also from itself with an adapter merged in, by the first values of each tensor."""
    digest = xxhash.xxh3_64()
    for name in sorted(name for name in tensors if "embed_positions" not in name):
        digest.update(tensors[name].flatten()[:VALUES_IN_A_BASE_DIGEST].float().numpy().tobytes())
    return digest.hexdigest()


def merged_layer(weight: Tensor, adapter: Mapping[str, Tensor], layer: str, scale: float) -> Tensor:
    """Give a layer's weight with its update added, in float32."""
    weight = (
        weight.float() + adapter[f"{layer}.lora_B.weight"].float() @ adapter[f"{layer}.lora_A.weight"].float() * scale
    )
    if (magnitude := adapter.get(f"{layer}.lora_magnitude_vector")) is not None:
        weight *= (magnitude / weight.norm(dim=1))[:, None]
    return weight


def with_adapter_merged(base: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    """Tensors of the base that a script trained beside the adapter are taken too."""
    try:
        adapter = read_adapter(path)
    except InputError as error:
        raise InputError(f"{error}. Name an adapter that --use_lora trained, or its folder.") from error
    extra = read_extra_weights(adapter.path.parent).items()
    trained = {key.removeprefix(f"{PARLER_ROLE}.").replace(".base_layer.", "."): tensor for key, tensor in extra}
    tensors = base | {name: tensor for name, tensor in trained.items() if name in base}
    for layer, alpha in adapter.alphas.items():
        name = layer.removeprefix(f"{PARLER_ROLE}.") + ".weight"
        down, up = (adapter.tensors[f"{layer}.lora_{half}.weight"] for half in "AB")
        if name not in tensors or tensors[name].shape != (len(up), down.shape[1]):
            raise InputError(
                f"{adapter.path} does not fit this model, which has no {layer} of its shape. Name the model that the "
                "adapter was trained on."
            )
        tensors[name] = merged_layer(tensors[name], adapter.tensors, layer, alpha / adapter.rank(layer))
    return tensors
