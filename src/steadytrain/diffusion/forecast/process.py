"""Rehearse in a process that sees no GPU and no launcher, and whose failure or slowness cannot harm the run."""

import contextlib
import functools
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch

from steadytrain.core.errors import RunError, Stopped
from steadytrain.diffusion.forecast.rehearsal import Forecast, rehearse
from steadytrain.diffusion.forecast.savers import Advice, SaverSearch
from steadytrain.diffusion.options import ImageOptions

REHEARSAL_MARK = "STEADYTRAIN_REHEARSAL"
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
LAUNCHER_PREFIXES = ("ACCELERATE_", "FSDP_", "PMI_", "OMPI_", "MV2_")


class NoForecast(Exception):
    """The message says why."""


class RefusedInRehearsal(NoForecast):
    """The input is at fault, as the run itself will report."""


class Forecaster:
    """`given` is the forecast for the options as they are, and must be asked for first."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def given(self, seconds: float | None = None) -> Forecast:
        return self._answer(seconds)

    def least_costly(self, room: float, seconds: float | None = None) -> Advice | None:
        """Return the flags that keep the peak within `room` bytes, if any do."""
        with contextlib.suppress(OSError):  # its end is reported below
            self._connection.send(room)
        return self._answer(seconds)

    def _answer(self, seconds: float | None) -> Any:
        try:
            answer = self._connection.recv() if self._connection.poll(seconds) else NoForecast("it took too long")
        except (EOFError, OSError):
            answer = NoForecast("its process ended")
        if isinstance(answer, NoForecast):
            raise answer
        return answer


@contextlib.contextmanager
def rehearsals(main: Callable[[Any], None], options: ImageOptions) -> Iterator[Forecaster]:
    if not hasattr(torch._C, "_acc"):
        raise NoForecast(f"it needs torch 2.10 or later, not {torch.__version__}")
    # A fork need not import the libraries again, but CUDA does not survive one.
    forks = sys.platform == "linux" and not torch.accelerator.is_available()
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    ours, theirs = context.Pipe()
    several_devices = int(os.environ.get("WORLD_SIZE", "1")) > 1
    with ours, tempfile.TemporaryDirectory() as scratch:
        process = context.Process(target=_serve, args=(theirs, main, options, several_devices, scratch), daemon=True)
        try:
            with theirs, _lone_environment():
                process.start()
        except Exception as error:  # such as a `main` that cannot be pickled
            raise NoForecast(f"its process did not start: {error}") from error
        try:
            yield Forecaster(ours)
        except KeyboardInterrupt:
            raise Stopped(signal.SIGINT) from None
        finally:
            process.kill()
            process.join()


@contextlib.contextmanager
def _lone_environment() -> Iterator[None]:
    before = dict(os.environ)
    for name in before.keys() - {"ACCELERATE_MIXED_PRECISION"}:
        if name in RANK_VARIABLES or name.startswith(LAUNCHER_PREFIXES):
            del os.environ[name]
    os.environ.update({REHEARSAL_MARK: "1", "CUDA_VISIBLE_DEVICES": "-1"})
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _serve(connection: Any, main: Any, options: ImageOptions, several_devices: bool, scratch: str) -> None:
    tempfile.tempdir = scratch  # which the parent removes, however this ends
    torch.set_num_threads(1)  # a fork has lost the others
    gc.freeze()  # dropping a model collects garbage, which need not search the libraries
    gc.set_threshold(50_000)  # nor need it keep searching a model's thousands of modules
    parent: Any = multiprocessing.parent_process()
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        sys.stdout = sys.stderr = nowhere
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
        try:
            search = SaverSearch(options, functools.partial(rehearse, main, several_devices=several_devices))
            connection.send(search.given)
            while parent.is_alive():
                if connection.poll(1):
                    connection.send(search.least_costly(connection.recv()))
        except Exception as error:
            kind, cause = NoForecast, f"{type(error).__name__}: {error}"
            if isinstance(error, RunError):
                kind, cause = RefusedInRehearsal, str(error)
            connection.send(kind(cause.strip().partition("\n")[0].rstrip(".")))
