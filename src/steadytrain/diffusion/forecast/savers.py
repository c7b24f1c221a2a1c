"""Find the least costly flags with which a run fits a card. Every answer has been simulated."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from steadytrain.core.errors import InputError
from steadytrain.core.gpu import CUDA_CONTEXT_BYTES, GAPS_SHARE
from steadytrain.diffusion.forecast.simulation import CLASS_STAGE, STEP_STAGE, Forecast
from steadytrain.diffusion.options import ImageOptions

LEAST_SAVING = 0.01  # as a share of a stage's peak
FRACTION, FRACTION_STEPS, MOST_FRACTIONS_TRIED = "gradient_checkpointing_fraction", 20, 3

FlagValues = dict[str, Any]


class Advice(NamedTuple):
    flags: FlagValues
    peak: int


class Rung(NamedTuple):
    """A run with one more saver than the rung before."""

    flags: FlagValues
    forecast: Forecast
    added: str
    saved: dict[str, int]  # by stage


def room_on(card_bytes: float) -> float:
    return (card_bytes - CUDA_CONTEXT_BYTES) / (1 + GAPS_SHARE)


def savers_in_order(options: ImageOptions, given: Forecast, half: str) -> Iterator[tuple[str, Any]]:
    """Leave out those that the forecast shows to be of no use, as each try takes seconds."""
    is_useful = {
        "mixed_precision": given.precision not in (half, "fp16"),
        "sample_batch_size": CLASS_STAGE in given.peaks,
        "train_batch_size": given.batch_size > 1,
        "use_8bit_adam": given.step.optimizer > LEAST_SAVING * given.step.resting,
        "resolution": not options.bucket_list,
    }
    return ((name, value) for name, value, *_ in options.memory_savers(half) if is_useful.get(name, True))


class SaverSearch:
    """Adds one saver after another until the run fits, then takes back those that the last one has made needless."""

    def __init__(self, options: ImageOptions, forecast: Callable[[ImageOptions], Forecast], half: str) -> None:
        self._options, self._forecast, self.given = options, forecast, forecast(options)
        self._known: dict[frozenset[tuple[str, Any]], Forecast | None] = {frozenset(): self.given}
        self._savers = list(savers_in_order(options, self.given, half))
        self._rungs = [Rung({}, self.given, "", {})]

    def least_costly(self, room: float) -> Advice | None:
        while all(rung.forecast.peak > room for rung in self._rungs):
            # Smaller images do not help a model that is itself too large.
            if not self._savers or (
                self._savers[0][0] == "resolution" and self._rungs[-1].forecast.step.resting > room
            ):
                return None
            self._climb(*self._savers.pop(0))
        last = next(place for place, rung in enumerate(self._rungs) if rung.forecast.peak <= room)
        flags, forecast = self._rungs[last][:2]
        batch_rungs = [rung for rung in self._rungs[1 : last + 1] if rung.added == "train_batch_size"]
        for rung in reversed([rung for rung in self._rungs[1 : last + 1] if rung not in batch_rungs]):
            flags, forecast = self._without(rung, rung is self._rungs[last], flags, forecast, room) or (flags, forecast)
        # A model that needs recomputing keeps a card busy at any batch size, so room goes first to recomputing less.
        flags, forecast = self._least_recomputing(flags, forecast, room)
        for rung in batch_rungs:
            flags, forecast = self._without(rung, rung is self._rungs[last], flags, forecast, room) or (flags, forecast)
        return Advice(self._with_accumulation(flags), forecast.peak)

    def _climb(self, name: str, value: Any) -> None:
        last = self._rungs[-1]
        if forecast := self._try(last.flags | {name: value}):
            saved = {stage: peak - forecast.peaks.get(stage, peak) for stage, peak in last.forecast.peaks.items()}
            if any(saved[stage] > LEAST_SAVING * peak for stage, peak in last.forecast.peaks.items()):
                self._rungs.append(Rung(last.flags | {name: value}, forecast, name, saved))

    def _without(
        self, rung: Rung, is_last: bool, flags: FlagValues, now: Forecast, room: float
    ) -> tuple[FlagValues, Forecast] | None:
        """What the saver saved only picks what to simulate."""
        lighter = {name: value for name, value in flags.items() if name != rung.added}
        if rung.added == "train_batch_size":
            whole = self._options.train_batch_size
            a_sample = min(now.step.activations, rung.saved[STEP_STAGE] / (self.given.batch_size - 1))
            spare = room - now.peaks[STEP_STAGE]
            sizes = [size for size in range(whole, 1, -1) if whole % size == 0]
            sizes = [size for size in sizes if (min(size, self.given.batch_size) - 1) * a_sample <= spare][:2]
            trials = [lighter if size == whole else flags | {rung.added: size} for size in sizes]
        else:
            is_replaced = flags.get(rung.added) != rung.flags[rung.added]
            may_fit = all(peak + rung.saved.get(stage, 0) <= room for stage, peak in now.peaks.items())
            trials = [lighter] if may_fit and not (is_last or is_replaced or rung.added == "mixed_precision") else []
        fitting = ((trial, found) for trial in trials if (found := self._try(trial)) and found.peak <= room)
        return next(fitting, None)

    def _least_recomputing(self, flags: FlagValues, now: Forecast, room: float) -> tuple[FlagValues, Forecast]:
        """A step's peak falls about evenly with the fraction, so each try is aimed between the two nearest."""
        settings = vars(self._options) | flags
        if not settings["gradient_checkpointing"] or settings[FRACTION] == "auto":
            return flags, now

        def recomputing(steps: int) -> FlagValues:
            others = {name: value for name, value in flags.items() if name != "gradient_checkpointing"}
            if not steps and not self._options.gradient_checkpointing:
                return others
            return others | {FRACTION: f"{steps / FRACTION_STEPS:g}"}

        low, high, tight = 0, math.floor(float(settings[FRACTION] or 1) * FRACTION_STEPS), self._try(recomputing(0))
        if not high or tight is None:
            return flags, now
        if tight.peak <= room:
            return recomputing(0), tight
        best = flags
        for _ in range(MOST_FRACTIONS_TRIED):
            over, under = tight.peaks[STEP_STAGE] - room, room - now.peaks[STEP_STAGE]
            steps = low + math.ceil((high - low) * over / (over + under)) if over > 0 else high
            if steps >= high or not (found := self._try(recomputing(steps))):
                break
            if found.peak <= room:
                high, best, now = steps, recomputing(steps), found
            else:
                low, tight = steps, found
        return best, now

    def _with_accumulation(self, flags: FlagValues) -> FlagValues:
        """A smaller batch keeps the size of the step, and so the result."""
        options, whole = self._options, FlagValues()
        for name, value in flags.items():
            whole[name] = value
            if name == "train_batch_size":
                samples = options.train_batch_size * options.gradient_accumulation_steps
                whole["gradient_accumulation_steps"] = samples // value
        return whole

    def _try(self, flags: FlagValues) -> Forecast | None:
        """None stands for flags that the trainer refuses, overrides or lacks a library for."""
        if (key := frozenset(flags.items())) not in self._known:
            changes, self._known[key] = self._with_accumulation(flags), None
            try:
                options = dataclasses.replace(self._options, **changes)
                options.given = self._options.given | set(changes)
                if all(str(getattr(options, name)) == str(value) for name, value in changes.items()):
                    self._known[key] = self._forecast(options)
            except InputError:
                return None
        return self._known[key]
