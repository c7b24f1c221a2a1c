"""What shapes a resumed run's learning, and is not given, comes from its checkpoint."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steadytrain.core.checkpoints.names import MANIFEST_NAME
from steadytrain.core.checkpoints.reading import RunFolder
from steadytrain.core.errors import InputError
from steadytrain.core.launcher import launcher_precision, launcher_uses
from steadytrain.core.options.fields import is_path_name, option_rules, option_types, storable
from steadytrain.core.options.shared import RunOptions

# The options that code worked out, each with the value that it was given or None. They are worked out again on resume,
# as a script that scales its learning rate would otherwise scale it twice.
DERIVED_RECORD = "derived_options"
LAUNCHER_RECORD = "launcher_precision"


def find_stored_options(output_dir: str, wanted: str) -> tuple[Path, dict[str, Any]] | None:
    """Find the run that `--resume_from_checkpoint` means. Whether its files are whole is for `Run` to tell."""
    with contextlib.suppress(OSError, RuntimeError):
        run = RunFolder(Path(output_dir).expanduser())
        places = [run.path, *(path for _, path in run.states())] if wanted == "latest" else [run.place_of(wanted)]
        for place in reversed(places):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                return place, dict(json.loads((place / MANIFEST_NAME).read_bytes())["options"])
            if (place / "random_states_0.pkl").is_file():
                return place, {}  # accelerate wrote it for another script, which recorded no options
    return None


def inherited_values(
    options_class: type[RunOptions], given: Mapping[str, Any], stored: Mapping[str, Any]
) -> dict[str, Any]:
    """Return, by field, the stored values that fill what `given` leaves open."""
    decided = {*given}
    for name, value in given.items():
        is_repeated = value == stored.get(options_class.key(name)) != options_class.__dataclass_fields__[name].default
        if value is not None and not is_repeated:
            decided |= {*option_rules(options_class, name).replaces}
    # `accelerate launch` says "no" also when it was told nothing.
    if launcher_uses("DEEPSPEED") or launcher_precision() not in (None, stored.get(LAUNCHER_RECORD) or "no"):
        decided.add("mixed_precision")

    values, derived = {}, stored.get(DERIVED_RECORD, {})
    for name in learning_options(options_class):
        key = options_class.key(name)
        value = stored.get(key, option_rules(options_class, name).formerly)
        if key in derived:
            value = ... if derived[key] is None else derived[key]
        if name not in decided and value is not ...:
            values[name] = value
    return values


def resume_records(options: RunOptions) -> dict[str, Any]:
    """Return what a checkpoint must hold beside the options. Call this before the run fills in any."""
    derived = {options.key(name): storable(options.given_values.get(name)) for name in _derived_options(options)}
    return {DERIVED_RECORD: derived, LAUNCHER_RECORD: launcher_precision()}


def catch_up(options: RunOptions, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the parser could not inherit, as a script made its options or chose its checkpoint in code."""
    derived = _derived_options(options)
    if not options.inherited:
        finals = {key: value for key, value in stored.items() if key != DERIVED_RECORD}
        values = inherited_values(type(options), {name: getattr(options, name) for name in options.given}, finals)
        return {name: value for name, value in values.items() if name not in derived}
    for name in options.inherited.intersection(derived) if stored and DERIVED_RECORD not in stored else ():
        if type(before := options.given_values[name]) in (int, float, str) and not is_path_name(name):
            raise InputError(
                f"The script changes {options.flag(name)} from the checkpoint's {before!r} to "
                f"{getattr(options, name)!r}, and that checkpoint does not tell what the flag was. Give the flag."
            )
    return {}


def learning_options(options_class: type[RunOptions]) -> list[str]:
    rules = {name: option_rules(options_class, name) for name in option_types(options_class)}
    return [name for name in rules if not (rules[name].per_launch or rules[name].secret)]


def _derived_options(options: RunOptions) -> list[str]:
    start = {name: item.default for name, item in options.__dataclass_fields__.items()} | options.given_values
    return [name for name in learning_options(type(options)) if getattr(options, name) != start[name]]
