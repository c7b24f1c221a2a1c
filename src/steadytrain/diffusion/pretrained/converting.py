"""Load a model into another precision than its files have, without holding both in memory."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors
import torch
from accelerate import init_empty_weights
from diffusers import ModelMixin
from safetensors import safe_open

SAFETENSORS_DTYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def load_converting(kind: Any, folder: Path, files: Sequence[Path], dtype: torch.dtype) -> Any | None:
    """Give what `from_pretrained` gives, which keeps a whole file mapped while it converts it.

    Returns None for what is better left to it: files that it need not convert, and any that do not fit the model.
    """
    if not issubclass(kind, ModelMixin) or files[0].suffix != ".safetensors":
        return None
    if safetensors.__version__.startswith(("0.6.", "0.7.")):  # they can only map a file
        return None
    stored = {name: file.get_slice(name) for name, file in _stored_tensors(files)}
    config = kind.load_config(folder)
    if SAFETENSORS_DTYPES[dtype] in {part.get_dtype() for part in stored.values()} or "quantization_config" in config:
        return None
    with init_empty_weights(include_buffers=False), _default_dtype(dtype):
        model = kind.from_config(config)
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    if shapes != {name: part.get_shape() for name, part in stored.items()}:
        return None

    tensors, sensitive = {}, set(kind._keep_in_fp32_modules or ())
    for name, file in _stored_tensors(files):
        tensor, wanted = file.get_tensor(name), torch.float32 if sensitive & set(name.split(".")) else dtype
        tensors[name] = tensor.to(wanted) if tensor.is_floating_point() else tensor
    model.load_state_dict(tensors, assign=True)
    return model


def _stored_tensors(files: Sequence[Path]) -> Iterator[tuple[str, Any]]:
    for path in files:
        with safe_open(path, "pt", backend="pread") as file:
            yield from ((name, file) for name in file.offset_keys())


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
