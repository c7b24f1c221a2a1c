"""Choose between DDP, DeepSpeed and FSDP2. The code of the last two is imported only by a run that uses it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from accelerate import Accelerator

from steadytrain.core.engine.accelerator import uses_deepspeed
from steadytrain.core.engine.ddp import Engine, TrainedModels
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.engine.several import ExtraOptimizer, SeveralOptimizersEngine
from steadytrain.core.errors import InputError
from steadytrain.core.models.weights import Weights
from steadytrain.core.options.shared import RunOptions

Loaded = TypeVar("Loaded")


def resolve_engine_config(accelerator: Accelerator, runtime: Runtime, options: RunOptions) -> dict[str, Any]:
    """Refuse the flags that do not work with the engine, and return the options that its config sets."""
    if options.gradient_checkpointing_fraction == "auto" and (uses_deepspeed(accelerator) or runtime.fsdp):
        raise InputError(
            f"--gradient_checkpointing_fraction auto does not work under {'FSDP2' if runtime.fsdp else 'DeepSpeed'}, "
            "where a rank that runs out of memory cannot make its pass again. Give a number from 0 to 1."
        )
    if uses_deepspeed(accelerator):
        from steadytrain.core.engine.deepspeed import resolve_deepspeed_config

        return resolve_deepspeed_config(accelerator, options)
    if runtime.fsdp:
        from steadytrain.core.engine.fsdp import resolve_fsdp_config

        return resolve_fsdp_config(runtime.fsdp, accelerator, options)
    return {}


def require_room_for_optimizers(accelerator: Accelerator, runtime: Runtime) -> None:
    if uses_deepspeed(accelerator) or runtime.fsdp:
        raise InputError(
            f"This script has several optimizers, and {'FSDP2' if runtime.fsdp else 'DeepSpeed'} takes only one. "
            "Launch it on one device, or with plain data parallelism."
        )


def create_engine(
    accelerator: Accelerator,
    models: TrainedModels,
    optimizer: torch.optim.Optimizer,
    options: RunOptions,
    weights: Weights,
    runtime: Runtime,
    extra: Mapping[str, ExtraOptimizer],
) -> Engine:
    max_grad_norm = options.max_grad_norm
    # DDP exchanges gradients during the backward pass, so that no rank could make one twice. This engine does so after.
    if extra or (options.gradient_checkpointing_fraction == "auto" and runtime.ranks.count > 1):
        return SeveralOptimizersEngine(accelerator, models, optimizer, max_grad_norm, extra, runtime.ranks)
    if uses_deepspeed(accelerator):
        from steadytrain.core.engine.deepspeed import DeepSpeedEngine

        return DeepSpeedEngine(accelerator, models, optimizer)
    if runtime.fsdp:
        from steadytrain.core.engine.fsdp import FsdpEngine

        return FsdpEngine(accelerator, models, optimizer, max_grad_norm, weights, runtime)
    return Engine(accelerator, models, optimizer, max_grad_norm)


@contextlib.contextmanager
def without_engine(
    runtime: Runtime, load: Callable[[], Loaded], check_for_stop: Callable[[], None]
) -> Iterator[Loaded]:
    """Give what `load` returns, for work before training. What it places is sharded at once, if the run shards."""
    earlier = len(runtime.to_shard)
    loaded = load()
    models, runtime.to_shard = runtime.to_shard[earlier:], runtime.to_shard[:earlier]
    lockstep: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if runtime.fsdp and models:
        from steadytrain.core.engine.shards import ShardedModels

        runtime.ranks.gather(None)  # a rank that is still downloading must not keep the others waiting inside NCCL
        lockstep = ShardedModels(models, runtime.fsdp, runtime.ranks, runtime.device).in_lockstep(check_for_stop)
    with runtime.ranks.together(), lockstep:
        yield loaded
