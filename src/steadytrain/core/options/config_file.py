"""Read the file of `--config`: JSON, TOML or YAML, with or without sections."""

import json
import re
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import yaml

from steadytrain.core.errors import InputError
from steadytrain.core.text import EncodingError, read_lines

CONFIG_FORMATS = {".json": "JSON", ".toml": "TOML", ".yaml": "YAML", ".yml": "YAML"}


class _TextLoader(yaml.SafeLoader):
    """Leaves values as text for their flags to convert. YAML's own guesses make `no` false and `010` eight."""


for _kind in ("bool", "int", "float", "timestamp"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def read_config_file(path: Path, encoding: str | None, whole: Collection[str]) -> list[tuple[str, Any]]:
    """List the keys and values of all sections. Under a key in `whole`, a table is a value and no section."""
    form = CONFIG_FORMATS.get(path.suffix.lower(), "JSON")
    try:
        text = _config_text(path, encoding)
        if form == "YAML":
            settings = yaml.load(text, _TextLoader)
        else:
            settings = tomllib.loads(text) if form == "TOML" else json.loads(text)
        if not isinstance(settings, dict):
            raise InputError(f"{path} must map option names to values.")
        return list(_flattened(settings, whole))
    except InputError as error:
        raise InputError(f"--config: {error}") from error
    except RecursionError:
        raise InputError(f"--config: {path} is nested too deeply. It must map option names to values.") from None
    except (ValueError, yaml.YAMLError) as error:
        # YAML's own message quotes the line, which may hold a token.
        mark = error.problem_mark if isinstance(error, yaml.MarkedYAMLError) else None
        cause = f"see line {mark.line + 1}, column {mark.column + 1}" if mark else str(error)
        other = "" if path.suffix.lower() in CONFIG_FORMATS else " For another format, end its name in .toml or .yaml."
        raise InputError(f"--config: {path} is not valid {form}: {cause}.{other}") from None


def _flattened(table: dict[Any, Any], whole: Collection[str]) -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        key, items = str(name).removeprefix("--"), value if isinstance(value, list) and value else [value]
        if key not in whole and all(isinstance(item, dict) for item in items):
            for section in items:
                yield from _flattened(section, whole)
        else:
            yield key, value


def _config_text(path: Path, encoding: str | None) -> str:
    """A file that is not Unicode may name its own encoding."""
    try:
        return "".join(read_lines(path, encoding))
    except EncodingError:
        own = path.is_file() and re.search(rb"""text_encoding"?\s*[=:]\s*["']?(?!null)([\w-]+)""", path.read_bytes())
        if encoding or not own:
            raise
        return "".join(read_lines(path, own[1].decode()))
