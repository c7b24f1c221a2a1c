"""Load the UNet or the transformer, ready for its part in the run."""

from typing import Any

import torch

from steadytrain.core.quantizing import quantize_blocks
from steadytrain.core.run import Run
from steadytrain.diffusion.base_model import BaseModel

UNET_ATTENTION_LAYERS = ("to_q", "to_k", "to_v", "to_out.0")


def load_frozen_denoiser(run: Run, base: BaseModel, role: str, quantize: str | None = None) -> Any:
    """Return the model in the run's precision and on its device, to be adapted."""
    model = base.load(role, run.dtype)
    if quantize:
        quantize_blocks(model, quantize, run.device)
    model.to(run.device)
    if run.device.type == "cuda" and run.dtype != torch.float32:
        model.to(memory_format=torch.channels_last)  # the layout in which tensor cores convolve
    if run.options.gradient_checkpointing:
        model.enable_gradient_checkpointing()
    return model


def load_trainable_denoiser(run: Run, base: BaseModel, role: str, revision: str | None = None) -> Any:
    """Return the model in float32 and on the run's device, with every weight trainable."""
    model = base.load(role, torch.float32, revision).to(run.device).requires_grad_(True)
    if run.options.gradient_checkpointing:
        model.enable_gradient_checkpointing()
    return model
