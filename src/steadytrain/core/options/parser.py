"""Fill an options class from the command line, a config file and the checkpoint that a run resumes from."""

import argparse
import dataclasses
import itertools
import re
import reprlib
import sys
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from steadytrain.core.console import say
from steadytrain.core.errors import InputError, masked_tokens
from steadytrain.core.options.config_file import CONFIG_FORMATS, read_config_file
from steadytrain.core.options.fields import BaseOptions, Ignored, is_path_name, option_rules, option_types
from steadytrain.core.options.resuming import find_stored_options, inherited_values
from steadytrain.core.options.shared import RunOptions
from steadytrain.core.options.suggestions import unknown_flags_message

ParsedOptions = TypeVar("ParsedOptions", bound=BaseOptions)

TRUTH_WORDS = dict.fromkeys(["true", "t", "yes", "y", "on", "1"], True)
TRUTH_WORDS |= dict.fromkeys(["false", "f", "no", "n", "off", "0"], False)
KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}
FLAG_WORD = re.compile(r"--[A-Za-z][\w-]*|-[a-z][a-z_]*(?==|$)")


def parse_options(
    options_class: type[ParsedOptions],
    arguments: Sequence[str] | None = None,
    description: str | None = None,
    program: str | None = None,
) -> ParsedOptions:
    """Read `arguments` (by default the process's own). Flags win over the config file, and both over a checkpoint."""
    flags = _read_flags(options_class, list(sys.argv[1:] if arguments is None else arguments), description, program)
    config_file = flags.pop("config", None)
    settings = {} if config_file is None else _read_settings(options_class, config_file, flags.get("text_encoding"))
    names, values = _fields_by_key(options_class), dict[str, Any]()
    for key in flags.keys() & names.keys():
        for name in option_rules(options_class, names[key]).replaces:
            settings.pop(options_class.key(name), None)
    for key, raw in (settings | flags).items():
        source = options_class.flag(names.get(key, key)) if key in flags else f"{config_file}: {key}"
        if key in names:
            values[names[key]] = field_value(options_class, names[key], raw, source)
            if is_path_name(names[key]) or isinstance(values[names[key]], Path):
                _refuse_empty_path(raw, source)
        elif key in options_class.IGNORED_FLAGS:
            _note_ignored(source, raw, options_class.IGNORED_FLAGS[key])
        elif not _is_switched_off(raw):
            raise InputError(f"{source} is not supported: {options_class.REFUSED_FLAGS[key]}.")

    inherited = _from_checkpoint(options_class, values) if issubclass(options_class, RunOptions) else {}
    values |= inherited
    for item in dataclasses.fields(options_class):
        if item.init and item.default is dataclasses.MISSING and item.name not in values:
            raise InputError(f"{options_class.flag(item.name)} is required. See --help.")
        if values.get(item.name) and option_rules(options_class, item.name).secret:
            _hide_from_argv(values[item.name])
    options = options_class(**values)
    options.inherited = frozenset(inherited)
    return options


def _fields_by_key(options_class: type[BaseOptions]) -> dict[str, str]:
    return {options_class.key(name): name for name in option_types(options_class)}


def _read_flags(
    options_class: type[BaseOptions], arguments: list[str], description: str | None, program: str | None
) -> dict[str, Any]:
    """Only flags are named in errors, as any other word may be a token."""
    parser, known = _build_parser(options_class, description, program), _fields_by_key(options_class)
    if _positionals(options_class):
        for word, following in itertools.pairwise(arguments):
            if word[:-1] in _secret_flags(options_class) and not following.startswith("-"):
                raise InputError(f"Put no space after {word}.")  # or the secret would be taken for a path
        namespace, unknown = parser.parse_known_intermixed_args(arguments)
    else:
        if arguments and not arguments[0].startswith("-") and Path(arguments[0]).suffix.lower() in CONFIG_FORMATS:
            arguments.insert(0, "--config")
        namespace, unknown = parser.parse_known_args(arguments)
    if not unknown:
        return vars(namespace)
    if FLAG_WORD.match(unknown[0]):
        flags = [flag for word in unknown if (flag := _flag_in(word, options_class))]
        raise InputError(f"There is {unknown_flags_message(flags, known, options_class.FOREIGN_FLAGS, '--')}")
    # Of equal words, the last is the likeliest to be the stray one.
    before = arguments[: max(place for place, word in enumerate(arguments) if word == unknown[0])]
    flag = next(filter(None, (_flag_in(word, options_class) for word in reversed(before))), "")
    raise InputError(
        f"{f'A word after {flag}' if flag else f'Word {len(before) + 1}'} belongs to no flag. Put straight quotes "
        f"around a value that has spaces, and no space after =.{_foreign_note(options_class, flag[2:])}"
    )


def _secret_flags(options_class: type[BaseOptions]) -> list[str]:
    return [f"--{name}" for name in option_types(options_class) if option_rules(options_class, name).secret]


def _flag_in(word: str, options_class: type[BaseOptions]) -> str | None:
    """Return a word's flag without its value, which may follow a secret's flag without a sign between."""
    if not (match := FLAG_WORD.match(word)):
        return None
    glued = (flag for flag in _secret_flags(options_class) if re.match(f"{flag}[A-Za-z0-9]+_?[A-Z0-9]", match[0]))
    return next((f"{flag}***" for flag in glued), match[0])


def _foreign_note(options_class: type[BaseOptions], key: str) -> str:
    """Say how a flag here differs from another trainer's of the same name."""
    ours, note = options_class.FOREIGN_FLAGS.get(key, ("", ""))
    return f" {note}" if note and ours == key else ""


def _read_settings(options_class: type[BaseOptions], path: str, encoding: str | None) -> dict[str, Any]:
    _refuse_empty_path(path, "--config")
    known, others = _fields_by_key(options_class), {*options_class.IGNORED_FLAGS, *options_class.REFUSED_FLAGS}
    pairs = read_config_file(Path(path), encoding, whole=others)
    if unknown := [re.split(r"[=\s]", key)[0] for key, _ in pairs if key not in known and key not in others]:
        raise InputError(f"{path}: there is {unknown_flags_message(unknown, known, options_class.FOREIGN_FLAGS)}")
    settings = dict(pairs)
    if twice := next((key for key, value in pairs if value is not settings[key] and value != settings[key]), None):
        raise InputError(f"{path}: its sections give {twice} different values, and a run has only one.")
    return settings


def _from_checkpoint(options_class: type[RunOptions], given: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {item.name: item.default for item in dataclasses.fields(options_class)}
    values = {name: value for name, value in defaults.items() if value is not dataclasses.MISSING} | dict(given)
    wanted = options_class.checkpoint_wanted(values)
    if not (wanted and "output_dir" in values and (found := find_stored_options(values["output_dir"], wanted))):
        return {}
    place, stored = found
    inherited = inherited_values(options_class, given, stored)
    unusual = {name: value for name, value in inherited.items() if value != defaults[name]}
    for name, value in unusual.items():
        inherited[name] = field_value(options_class, name, value, f"{place}: {options_class.flag(name)}")
    if unusual:
        listed = ", ".join(f"{options_class.flag(name)} {value!r}" for name, value in unusual.items())
        say(f"The run goes on with what {place} was trained with: {listed}.")
    return inherited


class _FlagParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        without_values = re.sub(r"=.*(?= could match)|(?<=explicit argument) .*", "", message, flags=re.DOTALL)
        raise InputError(f"{without_values}. See --help.")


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
    parser.add_argument("--config", metavar="FILE", help="A TOML, YAML or JSON file of options. Flags win over it.")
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


def field_value(options_class: type[BaseOptions], name: str, raw: Any, source: str) -> Any:
    annotation, rules = option_types(options_class)[name], option_rules(options_class, name)
    kind, is_list = _element_type(annotation)
    # The word unsets an option that a checkpoint or a config file has set, unless it might be meant as text.
    says_none = str(raw).lower() == "none" and (kind is not str or bool(rules.choices) or is_path_name(name))
    if type(None) in typing.get_args(annotation) and (raw is None or (says_none and raw not in rules.choices)):
        return None
    try:
        if is_list:
            return [_converted(item, kind) for item in (raw if isinstance(raw, list) else [raw])]
        return _converted(raw, kind)
    except (KeyError, ValueError):
        shown = "" if rules.secret else f", not {reprlib.repr(masked_tokens(raw) if isinstance(raw, str) else raw)}"
        note = _foreign_note(options_class, options_class.key(name))
        raise InputError(f"{source} takes {KIND_NAMES[kind]}{shown}.{note}") from None


def _converted(raw: Any, kind: type) -> Any:
    if raw is None or isinstance(raw, list | dict) or "\0" in str(raw):
        raise ValueError(raw)
    if kind is int and isinstance(raw, float) and raw.is_integer():
        return int(raw)
    return TRUTH_WORDS[str(raw).lower()] if kind is bool else kind(str(raw))


def _refuse_empty_path(raw: Any, source: str) -> None:
    if not str(raw).strip():
        raise InputError(f"{source} is empty, perhaps because a variable is not set. Give a value, or leave it out.")


def _note_ignored(source: str, raw: Any, ignored: str | Ignored) -> None:
    if isinstance(ignored, str):
        say(f"{source} is ignored: {ignored}.")
    elif raw not in (ignored.default, [str(ignored.default)], str(ignored.default).lower()):
        say(f"{source} has no effect: {ignored.reason}.")


def _is_switched_off(raw: Any) -> bool:
    """A refused flag does no harm when it asks for nothing, as in `"fsdp": ""` or `--adafactor false`."""
    value = raw[0] if isinstance(raw, list) and len(raw) == 1 else raw
    if isinstance(value, list | dict):
        return False
    return value is None or str(value).lower() in ("", "false", "no", "none", "0", "0.0")


def _hide_from_argv(secret: str) -> None:
    """Trackers record the process's command line."""
    for arguments in (sys.argv, sys.orig_argv):
        for place, argument in enumerate(arguments):
            if argument == secret or argument.endswith(f"={secret}"):
                arguments[place] = argument.removesuffix(secret) + "***"
