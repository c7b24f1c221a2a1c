"""`metrics.jsonl`: a row for each step, and one for each evaluation."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from steadytrain.core.console import warn
from steadytrain.core.files import write_atomically

METRICS_FILE = "metrics.jsonl"


class MetricsLog:
    """Appends rows. A row that cannot be written costs a warning, not the run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._already_there: set[tuple[int, str]] = set()  # what is logged for the step that the run resumes from
        self._warned = self._may_be_torn = False

    def rewind(self, step: int, cut: bool) -> None:
        """Go on from `step`. `cut` removes the later rows, which the run will write again, and any torn line."""
        if not self.path.exists():
            return
        kept = []
        for row in read_metrics(self.path):
            if row["step"] == step:
                self._already_there |= {(step, key) for key in row if key != "step"}
            if row["step"] <= step or not cut:
                kept.append(json.dumps(row) + "\n")
        if (text := "".join(kept).encode()) != self.path.read_bytes():
            write_atomically(self.path, text)

    def append(self, step: int, values: Mapping[str, Any]) -> bool:
        """Tell whether the row is new."""
        # JSON has no NaN, and strict readers refuse the usual stand-in.
        row = {"step": step} | {key: value if math.isfinite(value) else None for key, value in values.items()}
        if any((step, key) in self._already_there for key in values):
            return False
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write("\n" * self._may_be_torn + json.dumps(row) + "\n")
            self._may_be_torn = False
        except OSError as error:
            if not self._warned:
                warn(f"Could not write to {self.path}: {error.strerror}. Training goes on.")
            self._warned = True
            self._may_be_torn = self._ends_within_a_line()
        return True

    def _ends_within_a_line(self) -> bool:
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read() != b"\n"
        return False


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the whole rows. A write that failed leaves part of a line, which the next row may follow at once."""
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line[max(0, line.rfind(b'{"step"')) :])
            except (ValueError, RecursionError):
                continue
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row
