"""Turn SIGTERM and Ctrl-C into `Stopped`, but only at moments when the run's state is whole."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from steadytrain.core.errors import Stopped

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopSignals:
    """Remembers a stop signal, and raises it at once if the present work may be dropped."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.immediate = True  # while models load there is nothing to save
        self._process = os.getpid()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                # The launcher repeats the terminal's signal, and the echo must not change the exit code.
                signal.signal(number, signal.SIG_IGN if self.received else handler)

    @contextlib.contextmanager
    def interruptible(self, allowed: bool = True) -> Iterator[None]:
        """Let a signal end the block, as `accelerate launch` kills a process that takes five seconds to stop."""
        before, self.immediate = self.immediate, allowed
        try:
            if allowed and self.received:
                raise Stopped(self.received)
            yield
        finally:
            self.immediate = before

    def _receive(self, number: int, frame: object) -> None:
        if self.received is None and os.getpid() == self._process:
            self.received = number
            if self.immediate:
                raise Stopped(number)
