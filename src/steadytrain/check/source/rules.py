"""Apply every rule to a script."""

from __future__ import annotations

from steadytrain.check.source.clipping import spent_iterators
from steadytrain.check.source.hooks import hooks_by_class, second_adapters
from steadytrain.check.source.precision import casts_in_validation, missing_upcasts
from steadytrain.check.source.pruning import early_pruning
from steadytrain.check.source.resume import restarted_epochs
from steadytrain.check.source.script import Script, Suspicion

RULES = (
    missing_upcasts,
    casts_in_validation,
    spent_iterators,
    hooks_by_class,
    second_adapters,
    restarted_epochs,
    early_pruning,
)
IGNORE = "steadytrain: ignore"


def suspicions(script: Script) -> list[Suspicion]:
    found = {(item.node.lineno, item.kind): item for rule in RULES for item in rule(script)}
    return [item for (line, _), item in sorted(found.items()) if IGNORE not in script.lines[line - 1]]


def mended(script: Script) -> Script:
    """One fix at a time, each on a fresh reading, so that no two can overlap."""
    if script.source.encode(script.encoding) != script.data:
        raise ValueError(f"its bytes would not stay the same in {script.encoding}")
    found = suspicions(script)
    while fix := next((item for item in found if item.edits), None):
        script, before = script.edited(fix.edits), len(found)
        if len(found := suspicions(script)) >= before:
            raise ValueError(f"the fix for line {fix.node.lineno} would not remove the fault")
    return script
