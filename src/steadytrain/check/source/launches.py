"""What a script's conditions and dtypes come to, for each way of asking for mixed precision."""

from __future__ import annotations

import ast
import re
from typing import Any, NamedTuple

from steadytrain.check.source.script import Node, Script, called, calls, dotted, mentions, stored, walk

DTYPES = {"float16": "fp16", "half": "fp16", "bfloat16": "bf16", "float32": "fp32", "float": "fp32"}
HALF = ("fp16", "bf16")
UNKNOWN: Any = object()


class Launch(NamedTuple):
    script: Script
    precision: str  # the Accelerator's
    flag: str | None  # the script's own --mixed_precision

    def __str__(self) -> str:
        return f"--mixed_precision {self.flag}" if self.flag else f"{self.precision} from the launcher"

    def value(self, node: Node) -> Any:
        """A constant, a list, a dict, or a dtype under its short name. Anything else is UNKNOWN."""
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, (ast.List, ast.Tuple, ast.Set)):
            return [self.value(item) for item in node.elts]
        if isinstance(node, ast.Dict):
            return {getattr(key, "value", None): self.value(node.values[at]) for at, key in enumerate(node.keys)}
        if isinstance(node, ast.Subscript):
            index: Node = node.slice
            return self._look_up(node.value, index.value if type(index).__name__ == "Index" else index)  # Python 3.8
        if called(node) == "get" and node.args and isinstance(node.func, ast.Attribute):
            return self._look_up(node.func.value, *node.args[:2])
        if isinstance(node, ast.IfExp):  # where a flag chooses, the second branch is the usual one
            return self.value(node.body if self.holds(node.test) else node.orelse)
        if isinstance(node, (ast.Compare, ast.BoolOp, ast.UnaryOp)):
            return UNKNOWN if (truth := self.holds(node)) is None else truth
        name = dotted(node)
        if name.endswith(".mixed_precision"):
            return self.precision if re.search("(?i)accel", name) else self.flag
        if name == "__name__":
            return "__main__"
        if name.startswith("torch."):
            return DTYPES.get(name[len("torch.") :], UNKNOWN)
        values = [value for value in self.script.values(node) if self.reaches(value) is not False]
        certain = [value for value in values if self.reaches(value)] or values
        return self.value(certain[0]) if certain else UNKNOWN

    def holds(self, test: Node) -> bool | None:
        if isinstance(test, ast.BoolOp):
            truths, deciding = [self.holds(item) for item in test.values], isinstance(test.op, ast.Or)
            return deciding if deciding in truths else None if None in truths else not deciding
        if isinstance(test, ast.UnaryOp):
            truth = self.holds(test.operand) if isinstance(test.op, ast.Not) else None
            return None if truth is None else not truth
        if not isinstance(test, ast.Compare):
            return None if (value := self.value(test)) is UNKNOWN else bool(value)
        left, right, operator = self.value(test.left), self.value(test.comparators[0]), type(test.ops[0])
        if left is UNKNOWN or right is UNKNOWN or len(test.ops) > 1:
            return None
        if operator in (ast.In, ast.NotIn) and isinstance(right, list):
            return (left in right) == (operator is ast.In)
        is_equality = {ast.Eq: True, ast.Is: True, ast.NotEq: False, ast.IsNot: False}.get(operator)
        return None if is_equality is None else (left == right) == is_equality

    def reaches(self, node: Node) -> bool | None:
        """Whether the node runs, or None if that depends on more than the precision."""
        truths = [(self.holds(branch.test), wanted) for branch, wanted in self.script.conditions(node)]
        if any(truth is (not wanted) for truth, wanted in truths):
            return False
        return None if any(truth is None for truth, _ in truths) else True

    def _look_up(self, table: Node, key: Node, default: Node = None) -> Any:
        entries, found = self.value(table), self.value(key)
        if not isinstance(entries, dict) or not isinstance(found, (str, type(None))):
            return UNKNOWN
        return entries[found] if found in entries else self.value(default) if default else UNKNOWN


def launches(script: Script) -> list[Launch]:
    """The launcher's setting differs from the flag only if that may be unset, and the script does not copy it."""
    declared = [call for call in calls(script.calls, "add_argument") if mentions("^--mixed.precision$", call.args)]
    settings = {keyword.arg: keyword.value for call in declared for keyword in call.keywords}
    offered = [name for name in HALF if "choices" not in settings or mentions(name, walk(settings["choices"]))]
    has_default = getattr(settings.get("default"), "value", None) is not None
    is_passed = mentions("^mixed_precision$", walk(*calls(script.calls, "Accelerator")))
    is_copied = any(name.endswith(".mixed_precision") for name in stored(script.nodes))
    by_launcher = [] if is_copied or (has_default and is_passed) else [Launch(script, name, None) for name in HALF]
    return by_launcher + [Launch(script, name, name) for name in offered]
