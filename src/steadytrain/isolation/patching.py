"""Step into other libraries' calls, without importing those libraries before the script does."""

from __future__ import annotations

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def intercept(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Make calls of `owner.name` go to `around(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    replacement: Any = call
    if isinstance(original, type):  # annotations such as `safe_open | None` need it to stay a class
        replacement = type(name, (), {"__new__": lambda _, *args, **kwargs: call(*args, **kwargs)})
    elif isinstance(inspect.getattr_static(owner, name), staticmethod):
        replacement = staticmethod(call)
    setattr(owner, name, replacement)


class ImportHooks:
    """Scripts set variables such as HF_HOME before their imports, and libraries read them on import."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Callable[[ModuleType], object]]] = defaultdict(list)
        sys.meta_path.insert(0, self)

    def after(self, name: str, patch: Callable[[ModuleType], object]) -> None:
        """Call `patch` with the module as soon as it has been imported."""
        if name in sys.modules:
            patch(sys.modules[name])
        else:
            self._waiting[name].append(patch)

    def intercept(self, target: str, around: Callable[..., Any]) -> None:
        """Intercept `module:function` or `module:Class.method`. The user's own module of that name may lack it."""
        module_name, _, path = target.partition(":")
        class_name, _, name = path.rpartition(".")

        def patch(module: ModuleType) -> None:
            owner = getattr(module, class_name, None) if class_name else module
            if owner is not None and hasattr(owner, name):
                intercept(owner, name, around)

        self.after(module_name, patch)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec and spec.loader:
            intercept(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        for patch in self._waiting.pop(module.__name__, ()):
            patch(module)
