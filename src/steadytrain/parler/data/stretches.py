"""Rows that give a `start` and an `end` in their sound file."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from steadytrain.core.data.tables import Column
from steadytrain.core.errors import InputError


def _time_column(*names: str) -> Column:
    return Column(names[0], required=False, other_names=names[1:])


_UNITS = ("", "_time", "_s", "_sec", "_secs", "_seconds")
STRETCH_COLUMNS = (
    _time_column(*(word + unit for word in ("start", "begin", "offset", "segment_start") for unit in _UNITS)),
    _time_column(*(word + unit for word in ("end", "stop", "segment_end") for unit in _UNITS)),
    _time_column("start_ms", "start_time_ms"),
    _time_column("end_ms", "end_time_ms"),
    _time_column("duration"),
    _time_column("text_source"),  # prepare-speech's rows have it, and their times are those of the uncut recording
)
WHOLE_FILES = "if the times only tell where a clip came from, add --ignore_start_and_end"


class Stretch(NamedTuple):
    """In seconds. Many tables keep these times after each clip has been cut into a file of its own."""

    start: float
    end: float
    shares_file: bool = False

    def samples_in(self, length: int, rate: int) -> range:
        """Give the row's samples in a file of this length. Raises ValueError if the times do not fit it."""
        seconds, wanted = length / rate, self.end - self.start
        if not self.shares_file:
            # A tool may have added margins as it cut, and may count milliseconds or samples.
            has_its_length = any(abs(wanted / unit - seconds) <= 1 for unit in (1, 1000, rate))
            if abs(wanted - seconds) <= 0.02 or (self.end > seconds and has_its_length):
                return range(length)
        if not self.start < min(self.end, seconds) or self.end > seconds + 0.5:
            raise ValueError(
                f"{self.start:g} to {self.end:g} is no stretch of its {seconds:.1f} seconds; {WHOLE_FILES}"
            )
        return range(round(self.start * rate), min(length, round(self.end * rate)))


def stretches_of_rows(files: Sequence[object], columns: Sequence[Sequence[Sequence[str]]]) -> list[Stretch | None]:
    """`columns` hold the cells of the `STRETCH_COLUMNS`, or are none. `files` name the rows' sound."""
    if not any(map(any, columns[:4])):
        return [None] * len(files)
    # A list holds the times of single words.
    rows = [tuple(cell[0] if len(cell) == 1 else None for cell in row) for row in zip(*columns, strict=True)]
    stretches_by_file = Counter(file for file, _ in set(zip(files, rows, strict=True)))
    stretches = []
    for file, row in zip(files, rows, strict=True):
        try:
            stretches.append(_stretch_of_row(row, stretches_by_file[file] > 1))
        except ValueError as error:
            raise InputError(f"A row for {file}: {error}. Mend it; {WHOLE_FILES}.") from error
    return stretches


def _stretch_of_row(cells: Sequence[str | None], shares_file: bool) -> Stretch | None:
    start, end, start_ms, end_ms, duration, is_cut = cells
    if is_cut and not shares_file:
        return None
    has_end = end or end_ms or (start and duration)
    if shares_file and not (has_end and (start or start_ms)):
        raise ValueError("it lacks a start or an end, though other rows take stretches of that file")
    if not has_end:
        return None
    first = _seconds(start) if start else _seconds(start_ms or "0") / 1000
    last = _seconds(end) if end else _seconds(end_ms) / 1000 if end_ms else first + _seconds(duration or "0")
    return Stretch(first, last, shares_file)


def _seconds(time: str) -> float:
    if not re.fullmatch(r"(\d{1,9}:){0,2}(\d{1,15}([.,]\d*)?|\.\d+)([eE](-\d+|\+?0*\d))?", time):
        raise ValueError(f"{time[:30]!r} is no time such as 62.5 or 1:02.5")
    return sum(float(part) * 60**place for place, part in enumerate(reversed(time.replace(",", ".").split(":"))))
