"""`steadytrain train`: run one of the package's scripts by its name."""

import argparse
import ast
import importlib.util
import os
import runpy
import sys
from pathlib import Path
from typing import Any

from steadytrain.core.console import did_you_mean
from steadytrain.core.errors import InputError


def add_train(commands: Any) -> None:
    parser = commands.add_parser("train", help="run a trainer by its script's name, or list the trainers")
    parser.add_argument("name", nargs="?", metavar="NAME", help="such as train_controlnet, or just controlnet")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the script's own, which NAME --help lists")
    parser.set_defaults(run=lambda options: _run(options.name, options.flags) if options.name else _list())


def shipped_scripts() -> dict[str, Path]:
    examples = importlib.util.find_spec("steadytrain.examples")
    homes = examples.submodule_search_locations or () if examples else ()
    return {path.stem: path for home in homes for path in sorted(Path(home).glob("*/[!_]*.py"))}


def _list() -> None:
    print("usage: steadytrain train NAME [flags]\nNAME is one of these, with or without train_ in front:\n")
    for name, path in shipped_scripts().items():
        summary = (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition("\n")[0]
        print(f"{name}\n    {summary}")


def _find(name: str) -> Path:
    scripts, stem = shipped_scripts(), name.removesuffix(".py")
    if os.path.isfile(name):  # noqa: PTH113 - Path raises for an impossible name
        # It may be an edited copy under a trainer's name, with its own copy of the package beside it.
        raise InputError(f"{name} is a file. Run it with `python {name}`, or give a trainer's name alone.")
    if script := scripts.get(stem) or scripts.get(f"train_{stem}"):
        return script
    hint = did_you_mean(stem, [known.removeprefix("train_") for known in scripts])
    raise InputError(f"There is no trainer {name}.{hint} `steadytrain train` lists them.")


def _run(name: str, flags: list[str]) -> None:
    """The script becomes the main module, with the command line that `python script.py` would give it.

    The cache's key depends on both, and a spawned process finds the script's classes through the main module.
    """
    script = str(_find(name))
    sys.argv = [script, *flags]
    sys.orig_argv = [sys.executable, *sys.argv]
    runpy.run_path(script, run_name="__main__")
