"""Refuse, before any model loads, the flags for speed and memory that the device or the compiler cannot serve."""

from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError
from steadytrain.core.gpu import CARDS_WITH_FP8, FIRST_WITH_FP8, is_older_than
from steadytrain.core.models.compile import CompileSettings
from steadytrain.core.models.fp8 import require_fp8_storage
from steadytrain.core.options.shared import AdapterOptions, RunOptions


def refuse_what_cannot_run(options: RunOptions, runtime: Runtime, compiling: CompileSettings | None) -> None:
    if isinstance(options, AdapterOptions) and options.quantize_base == "fp8":
        require_fp8_storage(runtime.device)
        if compiling and compiling.backend == "inductor" and is_older_than(FIRST_WITH_FP8, runtime.device):
            raise InputError(
                f"Compiling with --quantize_base fp8 needs a card of {CARDS_WITH_FP8}, as Triton has no such floats "
                f"for others. Run without {options.flag('compile')} and the launcher's dynamo backend, or use nf4."
            )
