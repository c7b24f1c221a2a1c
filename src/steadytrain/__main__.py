"""The `steadytrain` command: run, check or copy a training script, prepare data, and look at or export results."""

import argparse
import re
import sys
from collections.abc import Sequence

from steadytrain import __version__
from steadytrain.commands.check import add_check
from steadytrain.commands.copy import add_copy
from steadytrain.commands.demo import add_demo
from steadytrain.commands.export import add_export
from steadytrain.commands.prepare_speech import add_prepare_speech
from steadytrain.commands.report import add_report
from steadytrain.commands.sample import add_sample
from steadytrain.commands.speak import add_speak
from steadytrain.commands.train import add_train
from steadytrain.core.console import escape_unprintable
from steadytrain.core.errors import RunError

COMMANDS = (add_train, add_demo, add_report, add_sample, add_export, add_prepare_speech, add_speak, add_check, add_copy)


def main(arguments: Sequence[str] | None = None) -> None:
    """Commands import torch only once they run. That takes seconds, which --help should not have to wait for."""
    escape_unprintable()
    parser = argparse.ArgumentParser(prog="steadytrain", description=__doc__)
    parser.add_argument("--version", action="version", version=f"steadytrain {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for add in COMMANDS:
        add(commands)
    words = sys.argv[1:] if arguments is None else arguments
    # argparse would quote the words that it cannot place, and one of them may be a token.
    if words and words[0].startswith("--") and not any(flag.startswith(words[0]) for flag in ("--help", "--version")):
        parser.error("the command comes before its flags")
    options, unknown = parser.parse_known_args(words)
    if unknown:
        flag = re.match(r"--?[a-z_-]+", unknown[0])
        parser.error(f"{options.command} does not take {flag[0] if flag else 'so many words'}")
    try:
        options.run(options)
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
