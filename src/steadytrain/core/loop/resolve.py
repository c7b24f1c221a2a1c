"""How a run changes its options: it fills in what the launcher, a file, the base model or chance decides."""

import secrets
from collections.abc import Mapping
from typing import Any

from accelerate import Accelerator

from steadytrain.core.checkpoints.format import Checkpoint
from steadytrain.core.checkpoints.manifest import Manifest
from steadytrain.core.checkpoints.progress import Progress, StreamProgress
from steadytrain.core.data.sampler import StepPlan
from steadytrain.core.data.streams import StreamPlan
from steadytrain.core.engine.accelerator import compile_settings
from steadytrain.core.engine.backends import resolve_engine_config
from steadytrain.core.engine.limits import refuse_what_cannot_run
from steadytrain.core.engine.ranks import Ranks
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError
from steadytrain.core.lora.adapters import settings_from_init_lora
from steadytrain.core.options.resuming import catch_up, resume_records
from steadytrain.core.options.shared import AdapterOptions, RunOptions


def resolve_options(
    options: RunOptions,
    accelerator: Accelerator,
    runtime: Runtime,
    resumed: Checkpoint | None,
    earlier: Manifest | None,
) -> dict[str, Any]:
    """Return the records with which a later run can take up these options.

    `earlier` is the manifest of the run that this one continues, or trains again for want of its state.
    """
    records = resume_records(options)
    if earlier or resumed:
        fill_in(options, catch_up(options, earlier.options if earlier else {}))
    decided: dict[str, Any] = {"mixed_precision": accelerator.mixed_precision}
    decided |= resolve_engine_config(accelerator, runtime, options)
    if isinstance(options, AdapterOptions):
        decided |= settings_from_init_lora(options, resumed)
    if options.seed is None:
        decided["seed"] = earlier.seed if earlier else runtime.ranks.on_main(lambda: secrets.randbelow(2**31))
    decided |= options.resolve(earlier.options if earlier else {})
    fill_in(options, decided)
    refuse_what_cannot_run(options, runtime, compile_settings(accelerator, options))
    return records


def resolve_length(options: RunOptions, plan: StepPlan, resumed: Checkpoint | None, ranks: Ranks) -> Progress:
    """Fill in the defaults that depend on the data, and lay out the run."""
    if isinstance(plan, StreamPlan):
        if options.max_train_steps is None:
            raise InputError(f"A stream has no length, and so no epochs. Give {options.flag('max_train_steps')}.")
        with ranks.together():
            digests = plan.samples.row_digests()
        if len(set(ranks.gather(digests))) > 1:
            raise InputError("The ranks have different streams. Give each the same: the run deals out its items.")
        progress: Progress = StreamProgress(options, plan, resumed)
    else:
        fill_in(options, options.resolve_length(plan.steps_per_epoch))
        progress = Progress(options, plan, resumed)
    fill_in(options, options.resolve_warmup(progress.total_steps))
    return progress


def fill_in(options: RunOptions, values: Mapping[str, Any]) -> None:
    vars(options).update(values, given=options.given.union(values))
