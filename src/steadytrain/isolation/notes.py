"""Tell the user what was held back."""

import functools
import os


@functools.lru_cache(maxsize=None)
def note(text: str) -> None:
    """Each text is said once. The script may have pointed `sys.stderr` at a log, which is thrown away."""
    os.write(2, os.fsencode(f"note: {text}\n"))
