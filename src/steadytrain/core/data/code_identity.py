"""A key for a piece of code and the settings that it reads, so that no edited copy meets another's cache entries."""

import dis
import enum
import functools
import inspect
import os
import re
import sys
from collections.abc import Collection, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from steadytrain.core.data.cache import cache_key

# Known by name and version. All other code is read, be it ours, the script's or another package's.
LIBRARIES_NOT_READ = (
    *("PIL", "accelerate", "bitsandbytes", "diffusers", "huggingface_hub", "numpy", "peft", "safetensors"),
    *("tokenizers", "torch", "tqdm", "transformers", "xxhash"),
)


def code_identity(
    *roots: object, calling: Collection[str] = (), ignoring: Collection[str] = (), stateless: tuple[type, ...] = ()
) -> str:
    """Hash functions or objects, with the functions, globals, closures and attributes that their code names.

    `calling` names the methods that are used, and `ignoring` what cannot change the result. Of `stateless` kinds
    of object only the code counts. Comments, line numbers and file names do not, so an unedited copy has the same key.
    """
    names = {"__call__", "forward", *calling}
    while True:  # a name that is met late may belong to an object that was met early
        walk = _CodeWalk(sorted(names - set(ignoring)), stateless)
        description = [walk.describe(root) for root in roots]
        if walk.names_met <= names:
            variables = [(name, os.environ[name]) for name in walk.names if name in os.environ]
            return cache_key(description, variables if names & {"environ", "getenv"} else ())
        names |= walk.names_met


class _CodeWalk:
    def __init__(self, names: list[str], stateless: tuple[type, ...]) -> None:
        self.names, self.names_met = names, set[str]()
        self._stateless = stateless
        self._visited: dict[int, tuple[int, object]] = {}  # holding each object keeps its id from being used again

    def describe(self, value: Any) -> object:
        if value is None or isinstance(value, str | bytes | int | float | enum.Enum):
            return value
        if isinstance(value, CodeType):
            words = [text for text in value.co_consts if isinstance(text, str) and text.isidentifier()]  # for getattr
            self.names_met.update(value.co_names, words)
            return value.co_code, value.co_names, self.describe(value.co_consts)
        if type(value) is tuple:  # whether equal ones are one object is up to the compiler
            return [self.describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(ascii(self.describe(item)) for item in value)
        if id(value) in self._visited:
            return "again", self._visited[id(value)][0]
        self._visited[id(value)] = len(self._visited), value
        return self._describe_anew(value)

    def _describe_anew(self, value: Any) -> object:
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, ModuleType):
            return _library(value.__name__) or self._attributes(vars(value))
        if isinstance(value, type):
            parts = (_library(kind.__module__, kind.__name__) or self._attributes(vars(kind)) for kind in value.__mro__)
            return list(filter(None, parts))
        if isinstance(value, MethodType):
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, value.keywords))
        if isinstance(value, property | functools.cached_property):
            return self.describe(value.fget if isinstance(value, property) else value.func)
        if isinstance(value, staticmethod | classmethod | type(functools.cache(len))):
            return self.describe(inspect.unwrap(value))  # type: ignore[arg-type]
        return self.describe(type(value)), None if isinstance(value, self._stateless) else self._state(value)

    def _function(self, function: FunctionType) -> object:
        cells = []
        for cell in function.__closure__ or ():
            try:
                cells.append(cell.cell_contents)
            except ValueError:  # not assigned yet
                cells.append(None)
        # A decorator copies `__module__`, but its globals tell where it is from.
        if name := _library(function.__globals__.get("__name__", ""), function.__code__.co_name):
            return name, self.describe(vars(function).get("__wrapped__"))
        code = self.describe(function.__code__)
        used = {
            name: function.__globals__[name] for name in _global_names(function.__code__) & function.__globals__.keys()
        }
        return code, self.describe((function.__defaults__, function.__kwdefaults__, *cells)), self._attributes(used)

    def _state(self, value: Any) -> object:
        if isinstance(value, torch.Tensor):
            flat = torch.empty(0) if value.is_meta else value.detach().cpu().contiguous().flatten()
            return value.dtype, value.shape, cache_key(flat.view(torch.uint8).numpy().tobytes())
        if isinstance(value, np.ndarray):
            return value.dtype, value.shape, cache_key(value.tobytes())
        if isinstance(value, torch.nn.Module):
            parts = self.describe((dict(value.named_children()), value.state_dict()))
            return value.extra_repr(), parts, self._attributes(vars(value))
        if isinstance(value, dict):
            return self.describe(tuple(value.items()))
        if isinstance(value, list | tuple):
            return self.describe(tuple(value))
        is_library = _library(type(value).__module__) and value is not os.environ
        spelled = re.sub(r"0x[0-9a-fA-F]+", "", repr(value)) if is_library else ""
        return spelled, self._attributes(getattr(value, "__dict__", {}))

    def _attributes(self, members: Mapping[str, Any]) -> object:
        return [(name, self.describe(members[name])) for name in self.names if name in members]


@functools.cache
def _global_names(code: CodeType) -> set[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return own.union(*(_global_names(item) for item in code.co_consts if isinstance(item, CodeType)))


def _library(module: str, name: str = "") -> str | None:
    package = module.partition(".")[0]
    if package in LIBRARIES_NOT_READ:
        return f"{module}.{name} {getattr(sys.modules.get(package), '__version__', '')}"
    return f"{module}.{name}" if package in sys.stdlib_module_names else None
