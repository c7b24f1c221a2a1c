"""Simulate in a process that sees no GPU and no launcher, and whose writes are thrown away."""

import contextlib
import functools
import gc
import multiprocessing
import multiprocessing.spawn
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import psutil
import torch
from huggingface_hub import constants
from tqdm import tqdm

from steadytrain.core.errors import RunError, Stopped
from steadytrain.core.files import real_path
from steadytrain.core.gpu import best_half_precision
from steadytrain.core.launcher import process_count
from steadytrain.diffusion.forecast.savers import Advice, SaverSearch
from steadytrain.diffusion.forecast.simulation import Forecast, Machine, simulate
from steadytrain.diffusion.options import ImageOptions
from steadytrain.isolation.caches import has_other_files
from steadytrain.isolation.process import isolate

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
LAUNCHER_PREFIXES = ("ACCELERATE_", "FSDP_", "PMI_", "OMPI_", "MV2_")


class NoForecast(Exception):
    """The message says why."""


class Forecaster:
    """`given` is the forecast for the options as they are, and must be asked for first."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    def given(self) -> Forecast:
        return self._answer()

    def least_costly(self, room: float) -> Advice | None:
        """Return the flags that keep the peak within `room` bytes, if any do."""
        with contextlib.suppress(OSError):  # its end is reported below
            self._connection.send(room)
        return self._answer()

    def _answer(self) -> Any:
        try:
            answer = self._connection.recv()
        except (EOFError, OSError):
            answer = NoForecast("its process ended")
        if isinstance(answer, NoForecast):
            raise answer
        return answer


class _Isolation(NamedTuple):
    """A spawned process enters it as it unpickles it, and so before it runs the script's top level again."""

    scratch: str
    downloads: list[str]

    def __reduce__(self) -> tuple[Any, ...]:
        return isolate, tuple(self)

    def enter_after_fork(self) -> None:
        for file in psutil.Process().open_files():  # such as a log that the script opened at its top level
            if file.mode != "r":
                os.dup2(os.open(os.devnull, os.O_WRONLY), file.fd)
        constants.HF_HUB_DISABLE_XET = True  # the variable that `isolate` sets has been read already
        isolate(*self)


@contextlib.contextmanager
def simulations(main: Callable[[Any], None], options: ImageOptions) -> Iterator[Forecaster]:
    if not hasattr(torch._C, "_acc"):
        raise NoForecast(f"it needs torch 2.10 or later, not {torch.__version__}")
    with contextlib.ExitStack() as stack:
        ours, theirs = map(stack.enter_context, multiprocessing.Pipe())
        try:
            scratch = os.path.realpath(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            with theirs:
                process = _start(theirs, main, options, _Isolation(scratch, _download_folders(options)))
        except Exception as error:  # such as a full disk, or a `main` that cannot be pickled
            raise NoForecast(f"its process did not start: {error}") from error
        try:
            yield Forecaster(ours)
        except KeyboardInterrupt:
            raise Stopped(signal.SIGINT) from None
        finally:
            process.kill()
            process.join()


def _download_folders(options: ImageOptions) -> list[str]:
    """Only the Hub's files are written in place. Any other cache could take in the fake device's numbers."""
    hub, own = Path(constants.HF_HUB_CACHE), Path(options.cache_dir or constants.HF_HUB_CACHE).expanduser()
    holds_ours = options.cache_dir and real_path(own).is_relative_to(real_path(hub))
    folders = [own / ".locks", *own.glob("models--*"), *([] if holds_ours or has_other_files(hub) else [hub])]
    return [str(folder) for folder in folders if folder.is_dir()]


def _start(connection: Any, main: Callable[[Any], None], options: ImageOptions, isolation: _Isolation) -> Any:
    # A fork need not import the libraries again, but CUDA does not survive one.
    forks = sys.platform == "linux" and not torch.accelerator.is_available()
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    machine = Machine(process_count() > 1, best_half_precision())
    arguments = (connection, main, options, machine, isolation if forks else None)
    process = context.Process(target=_serve, args=arguments, daemon=True)
    preparation = multiprocessing.spawn.get_preparation_data
    with (
        patch.dict(os.environ, _lone_environment(), clear=True),
        patch.object(multiprocessing.spawn, "get_preparation_data", lambda name: preparation(name) | {"": isolation}),
    ):
        process.start()
    return process


def _lone_environment() -> dict[str, str]:
    launchers = {name for name in os.environ if name in RANK_VARIABLES or name.startswith(LAUNCHER_PREFIXES)}
    kept = {name: os.environ[name] for name in os.environ.keys() - (launchers - {"ACCELERATE_MIXED_PRECISION"})}
    # The isolation is unpickled before multiprocessing restores the path, on which a copied package lies.
    return kept | {"CUDA_VISIBLE_DEVICES": "-1", "PYTHONPATH": os.pathsep.join(sys.path)}


def _serve(connection: Any, main: Any, options: ImageOptions, machine: Machine, fork: _Isolation | None) -> None:
    torch.set_num_threads(1)  # a fork has lost the others
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which the kill would leak with a warning
    gc.freeze()  # dropping a model collects garbage, which need not search the libraries
    gc.set_threshold(50_000)  # nor need it keep searching a model's thousands of modules
    parent: Any = multiprocessing.parent_process()
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        sys.stdout = sys.stderr = nowhere
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
        try:
            if fork:
                fork.enter_after_fork()
            search = SaverSearch(options, functools.partial(simulate, main, machine=machine), machine.half)
            connection.send(search.given)
            while parent.is_alive():
                if connection.poll(1):
                    connection.send(search.least_costly(connection.recv()))
        except Exception as error:
            cause = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"
            connection.send(NoForecast(cause.strip().partition("\n")[0].rstrip(".")))
