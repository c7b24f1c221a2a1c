"""Samples and files that were singled out, by reason, for the reports on a run's data."""

from collections import Counter
from collections.abc import Iterable, Mapping

NAMES_KEPT_PER_REASON = 20


class Tally:
    """How many there are for each reason, and the names of the first few."""

    def __init__(self, names_by_reason: Mapping[str, Iterable[str]] | None = None) -> None:
        self.counts: Counter[str] = Counter()
        self.names: dict[str, list[str]] = {}
        for reason, names in (names_by_reason or {}).items():
            for name in names:
                self.add(reason, name)

    def __len__(self) -> int:
        return self.counts.total()

    def add(self, reason: str, name: str, detail: str = "") -> None:
        self.counts[reason] += 1
        if len(kept := self.names.setdefault(reason, [])) < NAMES_KEPT_PER_REASON:
            kept.append(f"{name} ({detail})" if detail else name)

    def absorb(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        for reason, names in other.names.items():
            self.names[reason] = (self.names.get(reason, []) + names)[:NAMES_KEPT_PER_REASON]

    def lines(self, opening: str = "", shown: int = NAMES_KEPT_PER_REASON) -> str:
        """Write `reason (12): a, b and 10 more` for each reason, on a new and indented line."""
        text = ""
        for reason, count in self.counts.items():
            names = self.names[reason][:shown]
            rest = f" and {count - len(names):,} more" if count > len(names) else ""
            text += f"\n  {opening}{reason} ({count:,}): {', '.join(names)}{rest}"
        return text
