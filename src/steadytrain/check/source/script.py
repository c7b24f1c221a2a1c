"""A Python file as the rules see it: its syntax tree, where names get their values, and edits to its text."""

from __future__ import annotations

import ast
import io
import itertools
import re
import tokenize
import warnings
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LOOPS = (ast.For, ast.While)
WORDS = {ast.Name: "id", ast.Attribute: "attr", ast.keyword: "arg", ast.Constant: "value"}
Node = Any  # the rules match on a node's shape, which a type checker cannot follow


class Edit(NamedTuple):
    start: int
    end: int
    text: str


class Suspicion(NamedTuple):
    kind: str
    node: Node
    summary: str
    cost: str
    fix: str
    edits: Sequence[Edit] = ()  # none unless the pattern is recognised for certain


def dotted(node: Node) -> str:
    """`a.b.c` as a string, and an empty one for any other expression."""
    if isinstance(node, ast.Attribute):
        return dotted(node.value) and f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def called(node: Node) -> str:
    """The last name of what a call calls."""
    return getattr(node.func, "attr", None) or dotted(node.func) if isinstance(node, ast.Call) else ""


def receiver(call: Node) -> str:
    return dotted(getattr(call.func, "value", None))


def arguments(call: Node) -> list[Node]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def calls(nodes: Iterable[Node], pattern: str) -> list[Node]:
    return [node for node in nodes if isinstance(node, ast.Call) and re.fullmatch(pattern, called(node))]


def walk(*roots: Node) -> list[Node]:
    """These nodes of a Script and all inside them, each before its children."""
    return [node for root in roots for node in root.subtree]


def names(*roots: Node) -> set[str]:
    return {dotted(node) for node in walk(*roots)} - {""}


def mentions(pattern: str, nodes: Iterable[Node]) -> bool:
    """Whether a name, attribute, keyword or string among the nodes contains the pattern. Comments do not count."""
    words = {getattr(node, WORDS[type(node)]) for node in nodes if type(node) in WORDS}
    return any(isinstance(word, str) and re.search(pattern, word) for word in words)


def stored(nodes: Iterable[Node]) -> set[str]:
    """The names and attributes that are assigned to."""
    return {dotted(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)}


def unwrapped(node: Node) -> str:
    """The model's name in `model` or `unwrap_model(model)`."""
    return dotted(node.args[0] if "unwrap" in called(node) and node.args else node)


class Script:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        self.source = data.decode(self.encoding)
        self.lines = io.StringIO(self.source, newline="").readlines()
        self._starts = [0, *itertools.accumulate(map(len, self.lines))]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the script's escape sequences
            self.tree = ast.parse(self.source)
        self.parent: dict[Node, Node] = {}
        self._scopes: dict[Node, Node] = {self.tree: self.tree}
        self._members: dict[Node, list[Node]] = {}
        self._assignments: dict[tuple[Node, str], list[Node]] = {}
        self.nodes: list[Node] = []
        self._index(self.tree, self.tree)
        self.calls = [node for node in self.nodes if isinstance(node, ast.Call)]
        self.functions = [node for node in self.nodes if isinstance(node, FUNCTIONS)]

    def _index(self, parent: Node, scope: Node) -> None:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.expr_context):
                continue
            self.parent[node], self._scopes[node] = parent, scope
            place = len(self.nodes)
            self.nodes.append(node)
            self._members.setdefault(scope, []).append(node)
            if isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Store):
                binding = next(item for item in self.ancestors(node) if not isinstance(item, (ast.Tuple, ast.List)))
                if isinstance(binding, (ast.Assign, ast.AnnAssign, ast.AugAssign)) and binding.value:
                    self._assignments.setdefault((scope, dotted(node)), []).append(binding)
            self._index(node, node if isinstance(node, FUNCTIONS) else scope)
            vars(node)["subtree"] = self.nodes[place:]  # several times as fast as ast.walk

    # Structure

    def ancestors(self, node: Node) -> Iterator[Node]:
        """From the parent outwards, as far as the node's function."""
        while node in self.parent:
            node = self.parent[node]
            yield node
            if isinstance(node, FUNCTIONS):
                return

    def beside(self, node: Node) -> list[Node]:
        """All nodes of the same function, without those of the functions inside it."""
        return self._members[self._scopes[node]]

    def statement(self, node: Node) -> Node:
        return next(item for item in (node, *self.ancestors(node)) if isinstance(item, ast.stmt))

    def block(self, statement: Node) -> list[Node]:
        fields = ast.iter_fields(self.parent[statement])
        return next(value for _, value in fields if isinstance(value, list) and statement in value)

    def loops(self, node: Node) -> list[Node]:
        return [item for item in self.ancestors(node) if isinstance(item, LOOPS)]

    def conditions(self, node: Node) -> list[tuple[Node, bool]]:
        """Each `if` around the node, and what its test must be for the node to run."""
        path = [node, *self.ancestors(node)]
        ifs = [(path[at - 1], item) for at, item in enumerate(path) if at and isinstance(item, ast.If)]
        return [(item, child in item.body) for child, item in ifs if child is not item.test]

    def function(self, name: Node) -> Node:
        """The function of this file that a name refers to, or None."""
        found = [node for node in self.functions if node.name == getattr(name, "id", None)]
        return found[0] if len(found) == 1 else None

    # Values

    def assignments(self, name: str, use: Node) -> list[Node]:
        """The assignments that may have given the name its value at this place, the latest first."""
        scope, around = self._scopes[use], set(self.ancestors(use))
        if (scope, name) not in self._assignments:
            is_given = scope is self.tree or name in {item.arg for item in walk(scope.args) if hasattr(item, "arg")}
            return [] if is_given else self.assignments(name, scope)
        found = []
        for assignment in reversed(self._assignments[scope, name]):
            if assignment.end_lineno < use.lineno:
                found.append(assignment)
                if not isinstance(assignment, ast.AugAssign) and not around.isdisjoint(self.block(assignment)):
                    break
        return found

    def values(self, use: Node) -> list[Node]:
        return [assignment.value for assignment in self.assignments(dotted(use), use)] if dotted(use) else []

    def origins(self, *roots: Node) -> list[Node]:
        """The nodes of these expressions, and of all that their names were assigned, extended by or loop over."""
        found: dict[Node, None] = {}
        growing, waiting = calls(self.calls, "append|extend"), list(roots)
        while waiting:
            for node in walk(waiting.pop()):
                if node not in found and (name := dotted(node)):
                    waiting += self.values(node)
                    near = (call for call in growing if self._scopes[call] is self._scopes[node])
                    waiting += [call for call in near if call.lineno < node.lineno and receiver(call) == name]
                    loops = [loop for loop in self.loops(node) if isinstance(loop, ast.For)]
                    waiting += [loop.iter for loop in loops if name in names(loop.target)]
                found[node] = None
        return list(found)

    def accelerator(self, use: Node) -> str:
        """The name that the Accelerator has at this place, or an empty string."""
        known = (dotted(getattr(self.parent[call], "targets", [None])[0]) for call in calls(self.calls, "Accelerator"))
        return next((name for name in known if self.assignments(name, use)), "")

    def unused(self, name: str) -> str:
        """A name for new code, which overwrites none of the script's."""
        fields = ("id", "arg", "name", "asname")
        is_taken = any(vars(node).get(field) == name for node in self.nodes for field in fields)
        return self.unused(f"{name}_") if is_taken else name

    # Text

    def span(self, node: Node) -> tuple[int, int]:
        def offset(line: int, column: int) -> int:  # ast counts UTF-8 bytes
            return self._starts[line - 1] + len(self.lines[line - 1].encode()[:column].decode())

        return offset(node.lineno, node.col_offset), offset(node.end_lineno, node.end_col_offset)

    def text(self, node: Node) -> str:
        return self.source[slice(*self.span(node))]

    def replace(self, node: Node, text: str) -> Edit:
        return Edit(*self.span(node), text)

    def replace_lines(self, first: int, last: int, text: str) -> Edit:
        return Edit(self._starts[first - 1], self._starts[last], text)

    def indent(self, statement: Node) -> str:
        return self.lines[statement.lineno - 1][: statement.col_offset]

    def stands_alone(self, statement: Node) -> bool:
        """Whether the statement has whole lines to itself, so that lines can be put around it."""
        rest = self.source[self.span(statement)[1] : self._starts[statement.end_lineno]]
        return not self.indent(statement).strip() and bool(re.fullmatch(r"[ \t]*(#.*)?[\r\n]+", rest))

    def like(self, statement: Node, code: str) -> str:
        """New lines with the statement's indentation and line ending. Each tab in `code` is one more level."""
        blocks = (node.body[0] for node in self.tree.body if isinstance(node, (*FUNCTIONS, *LOOPS, ast.If)))
        level = next((self.indent(first) for first in blocks if self.indent(first).isspace()), "    ")
        line = self.lines[statement.lineno - 1]
        ending = line[len(line.rstrip("\r\n")) :]
        return "".join((row and self.indent(statement)) + row.replace("\t", level) + ending for row in code.split("\n"))

    def insert_after(self, statement: Node, code: str) -> Edit:
        return self.replace_lines(statement.end_lineno + 1, statement.end_lineno, self.like(statement, code))

    def edited(self, edits: Iterable[Edit]) -> Script:
        source = self.source
        for start, end, text in sorted(set(edits), reverse=True):
            source = source[:start] + text + source[end:]
        return Script(source.encode(self.encoding))
