"""Checkpoints by role for any accelerate loop that uses `save_state` and `load_state`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from safetensors.torch import load_file, save_file

from steadytrain.core.console import say
from steadytrain.core.errors import InputError
from steadytrain.core.models.weights import copy_strictly


def checkpoint_by_role(accelerator: Accelerator, models: Mapping[str, torch.nn.Module]) -> None:
    """Keep each model's trainable tensors and buffers in `<role>.safetensors`, in place of accelerate's model file.

    A model with nothing trainable, such as an EMA, is kept whole, and those that are not listed are left
    to accelerate. Loading is strict and in place, so float32 weights stay float32. Call it after any other hooks.
    """
    listed = [_unwrapped(model) for model in models.values()]

    def save(prepared: list[Any], weights: list[Any], folder: str) -> None:
        # accelerate writes whatever is left in this list.
        weights[:] = [state for model, state in zip(prepared, weights, strict=False) if _unwrapped(model) not in listed]
        for role, model in models.items() if accelerator.is_main_process else ():
            tensors = {name: tensor.detach().contiguous() for name, tensor in _changing_tensors(model).items()}
            save_file(tensors, Path(folder, f"{role}.safetensors"))

    def load(prepared: list[Any], folder: str) -> None:
        # A hook that has loaded a model takes it off the list.
        has_other_loader = len(prepared) < len(accelerator._models) or any(
            Path(folder, name).exists() for name in ("model.safetensors", "pytorch_model.bin")
        )
        if has_other_loader and not any(Path(folder, f"{role}.safetensors").exists() for role in models):
            return say(f"{folder} is from before `checkpoint_by_role`, and is loaded as it was then.")
        prepared[:] = [model for model in prepared if _unwrapped(model) not in listed]
        for role, model in models.items():
            try:
                copy_strictly(_changing_tensors(model), load_file(Path(folder, f"{role}.safetensors")))
            except (InputError, FileNotFoundError) as error:
                raise InputError(f"Cannot load the {role} from {folder}: {error}.") from error

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    while isinstance(model, torch.nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = model.get_submodule("_orig_mod" if hasattr(model, "_orig_mod") else "module")
    return model


def _changing_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    model = _unwrapped(model)
    stored, parameters = model.state_dict().keys(), dict(model.named_parameters())
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in stored}
    trainable = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in ((trainable or parameters) | buffers).items()}
