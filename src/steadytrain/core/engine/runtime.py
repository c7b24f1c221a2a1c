"""Where and how models compute. It knows nothing of steps, checkpoints or output folders."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch

from steadytrain.core.engine.ranks import Ranks
from steadytrain.core.errors import InputError
from steadytrain.core.models.precision import COMPUTE_DTYPES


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
    weight_files: dict[str, list[Path]] = field(default_factory=dict)  # of the base model, by role
    deterministic: bool = False  # whether rounding must not depend on what else is in a batch or in the cache
    cpu_kernels: bool = True  # whether layers on a CPU may use our kernels rather than torch's

    @classmethod
    def local(cls, mixed_precision: str = "no", device: str | torch.device | None = None) -> Self:
        """Compute in this process alone, by default on its GPU if it has one."""
        if mixed_precision not in COMPUTE_DTYPES:
            raise InputError(f"mixed_precision must be no, fp16 or bf16, not {mixed_precision!r}.")
        device = device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        return cls(torch.device(device), COMPUTE_DTYPES[mixed_precision])
