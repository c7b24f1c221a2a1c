"""Refuse, before any model loads, the flags for speed and memory that the device or the compiler cannot serve."""

import torch

from steadytrain.core.console import say
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError
from steadytrain.core.gpu import CARDS_WITH_FP8, FIRST_WITH_FP8, is_older_than
from steadytrain.core.launcher import launcher_uses
from steadytrain.core.models.compile import CompileSettings
from steadytrain.core.models.fp8 import require_fp8_storage
from steadytrain.core.models.fp8_products import import_float8
from steadytrain.core.options.shared import AdapterOptions, RunOptions


def refuse_what_cannot_run(options: RunOptions, runtime: Runtime, compiling: CompileSettings | None) -> None:
    is_auto = options.gradient_checkpointing_fraction == "auto"
    if is_auto and compiling and (compiling.uses_cuda_graphs or not compiling.by_block):
        raise InputError(
            "--gradient_checkpointing_fraction auto cannot measure blocks inside CUDA graphs or a model that is "
            f"compiled whole. Give a number from 0 to 1, or use {options.flag('compile')} in the default mode."
        )
    if getattr(options, "offload_modulation", False):
        _check_offloading(runtime, compiling)
    if getattr(options, "do_fp8_training", False):
        _check_fp8_products(runtime, compiling)
    if isinstance(options, AdapterOptions) and options.quantize_base == "fp8":
        require_fp8_storage(runtime.device)
        if compiling and compiling.backend == "inductor" and is_older_than(FIRST_WITH_FP8, runtime.device):
            raise InputError(
                f"Compiling with --quantize_base fp8 needs a card of {CARDS_WITH_FP8}, as Triton has no such floats "
                f"for others. Run without {options.flag('compile')} and the launcher's dynamo backend, or use nf4."
            )


def _check_offloading(runtime: Runtime, compiling: CompileSettings | None) -> None:
    if runtime.fsdp or launcher_uses("DEEPSPEED"):
        raise InputError("--offload_modulation does not work under FSDP2 or DeepSpeed, which place all weights.")
    if compiling and compiling.arguments.get("fullgraph"):
        raise InputError("--offload_modulation does not work with dynamo_use_fullgraph, as it leaves the graph.")
    if compiling and compiling.uses_cuda_graphs and not compiling.by_block:
        raise InputError(
            "--offload_modulation does not work with CUDA graphs around the whole model, whose replays would hide "
            "from the host that the timestep has changed. Add --compile, which captures each block."
        )
    if runtime.device.type in ("cpu", "mps"):
        say("--offload_modulation saves nothing here, as the device has no memory of its own.")


def _check_fp8_products(runtime: Runtime, compiling: CompileSettings | None) -> None:
    if runtime.device.type not in ("cpu", "cuda") or torch.version.hip or is_older_than(FIRST_WITH_FP8, runtime.device):
        raise InputError(
            f"--do_fp8_training needs an NVIDIA card of {CARDS_WITH_FP8}. Drop the flag. To save memory, "
            "--quantize_base fp8 works on older ones too."
        )
    import_float8()
    if runtime.device.type == "cpu":
        say("On a CPU, --do_fp8_training is emulated: it rounds as on a GPU, and is slower than going without.")
    elif not compiling:
        say("Without --compile, the casts of --do_fp8_training may well take more time than its products save.")
