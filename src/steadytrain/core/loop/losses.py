"""What a script's loss function returns, and how the values of many micro-batches become a step's."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from steadytrain.core.engine.ddp import Losses
from steadytrain.core.errors import InputError

# A script's loss function returns the batch's mean loss, alone or under "loss" beside other means to log.
LossFunction = Callable[[Any], torch.Tensor | Mapping[str, Any]]


class LossSums(NamedTuple):
    """One rank's part of the means, and the share of the samples that each value was given for."""

    sums: dict[str, float]
    shares: dict[str, float]


def named_losses(result: torch.Tensor | Mapping[str, Any], required: Iterable[str] = ()) -> Losses:
    """Make each value a tensor of no dimension. None stands for a value that this batch lacks."""
    given = result if isinstance(result, Mapping) else {"loss": result}
    if not isinstance(loss := given.get("loss"), torch.Tensor):
        found = f"the keys {list(given)}" if given is result and loss is None else f"a {type(loss).__name__}"
        raise InputError(f'The loss function returned {found}. It must return a tensor, alone or under the key "loss".')
    if absent := [key for key in required if key not in given]:
        raise InputError(f"The loss function returned no {absent[0]!r}. Give it None where that optimizer sits out.")
    if "step" in given:
        raise InputError('The loss function returned the key "step", which metrics.jsonl needs. Use another name.')
    return {str(name): _one_number(name, value) for name, value in given.items() if value is not None}


def _one_number(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, Real | np.ndarray | np.bool_):
        value = torch.tensor(np.asarray(value, dtype=np.float64))
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        found = f"has shape {list(value.shape)}" if isinstance(value, torch.Tensor) else f"is a {type(value).__name__}"
        raise InputError(f"The loss function's {name!r} {found}. It must be one number, the mean over the batch.")
    return value.reshape(()) if value.dim() else value


def weighted_sums(parts: list[tuple[Losses, float]]) -> dict[str, float]:
    """Add up the micro-batches' means by their shares, in one transfer from the device."""
    entries = [(name, value.detach(), share) for losses, share in parts for name, value in losses.items()]
    on_device = [value.float() for _, value, _ in entries if not value.is_cpu]
    fetched = iter(torch.stack(on_device).tolist() if on_device else ())
    terms: dict[str, list[float]] = {}
    for name, value, share in entries:
        terms.setdefault(name, []).append((value.item() if value.is_cpu else next(fetched)) * share)
    return {name: sum(values) for name, values in terms.items()}


def loss_sums(parts: list[tuple[Losses, float]]) -> LossSums:
    return LossSums(weighted_sums(parts), _added_up(dict.fromkeys(losses, share) for losses, share in parts))


def mean_losses(ranks: list[LossSums]) -> dict[str, float]:
    """A value that only some micro-batches gave is the mean over those."""
    sums, shares = _added_up(rank.sums for rank in ranks), _added_up(rank.shares for rank in ranks)
    return {name: sums[name] / (1 if math.isclose(share, 1) else share) for name, share in shares.items() if share}


def _added_up(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for part in parts:
        totals.update(part)
    return dict(totals)
