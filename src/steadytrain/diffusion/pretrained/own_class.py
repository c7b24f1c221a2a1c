"""Give the base model's denoiser to a class of the script's own."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from steadytrain.core.console import first_few
from steadytrain.core.errors import InputError
from steadytrain.core.models.weights import compare_tensors
from steadytrain.diffusion.pretrained.converting import StoredTensors

OWN_CLASS_KEY = "_own_class"  # in the config of a denoiser that was saved from such a class


def build_own_class(kind: Any, stock: Any, config: dict[str, Any]) -> Any:
    """`from_config` would give nothing to a constructor that passes `**kwargs` on, and so build another model."""
    takes = dict(inspect.signature(kind).parameters)
    rest = [name for name, item in takes.items() if item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD)]
    if rest:
        takes |= inspect.signature(stock).parameters
    model = kind(**{name: value for name, value in config.items() if name in takes and name not in rest})
    # `@register_to_config` notes such parameters with a default that JSON cannot hold.
    model.register_to_config(**dict.fromkeys(model.config.keys() & rest), **{OWN_CLASS_KEY: kind.__name__})
    return model


def take_base_weights(model: Any, base: Any, files: Sequence[Path]) -> Any:
    """Fill `model` from the loaded `base`. What it has besides is trainable, and keeps the constructor's values.

    If the base was itself saved from such a class, its `files` hold those values too.
    """
    tensors, wanted, title = base.state_dict(), model.state_dict(), type(model).__name__
    new = wanted.keys() - tensors.keys()
    if files:
        stored = StoredTensors(files)
        tensors |= {name: stored.mapped(name).clone() for name in stored.shapes if name not in tensors}
    _, unplaced, misshapen = compare_tensors(wanted, tensors)
    if unplaced or misshapen:
        raise InputError(
            f"{title} has no place for the base model's {first_few(unplaced + misshapen, 3)}. Keep the names and "
            "shapes of its layers. `extra_channels` widens the input, and other layers can be replaced once loaded."
        )
    tensors |= {name: tensors[name].to(wanted[name].dtype) for name in new & tensors.keys()}
    model.load_state_dict(tensors, strict=False, assign=True)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and name in new)
    return model
