"""`--do_fp8_training`: the frozen blocks keep their weights, and multiply in 8-bit floats through torchao.

torchao's own layer would also compute a gradient for the frozen weight, and keep each input for that.
"""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.core.errors import import_extra
from steadytrain.core.models.compile import repeated_blocks

WIDTH_MULTIPLE = 16  # that the kernels need


def import_float8() -> Any:
    import_extra("torchao", "--do_fp8_training")
    return import_extra("torchao.float8", "--do_fp8_training")


def multiply_in_fp8(model: nn.Module, skipped: Collection[str] = ()) -> None:
    """Call this before any adapter is added, which stays in the run's precision. Parameters keep their names."""
    import_float8()
    in_blocks = {module for block in repeated_blocks(model) for module in block.modules()}
    for layer in in_blocks.difference(map(model.get_submodule, skipped)):
        if type(layer) is nn.Linear and not any(width % WIDTH_MULTIPLE for width in layer.weight.shape):
            layer.__class__ = Fp8ProductLinear


class Fp8ProductLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        if self.weight.requires_grad:  # a script has unfrozen it
            return super().forward(inputs)
        rows = inputs.reshape(-1, self.in_features).to(self.weight.dtype)
        outputs = FrozenFp8Product.apply(rows, self.weight).view(*inputs.shape[:-1], self.out_features)
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


@torch.compiler.allow_in_graph
class FrozenFp8Product(torch.autograd.Function):
    """`rows @ weight.T`. Gradients take the 8-bit type with the wider range."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        return _product(rows, "INPUT", torch.float8_e4m3fn, weight.T)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _product(gradient, "GRAD_OUTPUT", torch.float8_e5m2, *context.saved_tensors), None


def _product(rows: Tensor, role: str, dtype: torch.dtype, weight: Tensor) -> Tensor:
    """With a scale that is a power of two, a row is rounded nearly alike whatever else is in its batch."""
    float8 = import_float8()
    exact = float8.ScaledMMConfig(emulate=rows.is_cpu)
    cast = functools.partial(
        float8.float8_scaling_utils.hp_tensor_to_float8_dynamic,
        linear_mm_config=float8.LinearMMConfig(exact._replace(use_fast_accum=True), exact, exact),
        round_scales_to_power_of_2=True,
    )
    with torch.autocast(rows.device.type, enabled=False):
        return torch.mm(
            cast(rows, dtype, gemm_input_role=float8.GemmInputRole[role]),
            cast(weight, torch.float8_e4m3fn, gemm_input_role=float8.GemmInputRole.WEIGHT),
        )
