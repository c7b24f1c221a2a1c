"""`steadytrain report`: one page about one run or several."""

import argparse
from typing import Any


def add_report(commands: Any) -> None:
    parser = commands.add_parser("report", help="write one page with a run's curves, samples and best step")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="output folders to compare; the first gets report.html")
    parser.set_defaults(run=_report)


def _report(options: argparse.Namespace) -> None:
    from steadytrain.commands.report.page import write_report

    print(f"Wrote {write_report(options.runs)}")
