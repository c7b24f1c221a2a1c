"""The one place in which a run changes its options: it fills in what the launcher, a file or chance decides."""

import secrets
from typing import Any

from accelerate import Accelerator

from steadytrain.core.checkpoints.format import Checkpoint, Manifest
from steadytrain.core.engine.backends import resolve_engine_config
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.lora.adapters import settings_from_init_lora
from steadytrain.core.options.shared import AdapterOptions, RunOptions


def resolve_options(
    options: RunOptions,
    accelerator: Accelerator,
    runtime: Runtime,
    resumed: Checkpoint | None,
    earlier: Manifest | None,
) -> None:
    """`earlier` is the manifest of the run that this one continues, or trains again for want of its state."""
    decided: dict[str, Any] = {"mixed_precision": accelerator.mixed_precision}
    decided |= resolve_engine_config(accelerator, runtime, options)
    if isinstance(options, AdapterOptions):
        decided |= settings_from_init_lora(options, resumed)
    if options.seed is None:
        decided["seed"] = earlier.seed if earlier else runtime.ranks.on_main(lambda: secrets.randbelow(2**31))
    decided |= options.left_open(earlier.options if earlier else {})
    vars(options).update(decided)
