"""A stand-in for a GPU that keeps its rules about placement, and computes on the CPU.

Tensors that are sent to "cuda" are copied and marked. As on a real one, they cannot meet unmarked tensors or become
arrays, and reading their values is counted as a wait for the device. It says nothing about CUDA's kernels or speed.
"""

import contextlib
import inspect
import traceback

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from steadytrain.core.engine import accelerator as devices

GPU = torch.device("cuda", 0)
MAY_MIX = {"copy_", "_foreach_copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}
READS_VALUES = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero", "equal"}


def tensors_in(value):
    """This runs twice for every operator, where torch's `tree_leaves` is too slow."""
    if isinstance(value, Tensor):
        return [] if value.is_meta else [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = []  # the innermost Python frame of each

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        given = tensors_in((args, kwargs))
        on_gpu = any(map(is_on_gpu, given))
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.transfer(name, *args, **kwargs)
        if name == "pin_memory":
            assert not on_gpu, "only a tensor on the CPU can be pinned"
            return args[0].clone()
        if (
            on_gpu
            and name == "__get__"
            and (attribute := function.__self__.__name__) in ("device", "is_cuda", "is_cpu")
        ):
            return {"device": GPU, "is_cuda": True, "is_cpu": False}[attribute]
        if on_gpu:
            self.check(name, args, given)

        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is not None:
            on_gpu = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = "cpu" if on_gpu else kwargs["device"]
        result = function(*args, **kwargs)
        old = [tensor.untyped_storage() for tensor in given]
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result)):
            if not any(storage is other for other in old):
                storage.on_gpu = on_gpu
        return result

    def check(self, name, args, given):
        assert name not in ("numpy", "__array__"), "a tensor on the GPU cannot become an array"
        if name in ("__getitem__", "__setitem__"):
            indices = [index for index in tensors_in(args[1]) if is_on_gpu(index)]
            assert is_on_gpu(args[0]) or not any(index.dim() for index in indices), "the indices are on the GPU"
            if any(index.dtype == torch.bool for index in indices):
                self.wait()
        elif name not in MAY_MIX:
            strays = [list(tensor.shape) for tensor in given if tensor.dim() and not is_on_gpu(tensor)]
            assert not strays, f"{name} got tensors on the GPU, and others of shapes {strays} on the CPU"
        if name in READS_VALUES:
            self.wait()

    def transfer(self, name, tensor, *args, copy=False, **kwargs):
        was_on_gpu = to_gpu = not tensor.is_meta and is_on_gpu(tensor)
        if name in ("cpu", "cuda"):
            device, dtype, layout = torch.device(name), None, None
        elif args and isinstance(args[0], Tensor):
            device, dtype, layout = GPU if is_on_gpu(args[0]) else args[0].device, args[0].dtype, None
        else:
            device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None:
            to_gpu = device.type == "cuda"
        if was_on_gpu and not to_gpu:
            self.wait()
        copy |= to_gpu != was_on_gpu
        moved = tensor.to("cpu" if to_gpu else device, dtype, copy=copy, memory_format=layout or torch.preserve_format)
        if not moved.is_meta:
            moved.untyped_storage().on_gpu = to_gpu
        return moved

    def wait(self):
        places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe()))
        self.waits.append(next(f"{file}:{line}" for file, line in places if file != __file__))


@contextlib.contextmanager
def pretend_gpu(monkeypatch):
    """Send the runs of this block to the stand-in, and give the CPU what they ask of CUDA's autocast and generators."""

    def on_the_cpu(owner, name, place=0):
        original = getattr(owner, name)

        def redirected(*args, **kwargs):
            if "device_type" in kwargs:
                return original(*args, **kwargs | {"device_type": "cpu"})
            return original(*args[:place], "cpu", *args[place + 1 :], **kwargs)

        patches.setattr(owner, name, redirected)

    class CpuGenerator(torch.Generator):
        def __new__(cls, device="cpu"):
            return super().__new__(cls, "cpu")

    with monkeypatch.context() as patches, PretendGpu() as gpu:
        patches.setenv("ACCELERATE_TORCH_DEVICE", str(GPU))
        patches.setenv("ACCELERATE_USE_CPU", "false")
        patches.setattr(devices, "Accelerator", lambda **settings: Accelerator(**settings | {"cpu": False}))
        patches.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
        patches.setattr(torch.cuda, "get_device_name", lambda device: "a pretended GPU")
        patches.setattr(torch, "Generator", CpuGenerator)
        # The stand-in sees nothing of a backward pass, so what is recomputed there would seem to have changed device.
        patches.setitem(checkpoint._allowed_determinism_checks_to_fns, "default", lambda x: (x.shape, x.dtype))
        on_the_cpu(torch.autocast, "__init__", place=1)
        on_the_cpu(torch, "is_autocast_enabled")
        on_the_cpu(torch, "set_autocast_enabled")
        on_the_cpu(torch, "get_autocast_dtype")
        yield gpu
