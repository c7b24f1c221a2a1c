"""The flags that save memory. The advice after running out and the forecast both go by one list of them."""

from enum import IntEnum
from typing import Any, NamedTuple

# Of two values in a row, the later saves at least as much.
_EVER_SMALLER = ((None, "no", "bf16", "fp16"), (None, "fp8", "int8", "nf4", "fp4"))


class Cost(IntEnum):
    NONE = 0
    TIME = 1
    RESULT = 2  # it changes what is learned


class Saver(NamedTuple):
    """A field, and the value with which it needs less memory."""

    name: str
    value: Any
    cost: Cost
    beside: str | None = None  # a switch without which it does nothing

    def improves_on(self, present: Any) -> bool:
        if isinstance(self.value, str):
            return any(present in row[: row.index(self.value)] for row in _EVER_SMALLER if self.value in row)
        return bool(present != self.value if isinstance(self.value, bool) else present > self.value)


def spelled(flag: str, value: Any) -> str:
    return flag if value is True else f"{flag} {str(value).lower()}"
