"""Look at the models between steps, and measure a loss that is comparable from one step to another."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from steadytrain.core.checkpoints.state import TrainingState
from steadytrain.core.data.sampler import MicroBatch, Samples, deal_to_rank, read_batch, split_step
from steadytrain.core.engine.ranks import Ranks
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.loop.losses import LossFunction, LossSums, loss_sums, named_losses
from steadytrain.core.loop.stopping import Stops
from steadytrain.core.models.precision import autocast_to
from steadytrain.core.randomness import Draw, derive_seed, preserved_randomness, seed_globally


@contextlib.contextmanager
def evaluation_mode(state: TrainingState, runtime: Runtime, stops: Stops) -> Iterator[None]:
    modes = [(module, module.training) for module in state.models.modules()]
    state.models.eval()
    try:
        with (
            runtime.ranks.together(),
            state.engine.in_lockstep(stops.check),
            torch.no_grad(),
            preserved_randomness(),
            torch.compiler.set_stance("force_eager"),
            autocast_to(runtime.dtype, runtime.device),
            stops.interruptible(not state.engine.is_sharded),
        ):
            seed_globally(derive_seed("evaluation"))
            yield
    finally:
        for module, training in modes:
            module.training = training


def held_out_batches(samples: Samples[Any], batch_size: int, ranks: Ranks) -> list[MicroBatch]:
    """Return this rank's. Their draws are the same in every evaluation."""
    draws = [Draw(index, derive_seed("evaluation", index)) for index in range(len(samples))]
    batches = split_step(samples, draws, batch_size)
    return deal_to_rank(batches, ranks.index, ranks.count) if batches else []


def held_out_sums(
    loss_of: LossFunction, samples: Samples[Any], batches: Iterable[MicroBatch]
) -> tuple[LossSums, list[float]]:
    """Also give what each batch adds to the loss."""
    parts = []
    for part in batches:
        batch = read_batch(samples, part.draws)
        seed_globally(part.draws[0].seed)
        parts.append((named_losses(loss_of(batch)), part.share))
    parts = [(losses, share) for losses, share in parts if share]  # the others only kept the ranks in step
    return loss_sums(parts), [losses["loss"].item() * share for losses, share in parts]


def in_dealt_order(ranks: Sequence[Sequence[float]]) -> list[float]:
    """Undo `deal_to_rank`, so that the order does not depend on the number of ranks."""
    return [value for turn in itertools.zip_longest(*ranks) for value in turn if value is not None]
