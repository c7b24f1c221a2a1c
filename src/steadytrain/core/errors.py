"""The ways in which a run ends early on purpose, each with its exit code."""

import signal


class RunError(Exception):
    """A failure whose message tells the whole story, so that no traceback is shown."""

    exit_code = 1
    on_all_ranks = False


class InputError(RunError):
    """A flag, a file or the machine is at fault. The message names the cause and the remedy."""

    exit_code = 2


class NumericalError(RunError):
    """A value became NaN or infinite. The message says where that first happened."""

    exit_code = 3


class Stopped(BaseException):
    """A signal ended the run. Like KeyboardInterrupt, it passes through `except Exception`."""

    on_all_ranks = True  # where there are several, it is raised only after they have agreed

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_name = signal.Signals(signal_number).name
        self.exit_code = 128 + signal_number


class OutOfTime(BaseException):
    """The time limit fell within work between steps. `Run` takes this for a clean end."""

    on_all_ranks = True
