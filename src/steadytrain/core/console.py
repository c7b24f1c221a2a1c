"""What a run tells the person at the terminal."""

import difflib
import io
import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

from tqdm.auto import tqdm

from steadytrain.core.launcher import process_rank

Shown = TypeVar("Shown")


def is_first_rank() -> bool:
    """Read the launcher's environment, which works before the Accelerator exists and in loader workers."""
    return process_rank() == 0


def escape_unprintable() -> None:
    """Print as escapes what the output's encoding lacks. A redirected Windows console has only a legacy code page."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors != "backslashreplace":
        sys.stdout.reconfigure(errors="backslashreplace")  # stderr always does this


def say(message: str) -> None:
    """Print once for the whole job, above any progress bar."""
    if is_first_rank():
        escape_unprintable()
        tqdm.write(message, file=sys.stdout)
        sys.stdout.flush()


def warn(message: str) -> None:
    """Print a warning from whichever rank met the problem."""
    rank = "" if is_first_rank() else f" (rank {process_rank()})"
    tqdm.write(f"warning{rank}: {message}", file=sys.stderr)


def with_progress(items: Iterable[Shown], title: str, total: int | None = None) -> Iterable[Shown]:
    """Show a bar for preparatory work, but only if that work turns out to take a while."""
    return tqdm(items, desc=title, total=total, delay=2, leave=False, disable=not is_first_rank())


def first_few(names: Sequence[str], shown: int = 5) -> str:
    """Join names for a message: 'a, b, c and 12 more'."""
    rest = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {rest:,} more" if rest > 0 else "")


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Return a sentence that offers the closest known word, or nothing."""
    close = difflib.get_close_matches(word.replace("-", "_").lower(), list(known), n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""
