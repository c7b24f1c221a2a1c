"""One optimizer step: its micro-batches, their losses, and the explanation if one is not finite."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic

import torch

from steadytrain.core.console import first_few
from steadytrain.core.engine import Engine, Losses, TrainedModels
from steadytrain.core.guards import find_first_nonfinite
from steadytrain.core.loading import LoadedStep
from steadytrain.core.randomness import derive_seed
from steadytrain.core.sampling import BatchType, Samples
from steadytrain.core.stages import stage

# A script's loss function returns the batch's mean loss, alone or under "loss" beside other means to log.
LossFunction = Callable[[Any], torch.Tensor | Losses]


def named_losses(result: torch.Tensor | Losses) -> Losses:
    return result if isinstance(result, dict) else {"loss": result}


def weighted_sums(parts: list[tuple[Losses, float]]) -> dict[str, float]:
    """Add up the micro-batches' means by their shares, in one transfer from the device."""
    if not parts:
        return {}
    names = list(parts[0][0])
    table = torch.stack([losses[name].detach().float() for losses, _ in parts for name in names]).view(len(parts), -1)
    columns = zip(names, table.T.tolist(), strict=True)
    shares = [share for _, share in parts]
    return {name: sum(value * share for value, share in zip(column, shares, strict=True)) for name, column in columns}


class Step(Generic[BatchType]):
    """Iterating gives this rank's micro-batches."""

    def __init__(self, number: int, loaded: LoadedStep, dropout_seed: int, started: float) -> None:
        self.number, self.loaded = number, loaded
        self.details: dict[str, float] = {}
        self._dropout_seed, self._started = dropout_seed, started
        self._passes: list[tuple[Callable[[], Losses], Losses]] = []

    def __iter__(self) -> Iterator[BatchType]:
        return iter(self.loaded.batches)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    @stage("the forward and backward pass")
    def backward(self, engine: Engine, loss_of: LossFunction, batch: BatchType) -> None:
        place = len(self._passes)

        def compute() -> Losses:
            torch.manual_seed(derive_seed(self._dropout_seed, place))  # dropout draws from the global generators
            return named_losses(loss_of(batch))

        losses = engine.backward(compute, self.loaded.plan[place].share, is_last=place + 1 == len(self.loaded.plan))
        self._passes.append((compute, {name: value.detach() for name, value in losses.items()}))

    def losses(self) -> dict[str, float]:
        """Return this rank's part of the step's means."""
        shares = [part.share for part in self.loaded.plan]
        return weighted_sums([(losses, share) for (_, losses), share in zip(self._passes, shares, strict=True)])

    def sample_names(self, samples: Samples[Any]) -> list[str]:
        return [samples.name(draw.sample) for part in self.loaded.plan if part.share for draw in part.draws]

    def explain_nonfinite_loss(
        self, samples: Samples[Any], trained: TrainedModels, frozen: Mapping[str, torch.nn.Module]
    ) -> str | None:
        """Replay this rank's first bad micro-batch, which draws the same numbers again, and say where it goes wrong."""
        for (compute, losses), part in zip(self._passes, self.loaded.plan, strict=True):
            if not math.isfinite(loss := losses["loss"].item()):
                # Calling `forward` of the class skips accelerate's wrappers and DDP's hooks.
                replay = functools.partial(TrainedModels.forward, trained, compute)
                origin = find_first_nonfinite({**frozen, **trained.roles}, replay)
                names = first_few([samples.name(draw.sample) for draw in part.draws], 16)
                return (
                    f"The loss is {loss} at step {self.number}, on {names}.\n"
                    f"The first non-finite value is in {origin or 'the loss formula: all model outputs are finite'}."
                )
        return None
