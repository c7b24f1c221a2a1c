"""Compile models in place, so that parameter names and checkpoints stay those of the eager run."""

from collections.abc import Iterable

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend

# One compiled function serves blocks of several widths, each at every bucket's size until its shapes turn dynamic.
RECOMPILE_LIMIT = 64


def compile_in_place(models: Iterable[torch.nn.Module], accelerator: Accelerator, by_block: bool) -> None:
    """Apply accelerate's dynamo settings to the models, or with `by_block` to their repeated blocks."""
    plugin = accelerator.state.dynamo_plugin
    if plugin.backend == DynamoBackend.NO and not by_block:
        return
    settings = {"fullgraph": plugin.fullgraph, "dynamic": plugin.dynamic}
    if plugin.backend != DynamoBackend.NO:
        settings["backend"] = plugin.backend.value.lower()
    if plugin.mode != "default":
        settings["mode"] = plugin.mode
    # Left on, accelerate would also compile the script's data handling around the models.
    plugin.backend = DynamoBackend.NO

    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, RECOMPILE_LIMIT)
    for model in models:
        blocks = repeated_blocks(model) if by_block or plugin.use_regional_compilation else []
        for part in blocks or [model]:
            part.compile(**settings)


def repeated_blocks(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Find the transformer blocks. Models that list none for compiling, like SD3, name them as indivisible."""
    kinds = getattr(model, "_repeated_blocks", None) or getattr(model, "_no_split_modules", None) or ()
    return [module for module in model.modules() if type(module).__name__ in kinds]
