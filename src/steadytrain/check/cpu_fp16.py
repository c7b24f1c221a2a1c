"""Without a GPU, torch and accelerate switch fp16's autocast and loss scaler off, and their faults with them."""

from typing import Any

import torch

from steadytrain.isolation.patching import ImportHooks, intercept

GradScaler: Any = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler  # it moved in torch 2.3
CPU_HAS_FP16 = hasattr(torch, "set_autocast_dtype")
NO_FP16 = f"fp16 on a CPU needs torch 2.4, and this is {torch.__version__}. Use a GPU, or --mixed_precision bf16."


def can_run_fp16() -> bool:
    return CPU_HAS_FP16 or torch.cuda.device_count() > 0 or torch.backends.mps.is_available()


def take_gpu_path_on_cpu(imports: ImportHooks) -> None:
    if not CPU_HAS_FP16:
        return
    intercept(torch.amp.GradScaler, "__init__", _create_scaler)
    intercept(torch.autocast, "__init__", _create_autocast)
    imports.intercept("accelerate.accelerator:Accelerator.__init__", _create_accelerator)


def _create_scaler(create: Any, scaler: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
    create(scaler, "cpu" if _is_missing(device) else device, *args, **kwargs)


def _create_autocast(
    create: Any, autocast: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
) -> None:
    if _is_missing(device_type):
        device_type, dtype = "cpu", dtype or torch.float16
    create(autocast, device_type, dtype, *args, **kwargs)


def _create_accelerator(create: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    create(accelerator, *args, **kwargs)
    if accelerator.mixed_precision == "fp16" and accelerator.device.type == "cpu":
        settings = accelerator.scaler_handler.to_kwargs() if accelerator.scaler_handler else {}
        accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", **settings), True
        torch.set_autocast_dtype("cpu", torch.float16)


def _is_missing(device: str) -> bool:
    return device == "cuda" and not torch.cuda.is_available()
