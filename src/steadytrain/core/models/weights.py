"""What a run trains: models known by role, and the files that hold their weights."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from steadytrain.core.console import first_few
from steadytrain.core.errors import InputError
from steadytrain.core.models.nonfinite import first_nonfinite_tensor


class Weights(ABC):
    """The trained models by role, such as `unet` or `text_encoder_2`. Two roles may well share a class and a width."""

    models: dict[str, torch.nn.Module]

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        """Return the trainable parameters under the names by which checkpoints know them."""
        return {
            f"{role}.{name}": parameter
            for role, model in self.models.items()
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write a checkpoint's weights."""

    @abstractmethod
    def load(self, folder: Path) -> None:
        """Read what `save` or `export` wrote, strictly and in place. Raise InputError with the reason if it misfits."""

    def export(self, folder: Path) -> None:
        """Write the run's result."""
        self.save(folder)

    def after_update(self) -> None:  # noqa: B027
        """Follow an optimizer step, before any checkpoint of it is written."""

    def upstream_order(self, group_sizes: Sequence[int]) -> Sequence[str | None]:
        """Name the tensors of an optimizer that an upstream script saved without names. None marks a lost one."""
        return list(self.parameters())


class TensorMismatch(NamedTuple):
    """The names in which stored tensors differ from those that a model has."""

    missing: list[str]
    unexpected: list[str]
    misshapen: list[str]


def compare_tensors(expected: Mapping[str, torch.Tensor], found: Mapping[str, torch.Tensor]) -> TensorMismatch:
    misshapen = [name for name in expected if name in found and found[name].shape != expected[name].shape]
    return TensorMismatch(sorted(expected.keys() - found.keys()), sorted(found.keys() - expected.keys()), misshapen)


def copy_strictly(targets: Mapping[str, torch.Tensor], saved: Mapping[str, torch.Tensor]) -> None:
    """Copy saved tensors into live ones of the same names, after checking that all of them fit."""
    missing, unknown, misshapen = compare_tensors(targets, saved)
    for name in misshapen:
        raise InputError(
            f"{name} has shape {list(saved[name].shape)} there and {list(targets[name].shape)} here, "
            "so it was trained on another base model"
        )
    if spoiled := first_nonfinite_tensor(saved):
        raise InputError(f"{spoiled} holds NaN or infinite values")
    if unknown:
        raise InputError(f"it holds tensors that this run does not train: {first_few(unknown, 3)}")
    if missing:
        raise InputError(f"it lacks tensors that this run trains: {first_few(missing, 3)}")
    with torch.no_grad():
        for name, tensor in saved.items():
            targets[name].copy_(tensor)


@contextlib.contextmanager
def swapped_values(parameters: Iterable[torch.Tensor], values: Iterable[torch.Tensor]) -> Iterator[None]:
    """Let the parameters hold other tensors for a while, without copying or touching their own."""
    parameters = list(parameters)
    originals = [parameter.data for parameter in parameters]
    try:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.data = value
        yield
    finally:
        for parameter, original in zip(parameters, originals, strict=True):
            parameter.data = original
