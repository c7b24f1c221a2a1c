"""Read a model one tensor at a time, so that it is never in memory both as stored and as the run needs it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import ModelMixin
from safetensors import safe_open

SAFETENSORS_DTYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
# Given a model without weights and a function that reads a tensor by its name, fills or replaces some of its layers.
Shrink = Callable[[Any, Callable[[str], torch.Tensor]], None]


class StoredTensors:
    """The tensors of a model's safetensors files. Creating this reads only their headers."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.shapes: dict[str, list[int]] = {}
        self.dtypes: set[str] = set()
        self._paths: dict[str, Path] = {}
        for path in files:
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    self.shapes[name], self._paths[name] = file.get_slice(name).get_shape(), path
                    self.dtypes.add(file.get_slice(name).get_dtype())

    def mapped(self, name: str) -> torch.Tensor:
        """Each tensor maps its file anew, so the pages that it has touched leave memory with it."""
        with safe_open(self._paths[name], "pt") as file:
            return file.get_tensor(name)


def loaded_dtype(model: Any, name: str, dtype: torch.dtype) -> torch.dtype:
    """A model's class names the modules that half precision would spoil."""
    return torch.float32 if set(model._keep_in_fp32_modules or ()) & set(name.split(".")) else dtype


def load_converting(
    kind: Any, folder: Path, files: Sequence[Path], dtype: torch.dtype, shrink: Shrink | None = None
) -> Any | None:
    """Give what `from_pretrained` gives, which keeps a whole file mapped while it converts it.

    Returns None for what is better left to it: files that it can use as they lie, and any that do not fit the model.
    """
    if not issubclass(kind, ModelMixin) or files[0].suffix != ".safetensors":
        return None
    stored, config = StoredTensors(files), kind.load_config(folder)
    if (SAFETENSORS_DTYPES[dtype] in stored.dtypes and not shrink) or "quantization_config" in config:
        return None
    with init_empty_weights(include_buffers=False), default_dtype(dtype):
        model = kind.from_config(config)
    if {name: list(tensor.shape) for name, tensor in model.state_dict().items()} != stored.shapes:
        return None
    unread = dict.fromkeys(stored.shapes)

    def read(name: str) -> torch.Tensor:
        del unread[name]
        tensor = stored.mapped(name)
        return tensor.to(loaded_dtype(model, name, dtype) if tensor.is_floating_point() else tensor.dtype, copy=True)

    if shrink:
        shrink(model, read)
    model.load_state_dict({name: read(name) for name in list(unread)}, strict=False, assign=True)
    return model


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
