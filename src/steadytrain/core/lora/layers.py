"""The layers of a model that can be adapted, and those that the words of `--lora_layers` choose."""

from collections.abc import Collection, Sequence

import torch

from steadytrain.core.console import did_you_mean
from steadytrain.core.errors import InputError


def adaptable_layers(model: torch.nn.Module) -> dict[str, torch.nn.Linear | torch.nn.Conv2d]:
    return {name: item for name, item in model.named_modules() if isinstance(item, torch.nn.Linear | torch.nn.Conv2d)}


def layer_shapes(model: torch.nn.Module) -> dict[str, tuple[int, ...]]:
    """Give the shape of each adaptable layer's weight, also where quantizing has packed it."""
    return {
        name: (layer.out_features, layer.in_features) if isinstance(layer, torch.nn.Linear) else layer.weight.shape
        for name, layer in adaptable_layers(model).items()
    }


def expand_layer_presets(chosen: Sequence[str], model: torch.nn.Module, names: Collection[str]) -> list[str]:
    """Replace each preset by those of the model's layers, among `names`, that it stands for.

    Presets keep to the stacks of blocks. Other tools skip some of the embeddings and input layers outside them.
    """
    attention = {name for name, module in model.named_modules() if "Attention" in type(module).__name__}
    stacks = {name.partition(".")[0] for name in attention}
    in_blocks = [name for name in names if name.partition(".")[0] in stacks]
    linear = [name for name in in_blocks if isinstance(model.get_submodule(name), torch.nn.Linear)]
    starts = tuple(f"{name}." for name in attention)
    presets = {
        "attention": [name for name in linear if name.startswith(starts)],
        "all-linear": linear,
        "all": in_blocks,
    }
    if empty := [word for word in chosen if presets.get(word) == []]:
        raise InputError(f"--lora_layers: this model has no layer for the preset {empty[0]!r}. Name its layers.")
    return [name for word in chosen for name in presets.get(word, [word])]


def lies_in(name: str, modules: Collection[str]) -> bool:
    return any(f".{module}." in f".{name}." for module in modules)


def layers_ending_in(names: Collection[str], endings: Sequence[str], role: str, strict: bool) -> list[str]:
    for ending in endings if strict else ():
        if not any(f".{name}".endswith(f".{ending}") for name in names):
            known = {".".join(name.split(".")[-len(ending.split(".")) :]) for name in names}
            raise InputError(
                f"--lora_layers: no linear or convolution layer of the {role} that reaches the loss ends in "
                f"{ending!r}.{did_you_mean(ending, known)}"
            )
    return [name for name in names if any(f".{name}".endswith(f".{ending}") for ending in endings)]
