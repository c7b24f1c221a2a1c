"""Where and how models compute. It knows nothing of steps, checkpoints or output folders."""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from steadytrain.core.engine.fsdp_config import FsdpConfig
from steadytrain.core.engine.ranks import Ranks
from steadytrain.core.errors import CallOrderError, InputError
from steadytrain.core.models.precision import COMPUTE_DTYPES

LargeModel = TypeVar("LargeModel", bound=torch.nn.Module)


@dataclass
class Runtime:
    """A `Run` has one. `Runtime.local()` makes one for a program that only generates."""

    device: torch.device
    dtype: torch.dtype  # of frozen weights and of the forward pass
    ranks: Ranks = field(default_factory=Ranks)
    # Models in memory by role, other than the denoiser. They are searched too when a loss is not finite.
    loaded: dict[str, torch.nn.Module] = field(default_factory=dict)
    family: str | None = None  # of the base model, for the run's records
    prediction_type: str | None = None  # likewise, for the run's summary
    plan_lines: dict[str, str] = field(default_factory=dict)  # what else that summary says of it, by title
    base: Any = field(default=None, repr=False)  # the object that stands for that model, for the model card
    encoders_keyed: Counter[str] = field(default_factory=Counter)  # how many have a key in the cache, by role
    # Of the base model, by role. They are found on demand, as that may download them.
    weight_files: dict[str, Callable[[], list[Path]]] = field(default_factory=dict)
    deterministic: bool = False  # whether rounding must not depend on what else is in a batch or in the cache
    cpu_kernels: bool = True  # whether layers on a CPU may use our kernels rather than torch's
    fsdp: FsdpConfig | None = None
    to_shard: list[torch.nn.Module] = field(default_factory=list)  # they wait on the host for `run.prepare`
    placed: weakref.WeakSet[torch.nn.Module] = field(default_factory=weakref.WeakSet)  # all the large models
    _has_sharded: bool = field(default=False, init=False)

    @classmethod
    def local(cls, mixed_precision: str = "no", device: str | torch.device | None = None) -> Self:
        """Compute in this process alone, by default on its GPU if it has one."""
        if mixed_precision not in COMPUTE_DTYPES:
            raise InputError(f"mixed_precision must be no, fp16 or bf16, not {mixed_precision!r}.")
        device = device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        return cls(torch.device(device), COMPUTE_DTYPES[mixed_precision])

    def place(self, model: LargeModel) -> LargeModel:
        """Move a large model to the device. Under FSDP2 it stays on the host, until `run.prepare` shards it."""
        self.placed.add(model)
        if self.fsdp is None:
            return model.to(self.device)
        if self._has_sharded:
            raise CallOrderError(f"Under FSDP2, the {type(model).__name__} must load before `run.prepare` shards.")
        if model not in self.to_shard:
            self.to_shard.append(model)
        return model

    def take_models_to_shard(self) -> list[torch.nn.Module]:
        models, self.to_shard, self._has_sharded = self.to_shard, [], True
        return models
