"""The `steadytrain` command: check or copy a training script, prepare its data, and look at or export its results."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from steadytrain.check.command import run_check
from steadytrain.check.report import MOST_STEPS, USUAL_STEPS, Request
from steadytrain.commands.adding import add_command
from steadytrain.commands.copy import copy_script
from steadytrain.commands.export import EXPORT_HELP, EXPORT_SUMMARY, ExportOptions
from steadytrain.commands.prepare_speech import add_prepare_speech
from steadytrain.commands.sample import SAMPLE_HELP, SAMPLE_SUMMARY, SampleOptions
from steadytrain.commands.speak import add_speak
from steadytrain.core.console import escape_unprintable
from steadytrain.core.errors import RunError


def main(arguments: Sequence[str] | None = None) -> None:
    """Commands import torch only once they run. That takes seconds, which --help should not have to wait for."""
    escape_unprintable()
    parser = argparse.ArgumentParser(prog="steadytrain", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for add in (_add_check, _add_copy, _add_demo, _add_report, _add_results, add_prepare_speech, add_speak):
        add(commands)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


def _add_check(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="run any training script for a few steps, and report its faults",
        description="Run a torch or accelerate training script for a few steps, and report its faults. "
        "What it writes goes to a scratch folder, and it uploads nothing.",
        epilog="Exits with 0 for no finding, 1 for findings, and 2 if the script could not be run.",
        allow_abbrev=False,
    )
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


def _add_copy(commands: Any) -> None:
    parser = commands.add_parser("copy", help="write a trainer and the modules that it needs to a folder, to edit them")
    parser.add_argument("script", help="a trainer's name, such as train_controlnet, or a script of your own")
    parser.add_argument("folder", type=Path, help="where to write; no file in it is replaced")
    parser.set_defaults(run=lambda options: copy_script(options.script, options.folder))


def _add_demo(commands: Any) -> None:
    parser = commands.add_parser("demo", help="teach a small model a new kind of picture, on a CPU")
    parser.add_argument("--output_dir", type=Path, default=Path("demo-output"), help="default: %(default)s")
    parser.set_defaults(run=_demo)


def _demo(options: argparse.Namespace) -> None:
    from steadytrain.commands.demo.run import run_demo

    run_demo(options.output_dir)


def _add_report(commands: Any) -> None:
    parser = commands.add_parser("report", help="write one page with a run's curves, samples and best step")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="output folders to compare; the first gets report.html")
    parser.set_defaults(run=_report)


def _report(options: argparse.Namespace) -> None:
    from steadytrain.commands.report.page import write_report

    print(f"Wrote {write_report(options.runs)}")


def _add_results(commands: Any) -> None:
    add_command(commands, "sample", SampleOptions, _sample, SAMPLE_SUMMARY, SAMPLE_HELP)
    add_command(commands, "export", ExportOptions, _export, EXPORT_SUMMARY, EXPORT_HELP)


def _sample(options: SampleOptions) -> None:
    from steadytrain.commands.sampling import write_samples

    write_samples(options)


def _export(options: ExportOptions) -> None:
    from steadytrain.commands.exporting import write_export

    write_export(options)


if __name__ == "__main__":
    main()
