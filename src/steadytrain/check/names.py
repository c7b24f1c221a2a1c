"""Put what was seen in the user's terms: their variables' names, and their lines."""

from __future__ import annotations

import argparse
import dataclasses
import inspect
import itertools
import linecache
import site
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from steadytrain.check.report import Place

MOST_SETTINGS = 500  # a larger dict holds data


class Names:
    def __init__(self, script: Path) -> None:
        self._script = str(script)
        libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), Path(__file__).parents[1]]
        libraries.append(Path(torch.__file__).parents[1])
        self._libraries = ("<", *(f"{folder}/" for folder in libraries))
        self._known = WeakIdKeyDictionary()
        self._outermost = WeakIdKeyDictionary()

    def of(self, item: torch.Tensor | torch.nn.Module) -> str:
        return self._known.get(item) or _unnamed(item)

    def listed(self, tensors: Iterable[torch.Tensor]) -> list[str]:
        return [self.of(tensor) for tensor in tensors]

    def saw_model(self, model: torch.nn.Module) -> None:
        self._outermost[model] = None

    def learn(self, wanted: Iterable[torch.Tensor | torch.nn.Module]) -> None:
        """Look for names while the script's variables exist. A part is named after the largest model that has it."""
        if not (missing := [item for item in wanted if item not in self._known]):
            return
        variables = [variable for frame in reversed(list(self._frames())) for variable in _variables(frame)]
        models = [(name, value) for name, value in variables if issubclass(type(value), torch.nn.Module)]
        models.sort(key=lambda entry: -len(list(entry[1].modules())))
        for prefix, model in models + [(type(model).__name__, model) for model in self._outermost]:
            for name, item in (*model.named_modules(prefix=prefix), *model.named_parameters(prefix=prefix)):
                self._known.setdefault(item, name.replace("._orig_mod", ""))
        for name, value in variables:
            if issubclass(type(value), torch.Tensor) and value.is_leaf and value.requires_grad:
                self._known.setdefault(value, name)
        for item in missing:
            self._known.setdefault(item, _unnamed(item))

    def numbers(self) -> list[tuple[str, int]]:
        """Return the whole numbers in the script's variables and settings, and with no name those in its code."""
        found = [("", constant) for frame in self._frames() for constant in frame.f_code.co_consts]
        for name, value in (variable for frame in self._frames() for variable in _variables(frame)):
            found.append((name, value))
            if type(value) is dict:
                found += itertools.islice(value.items(), MOST_SETTINGS)
            elif isinstance(value, (argparse.Namespace, SimpleNamespace)) or dataclasses.is_dataclass(type(value)):
                found += getattr(value, "__dict__", {}).items()
        return [(str(name), value) for name, value in found if type(value) is int]

    def instances(self, kind: type) -> list[Any]:
        return [value for frame in self._frames() for _, value in _variables(frame) if isinstance(value, kind)]

    def here(self) -> Place:
        """Return the innermost line of the user's code that is running."""
        return self.innermost((frame.f_code.co_filename, frame.f_lineno) for frame in self._frames())

    def innermost(self, lines: Iterable[tuple[str, int | None]]) -> Place:
        """Pick the first of these files and line numbers that is the user's."""
        for file, line in lines:
            if line and self._is_users(file):
                return Place(file, line, linecache.getline(file, line).strip())
        return Place()

    def _frames(self) -> Iterator[FrameType]:
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__") != "runpy":
            if self._is_users(frame.f_code.co_filename):
                yield frame
            frame = frame.f_back

    def _is_users(self, file: str) -> bool:
        return file == self._script or not (file.startswith(self._libraries) or "/site-packages/" in file)


def _variables(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """Yield the frame's variables, and the attributes of a trainer object whose method it runs."""
    for name, value in list(frame.f_locals.items()):
        if name != "self":
            yield name, value
        elif not isinstance(value, torch.nn.Module):
            yield from getattr(value, "__dict__", {}).items()


def _unnamed(item: torch.Tensor | torch.nn.Module) -> str:
    return f"a tensor of shape {list(item.shape)}" if isinstance(item, torch.Tensor) else type(item).__name__
