"""A learning-rate schedule whose length is counted in another unit than the one that it advances by."""

from __future__ import annotations

import contextlib
import itertools
import re
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from steadytrain.check.report import Finding, Unchecked
from steadytrain.check.training import Training
from steadytrain.check.watchers.watcher import Watcher
from steadytrain.isolation.patching import intercept

# A few steps cannot show how long the run is meant to be, so that is read from the script's settings.
STEPS = r"(train(ing)?_|optimi[sz]\w+_|update_)?(steps|iters|iterations|updates)"
MOST_STEPS, ANY_STEPS = f"max_{STEPS}", f"(total_|num_|n_)?{STEPS}"
EPOCHS, WARMUP = r"(max_|num_|n_)?(train_)?epochs", r"(lr_|num_|n_)?warm_?up(_steps|_iters)?"
LENGTH_ATTRIBUTES = ("T_max", "T_0", "total_steps", "total_iters")


class Moment(NamedTuple):
    position: int
    passes: int
    rates: list[float]


class ScheduleWatcher(Watcher):
    kind = "schedule_at_wrong_rate"

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._made_at: dict[Any, Any] = {}
        self._moments: dict[Any, list[Moment]] = {}  # of each scheduler, at the steps of its optimizer
        self._settings: list[tuple[str, int]] = []
        self._batches: set[int] = set()  # in an epoch
        intercept(torch.optim.lr_scheduler.LRScheduler, "__init__", self._create)

    def before_step(self, tensors: list[torch.Tensor]) -> None:
        for scheduler in self._made_at:
            groups = scheduler.optimizer.param_groups
            if any(tensor is tensors[0] for group in groups for tensor in group["params"]):
                moment = Moment(scheduler.last_epoch, self.training.passes, [float(group["lr"]) for group in groups])
                self._moments.setdefault(scheduler, []).append(moment)
        if self._moments and not self.training.steps:
            self._settings = self.names.numbers()
            for loader in self.names.instances(DataLoader):
                with contextlib.suppress(TypeError):  # a stream has no length
                    self._batches.add(len(loader))

    def verdict(self) -> Iterator[Finding | Unchecked]:
        results = [self._judge(scheduler, moments) for scheduler, moments in self._moments.items() if len(moments) > 2]
        if finding := next((result for result in results if isinstance(result, Finding)), None):
            yield finding
        elif None not in results:
            reason = "No scheduler of torch's was seen in three steps."
            yield next(filter(None, results), Unchecked(self.kind, reason))

    def _judge(self, scheduler: Any, moments: list[Moment]) -> Finding | Unchecked | None:
        pairs = list(zip(moments, moments[1:]))
        pace = statistics.median_low(after.position - before.position for before, after in pairs)
        passes = statistics.median_high(after.passes - before.passes for before, after in pairs)
        if pace < 1 or all(before.rates == after.rates for before, after in pairs):
            return Unchecked(self.kind, "The learning rate does not change from step to step.")
        if pace == 1 and passes <= 1:
            return None
        for lengths in self._planned_lengths(passes, with_unnamed=pace > 1):
            if any(_turns_at(scheduler, round(length * pace)) for length in lengths):
                return None
            for length, unit in itertools.product(lengths, (1, passes)):
                # A warm-up may be as long as the whole run times the accumulation, by chance.
                if _turns_at(scheduler, round(length * unit)) and length * unit / pace not in self._named(WARMUP):
                    summary = f"What is planned for step {length:,.0f} comes at step {length * unit / pace:,.0f}."
                    return self._finding(scheduler, pace, summary)
        if pace == passes:
            return self._finding(scheduler, pace, "That is once for each backward pass.")
        return Unchecked(self.kind, "The schedule's length could not be matched to the run's.")

    def _planned_lengths(self, passes: int, with_unnamed: bool) -> Iterator[list[float]]:
        """Yield what the schedule may be meant to last, in optimizer steps, with the surest first."""
        yield [self.training.steps] if self.training.has_ended else []
        yield self._named(MOST_STEPS)
        per_epoch = [steps for size in self._batches for steps in (size / max(passes, 1), -(-size // max(passes, 1)))]
        yield self._named(ANY_STEPS) + [epochs * steps for epochs in self._named(EPOCHS) for steps in per_epoch]
        yield self._named(WARMUP)
        yield self._named(".*") if with_unnamed else []

    def _named(self, pattern: str) -> list[float]:
        return sorted(value for name, value in self._settings if re.fullmatch(pattern, name, re.IGNORECASE))

    def _finding(self, scheduler: Any, pace: int, detail: str) -> Finding:
        summary = f"The schedule advances {'once' if pace == 1 else f'{pace} times'} in each optimizer step. {detail}"
        cost = "Warm-up and decay come too early or too late, and change with the accumulation or the devices."
        fix = (
            "Count its lengths in optimizer steps, and call its step() once after each of them. If it goes through\n"
            "accelerator.prepare, multiply the lengths by accelerator.num_processes, and by nothing else."
        )
        return Finding(self.kind, summary, cost, fix).at(self._made_at[scheduler])

    def _create(self, create: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        create(scheduler, *args, **kwargs)
        self._made_at[scheduler] = self.names.here()


def _turns_at(scheduler: Any, position: int) -> bool:
    """Tell whether a warm-up or a decay ends there, or one earlier, as formulas with `step + 1` do."""
    if position < 2:
        return False
    for factor in getattr(scheduler, "lr_lambdas", ())[:1]:
        with contextlib.suppress(Exception):  # the user's function need not be defined past the run's end
            for last in (position, position - 1):
                before, at, after = factor(last - 1), factor(last), factor(last + 1)
                if before < at >= after or before > at <= after:
                    return True
    return any(getattr(scheduler, name, None) == position for name in LENGTH_ATTRIBUTES)
