"""The parts that each `eval_loss` is the sum of, from which follows whether two steps can be told apart.

Every evaluation has the same samples and noise, so two steps are compared part by part. The parts of one step differ
far more from each other than from those of another step, and that spread must not count as uncertainty.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from steadytrain.core.tracking.metrics import read_metrics

EVAL_PARTS_FILE = "eval_parts.jsonl"
LEAST_PARTS, MOST_PARTS = 16, 32
STANDARD_ERRORS_APART = 2
LEAST_RELATIVE_GAP = 5e-4  # a step that has hardly changed the weights can be better on every part


def comparable_batch_size(batch_size: int, samples: int) -> int:
    """A loss function gives one number for a batch, so a small set must be cut into enough of them."""
    return max(1, min(batch_size, samples // LEAST_PARTS))


def eval_parts_row(batch_losses: Sequence[float], held_out: int) -> dict[str, float]:
    """`batch_losses` are weighted by their shares."""
    count = min(len(batch_losses), MOST_PARTS)
    parts = {f"part_{place}": sum(batch_losses[place::count]) for place in range(count)}
    return {"held_out": held_out, "batches": len(batch_losses), **parts}


@dataclass
class EvalParts:
    rows: dict[int, dict[str, Any]] = field(default_factory=dict)  # by step

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / EVAL_PARTS_FILE
        rows = read_metrics(path) if path.is_file() else ()
        return cls({row["step"]: row for row in rows if all(map(_is_usable, row.values()))})

    def held_out(self, step: int) -> int | None:
        """Count the held-out images or clips behind that step's loss: 0 if it is of training data, None if unknown."""
        count = self.rows.get(step, {}).get("held_out")
        return None if count is None else int(count)

    def ties(self, best: int, losses: Mapping[int, float]) -> list[int]:
        """List the other steps whose loss is not clearly higher."""
        gaps = {step: loss - losses[best] for step, loss in sorted(losses.items()) if step != best}
        least = LEAST_RELATIVE_GAP * abs(losses[best])
        return [step for step, gap in gaps.items() if gap <= max(least, self._margin(step, best))]

    def _margin(self, step: int, other: int) -> float:
        ours, theirs = self.rows.get(step, {}), self.rows.get(other, {})
        if ours.keys() != theirs.keys() or ours.get("batches") != theirs.get("batches"):
            return 0
        gaps = [ours[name] - theirs[name] for name in ours if name.startswith("part_")]
        return STANDARD_ERRORS_APART * statistics.stdev(gaps) * math.sqrt(len(gaps)) if len(gaps) > 1 else 0


def _is_usable(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e100
