"""Mixed precision: frozen weights may be half, and whatever the optimizer updates is float32."""

import contextlib
from collections.abc import Iterator

import torch
from accelerate import Accelerator
from diffusers.training_utils import cast_training_params

COMPUTE_DTYPES = {"no": torch.float32, "fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def keep_trainable_in_float32(*models: torch.nn.Module) -> None:
    """Cast the trainable parameters to float32, in place. Call it after adding adapters and before the optimizer.

    A loss scaler refuses fp16 gradients, and bf16 is too coarse to register a small update.
    """
    cast_training_params(list(models), torch.float32)


def autocast_to(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Compute in `dtype`. Float32 also switches off an autocast that is in force further out."""
    # Cached casts made under no_grad would cut a later pass in the same block off from its weights.
    return torch.autocast(device.type, dtype=dtype, enabled=dtype != torch.float32, cache_enabled=False)


@contextlib.contextmanager
def casts_kept() -> Iterator[None]:
    """Let autocast cast each trained weight only once in this block, which must neither change them nor train."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(True)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)
        torch.clear_autocast_cache()


def loss_scaler(accelerator: Accelerator) -> torch.amp.GradScaler:
    """Return the scaler for fp16, or one that does nothing. Accelerate makes none on a CPU, though fp16 needs it."""
    return accelerator.scaler or torch.amp.GradScaler("cpu", enabled=accelerator.mixed_precision == "fp16")
