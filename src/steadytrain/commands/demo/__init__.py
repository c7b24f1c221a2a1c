"""A whole fine-tuning run that fits a laptop, on a model and photographs that ship with the package."""

import argparse
from pathlib import Path
from typing import Any


def add_demo(commands: Any) -> None:
    parser = commands.add_parser("demo", help="teach a small model a new kind of picture, on a CPU")
    parser.add_argument("--output_dir", type=Path, default=Path("demo-output"), help="default: %(default)s")
    parser.set_defaults(run=_demo)


def _demo(options: argparse.Namespace) -> None:
    from steadytrain.commands.demo.run import run_demo

    run_demo(options.output_dir)
