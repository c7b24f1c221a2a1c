"""The `steadytrain` command: check or copy a training script, prepare its data, and look at or export its results."""

import argparse
import sys
from collections.abc import Sequence

from steadytrain.commands.check import add_check
from steadytrain.commands.copy import add_copy
from steadytrain.commands.demo import add_demo
from steadytrain.commands.export import add_export
from steadytrain.commands.prepare_speech import add_prepare_speech
from steadytrain.commands.report import add_report
from steadytrain.commands.sample import add_sample
from steadytrain.commands.speak import add_speak
from steadytrain.core.console import escape_unprintable
from steadytrain.core.errors import RunError


def main(arguments: Sequence[str] | None = None) -> None:
    """Commands import torch only once they run. That takes seconds, which --help should not have to wait for."""
    escape_unprintable()
    parser = argparse.ArgumentParser(prog="steadytrain", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for add in (add_check, add_copy, add_demo, add_report, add_sample, add_export, add_prepare_speech, add_speak):
        add(commands)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
