"""A run's evaluations, as far as they decide its best step and its early end. Each manifest records them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

EVALUATIONS_RECORD = "evaluations"


@dataclass
class Evaluations:
    """`eval_loss` by step, so that a resumed run may measure a step again without counting it twice."""

    losses: dict[int, float] = field(default_factory=dict)
    first_step: int = 0  # earlier losses were measured on other data
    data: dict[str, str] = field(default_factory=dict)  # the fingerprint of the held-out data

    @classmethod
    def from_records(cls, records: Mapping[str, Any]) -> Self:
        record = records.get(EVALUATIONS_RECORD, {})
        evaluations = cls({}, int(record.get("first_step", 0)), record.get("data", {}))
        for step, loss in record.get("losses", []):
            evaluations.add(int(step), loss)
        return evaluations

    def as_records(self) -> dict[str, Any]:
        """Leave out the steps before the best one, which can no longer matter."""
        if not self.losses:
            return {}
        kept = sorted(item for item in self.losses.items() if item[0] >= (self.best_step or 0))
        losses = [[step, loss if math.isfinite(loss) else None] for step, loss in kept]
        return {EVALUATIONS_RECORD: {"losses": losses, "first_step": self.first_step, "data": self.data}}

    def add(self, step: int, loss: float | None) -> None:
        if step >= self.first_step:
            self.losses[step] = float(loss) if loss is not None and math.isfinite(loss) else math.inf

    @property
    def best_step(self) -> int | None:
        """The first step with the lowest loss."""
        finite = [(loss, step) for step, loss in self.losses.items() if math.isfinite(loss)]
        return min(finite)[1] if finite else None

    def exhaust(self, patience: int | None) -> bool:
        """Tell whether so many evaluations in a row have not improved on the best."""
        best = self.best_step
        return patience is not None and sum(best is None or step > best for step in self.losses) >= patience
