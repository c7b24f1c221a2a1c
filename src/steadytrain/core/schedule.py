"""The learning rate as a function of the step, whatever the number of ranks or micro-batches."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.optimization import get_scheduler
from transformers.optimization import get_inverse_sqrt_schedule

from steadytrain.core.run_options import RunOptions


class RateSchedule:
    """Gives each parameter group its rate. It has no state, so a resumed run follows its own flags."""

    def __init__(self, options: RunOptions, peak_rates: Sequence[float], total_steps: int) -> None:
        self.peak_rates = list(peak_rates)
        # The libraries offer their curves only attached to an optimizer.
        stand_in = torch.optim.SGD([torch.zeros(1)], lr=peak_rates[0])
        warmup = options.lr_warmup_steps
        total_steps = total_steps + 1 if total_steps == warmup else total_steps  # 'polynomial' divides by the gap
        if options.lr_scheduler == "inverse_sqrt":
            scheduler = get_inverse_sqrt_schedule(stand_in, warmup)
        else:
            scheduler = get_scheduler(
                options.lr_scheduler,
                stand_in,
                num_warmup_steps=warmup,
                num_training_steps=total_steps,
                num_cycles=options.lr_num_cycles,
                power=options.lr_power,
            )
        self._factor = scheduler.lr_lambdas[0]

    def rates(self, steps_done: int) -> list[float]:
        return [peak * self._factor(steps_done) for peak in self.peak_rates]

    def state_dict(self, steps_done: int) -> dict[str, Any]:
        """Describe the schedule as torch's LambdaLR would, for other tools that read `scheduler.bin`."""
        return {
            "base_lrs": self.peak_rates,
            "last_epoch": steps_done,
            "_step_count": steps_done + 1,
            "_last_lr": self.rates(steps_done),
            "lr_lambdas": [None] * len(self.peak_rates),
        }
