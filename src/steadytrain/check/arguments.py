"""The command line, which `steadytrain check` and scripts/check.py share."""

import argparse
import sys
from pathlib import Path

from steadytrain.check.command import run_check
from steadytrain.check.report import MOST_STEPS, USUAL_STEPS, Request


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Run a torch or accelerate training script for a few steps, and report its faults. "
        "What it writes goes to a scratch folder, and it uploads nothing."
    )
    parser.epilog = "Exits with 0 for no finding, 1 for findings, and 2 if the script could not be run."
    parser.add_argument("--mixed_precision", choices=["no", "fp16", "bf16"], help="as accelerate launch would set it")
    steps = f"optimizer steps to watch (default: {USUAL_STEPS}, and up to {MOST_STEPS} while a question is open)"
    parser.add_argument("--steps", type=int, metavar="N", help=steps)
    parser.add_argument("--compile", action="store_true", help="also trace each trained model as one graph")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the report to this file too")
    parser.add_argument("script", help="the Python file, without a launcher")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the script's own flags").required = False
    parser.set_defaults(run=_check)


def _check(options: argparse.Namespace) -> None:
    request = Request(options.script, options.flags, options.mixed_precision, options.steps, options.compile)
    sys.exit(run_check(request, options.json))
