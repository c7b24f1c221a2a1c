"""diffusers divides the output of each attention and resnet block by a factor, which is nearly always 1."""

from collections.abc import Callable
from typing import Any

import torch

DIVISOR_ATTRIBUTES = ("output_scale_factor", "rescale_output_factor")


class UnitDivisor(float):
    """The number 1, by which a tensor is divided without a pass over it, forwards or backwards."""

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.div and not kwargs and isinstance(args[1], cls) and args[0].is_floating_point():
            return args[0]
        plain = {name: 1.0 if isinstance(value, cls) else value for name, value in (kwargs or {}).items()}
        return function(*(1.0 if isinstance(value, cls) else value for value in args), **plain)


def skip_divisions_by_one(model: torch.nn.Module) -> None:
    for module in model.modules():
        for name in DIVISOR_ATTRIBUTES:
            if vars(module).get(name) == 1:
                setattr(module, name, UnitDivisor(1))
