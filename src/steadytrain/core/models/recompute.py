"""Activation checkpointing, of all blocks or of some.

The libraries pass each block's call through a module's `_gradient_checkpointing_func`, where the choice is made.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from torch.nn import Module, ModuleList
from transformers.modeling_layers import GradientCheckpointingLayer


class Block:
    """Decides for one block whether its activations are kept or recomputed."""

    def __init__(self, is_kept: bool = False) -> None:
        self.is_kept = is_kept

    def run(self, checkpoint: Callable[..., Any], call: Callable[..., Any], *args: Any) -> Any:
        return call(*args) if self.is_kept else checkpoint(call, *args)


def recompute_activations(model: Any) -> None:
    """Switch on the non-reentrant kind. transformers is renaming the method, and warns about the old name."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def recompute_fraction(models: Iterable[Module], fraction: float) -> int:
    """Keep the activations of all but this share of the blocks. Returns how many blocks there are."""
    blocks = checkpointed_blocks(models)
    count = max(round(fraction * len(blocks)), fraction > 0)
    for place, block in enumerate(blocks):
        vars(block)["recomputing"] = Block(is_kept=place >= count)
    return len(blocks)


def checkpointed_blocks(models: Iterable[Module]) -> list[Module]:
    """Leave each block's fate to the `Block` in its `recomputing`, and list them in the order in which to recompute.

    Each kind of block gives its share. Early ones go first: by their turn in the backward pass, the rest are freed.
    """
    places: dict[Module, float] = {}
    for model in models:
        kinds = defaultdict(list)
        for owner in filter(_is_checkpointing, model.modules()):
            function = vars(owner)["_gradient_checkpointing_func"]
            if getattr(function, "func", None) is not _run_block:
                vars(owner)["_gradient_checkpointing_func"] = functools.partial(_run_block, owner, function)
            for block in _blocks_of(owner):
                kinds[type(block)].append(block)
        places |= {block: (place + 0.5) / len(kind) for kind in kinds.values() for place, block in enumerate(kind)}
    return sorted(places, key=places.__getitem__)


def _is_checkpointing(module: Module) -> bool:
    return bool(getattr(module, "gradient_checkpointing", False) and vars(module).get("_gradient_checkpointing_func"))


def _blocks_of(owner: Module) -> list[Module]:
    """Not every list of modules passes through the function: a UNet's resizing layers and embeddings do not."""
    if isinstance(owner, GradientCheckpointingLayer):
        return [owner]
    lists = (item for name, item in owner.named_children() if isinstance(item, ModuleList) and "sampler" not in name)
    members = (member for items in lists for member in items if any(True for _ in member.children()))
    return [member for member in members if not any(map(_is_checkpointing, member.modules()))]


def _run_block(owner: Module, checkpoint: Callable[..., Any], call: Callable[..., Any], *args: Any) -> Any:
    """diffusers hands over the block. In transformers, the block is the owner, and hands over a function."""
    block = getattr(call if isinstance(call, Module) else owner, "recomputing", None)
    return block.run(checkpoint, call, *args) if block else checkpoint(call, *args)
