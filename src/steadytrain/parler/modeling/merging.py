"""Adding an adapter to its base model's tensors."""

from collections.abc import Mapping
from pathlib import Path

import xxhash
from torch import Tensor

from steadytrain.core.errors import InputError
from steadytrain.core.lora.format import read_adapter
from steadytrain.core.lora.merging import merged_weights
from steadytrain.core.models.weights import read_extra_weights

PARLER_ROLE = "parler"
VALUES_IN_A_BASE_DIGEST = 4096


def base_digest(tensors: Mapping[str, Tensor]) -> str:
    """Tell a base from any other, also from itself with an adapter merged in, by the first values of each tensor."""
    digest = xxhash.xxh3_64()
    for name in sorted(name for name in tensors if "embed_positions" not in name):
        digest.update(tensors[name].flatten()[:VALUES_IN_A_BASE_DIGEST].float().numpy().tobytes())
    return digest.hexdigest()


def with_adapter_merged(base: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    """Tensors of the base that a script trained beside the adapter are taken too."""
    try:
        adapter = read_adapter(path)
    except InputError as error:
        raise InputError(f"{error}. Name an adapter that --use_lora trained, or its folder.") from error
    extra = read_extra_weights(adapter.path.parent).items()
    trained = {key.removeprefix(f"{PARLER_ROLE}.").replace(".base_layer.", "."): tensor for key, tensor in extra}
    tensors = base | {name: tensor for name, tensor in trained.items() if name in base}
    if adapter.roles != [PARLER_ROLE]:
        raise InputError(f"{adapter.path} does not fit this model. Name an adapter that --use_lora trained.")
    try:
        return tensors | dict(merged_weights(adapter, PARLER_ROLE, tensors))
    except InputError as error:
        raise InputError(f"{error} It does not fit this model, so name the one that it was trained on.") from error
