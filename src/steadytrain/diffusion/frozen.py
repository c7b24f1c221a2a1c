"""A component that is loaded when it is needed and leaves memory when its work is done."""

import gc
from typing import Any

import torch

from steadytrain.core.cpu_kernels import use_cpu_kernels
from steadytrain.core.run import Run
from steadytrain.diffusion.base_model import BaseModel


class OnDemand:
    def __init__(self, run: Run, base: BaseModel, role: str, dtype: torch.dtype) -> None:
        self._run, self._base, self._role, self._dtype = run, base, role, dtype

    def get(self) -> Any:
        if self._role not in self._run.frozen:
            self._run.frozen[self._role] = self._base.load(self._role, self._dtype).to(self._run.device)
            use_cpu_kernels(self._run.frozen[self._role])
        return self._run.frozen[self._role]

    def release(self) -> None:
        if self._run.frozen.pop(self._role, None) is not None:
            return_memory()


def return_memory() -> None:
    """Free what a dropped model held, now: modules refer to each other in cycles."""
    gc.collect()
    torch.cuda.empty_cache()
