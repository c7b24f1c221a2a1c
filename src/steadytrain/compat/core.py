"""What 0.1's scripts used of the core, and has since changed its form."""

import contextlib
import functools
from collections.abc import Callable, Iterable

import torch
from accelerate import Accelerator

from steadytrain.compat.options import leave_own_fields_to_script
from steadytrain.core.cli.run_options import MachineOptions, RunOptions
from steadytrain.core.console import warn
from steadytrain.core.engine.accelerator import take_over_compiling
from steadytrain.core.engine.deepspeed import settle_deepspeed_config
from steadytrain.core.loop.run import Run
from steadytrain.core.models.transforms import compile_models


class RunWithOpenOptions(Run):
    """A 0.1 script may change its options while it runs, and do what is now refused but could work then."""

    def __init__(self, options: RunOptions) -> None:
        leave_own_fields_to_script(type(options))
        super().__init__(options)

    @functools.cached_property
    def _doubt(self) -> Callable[[str], None]:
        return functools.cache(warn)  # each once

    def _loader_workers(self) -> int:
        """Its reader may use the GPU, or values that change as it trains, so it gets none unless it asks."""
        is_asked = "dataloader_num_workers" in self.options.given or self.options.changed("dataloader_num_workers")
        return self.options.dataloader_num_workers if is_asked else 0

    def _guard_options(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def reconcile_with_deepspeed(accelerator: Accelerator, options: RunOptions) -> None:
    vars(options).update(settle_deepspeed_config(accelerator, options))


def compile_in_place(models: Iterable[torch.nn.Module], accelerator: Accelerator, by_block: bool) -> None:
    if settings := take_over_compiling(accelerator, MachineOptions(compile=by_block)):
        compile_models(models, settings)
