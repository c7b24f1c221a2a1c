"""A subcommand whose arguments are the fields of an options class."""

import argparse
from collections.abc import Callable
from typing import Any

from steadytrain.core.options.parser import ParsedOptions, parse_options


def add_command(
    commands: Any,
    name: str,
    options_class: type[ParsedOptions],
    main: Callable[[ParsedOptions], None],
    summary: str,
    description: str | None = None,
) -> None:
    """`summary` is the command's line in `steadytrain --help`, and `description` opens its own help."""
    # No word begins with this prefix, so all that follows the name, --help included, is left to `parse_options`.
    parser = commands.add_parser(name, help=summary, add_help=False, prefix_chars="\0")
    parser.add_argument("words", nargs=argparse.REMAINDER)
    parser.set_defaults(run=lambda given: main(parse_options(options_class, given.words, description, parser.prog)))
