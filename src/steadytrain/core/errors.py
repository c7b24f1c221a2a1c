"""The ways in which a run ends early on purpose, each with its exit code."""

import importlib
import re
import signal
from types import ModuleType
from typing import Any, Self


class RunError(Exception):
    """A failure whose message tells the whole story, so that no traceback is shown."""

    exit_code = 1
    on_all_ranks = False

    def __str__(self) -> str:
        return masked_tokens(super().__str__())


class InputError(RunError):
    """A flag, a file or the machine is at fault. The message names the cause and the remedy."""

    exit_code = 2


class CallOrderError(InputError):
    """A script has left out a call, or made it in the wrong place."""


class NumericalError(RunError):
    """A value became NaN or infinite. The message says where that first happened."""

    exit_code = 3


class Stopped(BaseException):
    """A signal ended the run. Like KeyboardInterrupt, it passes through `except Exception`."""

    on_all_ranks = True  # where there are several, it is raised only after they have agreed

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.number, self.signal_name = signal_number, signal.Signals(signal_number).name
        self.exit_code = 128 + signal_number


class OutOfTime(BaseException):
    """The time limit fell within work between steps. `Run` takes this for a clean end."""

    on_all_ranks = True


def import_extra(module: str, flag: str) -> ModuleType:
    """Import an optional dependency, or say which flag needs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{flag} needs {module} ({error}). Install it with `pip install {module}`.") from error


def masked_tokens(text: str) -> str:
    """Hide what has the form of a Hub token, which a slip can make the value of any flag."""
    return re.sub(r"hf_[A-Za-z0-9]{20,}", "***", text)


def without_token(error: Exception, token: str | None) -> str:
    secret = (token or "").strip()  # a stray line end gets the header refused, and is then quoted as an escape
    return str(error).replace(secret, "***") if secret else str(error)


class _NotSetYet:
    def __init__(self, call: str) -> None:
        self.call = call

    def __get__(self, instance: object, owner: type) -> Self:
        if instance is None:
            return self
        raise CallOrderError(f"The script's calls are out of order: `{self.call}` must come first.")


def set_by(call: str) -> Any:
    """Declare an attribute that names the missing call if it is read before it has been assigned."""
    return _NotSetYet(call)
