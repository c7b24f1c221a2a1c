"""Describe what a program can rely on in a public name."""

import dataclasses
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
