"""Ending a run early, on a signal or at `--max_train_minutes`, and only at moments when its state is whole."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from steadytrain.core.errors import OutOfTime, Stopped
from steadytrain.core.loop.body import BodyWatch

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
Paced = TypeVar("Paced")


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
            if allowed:
                self.check()
            yield
        finally:
            self.immediate = before

    def check(self) -> None:
        if self.received:
            raise Stopped(self.received)

    def _receive(self, number: int, frame: object) -> None:
        if self.received is None and os.getpid() == self._process:
            self.received = number
            if self.immediate:
                raise Stopped(number)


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


class Stops:
    """Decides when a signal or the time limit takes effect: at once if no state is lost, or else after the body."""

    def __init__(self, minutes: float | None) -> None:
        self.signals, self.time_limit = StopSignals(), TimeLimit(minutes)
        self.body: BodyWatch | None = None  # once there is a state
        self.agreed_signal: int | None = None
        self.out_of_time = self._is_skippable = False

    @property
    def may_be_now(self) -> bool:
        return self._is_skippable or self.body is None or self.body.may_be_cut_short

    def agree(self, signal_number: int | None) -> None:
        """Take note of a signal that any rank has received. All of them must call."""
        if signal_number:
            self.agreed_signal = self.signals.received = signal_number

    def check(self) -> None:
        if self.may_be_now:
            self.signals.check()

    def interruptible(self, allowed: bool) -> contextlib.AbstractContextManager[None]:
        return self.signals.interruptible(allowed and self.may_be_now)

    @contextlib.contextmanager
    def skippable(self) -> Iterator[None]:
        self._is_skippable = True
        try:
            yield
        except (Stopped, OutOfTime) as stop:
            if not (self.body and self.body.is_under_way):
                raise
            if isinstance(stop, Stopped):
                self.agree(stop.number)
            else:
                self.out_of_time = True
        finally:
            self._is_skippable = False
