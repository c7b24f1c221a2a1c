"""The part of a cache key that stands for the program, so that no edited script meets another's entries."""

import ast
import builtins
import contextlib
import dataclasses
import functools
import importlib.util
import inspect
import os
import re
import sys
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from steadytrain.core.data.cache import cache_key, files_identity
from steadytrain.core.files import real_path
from steadytrain.core.options.fields import BaseOptions

KNOWN_BY_VERSION = ("PIL", "diffusers", "torch", "transformers")
INSTALL_FOLDERS = {"site-packages", "dist-packages"}
GENERATED_MODULES = {"_remote_module_non_scriptable", "transformers_modules"}  # libraries write these as they run
# Scripts mention these options, and no sound edit encodes by them.
TRAINING_ONLY = ("output_dir", "dry_run", "resume_from_checkpoint", "rank", "learning_rate", "gradient_checkpointing")
# Files from which an edit may read settings or weights. Text files are rather logs, which change in every run.
INPUT_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".pt", ".pth", ".bin", ".safetensors", ".npy", ".npz")


class Mentions(NamedTuple):
    modules: set[str]  # top-level names
    attributes: set[str]
    strings: set[str]


def source_key(options: BaseOptions, ignoring: Collection[str] = ()) -> str:
    """Hash the source files, and the options, environment variables and input files that the user's code mentions.

    Where the files do not tell what is running, as in a notebook, each call gives a new key.
    """
    if not (scripts := _scripts(options)):
        return uuid.uuid4().hex
    files, mentions = _source_files(scripts)
    started, now = _start_time(), time.time()
    if any(started < path.stat().st_mtime <= now for path in files):  # Python may have read the earlier text
        return uuid.uuid4().hex
    names = {item.name for item in dataclasses.fields(options) if item.init}
    names &= mentions.attributes | mentions.strings | (names - _our_fields(type(options)))
    values = {name: getattr(options, name) for name in sorted(names.difference(TRAINING_ONLY, ignoring))}
    inputs = [text for text in (*mentions.strings, *map(str, values.values())) if text.endswith(INPUT_SUFFIXES)]
    return cache_key(
        *(path.read_bytes() for path in scripts),
        sorted((path.name, cache_key(path.read_bytes())) for path in files.difference(scripts)),
        [getattr(sys.modules.get(name), "__version__", None) for name in KNOWN_BY_VERSION],
        values,
        files_identity(_named_files(inputs, scripts[0])),
        [(name, os.environ[name]) for name in sorted(mentions.strings.intersection(os.environ)) if "RANK" not in name],
        # What the parser has not seen: the code of `python -c`, and flags that a script takes for itself.
        Counter(sys.orig_argv[1:]) - Counter([*sys.argv, "-u"]),
    )


def _scripts(options: BaseOptions) -> list[Path]:
    """List the main module, the one with the options, and any on the command line that has run them by `runpy`."""
    main, home = _file_of("__main__"), _file_of(type(options).__module__)
    if not Path(main).is_file() or hasattr(builtins, "__IPYTHON__"):
        return []
    named = [word for word in sys.orig_argv if word.endswith(".py")]
    return [Path(name) for name in (main, home, *named) if os.path.isfile(name)]  # noqa: PTH113 - Path may raise


def _named_files(names: Iterable[str], script: Path) -> set[Path]:
    places = (os.path.join(home, os.path.expanduser(name)) for name in names for home in ("", script.parent))  # noqa: PTH111, PTH118
    return set(map(real_path, map(Path, filter(os.path.isfile, places))))


def _file_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__file__", None) or ""


def _start_time() -> float:
    return psutil.Process().create_time() + 1  # Linux gives it up to a second too early


def _source_files(scripts: list[Path]) -> tuple[set[Path], Mentions]:
    """Follow the user's imports by their text, as one inside a function has not run yet, and may never run."""
    loaded = {name for name in list(sys.modules) if "." not in name} - GENERATED_MODULES
    found = Mentions({"steadytrain", *(name for name in loaded if not _is_installed(name))}, set(), set())
    read, unread = set[Path](), set(scripts)
    while unread:
        for path in unread:
            for all_mentions, own in zip(found, _mentions_in(path.read_bytes()), strict=True):
                all_mentions.update(own)
        read |= unread
        users = [name for name in found.modules - {"steadytrain", *KNOWN_BY_VERSION} if not _is_installed(name)]
        by_path = _named_files((text for text in found.strings if text.endswith(".py")), scripts[0])
        unread = by_path.union(_files_of(users)) - read
    # Other installed packages count by their text too: the user's own may be installed anew under the same version.
    hashed = (name for name in found.modules if not (name in KNOWN_BY_VERSION and _is_installed(name)))
    return read.union(_files_of(hashed)), found


def _places_of(module: str) -> list[Path]:
    """Give a top-level package's folders or a module's file, without importing it. The standard library has none."""
    with contextlib.suppress(ImportError, ValueError):
        if module not in sys.stdlib_module_names and (spec := importlib.util.find_spec(module)):
            return [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""] if place]
    return []


def _files_of(modules: Iterable[str]) -> Iterator[Path]:
    for place in (place for module in modules for place in _places_of(module)):
        yield from filter(Path.is_file, place.rglob("*.py") if place.is_dir() else [place])


def _is_installed(module: str) -> bool:
    return all(INSTALL_FOLDERS.intersection(place.parts) for place in _places_of(module))


@functools.cache
def _mentions_in(source: bytes) -> Mentions:
    mentions = Mentions(set(), set(), set())
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Import(names=names):
                    mentions.modules.update(alias.name.partition(".")[0] for alias in names)
                case (
                    ast.ImportFrom(module=str(name), level=0)
                    | ast.Call(
                        func=ast.Attribute(attr="import_module") | ast.Name(id="import_module" | "__import__"),
                        args=[ast.Constant(value=str(name)), *_],
                    )
                ):
                    mentions.modules.add(name.partition(".")[0])
                case ast.Attribute(attr=name):
                    mentions.attributes.add(name)
                case ast.Constant(value=str(text)):
                    mentions.strings.add(text)
    return mentions


def _our_fields(kind: type) -> set[str]:
    ours = [owner for owner in kind.__mro__ if re.match(r"steadytrain\.(?!examples)", owner.__module__)]
    return {name for owner in ours for name in inspect.get_annotations(owner)}
