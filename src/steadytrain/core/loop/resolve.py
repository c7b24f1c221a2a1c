"""The one place in which a run changes its options: it fills in what the launcher, a file or chance decides."""

import secrets
from typing import Any

from accelerate import Accelerator

from steadytrain.core.checkpoints.format import Checkpoint, Manifest
from steadytrain.core.cli.run_options import AdapterOptions, RunOptions
from steadytrain.core.engine.accelerator import uses_deepspeed
from steadytrain.core.engine.deepspeed import settle_deepspeed_config
from steadytrain.core.engine.ranks import Ranks
from steadytrain.core.lora.adapters import settings_from_init_lora


def resolve_options(
    options: RunOptions, accelerator: Accelerator, ranks: Ranks, resumed: Checkpoint | None, earlier: Manifest | None
) -> None:
    """`earlier` is the manifest of the run that this one continues, or trains again for want of its state."""
    decided: dict[str, Any] = {"mixed_precision": accelerator.mixed_precision}
    if uses_deepspeed(accelerator):
        decided |= settle_deepspeed_config(accelerator, options)
    if isinstance(options, AdapterOptions):
        decided |= settings_from_init_lora(options, resumed)
    if options.seed is None:
        decided["seed"] = earlier.seed if earlier else ranks.on_main(lambda: secrets.randbelow(2**31))
    decided |= options.left_open(earlier.options if earlier else {})
    vars(options).update(decided)
