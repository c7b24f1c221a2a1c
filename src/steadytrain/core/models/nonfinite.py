"""Find where a NaN or an infinity first appears."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook

from steadytrain.core.errors import NumericalError


def find_first_nonfinite(models: Mapping[str, torch.nn.Module], forward: Callable[[], object]) -> str | None:
    """Run `forward` once more, and describe the first module of these models whose output is not finite.

    Returns None if all outputs are finite. Call it under the same autocast as the pass that failed.
    """
    names = {module: name for role, model in models.items() for name, module in model.named_modules(prefix=role)}
    findings: list[str] = []

    def inspect(module: torch.nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        result = _leading_tensor(output)
        if not findings and module in names and result is not None and not result.isfinite().all():
            findings.append(_describe_finding(names[module], module, _leading_tensor(inputs), result))

    with register_module_forward_hook(inspect), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        forward()
    return findings[0] if findings else None


def first_nonfinite_tensor(tensors: Mapping[str, torch.Tensor | None]) -> str | None:
    """Return the name of the first tensor that holds a NaN or an infinity."""
    return next((name for name, tensor in tensors.items() if tensor is not None and not tensor.isfinite().all()), None)


def require_finite_weights(parameters: Mapping[str, torch.Tensor], step: int) -> None:
    if name := first_nonfinite_tensor(parameters):
        raise NumericalError(f"After step {step}, {name} is not finite, so it was not saved. Lower the learning rate.")


def _leading_tensor(value: Any) -> torch.Tensor | None:
    """Pick the activations out of a module's inputs or outputs. Masks, which may well be infinite, come later."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return _leading_tensor(value[0]) if value else None
    return value if isinstance(value, torch.Tensor) and value.is_floating_point() else None


def _describe_finding(name: str, module: torch.nn.Module, given: torch.Tensor | None, result: torch.Tensor) -> str:
    where = f"{name} ({type(module).__name__})"
    if given is not None and not given.isfinite().all():
        return f"the input of {where}, computed just before it"
    facts = [] if given is None else [f"its inputs reach {given.abs().max().item():.3g}"]
    if (finite := result[result.isfinite()]).numel():
        facts.append(f"its finite outputs reach {finite.abs().max().item():.3g}")
    if weight := first_nonfinite_tensor(dict(module.named_parameters(recurse=False))):
        facts.append(f"its {weight} is not finite")
    facts.append(f"{str(result.dtype).removeprefix('torch.')} ends at {torch.finfo(result.dtype).max:.5g}")
    return f"the output of {where}: {', '.join(facts)}"
