"""A script's entry point: flags in, exit code out."""

import faulthandler
import os
import sys
from collections.abc import Callable
from typing import NoReturn, TypeVar

from steadytrain.core.command_line import parse_options
from steadytrain.core.errors import InputError, RunError, Stopped
from steadytrain.core.run_options import RunOptions
from steadytrain.core.stages import is_out_of_memory, stage_of

ScriptOptions = TypeVar("ScriptOptions", bound=RunOptions)


def run_script(
    main: Callable[[ScriptOptions], None], options_class: type[ScriptOptions], description: str | None = None
) -> None:
    """Call `main` with the command line's options, and turn expected failures into a message and an exit code."""
    faulthandler.enable()  # a crash in native code would otherwise leave no trace of where it happened
    try:
        main(parse_options(options_class, description=description))
    except Stopped as stop:
        _exit_with(stop.exit_code, f"Stopped by {stop.signal_name}.")
    except RunError as error:
        _exit_with(error.exit_code, f"error: {error}")
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        advice = "".join(f"\n  {options_class.flag(name)} {how}" for name, how in options_class.MEMORY_SAVERS.items())
        _exit_with(InputError.exit_code, f"error: out of memory{stage_of(error)}. These would help:{advice}\n{error}")


def _exit_with(code: int, message: str) -> NoReturn:
    # Every rank speaks, since the launcher ends the others as soon as the first has left.
    rank = f"[rank {os.environ['RANK']}] " if int(os.environ.get("WORLD_SIZE", "1")) > 1 else ""
    sys.stderr.write(f"{rank}{message}\n")
    sys.exit(code)
