"""What a check is asked to do and what it found, as JSON and as text."""

from __future__ import annotations

import dataclasses
import json
import textwrap
from dataclasses import dataclass, field
from typing import Any, NamedTuple

KINDS = (
    "half_precision_weights",
    "clipping_misses_weights",
    "weights_not_trained",
    "checkpoint_loses_weights",
    "nonfinite",
    "leftover_gradients",
    "schedule_at_wrong_rate",
    "resume_repeats_samples",
    "graph_break",
)
USUAL_STEPS, MOST_STEPS = 10, 30
TENSORS_SHOWN = 4


class Interruption(NamedTuple):
    """The epoch in which a first run saved its last checkpoint."""

    size: int
    samples: list[int]  # that it had shown


class Request(NamedTuple):
    script: str
    arguments: list[str]
    mixed_precision: str | None = None
    steps: int | None = None  # None is USUAL_STEPS, and up to MOST_STEPS while more steps could settle a question
    compile: bool = False
    interruption: Interruption | None = None  # makes this a second run, which is to resume


class Place(NamedTuple):
    """A line of the user's code."""

    file: str | None = None
    line: int | None = None
    code: str | None = None


@dataclass
class Finding:
    kind: str
    summary: str
    cost: str
    fix: str
    tensors: list[str] = field(default_factory=list)
    module: str | None = None
    file: str | None = None
    line: int | None = None
    code: str | None = None

    def at(self, place: Place) -> Finding:
        self.file, self.line, self.code = place
        return self

    def text(self) -> str:
        rest = len(self.tensors) - TENSORS_SHOWN
        rows = {
            "Line": f"{self.file}:{self.line}\n{self.code}" if self.file else "",
            "Tensors": "\n".join(self.tensors[:TENSORS_SHOWN] + [f"and {rest:,} more"] * (rest > 0)),
            "Cost": self.cost,
            "Fix": self.fix,
        }
        shown = [f"  {title:9}{textwrap.indent(value, ' ' * 11).lstrip()}" for title, value in rows.items() if value]
        return "\n".join([f"{self.kind}: {self.summary}", *shown])


@dataclass
class Unchecked:
    kind: str
    reason: str


@dataclass
class Report:
    script: str
    findings: list[Finding] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)
    not_checked: list[Unchecked] = field(default_factory=list)
    steps: int = 0
    error: str | None = None  # why the script could not be run, or could not go on

    @property
    def exit_code(self) -> int:
        """A finding comes first, because it is often the cause of the script's error."""
        return 1 if self.findings else 2 if self.error else 0

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str) -> Report:
        stored: dict[str, Any] = json.loads(text)
        stored["findings"] = [Finding(**finding) for finding in stored["findings"]]
        stored["not_checked"] = [Unchecked(**unchecked) for unchecked in stored["not_checked"]]
        return cls(**stored)

    def text(self) -> str:
        parts = [finding.text() for finding in self.findings]
        if self.passed:
            parts.append(f"Passed: {', '.join(self.passed)}")
        if self.not_checked and (self.steps or self.findings):
            parts.append("\n".join(["Not checked:", *(f"  {item.kind}: {item.reason}" for item in self.not_checked)]))
        if self.exit_code != 2:
            found = counted(len(self.findings), "finding") if self.findings else "No finding"
            parts.append(f"{found} in {counted(self.steps, 'step')} of {self.script}.")
        return "\n\n".join(parts)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def describe_error(error: BaseException) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 400, placeholder=" ...")
