"""Prompts that are given as a text file, one a line."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from steadytrain.core.console import say
from steadytrain.core.errors import InputError
from steadytrain.core.text import read_text_file

_LINE_SETTINGS = re.compile(r"\s+--[a-z]{1,3}\s.*")  # kohya's `a dog --w 768 --n blurry`


def names_prompt_file(prompt: str) -> bool:
    """A sentence may end in such a name too."""
    is_one_name = " " not in prompt or "/" in prompt or "\\" in prompt or os.path.isfile(prompt)  # noqa: PTH113
    return prompt.lower().endswith((".txt", ".json", ".jsonl", ".toml", ".csv", ".yaml")) and is_one_name


def with_files_read(prompts: Iterable[str], flag: str, encoding: str | None) -> list[str]:
    """Put each file's prompts in the place of its name."""
    return [line for item in prompts for line in (_read(item, flag, encoding) if names_prompt_file(item) else [item])]


def _read(name: str, flag: str, encoding: str | None) -> list[str]:
    if not name.lower().endswith(".txt"):
        raise InputError(f"{flag}: {name} is not read. Give prompts, or a .txt file with one a line.")
    try:
        text = read_text_file(Path(os.path.expanduser(name)), encoding)  # noqa: PTH111 - Path raises for an unknown user
    except InputError as error:
        raise InputError(f"{flag}: {error}") from error
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
    if not lines:
        raise InputError(f"{flag}: {name} holds no prompt. Write one a line.")
    if settings := next(filter(None, map(_LINE_SETTINGS.search, lines)), None):
        say(f"{flag}: settings such as {settings[0].strip()!r} in {name} are passed over. Give them as flags.")
    return [_LINE_SETTINGS.sub("", line) for line in lines]
