"""What a run takes of the machine: memory, and time lost to reading."""

import sys
from collections import deque

import psutil
import torch

from steadytrain.core.console import warn
from steadytrain.core.options.shared import RunOptions

RECENT_STEPS = 50
FEWEST_STEPS_JUDGED = 4
LEAST_SECONDS_LOST = 1.0


def peak_memory_gb(device: torch.device) -> float:
    """Return the most that torch has allocated on a GPU, or else the largest resident size of this process."""
    if device.type not in ("cpu", "mps"):
        return torch.get_device_module(device).max_memory_allocated(device) / 1e9
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e9
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


class WaitWatch:
    """Says once that the recent steps have spent most of their time waiting for data."""

    def __init__(self, options: RunOptions) -> None:
        self._options = options
        self._recent: deque[tuple[float, float]] = deque(maxlen=RECENT_STEPS)
        self._has_started = self._has_warned = False

    def step_done(self, seconds: float, waited: float) -> None:
        if self._has_started:  # nothing can be read ahead of the first step
            self._recent.append((seconds, waited))
        self._has_started = True
        if self._has_warned or len(self._recent) < FEWEST_STEPS_JUDGED:
            return
        total, lost = map(sum, zip(*self._recent, strict=True))
        if lost > max(total / 2, LEAST_SECONDS_LOST):
            self._has_warned, options = True, self._options
            warn(
                f"{lost / total:.0%} of the time goes to waiting for data. Raise "
                f"{options.flag('dataloader_num_workers')} (now {options.dataloader_num_workers}), or put the data "
                "and --cache_dir on a faster disk."
            )
