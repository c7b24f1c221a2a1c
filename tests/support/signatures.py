"""Describe what a program can rely on in a public name."""

import functools
import inspect


def parameters(function):
    """Spell each parameter by its name, with `*` before one that takes a keyword only and `=` after an optional one."""
    return [
        "*" * (item.kind is item.KEYWORD_ONLY) + name + "=" * (item.default is not item.empty)
        for name, item in inspect.signature(function).parameters.items()
        if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)
    ]


def require_compatible(module, recorded):
    """Every call that the recorded signatures allow must still be allowed."""
    for name, released in recorded.items():
        *path, last = name.split(".")
        owner = functools.reduce(getattr, path, module)
        assert hasattr(owner, last) or last in getattr(owner, "__dataclass_fields__", ()), name
        if released is None:
            continue
        now = parameters(getattr(owner, last))
        in_order = [[word.rstrip("=") for word in words if not word.startswith("*")] for words in (released, now)]
        assert in_order[1][: len(in_order[0])] == in_order[0], name
        assert {word.strip("*=") for word in released} <= {word.strip("*=") for word in now}, name
        required = [{word.lstrip("*") for word in words if not word.endswith("=")} for words in (released, now)]
        assert required[1] <= required[0], name
