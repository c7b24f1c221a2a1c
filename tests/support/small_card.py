"""A stand-in for a card's allocator: it counts the tensors that are made on the CPU, and runs out."""

import math
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from steadytrain.core.loop import fitting
from tests.support.pretend_gpu import tensors_in


class SmallCard(TorchDispatchMode):
    """It claims to have `room`, and runs out above `capacity`."""

    def __init__(self, room=math.inf, capacity=math.inf):
        super().__init__()
        self._room, self._capacity, self._allocated, self._peak = room, capacity, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = [] if function.is_view else [tensor.untyped_storage() for tensor in tensors_in((args, kwargs))]
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result) if not function.is_view):
            if not any(storage is other for other in given):
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
                if self._allocated > self._capacity:
                    raise torch.OutOfMemoryError("CUDA out of memory.")
        return result

    def _add(self, size):
        self._allocated += size
        self._peak = max(self._peak, self._allocated)

    def allocated(self):
        return self._allocated

    def take_peak(self):
        peak, self._peak = self._peak, self._allocated
        return peak

    def room(self):
        return self._room


def claim_endless_room():
    """A prelude for a job: `auto` keeps every block from its second pass on."""
    fitting.card_memory = lambda device: SmallCard()
