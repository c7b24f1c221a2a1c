"""The words in `--lora_layers` that stand for a whole kind of layer."""

from collections.abc import Collection, Sequence

import torch

from steadytrain.core.errors import InputError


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
