"""`--max_train_minutes`: begin no piece of work that would end too late."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from steadytrain.core.errors import OutOfTime

Paced = TypeVar("Paced")


class TimeLimit:
    def __init__(self, minutes: float | None) -> None:
        self._deadline = time.monotonic() + 60 * (minutes or math.inf)
        self._reserve = 0.0

    def allows_steps_of(self, seconds: float) -> bool:
        """Tell whether two more such steps fit. Other work must leave that much time from now on."""
        self._reserve = 2 * seconds
        return self._has(self._reserve)

    def pace(self, work: Iterable[Paced]) -> Iterator[Paced]:
        """Yield pieces of work, and raise OutOfTime once one like the longest so far would not fit.

        Use it inside `Ranks.together`, which stops the other ranks too.
        """
        longest = None
        for piece in work:
            if longest is not None and not self._has(longest + self._reserve):
                raise OutOfTime
            started = time.monotonic()
            yield piece
            longest = max(longest or 0, time.monotonic() - started)

    def _has(self, seconds: float) -> bool:
        return time.monotonic() + seconds <= self._deadline
