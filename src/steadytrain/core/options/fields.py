"""Options as documented dataclasses: each field is one flag."""

import contextlib
import dataclasses
import functools
import inspect
import math
import re
import sys
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from steadytrain.core.console import say
from steadytrain.core.errors import CallOrderError, InputError

_PATH_NAME = re.compile(
    r".*_(dir|path|folder|to_disk)|(train_|eval_)?dataset_name|"
    r"resume_from_checkpoint|(init|base)_lora|single_file_config|hub_model_id"
)


@dataclass(frozen=True)
class OptionRules:
    """What `option` knows about a field beyond its type and default."""

    help: str
    choices: tuple[Any, ...] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    secret: bool = False
    group: str = ""  # begins a heading of `--help`, which holds until the next one or the end of the class
    formerly: Any = ...  # what a run was trained with if its checkpoint lacks this option
    # Whether a resumed run takes the default, and not its checkpoint's value. Beside `group`, it is for the heading.
    per_launch: bool | None = None
    replaces: tuple[str, ...] = ()  # fields that do not come from a config file or a checkpoint if this one is given
    positional: bool = False
    repeatable: bool = False  # a list that takes one value each time that its flag is given
    aliases: tuple[str, ...] = ()

    def demand(self, value: Any) -> str | None:
        """Say what `value` would have to be, or None if it is fine."""
        if self.choices and value not in self.choices:
            return "one of " + ", ".join(map(str, self.choices))
        if isinstance(value, float) and not math.isfinite(value):
            return "a finite number"
        if isinstance(value, int) and abs(value) > sys.maxsize and self.at_least is not None and not self.at_most:
            return f"at most {sys.maxsize}" if value > 0 else f"at least {self.at_least}"
        if self.at_least is not None and value < self.at_least:
            return f"at least {self.at_least}"
        if self.above is not None and value <= self.above:
            return f"above {self.above}"
        if self.at_most is not None and value > self.at_most:
            return f"at most {self.at_most}"
        if self.below is not None and value >= self.below:
            return f"below {self.below}"
        return None


def option(default: Any, help: str, **rules: Any) -> Any:
    """Declare a flag. A default of `dataclasses.MISSING` makes it required; `rules` are those of `OptionRules`."""
    return field(default=default, repr=not rules.get("secret"), metadata={"rules": OptionRules(help, **rules)})


class Ignored(NamedTuple):
    """A flag that does nothing. Its `default`, which stored options carry, needs no notice."""

    reason: str
    default: Any = False


def option_rules(options_class: type, name: str) -> OptionRules:
    return _rules_by_name(options_class)[name]


@functools.cache
def _rules_by_name(options_class: type) -> dict[str, OptionRules]:
    """A field stays under its first heading, and a subclass that only changes its default keeps its rules."""
    found: dict[str, OptionRules] = {}
    launch_headings: set[str] = set()
    for owner in reversed(options_class.__mro__):
        fields = vars(owner).get("__dataclass_fields__", {})
        heading = (owner.__doc__ or "").partition("\n")[0].rstrip(".")
        for name in filter(fields.__contains__, inspect.get_annotations(owner)):
            own = fields[name].metadata.get("rules")
            if own and own.group:
                heading = own.group
                launch_headings |= {heading} if own.per_launch else set()
            first = found.get(name, OptionRules("", group=heading, per_launch=heading in launch_headings))
            rules = own or dataclasses.replace(first, formerly=...)
            per_launch = first.per_launch if rules.per_launch is None else rules.per_launch
            found[name] = dataclasses.replace(rules, group=first.group, per_launch=per_launch)
    return found


def is_path_name(name: str) -> bool:
    """Tell by its name whether an option names a file, a folder or a repository."""
    return bool(_PATH_NAME.fullmatch(name))


def storable(value: Any) -> Any:
    """Return an option's value as JSON can hold it."""
    if isinstance(value, list):
        return list(map(storable, value))
    return str(value) if isinstance(value, Path) else value


def option_types(options_class: type) -> dict[str, Any]:
    """Map each flag's field name to its annotation."""
    return _types_by_name(options_class)


@functools.cache
def _types_by_name(options_class: type) -> dict[str, Any]:
    hints = typing.get_type_hints(options_class)
    return {item.name: hints[item.name] for item in dataclasses.fields(options_class) if item.init}


@dataclass(kw_only=True)
class BaseOptions:
    """General."""

    # Field name to flag name, for a trainer whose users know a shared option under another name.
    FLAG_NAMES: ClassVar[Mapping[str, str]] = {}
    # Flag name to reason, for flags that old command lines carry and that have no field. A class adds to its parents'.
    IGNORED_FLAGS: ClassVar[Mapping[str, str | Ignored]] = {}
    REFUSED_FLAGS: ClassVar[Mapping[str, str]] = {}
    # Another trainer's flag, to the flags here that may do its job and a note.
    FOREIGN_FLAGS: ClassVar[Mapping[str, tuple[str, str]]] = {}

    # The fields that were set by the command line, a config file or a checkpoint, even if to their defaults.
    given: frozenset[str] = field(default=frozenset(), init=False, repr=False, compare=False)
    inherited: frozenset[str] = field(default=frozenset(), init=False, repr=False, compare=False)  # the checkpoint's
    given_values: dict[str, Any] = field(init=False, repr=False, compare=False)  # their values, before any code ran

    def __new__(cls, *_: Any, **arguments: Any) -> Self:
        """Note what is given here already, so that `__post_init__` can tell it from the defaults."""
        options = super().__new__(cls)
        options.given, options.given_values = frozenset(arguments), arguments
        return options

    def __init_subclass__(cls) -> None:
        for table in ("IGNORED_FLAGS", "REFUSED_FLAGS"):
            tables = [vars(owner).get(table, {}) for owner in reversed(cls.__mro__)]
            setattr(cls, table, {flag: reason for rows in tables for flag, reason in rows.items()})

    def __post_init__(self) -> None:
        for name in option_types(type(self)):
            value, rules = getattr(self, name), option_rules(type(self), name)
            for item in value if isinstance(value, list) else [value]:
                if item is not None and (demand := rules.demand(item)):
                    raise InputError(f"{self.flag(name)} must be {demand}, not {item!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if vars(self).get("_is_read_only") and name in self.__dataclass_fields__:
            raise CallOrderError(
                f"The script sets options.{name} inside `with Run(options)`, where options are read-only so that the "
                "run's records stay true. Set it before that line, or in the options' `__post_init__`."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no run, and may be changed."""
        return vars(self) | {"_is_read_only": False}

    @contextlib.contextmanager
    def read_only(self) -> Iterator[None]:
        self._is_read_only = True
        try:
            yield
        finally:
            self._is_read_only = False

    @classmethod
    def flag(cls, name: str) -> str:
        """Spell a field as this trainer's users type it."""
        is_positional = name in cls.__dataclass_fields__ and option_rules(cls, name).positional
        return cls.key(name).upper() if is_positional else f"--{cls.key(name)}"

    @classmethod
    def key(cls, name: str) -> str:
        """Spell a field as config files and checkpoints do."""
        return cls.FLAG_NAMES.get(name, name)

    def resolve(self, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """Decide the unset options that follow the run which this one continues. `earlier` is empty for a new run."""
        return {}

    def changed(self, name: str) -> bool:
        """Tell whether a field differs from its default."""
        return bool(getattr(self, name) != self.__dataclass_fields__[name].default)

    def note_unused(self, reason: str, *names: str) -> None:
        """Say so if any of these options was set although it cannot matter."""
        for name in names:
            if self.changed(name) and getattr(self, name) != option_rules(type(self), name).formerly:
                say(f"{self.flag(name)} has no effect {reason}.")

    def public_values(self) -> dict[str, Any]:
        """Return every option but the secrets, by flag name, as `--config` reads them."""
        names = [name for name in option_types(type(self)) if not option_rules(type(self), name).secret]
        return {self.key(name): storable(getattr(self, name)) for name in names}
