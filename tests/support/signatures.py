"""Describe what a program can rely on in a public name."""

import dataclasses
import functools
import inspect


def parameters(function):
    """Spell each parameter by its name, with `*` before one that takes a keyword only and `=` after an optional one."""
    return [
        "*" * (item.kind is item.KEYWORD_ONLY) + name + "=" * (item.default is not item.empty)
        for name, item in inspect.signature(function).parameters.items()
        if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)
    ]


def is_ours(value):
    return getattr(value, "__module__", "").startswith("steadytrain")


def describe(name, value):
    """Map a name, and a class's own public members, to their parameters. What is not called maps to None."""
    if not inspect.isclass(value) or not is_ours(value):
        return {name: parameters(value) if inspect.isfunction(value) else None}
    has_constructor = issubclass(value, tuple) or dataclasses.is_dataclass(value) or is_ours(value.__init__)
    described = {name: parameters(value) if has_constructor else None}
    for member in vars(value):
        if not member.startswith("_"):
            found = getattr(value, member)
            described[f"{name}.{member}"] = parameters(found) if callable(found) and is_ours(found) else None
    return described


def require_compatible(module, recorded):
    """Every call that the recorded signatures allow must still be allowed."""
    for name, released in recorded.items():
        found = functools.reduce(getattr, name.split("."), module)
        if released is None:
            continue
        now = parameters(found)
        in_order = [[word.rstrip("=") for word in words if not word.startswith("*")] for words in (released, now)]
        assert in_order[1][: len(in_order[0])] == in_order[0], name
        assert {word.strip("*=") for word in released} <= {word.strip("*=") for word in now}, name
        required = [{word.lstrip("*") for word in words if not word.endswith("=")} for words in (released, now)]
        assert required[1] <= required[0], name
