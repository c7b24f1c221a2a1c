"""The flags that save memory. The advice after running out and the forecast both go by one list of them."""

import contextlib
from enum import IntEnum
from typing import Any, NamedTuple

from steadytrain.core.errors import InputError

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
        if self.name == "gradient_checkpointing_fraction":
            return present not in (None, "auto") and float(present) < self.value
        if isinstance(self.value, str):
            return any(present in row[: row.index(self.value)] for row in _EVER_SMALLER if self.value in row)
        return bool(present != self.value if isinstance(self.value, bool) else present > self.value)


def spelled(flag: str, value: Any) -> str:
    return flag if value is True else f"{flag} {str(value).lower()}"


def read_fraction(given: Any) -> str:
    with contextlib.suppress(ValueError):
        if given == "auto" or 0 <= float(given) <= 1:
            return str(given)
    raise InputError(f"--gradient_checkpointing_fraction takes a number from 0 to 1, or auto, not {given!r}.")
