"""Checkpoints by role for any accelerate loop that uses `save_state` and `load_state`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from safetensors.torch import load_file, save_file

from steadytrain.core.errors import InputError
from steadytrain.core.weights import copy_strictly


def checkpoint_by_role(accelerator: Accelerator, models: Mapping[str, torch.nn.Module]) -> None:
    """Keep each model's trainable tensors in `<role>.safetensors`, in place of accelerate's own model files.

    List every model that goes through `prepare`. Loading is strict and in place, so float32 weights stay float32.
    """

    def save(prepared: list[Any], weights: list[Any], folder: str) -> None:
        weights.clear()  # accelerate writes whatever is left in this list
        for role, model in models.items() if accelerator.is_main_process else ():
            tensors = {name: tensor.detach().contiguous() for name, tensor in trainable(model).items()}
            save_file(tensors, Path(folder, f"{role}.safetensors"))

    def load(prepared: list[Any], folder: str) -> None:
        prepared.clear()
        for role, model in models.items():
            try:
                copy_strictly(trainable(model), load_file(Path(folder, f"{role}.safetensors")))
            except (InputError, FileNotFoundError) as error:
                raise InputError(f"Cannot load the {role} from {folder}: {error}.") from error

    def trainable(model: torch.nn.Module) -> dict[str, torch.Tensor]:
        while isinstance(model, torch.nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
            model = model.get_submodule("_orig_mod" if hasattr(model, "_orig_mod") else "module")
        return {name.replace("_orig_mod.", ""): item for name, item in model.named_parameters() if item.requires_grad}

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
