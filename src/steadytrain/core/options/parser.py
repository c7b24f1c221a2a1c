"""A script's entry point: fill its options from the command line and a config file, and turn failures into exits."""

import argparse
import dataclasses
import faulthandler
import json
import os
import re
import reprlib
import sys
import tomllib
import types
import typing
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from steadytrain.core.console import escape_unprintable, say
from steadytrain.core.errors import InputError, RunError, Stopped
from steadytrain.core.options.fields import BaseOptions, Ignored, option_rules, option_types
from steadytrain.core.options.shared import RunOptions
from steadytrain.core.options.suggestions import unknown_flags_message
from steadytrain.core.stages import is_out_of_memory, stage_of
from steadytrain.core.text import EncodingError, read_lines

ParsedOptions = TypeVar("ParsedOptions", bound=BaseOptions)

TRUTH_WORDS = dict.fromkeys(["true", "t", "yes", "y", "1"], True) | dict.fromkeys(["false", "f", "no", "n", "0"], False)
KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}
ScriptOptions = TypeVar("ScriptOptions", bound=RunOptions)


def parse_options(
    options_class: type[ParsedOptions],
    arguments: Sequence[str] | None = None,
    description: str | None = None,
    program: str | None = None,
) -> ParsedOptions:
    """Read `arguments` (by default the process's own). Flags win over the config file."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    kinds = option_types(options_class)
    fields_by_flag = {options_class.key(name): name for name in kinds}
    parser = _build_parser(options_class, description, program)
    if _positionals(options_class):
        namespace, unknown = parser.parse_known_intermixed_args(arguments)
    else:
        if arguments and not arguments[0].startswith("-") and arguments[0].lower().endswith((".json", ".toml")):
            arguments.insert(0, "--config")
        namespace, unknown = parser.parse_known_args(arguments)
    if unknown:
        _refuse_unknown_arguments(unknown, fields_by_flag)
    flags = vars(namespace)
    config_file = flags.pop("config", None)
    settings = _read_config_file(Path(config_file), flags.get("text_encoding")) if config_file else {}

    accepted = {*fields_by_flag, *options_class.IGNORED_FLAGS, *options_class.REFUSED_FLAGS}
    if unknown := [flag for flag in settings if flag not in accepted]:
        raise InputError(f"{config_file}: there is {unknown_flags_message(unknown, fields_by_flag)}")

    values = {}
    for flag, raw in (settings | flags).items():
        source = f"--{flag}" if flag in flags else f"{config_file}: {flag}"
        if flag in fields_by_flag:
            name = fields_by_flag[flag]
            values[name] = _convert_setting(raw, kinds[name], options_class.flag(name) if flag in flags else source)
        elif flag in options_class.IGNORED_FLAGS:
            _note_ignored(source, raw, options_class.IGNORED_FLAGS[flag])
        elif not _is_switched_off(raw):
            raise InputError(f"{source} is not supported: {options_class.REFUSED_FLAGS[flag]}.")

    for item in dataclasses.fields(options_class):
        if item.default is dataclasses.MISSING and item.name not in values:
            raise InputError(f"{options_class.flag(item.name)} is required. See --help.")
        if values.get(item.name) and option_rules(options_class, item.name).secret:
            _hide_from_argv(values[item.name])
    options = options_class(**values)
    options.given = frozenset(values)
    return options


class _FlagParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def _positionals(options_class: type[BaseOptions]) -> list[str]:
    return [name for name in option_types(options_class) if option_rules(options_class, name).positional]


def _build_parser(
    options_class: type[BaseOptions], description: str | None, program: str | None
) -> argparse.ArgumentParser:
    """Collect raw strings only, so that flags and config files go through one conversion."""
    positionals, kinds = _positionals(options_class), option_types(options_class)
    parser = _FlagParser(
        prog=program,
        usage=" ".join(["%(prog)s", *map(options_class.flag, positionals), "[--config FILE] [flags]"]),
        description=description,
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--config", metavar="FILE", help="A TOML or JSON file of options. Flags win over it.")
    groups: dict[str, Any] = {}
    for name, annotation in kinds.items():
        rules, key = option_rules(options_class, name), options_class.key(name)
        default = options_class.__dataclass_fields__[name].default
        kind, is_list = _element_type(annotation)
        if rules.group not in groups:
            groups[rules.group] = parser.add_argument_group(rules.group)

        text = rules.help + (f" One of: {', '.join(map(str, rules.choices))}." if rules.choices else "")
        if default is dataclasses.MISSING:
            text += " Required."
        elif default is not None and default is not False:
            text += f" Default: {default}."
        names = [f"--{spelling}" for spelling in (key, *rules.aliases)]
        shape: dict[str, Any] = {"metavar": {bool: "true|false", int: "N", float: "X", Path: "PATH"}.get(kind, "TEXT")}
        if rules.positional:
            count = "+" if is_list else None if default is dataclasses.MISSING else "?"
            names, shape = [key], {"metavar": key.upper(), "nargs": count}
        elif is_list:
            shape |= {"action": "append"} if rules.repeatable else {"nargs": "+"}
        elif kind is bool:  # beside positional arguments, a switch must not take the next word for its value
            shape = {"action": "store_true"} if positionals else shape | {"nargs": "?", "const": True}
        groups[rules.group].add_argument(*names, help=text.replace("%", "%%"), **shape)
        if default is True:
            parser.add_argument(f"--no_{key}", dest=key, action="store_false", help=argparse.SUPPRESS)
    for flag in {*options_class.IGNORED_FLAGS, *options_class.REFUSED_FLAGS} - {*map(options_class.key, kinds)}:
        parser.add_argument(f"--{flag}", nargs="*", help=argparse.SUPPRESS)
    return parser


def _element_type(annotation: Any) -> tuple[type, bool]:
    """Reduce `list[str] | None` to (str, True) and `int | None` to (int, False)."""
    if isinstance(annotation, types.UnionType):
        annotation = typing.get_args(annotation)[0]
    is_list = typing.get_origin(annotation) is list
    return typing.get_args(annotation)[0] if is_list else annotation, is_list


def _convert_setting(raw: Any, annotation: Any, source: str) -> Any:
    kind, is_list = _element_type(annotation)
    if raw is None and type(None) in typing.get_args(annotation):
        return None
    if is_list:
        return [_convert_setting(item, kind, source) for item in (raw if isinstance(raw, list) else [raw])]
    try:
        if raw is None or isinstance(raw, list | dict):
            raise ValueError(raw)
        if kind is int and isinstance(raw, float) and raw.is_integer():
            return int(raw)
        return TRUTH_WORDS[str(raw).lower()] if kind is bool else kind(str(raw))
    except (KeyError, ValueError):
        raise InputError(f"{source} takes {KIND_NAMES[kind]}, not {reprlib.repr(raw)}.") from None


def _note_ignored(source: str, raw: Any, ignored: str | Ignored) -> None:
    if isinstance(ignored, str):
        say(f"{source} is ignored: {ignored}.")
    elif raw not in (ignored.default, [str(ignored.default)]):
        say(f"{source} has no effect: {ignored.reason}.")


def _is_switched_off(raw: Any) -> bool:
    """A refused flag does no harm when it asks for nothing, as in `"fsdp": ""` or `--adafactor false`."""
    value = raw[0] if isinstance(raw, list) and len(raw) == 1 else raw
    if isinstance(value, list | dict):
        return False
    return value is None or str(value).lower() in ("", "false", "no", "none", "0", "0.0")


def _refuse_unknown_arguments(unknown: list[str], known: Collection[str]) -> NoReturn:
    # Only the flag is echoed: the word after a mistyped one may be a token.
    if unknown[0].startswith("-"):
        flags = [word.partition("=")[0] for word in (unknown[0], *(word for word in unknown if word.startswith("--")))]
        raise InputError(f"There is {unknown_flags_message(flags, known, '--')}")
    raise InputError(f"{unknown[0]!r} belongs to no flag. Put straight quotes around a value that has spaces.")


def _read_config_file(path: Path, encoding: str | None) -> dict[str, Any]:
    try:
        text = _config_text(path, encoding)
        settings = tomllib.loads(text) if path.suffix.lower() == ".toml" else json.loads(text)
    except InputError as error:
        raise InputError(f"--config: {error}") from error
    except RecursionError:
        raise InputError(f"--config: {path} is nested too deeply. It must map option names to values.") from None
    except ValueError as error:
        raise InputError(f"--config: {path} is not valid TOML or JSON, as its ending promises: {error}.") from error
    if not isinstance(settings, dict):
        raise InputError(f'--config: {path} must map option names to values, as in {{"seed": 1}}.')
    return {key.removeprefix("--"): value for key, value in settings.items()}


def _config_text(path: Path, encoding: str | None) -> str:
    """A file that is not Unicode may name its own encoding."""
    try:
        return "".join(read_lines(path, encoding))
    except EncodingError:
        own = path.is_file() and re.search(rb"""text_encoding"?\s*[=:]\s*["']?(?!null)([\w-]+)""", path.read_bytes())
        if encoding or not own:
            raise
        return "".join(read_lines(path, own[1].decode()))


def _hide_from_argv(secret: str) -> None:
    """Trackers record the process's command line."""
    for arguments in (sys.argv, sys.orig_argv):
        for place, argument in enumerate(arguments):
            if argument == secret or argument.endswith(f"={secret}"):
                arguments[place] = argument.removesuffix(secret) + "***"


def run_script(
    main: Callable[[ScriptOptions], None], options_class: type[ScriptOptions], description: str | None = None
) -> None:
    """Call `main` with the command line's options, and turn expected failures into a message and an exit code."""
    escape_unprintable()
    faulthandler.enable()  # a crash in native code would otherwise leave no trace of where it happened
    try:
        options = parse_options(options_class, description=description)
        if (seed := getattr(options, "seed", None)) is not None:
            from accelerate.utils import set_seed  # slow, and only needed here

            set_seed(~seed % 2**32)  # for what a script creates before its run, which seeds with other numbers
        main(options)
    except Stopped as stop:
        _exit_with(stop.exit_code, f"Stopped by {stop.signal_name}.")
    except RunError as error:
        _exit_with(error.exit_code, f"error: {error}")
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        savers = dict(options_class.MEMORY_SAVERS)
        if "true" in (os.environ.get(f"ACCELERATE_USE_{name}", "").lower() for name in ("DEEPSPEED", "FSDP")):
            savers.pop("use_8bit_adam", None)  # it is refused there
        advice = "".join(f"\n  {options_class.flag(name)} {how}" for name, how in savers.items())
        _exit_with(InputError.exit_code, f"error: out of memory{stage_of(error)}. These would help:{advice}\n{error}")


def _exit_with(code: int, message: str) -> NoReturn:
    # Every rank speaks, since the launcher ends the others as soon as the first has left.
    rank = f"[rank {os.environ['RANK']}] " if int(os.environ.get("WORLD_SIZE", "1")) > 1 else ""
    sys.stderr.write(f"{rank}{message}\n")
    sys.exit(code)
