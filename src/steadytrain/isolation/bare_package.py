"""Run the check and the isolation without the rest of the package, and then leave its name to the script.

The rest needs newer libraries than the script may have, and the script may have a copy of its own beside it.
"""

import sys
from pathlib import Path

NAME = "steadytrain"


def bare_program(module: str, call: str) -> str:
    """Return Python code for a new process, which makes this call of one of that module's functions."""
    return (
        "import sys\n"
        "sys.path[:] = filter(None, sys.path)\n"  # `python -c` would look in the working folder first
        f"package = sys.modules[{NAME!r}] = type(sys)({NAME!r})\n"
        f"package.__path__ = [{str(Path(__file__).parents[1])!r}]\n"
        f"import {module}\n"
        f"{module}.{call}"
    )


def give_up_name() -> None:
    """Our modules stay under another name, by which torch's compiler looks them up."""
    for name in [name for name in sys.modules if name.partition(".")[0] == NAME]:
        module = sys.modules[f"_{name}"] = sys.modules.pop(name)
        module.__name__ = f"_{name}"
