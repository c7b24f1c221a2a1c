"""Refuse, before any model loads, the flags for speed and memory that the device or the compiler cannot serve."""

from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError
from steadytrain.core.gpu import CARDS_WITH_FP8, FIRST_WITH_FP8, is_older_than
from steadytrain.core.models.compile import CompileSettings
from steadytrain.core.models.fp8 import require_fp8_storage
from steadytrain.core.options.shared import AdapterOptions, RunOptions


def refuse_what_cannot_run(options: RunOptions, runtime: Runtime, compiling: CompileSettings | None) -> None:
    is_auto = options.gradient_checkpointing_fraction == "auto"
    if is_auto and compiling and (compiling.uses_cuda_graphs or not compiling.by_block):
        raise InputError(
            "--gradient_checkpointing_fraction auto cannot measure blocks inside CUDA graphs or a model that is "
            f"compiled whole. Give a number from 0 to 1, or use {options.flag('compile')} in the default mode."
        )
    if isinstance(options, AdapterOptions) and options.quantize_base == "fp8":
        require_fp8_storage(runtime.device)
        if compiling and compiling.backend == "inductor" and is_older_than(FIRST_WITH_FP8, runtime.device):
            raise InputError(
                f"Compiling with --quantize_base fp8 needs a card of {CARDS_WITH_FP8}, as Triton has no such floats "
                f"for others. Run without {options.flag('compile')} and the launcher's dynamo backend, or use nf4."
            )
