"""A device whose tensors have shapes and no memory, under torch's memory tracker.

torch's FakeTensorMode does not serve here: it cannot tell the values of token ids and masks, on which models branch,
and bitsandbytes cannot wrap its tensors. These are plain tensors of a backend of their own. Registering that backend
cannot be undone, so this belongs in a process of its own.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

FAKE_BACKEND = "fakegpu"
# Up to these sizes an operator on known values is computed, so that ids, masks and timesteps keep theirs.
MOST_KNOWN_INTEGERS, MOST_KNOWN_FLOATS = 2**16, 2**11
# Blocks repeat, and torch's meta kernels are slow. The keys hold an operator's id, as even its hash is.
KNOWN_SHAPES: dict[Any, Any] = {}
KNOWN_EFFECTS: dict[int, Any] = {}


class FakeGpu(TorchDispatchMode):
    """While this is open, nothing large is computed or written, on the device or on the host."""

    def __init__(self) -> None:
        super().__init__()
        # Its package takes seconds to import, which a real run need not spend.
        tracking = importlib.import_module("torch.distributed._tools.mem_tracker")
        # It is told of each new tensor. As a mode of its own it would also hook every module, at many times the cost.
        self._tracker, self._kind = tracking.MemTracker(), tracking._MemRefType.OTH
        self._tracker._ref_class = [self._kind]  # it lists all kinds at every change
        self.device, self.peak = torch.device(FAKE_BACKEND, 0), 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard against it is slow

    def allocated(self) -> int:
        return self._tracker._curr_mem_snap.get(self.device, {}).get("Total", 0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        only_views, written = KNOWN_EFFECTS.get(id(func)) or KNOWN_EFFECTS.setdefault(id(func), _effects_of(func))
        if only_views:
            is_fake = isinstance(args[0], Tensor) and _is_fake(args[0])
            return _through_meta_kernel(func, args, kwargs) if is_fake else func(*args, **kwargs)
        tensors: list[Tensor] = []
        signature = _signature_of((*args, *kwargs.values()), tensors), tuple(kwargs)
        target = kwargs.get("device") or (self.device if any(map(_is_fake, tensors)) else None)
        if (target and target.type == "meta") or (not target and any(tensor.is_meta for tensor in tensors)):
            return args[0] if written else func(*_map_tensors(_as_meta, args), **kwargs)
        is_known = all(map(_has_values, tensors))

        if written:
            changed = [args[place] if place < len(args) else kwargs.get(name) for place, name in written]
            outputs = _tensors_in(changed)
            if is_known and all(map(_is_worth_computing, outputs)):
                _on_host(func, args, kwargs)
            else:
                forget_values(*outputs)
            returned = changed[: len(func._schema.returns)]
            return tuple(returned) if len(returned) > 1 else next(iter(returned), None)

        shapes = _result_shapes(func, signature, args, kwargs)
        to_device = bool(target and target.type == FAKE_BACKEND)
        outputs = _tensors_in(shapes)
        if not outputs or (is_known and all(_is_worth_computing(output, to_device) for output in outputs)):
            result = _on_host(func, args, kwargs)
            return _map_tensors(lambda value: self._allocate(value, value), result) if to_device else result
        if func._opname in ("all", "any"):  # a check, which finds nothing amiss
            answer = torch.full_like(shapes, func._opname == "all", device="cpu")
            return self._allocate(answer, answer) if to_device else answer
        return _map_tensors(self._allocate if to_device else _unwritten_like, shapes)

    def _allocate(self, like: Tensor, values: Tensor | None = None) -> Tensor:
        tensor = torch._C._acc.create_empty_tensor((0,), like.dtype)
        storage = tensor.untyped_storage()
        _through_meta_kernel(tensor.set_, (storage, like.storage_offset(), like.shape, like.stride()), {})
        vars(storage)["values"] = None if values is None else values.untyped_storage()
        self._tracker._track(self._kind, tensor)
        self.peak = max(self.peak, self.allocated())
        return tensor


def forget_values(*tensors: Tensor) -> None:
    for tensor in tensors:
        vars(tensor.untyped_storage())["values"] = None


def _has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and vars(tensor.untyped_storage()).get("values", True) is not None


def _is_worth_computing(output: Tensor, on_device: bool = False) -> bool:
    if output.is_floating_point():
        return output.numel() <= MOST_KNOWN_FLOATS
    return output.numel() <= MOST_KNOWN_INTEGERS or not (on_device or _is_fake(output))  # the data's pixels are real


def _is_fake(tensor: Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


def _effects_of(func: Any) -> tuple[bool, list[tuple[int, str]]]:
    """Tell whether an operator only looks at its input in another way, and which arguments it writes to."""
    arguments = enumerate(func._schema.arguments)
    written = [(place, item.name) for place, item in arguments if item.alias_info and item.alias_info.is_write]
    unmarked = func.overloadpacket in (torch.ops.aten._unsafe_view, torch.ops.aten.unsafe_split)
    return func.is_view or unmarked or torch.Tag.inplace_view in func.tags or func.namespace == "profiler", written


def _signature_of(value: Any, tensors: list[Tensor]) -> Any:
    """Return all that the shapes of a result depend on, and collect the tensors on the way."""
    if (kind := type(value)) is list or kind is tuple:
        return tuple([item if type(item) is int else _signature_of(item, tensors) for item in value])
    if issubclass(kind, Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype
    return None if kind is torch.Generator else (kind, value)


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)([_map_tensors(change, item) for item in value])
    return change(value) if isinstance(value, Tensor) else value


def _result_shapes(func: Any, signature: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the result as meta tensors, or None if it takes the values to tell."""
    if (key := (id(func), signature, torch.get_default_dtype())) not in KNOWN_SHAPES:
        needs_values = torch.Tag.data_dependent_output in func.tags
        try:
            KNOWN_SHAPES[key] = None if needs_values else _call_with(_as_meta, "meta", func, args, kwargs)
        except (RuntimeError, NotImplementedError):
            if torch.Tag.dynamic_output_shape not in func.tags:
                raise
            KNOWN_SHAPES[key] = None
    return KNOWN_SHAPES[key]


def _on_host(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return _call_with(_as_host, "cpu", func, args, kwargs)


def _call_with(change: Any, device: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    kwargs = {name: _map_tensors(change, value) for name, value in kwargs.items()}
    if "device" in kwargs:
        kwargs["device"] = device
    return func(*_map_tensors(change, args), **kwargs)


def _as_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _as_host(tensor: Tensor) -> Tensor:
    """An unknown number, such as a loss, reads as 1, and an unknown index or flag as 0."""
    if not _has_values(tensor):
        return torch.full((), tensor.is_floating_point(), dtype=tensor.dtype).expand(tensor.shape)
    if tensor.is_cpu:
        return tensor
    values = vars(tensor.untyped_storage())["values"]
    return torch.empty(0, dtype=tensor.dtype).set_(values, tensor.storage_offset(), tensor.shape, tensor.stride())


def _unwritten_like(like: Tensor) -> Tensor:
    """Return a host tensor on pages that all of its size share. Nothing writes to them, so they take no memory."""
    storage = torch.from_numpy(_blank_pages(like.untyped_storage().nbytes())).untyped_storage()
    vars(storage)["values"] = None
    return torch.empty(0, dtype=like.dtype).set_(storage, like.storage_offset(), like.shape, like.stride())


@functools.cache
def _blank_pages(size: int) -> np.ndarray:
    return np.zeros(size, np.uint8)


def _through_meta_kernel(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    torch._C._set_meta_in_tls_dispatch_include(True)
    try:
        return func(*args, **kwargs)
    finally:
        torch._C._set_meta_in_tls_dispatch_include(False)
