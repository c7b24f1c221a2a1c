"""The command line, which `steadytrain check` and scripts/check.py share."""

import argparse
import functools
import sys
from pathlib import Path

from steadytrain.check.command import run_check
from steadytrain.check.report import MOST_STEPS, USUAL_STEPS, Request
from steadytrain.check.source.command import check_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Run a torch or accelerate training script for a few steps, and report its faults. "
        "What it writes goes to a scratch folder, its HTTP uploads are held back, "
        "and the programs that it starts get no network."
    )
    parser.epilog = "Exits with 0 for no finding, 1 for findings, and 2 if the script could not be run."
    parser.add_argument("--mixed_precision", choices=["no", "fp16", "bf16"], help="as accelerate launch would set it")
    steps = f"optimizer steps to watch (default: {USUAL_STEPS}, and up to {MOST_STEPS} while a question is open)"
    parser.add_argument("--steps", type=int, metavar="N", help=steps)
    parser.add_argument("--compile", action="store_true", help="also trace each trained model as one graph")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the report to this file too")
    reading = parser.add_argument_group("without a run")
    reading.add_argument("--source", nargs="*", metavar="PATH", help="only read these files or folders")
    reading.add_argument("--fix", action="store_true", help="read, and mend the faults that are recognised for certain")
    reading.add_argument("--diff", action="store_true", help="print the patch of --fix, and change nothing")
    parser.add_argument("script", nargs="?", help="the Python file, without a launcher")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the script's own flags").required = False
    parser.set_defaults(run=functools.partial(_check, parser))


def _check(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.source is not None or options.fix or options.diff:
        paths = [*(options.source or []), *filter(None, [options.script]), *options.flags]
        if options.mixed_precision or options.steps is not None or options.compile:
            parser.error("--mixed_precision, --steps and --compile are for a run. Reading covers every precision.")
        if not paths or any(path.startswith("-") for path in paths):
            parser.error("name the files or folders to read after the check's flags, and give no flags of the script")
        sys.exit(check_source(paths, options.fix, options.diff, options.json))
    if options.script is None:
        parser.error("name a script to run, or read files with --source PATH")
    request = Request(options.script, options.flags, options.mixed_precision, options.steps, options.compile)
    sys.exit(run_check(request, options.json))
