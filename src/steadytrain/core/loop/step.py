"""One optimizer step: its micro-batches and their losses, and what a non-finite loss or gradient means for the run."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, NoReturn

import torch

from steadytrain.core.checkpoints.manager import Checkpointer
from steadytrain.core.checkpoints.state import TrainingState
from steadytrain.core.console import first_few, warn
from steadytrain.core.data.sampler import BatchType, Samples
from steadytrain.core.engine.ddp import Losses, TrainedModels
from steadytrain.core.engine.ranks import Ranks
from steadytrain.core.errors import CallOrderError, NumericalError
from steadytrain.core.gpu import best_half_precision
from steadytrain.core.loop.loader import LoadedStep
from steadytrain.core.loop.losses import LossSums, loss_sums
from steadytrain.core.models.nonfinite import find_first_nonfinite, first_nonfinite_tensor
from steadytrain.core.randomness import derive_seed, seed_globally

# A dynamic loss scale reaches 1 sooner than this; a fixed one never would.
MOST_OVERFLOWS_IN_A_ROW = 50


class Step(Generic[BatchType]):
    """Iterating gives this rank's micro-batches."""

    def __init__(self, number: int, loaded: LoadedStep, dropout_seed: int, started: float, waited: float) -> None:
        self.number, self.loaded = number, loaded
        self.details: dict[str, float] = {}
        self.figures: dict[str, float] = {}  # further ones for its row of metrics
        self.earlier_peak_gb = 0.0  # which the device has been told to forget
        self.waited = waited  # seconds, for its data
        self._dropout_seed, self._started = dropout_seed, started
        self._has_ended = False
        self.passes: list[tuple[Callable[[], Losses], Losses]] = []  # each can be replayed, and has given these

    def __iter__(self) -> Iterator[BatchType]:
        for place, batch in enumerate(self.loaded.batches):
            seed_globally(derive_seed(self._dropout_seed, place, "loop"))  # for what a script draws outside its loss
            yield batch

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def next_pass(self) -> tuple[int, float, bool]:
        """Return the next batch's seed for dropout, its share of the step's loss, and whether it is the last."""
        if (place := len(self.passes)) == len(self.loaded.plan):
            raise CallOrderError(
                "`run.backward` was called more often than the step has batches. Call it once for each, with a "
                "function that returns the sum of all losses."
            )
        return derive_seed(self._dropout_seed, place), self.loaded.plan[place].share, place + 1 == len(self.loaded.plan)

    def end(self) -> None:
        if self._has_ended:
            raise CallOrderError("`run.update()` was called twice in one step. Call it once, after the last batch.")
        if len(self.passes) < len(self.loaded.plan):
            raise CallOrderError(
                f"`run.update()` came after `run.backward(loss_of, batch)` for {len(self.passes)} of the step's "
                f"{len(self.loaded.plan)} batches. Call it once, after the last."
            )
        self._has_ended = True

    def loss_sums(self) -> LossSums:
        return loss_sums(
            [(losses, part.share) for (_, losses), part in zip(self.passes, self.loaded.plan, strict=True)]
        )

    def sample_names(self, samples: Samples[Any]) -> list[str]:
        return [samples.name(draw.sample) for part in self.loaded.plan if part.share for draw in part.draws]

    def explain_nonfinite_loss(
        self, samples: Samples[Any], trained: TrainedModels, frozen: Mapping[str, torch.nn.Module], key: str
    ) -> str | None:
        """Replay this rank's first bad micro-batch, which draws the same numbers again, and say where it goes wrong.

        A rank without one replays another, as a sharded model takes all ranks.
        """
        losses = [losses[key].item() if key in losses else 0 for _, losses in self.passes]
        place = next((place for place, loss in enumerate(losses) if not math.isfinite(loss)), 0)
        # Calling `forward` of the class skips accelerate's wrappers and DDP's hooks.
        replay = functools.partial(TrainedModels.forward, trained, self.passes[place][0])
        origin = find_first_nonfinite({**frozen, **trained.roles}, replay)
        if math.isfinite(losses[place]):
            return None
        names = first_few([samples.name(draw.sample) for draw in self.loaded.plan[place].draws], 16)
        return (
            f"The {key} is {losses[place]} at step {self.number}, on {names}.\n"
            f"The first non-finite value is in {origin or 'the loss formula: all model outputs are finite'}."
        )


class RankReport(NamedTuple):
    """What each rank tells the others at the end of a step."""

    losses: LossSums
    details: dict[str, float]
    signal: int | None
    out_of_time: bool
    data_wait_seconds: float
    peak_memory_gb: float


class DivergenceWatch:
    """All ranks see the same loss and gradient norm, so all of them call this and stop together."""

    def __init__(self, state: TrainingState, ranks: Ranks, checkpoints: Checkpointer) -> None:
        self._state, self._ranks, self._checkpoints = state, ranks, checkpoints
        self._is_fp16 = state.progress.options.mixed_precision == "fp16"
        self._overflows_in_a_row = 0

    def check_loss(self, step: Step[Any], key: str, loss: float, frozen: Mapping[str, torch.nn.Module]) -> None:
        """No loss scale can cure a fault of the forward pass, so the first one ends the run."""
        if not math.isfinite(loss):
            with self._state.engine.in_lockstep():
                cause = step.explain_nonfinite_loss(self._state.progress.plan.samples, self._state.models, frozen, key)
            self._fail(next(filter(None, self._ranks.gather(cause)), f"The {key} overflows at step {step.number}."))

    def check_gradient(self, step: Step[Any], norm: float) -> bool:
        """Tell whether the step was applied. An fp16 overflow is only counted, while a smaller scale could cure it."""
        if math.isfinite(norm):
            self._overflows_in_a_row = 0
            return True
        self._overflows_in_a_row += 1
        state = self._state
        if not self._is_fp16 or state.engine.loss_scale() <= 1 or self._overflows_in_a_row >= MOST_OVERFLOWS_IN_A_ROW:
            gradients = dict(reversed(list(zip(state.parameters, state.engine.gradients(), strict=True))))
            found = self._ranks.gather(first_nonfinite_tensor(gradients))  # a rank may have only some rows of each
            where = next((name for name in gradients if name in found), None)
            names = [
                name for part in self._ranks.gather(step.sample_names(state.progress.plan.samples)) for name in part
            ]
            repeats = f", after {self._overflows_in_a_row} overflows in a row" if self._is_fp16 else ""
            self._fail(
                f"At step {step.number} the loss is finite but its gradient is not{repeats}, on {first_few(names, 16)}."
                f"\nThe first non-finite value is in the backward pass{f', at or after {where}' if where else ''}."
            )
        if not state.progress.skipped_steps and self._ranks.is_main:
            warn(f"Step {step.number} overflowed fp16 and was skipped. A few such steps are normal.")
        state.progress.skipped_steps += 1
        return False

    def _fail(self, cause: str) -> NoReturn:
        flag = self._state.progress.options.flag
        remedy = f"Try a lower {flag('learning_rate')}, and check the base model."
        if self._is_fp16:
            wider = "bf16" if best_half_precision() == "bf16" else "float32, as this card only emulates bf16"
            remedy = f"fp16 ends at 65504. Try {wider} ({flag('mixed_precision')}), or a lower learning rate."
        saved = self._checkpoints.saved_step
        kept = f"The checkpoint of step {saved} is kept." if saved else "No checkpoint had been written."
        raise NumericalError(f"{cause}\n{remedy}\nThis step was not applied. {kept}")
