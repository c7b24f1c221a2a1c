"""A script's entry point: parse its options, and turn expected failures into a message and an exit code."""

import faulthandler
import sys
from collections.abc import Callable
from typing import NoReturn, TypeVar

from steadytrain.core.console import escape_unprintable
from steadytrain.core.errors import InputError, RunError, Stopped
from steadytrain.core.gpu import best_half_precision
from steadytrain.core.launcher import launcher_uses, process_count, process_rank
from steadytrain.core.options.memory import Cost, spelled
from steadytrain.core.options.parser import parse_options
from steadytrain.core.options.shared import RunOptions
from steadytrain.core.stages import is_out_of_memory, stage_of

ScriptOptions = TypeVar("ScriptOptions", bound=RunOptions)


def run_script(
    main: Callable[[ScriptOptions], None], options_class: type[ScriptOptions], description: str | None = None
) -> None:
    """Call `main` with the command line's options, and turn expected failures into a message and an exit code."""
    escape_unprintable()
    faulthandler.enable()  # a crash in native code would otherwise leave no trace of where it happened
    options = None
    try:
        options = parse_options(options_class, description=description)
        if isinstance(options, RunOptions) and (seed := options.seed) is not None:
            from accelerate.utils import set_seed  # slow, and only needed here

            set_seed(~seed % 2**32)  # for what a script creates before its run, which seeds with other numbers
        main(options)
    except Stopped as stop:
        _exit_with(stop.exit_code, f"Stopped by {stop.signal_name}.")
    except RunError as error:
        _exit_with(error.exit_code, f"error: {error}")
    except Exception as error:
        if options is None or not is_out_of_memory(error):
            raise
        _exit_with(InputError.exit_code, f"error: out of memory{stage_of(error)}. {_memory_advice(options)}\n{error}")


def _memory_advice(options: RunOptions) -> str:
    is_sharded = launcher_uses("DEEPSPEED") or launcher_uses("FSDP")
    refused = {"use_8bit_adam": is_sharded, "quantize_base": launcher_uses("FSDP")}
    refused["quantize_base"] |= getattr(options, "do_fp8_training", False)
    refused["offload_modulation"] = is_sharded or getattr(options, "train_text_encoder", False)
    lines = [
        spelled(options.flag(name), value)
        + (f", with a higher {options.flag('gradient_accumulation_steps')}" if name == "train_batch_size" else "")
        + (", which changes what is learned" if cost == Cost.RESULT else "")
        for name, value, cost, _ in options.memory_savers(best_half_precision())
        if not refused.get(name)
    ]
    return "\n  ".join(
        [*["These would help, the least costly first:"] * bool(lines), *lines, options.AFTER_RUNNING_OUT]
    ).strip()


def _exit_with(code: int, message: str) -> NoReturn:
    # Every rank speaks, since the launcher ends the others as soon as the first has left.
    rank = f"[rank {process_rank()}] " if process_count() > 1 else ""
    sys.stderr.write(f"{rank}{message}\n")
    sys.exit(code)
