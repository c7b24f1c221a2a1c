"""`metrics.jsonl`: a row for each step, and one for each evaluation."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from steadytrain.core.console import warn

METRICS_FILE = "metrics.jsonl"


class MetricsLog:
    """Appends rows. A row that cannot be written costs a warning, not the run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._already_there: set[tuple[Any, ...]] = set()
        self._warned = False

    def rewind(self, step: int, cut: bool) -> None:
        """Go on from `step`. `cut` removes the later rows, which the run will write again, and a torn last line."""
        if self.path.exists():
            end = 0
            for row, end in self._rows_through(step):  # noqa: B007
                if row["step"] == step:
                    self._already_there.add((step, *row))
            if cut:
                os.truncate(self.path, end)

    def append(self, step: int, values: Mapping[str, Any]) -> None:
        # JSON has no NaN, and strict readers refuse the usual stand-in.
        row = {"step": step} | {key: value if math.isfinite(value) else None for key, value in values.items()}
        if (step, *row) in self._already_there:
            return
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row) + "\n")
        except OSError as error:
            if not self._warned:
                warn(f"Could not write to {self.path}: {error.strerror}. Training goes on.")
            self._warned = True

    def _rows_through(self, step: int) -> Iterator[tuple[dict[str, Any], int]]:
        with self.path.open("rb") as file:
            for line in file:
                try:
                    row = json.loads(line)
                    if row["step"] > step or not line.endswith(b"\n"):
                        return
                except (ValueError, KeyError, TypeError):
                    return
                yield row, file.tell()
