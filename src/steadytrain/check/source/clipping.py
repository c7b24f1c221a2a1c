"""Clipping over an iterator that was made once, before the loop."""

from __future__ import annotations

import ast
from typing import Iterator

from steadytrain.check.source.script import (
    Edit,
    Node,
    Script,
    Suspicion,
    arguments,
    called,
    calls,
    dotted,
    names,
    stored,
    walk,
)

LAZY = ("filter", "map", "chain")


def spent_iterators(script: Script) -> Iterator[Suspicion]:
    for clip in calls(script.calls, "clip_grad_(norm|value)_?"):
        given = clip.args[:1] or [keyword.value for keyword in clip.keywords if keyword.arg == "parameters"]
        if not given or not (loops := script.loops(clip)):
            continue
        made = _assigned_iterators(script, given[0])
        if spent := [value for value in made if loops[0] not in script.loops(value)]:
            yield Suspicion(
                "clipping_misses_weights",
                clip,
                f"Clipping is given the iterator of line {spent[0].lineno}, which its first use empties.",
                "The gradients have no limit, so one bad batch can undo a long run.",
                f"Put list(...) around the value in line {spent[0].lineno}, once it is settled what is trained.",
                [edit for value in spent for edit in _as_list(script, value)]
                if all(_can_be_list(script, value) for value in spent)
                else [],
            )


def _assigned_iterators(script: Script, node: Node) -> list[Node]:
    """The iterators with a name, which this expression draws from."""
    if isinstance(node, ast.IfExp):
        parts = [node.body, node.orelse]
    elif isinstance(node, (ast.GeneratorExp, ast.ListComp)):
        parts = [node.generators[0].iter]
    else:
        parts = arguments(node) if called(node) in (*LAZY, "list", "tuple") else []
    values = [value for value in script.values(node) if not _is_kept(script, value, node)]
    found = [value for value in values if _is_iterator(script, value)]
    return found + [value for part in parts + values for value in _assigned_iterators(script, part)]


def _is_kept(script: Script, value: Node, use: Node) -> bool:
    """A list that is made before the loop, as the first use of its iterators, stays full."""
    if not (called(value) in ("list", "tuple") or isinstance(value, ast.ListComp)):
        return False
    if set(script.loops(value)) & set(script.loops(use)):
        return False
    return all(_first_use(script, inner) in walk(value) for inner in _assigned_iterators(script, value))


def _is_iterator(script: Script, value: Node) -> bool:
    if isinstance(value, ast.IfExp):
        return _is_iterator(script, value.body) or _is_iterator(script, value.orelse)
    if called(value) == "parameters":  # the script's own method of that name may return a list
        return not any(function.name == "parameters" for function in script.functions)
    return isinstance(value, ast.GeneratorExp) or called(value) in LAZY


def _uses(script: Script, value: Node) -> list[Node]:
    assignment = script.statement(value)
    targets = names(*getattr(assignment, "targets", None) or [assignment.target])
    read = [node for node in script.beside(value) if isinstance(getattr(node, "ctx", None), ast.Load)]
    return [node for node in read if dotted(node) in targets and node.lineno > assignment.end_lineno]


def _first_use(script: Script, value: Node) -> Node:
    return next(iter(_uses(script, value)), value)


def _can_be_list(script: Script, value: Node) -> bool:
    """A list is filled at once, so what is trained must not change before the iterator would have been read."""
    lines = range(value.end_lineno + 1, _first_use(script, value).lineno)
    between = [node for node in script.beside(value) if getattr(node, "lineno", 0) in lines]
    changes = calls(between, r"requires_grad_|\w*(adapter|peft|lora|freeze)\w*")
    is_stepped = any(called(script.parent[use]) == "next" for use in _uses(script, value))
    return not (changes or any(name.endswith(".requires_grad") for name in stored(between)) or is_stepped)


def _as_list(script: Script, value: Node) -> list[Edit]:
    start, end = script.span(value)
    if isinstance(value, ast.GeneratorExp):
        return [Edit(start, start + 1, "["), Edit(end - 1, end, "]")]
    return [Edit(start, start, "list("), Edit(end, end, ")")]
