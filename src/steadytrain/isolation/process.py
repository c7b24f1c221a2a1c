"""Cut the script's process off from the user's files and accounts."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterable
from typing import Any

from steadytrain.isolation.bare_package import bare_program, give_up_name
from steadytrain.isolation.landlock import allow_writing_only_in
from steadytrain.isolation.overlay import Overlay
from steadytrain.isolation.patching import ImportHooks
from steadytrain.isolation.programs import keep_programs_offline
from steadytrain.isolation.redirect import redirect_files
from steadytrain.isolation.uploads import stop_uploads

# Compiled code, other programs and Python's importer use these, and none of them sees the overlay.
SCRATCH_VARIABLES = (
    "TMPDIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TRITON_CACHE_DIR",
    "HF_XET_CACHE",
    "HF_MODULES_CACHE",
)


def isolate(scratch: str, direct: Iterable[str]) -> ImportHooks:
    """From now on, only the `direct` folders are written in place."""
    for variable in SCRATCH_VARIABLES:
        os.environ[variable] = tempfile.mkdtemp(prefix="", dir=scratch)
    tempfile.tempdir = None
    sys.dont_write_bytecode = True
    # Xet's compiled downloader could not write to a --cache_dir of the user's.
    os.environ.update(PYTHONDONTWRITEBYTECODE="1", HF_HUB_DISABLE_XET="1")
    overlay = Overlay(scratch, direct)
    allow_writing_only_in(overlay.direct)
    return _enter(overlay, scratch)


def isolate_worker(scratch: str, direct: list[str]) -> None:
    _enter(Overlay(scratch, direct), scratch)
    give_up_name()


def _enter(overlay: Overlay, scratch: str) -> ImportHooks:
    imports = ImportHooks()
    redirect_files(overlay, imports)
    stop_uploads(imports, scratch)
    keep_programs_offline()
    entry = WorkerEntry(f"isolate_worker({scratch!r}, {sorted(overlay.direct)!r})")
    imports.intercept("multiprocessing.spawn:get_preparation_data", lambda get, name: {**get(name), "check": entry})
    return imports


class WorkerEntry:
    """A forked worker inherits the isolation. A spawned one enters it by unpickling this, before the script."""

    def __init__(self, call: str) -> None:
        self._program = bare_program("steadytrain.isolation.process", call)

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (self._program, {})
