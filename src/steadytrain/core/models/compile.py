"""Compile models in place, so that their parameters keep their names."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

# One compiled function serves blocks of several widths, each at every bucket's size until its shapes turn dynamic.
RECOMPILE_LIMIT = 64


class CompileSettings(NamedTuple):
    by_block: bool  # compile the repeated blocks, rather than whole models
    arguments: dict[str, Any]  # of torch.compile

    @property
    def backend(self) -> str:
        return self.arguments.get("backend", "inductor")

    @property
    def uses_cuda_graphs(self) -> bool:
        return self.backend == "cudagraphs" or self.arguments.get("mode") in ("reduce-overhead", "max-autotune")


def compile_models(models: Iterable[torch.nn.Module], settings: CompileSettings) -> None:
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, RECOMPILE_LIMIT)
    for model in models:
        for part in (repeated_blocks(model) if settings.by_block else []) or [model]:
            part.compile(**settings.arguments)


def repeated_blocks(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Find the transformer blocks. Models that list none for compiling, like SD3, name them as indivisible."""
    kinds = getattr(model, "_repeated_blocks", None) or getattr(model, "_no_split_modules", None) or ()
    return [module for module in model.modules() if type(module).__name__ in kinds]
