"""The download caches that are written as usual, so that a base model is not downloaded anew for each check."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from steadytrain.isolation.notes import note

HUB_ENTRY = re.compile(r"[a-z]+--.+|blobs|\.locks|\.DS_Store|CACHEDIR\.TAG|version\w*\.txt|tmp\w{8}")


def download_caches(used: Iterable[str]) -> list[str]:
    """A variable may name any folder, so one that has the user's files in it, or any `used` path, is left out."""
    paths = [_whole(path) for path in (".", *used)]
    hub = _located({"HF_HUB_CACHE": "", "HUGGINGFACE_HUB_CACHE": "", "HF_HOME": "hub"}, "huggingface/hub")
    torch = _located({"TORCH_HOME": "hub/checkpoints"}, "torch/hub/checkpoints")
    kept = []
    for home, folder in (hub, torch):
        if not _holds(home, paths):
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
        if _holds(folder, paths) or (folder is hub[1] and has_other_files(folder)):
            note(f"{folder} is more than a cache, so what is downloaded to it is not kept.")
        elif folder.is_dir():
            kept.append(str(folder))
    return kept


def has_other_files(hub_cache: Path) -> bool:
    return not all(HUB_ENTRY.fullmatch(entry.name) for entry in hub_cache.glob("*"))


def _located(variables: dict[str, str], usual: str) -> tuple[Path, Path]:
    """Return the folder that the first variable with a value names, and the cache in it."""
    for variable, below in {**variables, "XDG_CACHE_HOME": usual}.items():
        if value := os.environ.get(variable):
            return _whole(value), _whole(f"{value}/{below}")
    return _whole(f"~/.cache/{usual}"), _whole(f"~/.cache/{usual}")


def _holds(folder: Path, paths: list[Path]) -> bool:
    return any(folder in (path, *path.parents) for path in paths)


def _whole(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 (pathlib's own raise on some words)
