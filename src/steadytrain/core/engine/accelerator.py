"""Create the Accelerator, refusing set-ups that would train wrongly."""

import contextlib
import os
from collections.abc import Iterator

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType, InitProcessGroupKwargs
from accelerate.utils import DynamoBackend, patch_environment

from steadytrain.core.console import say
from steadytrain.core.engine.fsdp_config import FSDP_SWITCH, FsdpConfig, read_fsdp_config
from steadytrain.core.errors import InputError
from steadytrain.core.gpu import FIRST_WITH_BF16, is_older_than
from steadytrain.core.launcher import launcher_precision, launcher_uses, process_count
from steadytrain.core.models.compile import CompileSettings
from steadytrain.core.models.cpu_kernels import cpu_computes_in
from steadytrain.core.models.precision import COMPUTE_DTYPES
from steadytrain.core.options.shared import RunOptions

UNSUPPORTED_PARALLELISM = {"MEGATRON_LM": "Megatron-LM", "PARALLELISM_CONFIG": "Tensor or context parallelism"}


@contextlib.contextmanager
def take_over_fsdp() -> Iterator[FsdpConfig | None]:
    """Give what the launcher asks of FSDP2, and hide from the libraries that it asked.

    accelerate's plugin would turn into DDP on a CPU, and transformers would load empty text encoders on other ranks.
    """
    if not launcher_uses("FSDP"):
        yield None
        return
    config, is_alone = read_fsdp_config(), process_count() == 1
    if is_alone:
        say("FSDP2 and its fsdp_config have no effect on one process.")
    with patch_environment(**{FSDP_SWITCH: "false"}):
        yield None if is_alone else config


def create_accelerator(options: RunOptions) -> Accelerator:
    """Join the job that the launcher described in the environment."""
    for feature, name in UNSUPPORTED_PARALLELISM.items():
        if launcher_uses(feature):
            raise InputError(f"{name} is not supported. Launch with plain data parallelism, FSDP2 or ZeRO-2.")

    processes = process_count()
    on_cpu = options.forces_cpu or launcher_uses("CPU") or not torch.accelerator.is_available()
    deepspeed = launcher_uses("DEEPSPEED")
    # Buffers are constant here, and evaluation must be free to run on some ranks only.
    handlers = [DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)]
    if on_cpu and (processes > 1 or deepspeed):
        handlers.append(InitProcessGroupKwargs(backend="gloo"))
    try:
        accelerator = Accelerator(
            mixed_precision=options.mixed_precision, cpu=on_cpu and not deepspeed, kwargs_handlers=handlers
        )
    except (ValueError, ImportError) as error:
        raise InputError(f"accelerate cannot start with these settings: {error}") from error

    if accelerator.num_processes != processes and "WORLD_SIZE" in os.environ:
        raise InputError(f"{processes} processes were launched, but they did not connect. Check `accelerate env`.")
    if accelerator.mixed_precision not in COMPUTE_DTYPES:
        raise InputError(f"Precision {accelerator.mixed_precision} is not supported. Use no, fp16 or bf16.")
    if options.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it at its first product
        torch.use_deterministic_algorithms(True)
    if options.allow_tf32 and accelerator.device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    elif options.allow_tf32:
        say(f"{options.flag('allow_tf32')} has no effect without an NVIDIA GPU.")
    if options.no_cpu_kernels and accelerator.device.type != "cpu":
        say("--no_cpu_kernels has no effect on a GPU.")
    return accelerator


def take_over_compiling(accelerator: Accelerator, options: RunOptions) -> CompileSettings | None:
    """Switch accelerate's own compiling off, which would also take in the script's data handling around the models."""
    settings = compile_settings(accelerator, options)
    accelerator.state.dynamo_plugin.backend = DynamoBackend.NO
    return settings


def compile_settings(accelerator: Accelerator, options: RunOptions) -> CompileSettings | None:
    """Return what the launcher and the options ask of torch.compile."""
    plugin = accelerator.state.dynamo_plugin
    launchers = None if plugin.backend == DynamoBackend.NO else plugin.backend.value.lower()
    backend, mode = options.compiler(launchers, plugin.mode)
    if backend is None and not options.compile:
        return None
    arguments = {"fullgraph": plugin.fullgraph, "dynamic": plugin.dynamic}
    arguments |= {"backend": backend} if backend else {}
    arguments |= {"mode": mode} if mode != "default" else {}
    return CompileSettings(options.compile or bool(plugin.use_regional_compilation), arguments)


def uses_deepspeed(accelerator: Accelerator) -> bool:
    return bool(accelerator.distributed_type == DistributedType.DEEPSPEED)


def describe_devices(accelerator: Accelerator, is_sharded: bool = False) -> str:
    device = accelerator.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    if uses_deepspeed(accelerator):
        return f"{accelerator.num_processes} x {name}, DeepSpeed ZeRO-{accelerator.state.deepspeed_plugin.zero_stage}"
    kind = "FSDP2" if is_sharded else "DDP"
    return f"{accelerator.num_processes} x {name}, {kind}" if accelerator.num_processes > 1 else name


def describe_precision(accelerator: Accelerator, options: RunOptions) -> str:
    """Say which precision is in force and who asked for it."""
    precision = accelerator.mixed_precision
    if options.mixed_precision == precision:
        source = f"from {options.flag('mixed_precision')}"
    elif launcher_precision() == precision:
        source = "from accelerate launch or its config file"
    else:
        source = "the default" if precision == "no" else "from the DeepSpeed config"
    if precision == "no":
        return f"float32 ({source})"
    is_emulated = accelerator.device.type == "cpu" and not cpu_computes_in(precision)
    slow = f"; this CPU has no {precision} arithmetic, so float32 would be far faster" if is_emulated else ""
    if precision == "bf16" and is_older_than(FIRST_WITH_BF16, accelerator.device):
        slow = "; this card only emulates bf16, which is far slower than fp16 and can need several times the memory"
    return f"{precision} ({source}), trained weights in float32{slow}"
