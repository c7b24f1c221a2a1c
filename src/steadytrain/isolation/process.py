"""Cut the script's process off from the user's files and accounts."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from steadytrain.isolation.landlock import allow_writing_only_in
from steadytrain.isolation.overlay import Overlay
from steadytrain.isolation.patching import ImportHooks
from steadytrain.isolation.redirect import redirect_files
from steadytrain.isolation.uploads import stop_uploads

# Compiled code and other programs write to these.
SCRATCH_VARIABLES = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "HF_XET_CACHE")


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
    return Isolation(overlay, scratch).enter()


def download_caches() -> list[str]:
    """These are written as usual, so that a base model is not downloaded anew for each check."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"))
    hugging_face = Path(os.environ.get("HF_HOME", cache / "huggingface"))
    folders = [
        Path(os.environ.get("HF_HUB_CACHE", hugging_face / "hub")),
        Path(os.environ.get("HF_DATASETS_CACHE", hugging_face / "datasets")),
        Path(os.environ.get("HF_MODULES_CACHE", hugging_face / "modules")),
        Path(os.environ.get("TORCH_HOME", cache / "torch"), "hub"),
    ]
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.expanduser().mkdir(parents=True, exist_ok=True)
    return [str(folder.expanduser()) for folder in folders]


class Isolation:
    """Forked workers inherit it. Spawned ones enter it as they unpickle it, before they import the script."""

    def __init__(self, overlay: Overlay, scratch: str) -> None:
        self._overlay, self._scratch = overlay, scratch

    def enter(self) -> ImportHooks:
        imports = ImportHooks()
        redirect_files(self._overlay, imports)
        stop_uploads(imports, self._scratch)
        imports.intercept("multiprocessing.spawn:get_preparation_data", lambda get, name: get(name) | {"check": self})
        return imports

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.enter()
