"""`steadytrain check`. Its arguments and its work are in `steadytrain.check`, which also runs without the rest."""

from typing import Any

from steadytrain.check.arguments import add_arguments


def add_check(commands: Any) -> None:
    add_arguments(commands.add_parser("check", help="report the faults of any training script", allow_abbrev=False))
