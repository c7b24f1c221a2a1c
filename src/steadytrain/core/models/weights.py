"""What a run trains: models known by role, and the files that hold their weights."""

import contextlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from steadytrain.core.console import first_few
from steadytrain.core.errors import CallOrderError, InputError
from steadytrain.core.models.ema import MovingAverage
from steadytrain.core.models.nonfinite import first_nonfinite_tensor
from steadytrain.core.models.precision import keep_trainable_in_float32

EXTRA_FILE = "extra_weights.safetensors"
EXTRA_EMA_FILE = "extra_weights_ema.safetensors"
AddedModule = TypeVar("AddedModule", bound=torch.nn.Module | torch.nn.Parameter)


class Addition(NamedTuple):
    """None leaves a setting as it is for the main model."""

    lr: float | None = None
    ema: bool | float | None = None  # a number is its decay


class Weights:
    """The trained models by role, such as `unet` or `text_encoder_2`. Two roles may well share a class and a width.

    A subclass writes the formats that other tools read. All that those do not hold is "extra", and is kept here.
    """

    models: dict[str, torch.nn.Module]
    _ema_of_all: bool | float = False
    _emas: Sequence[MovingAverage] = ()  # one for each decay
    _shows_ema = _has_started = False

    def __init__(self, **models: torch.nn.Module) -> None:
        self.models = models

    @cached_property
    def added(self) -> dict[str, Addition]:
        return {}

    def add(
        self, role: str, module: AddedModule, lr: float | None = None, ema: bool | float | None = None
    ) -> AddedModule:
        """Train, save and resume a module or a parameter too. One that is wholly frozen is unfrozen."""
        if role in self.models or not role.isidentifier() or hasattr(torch.nn.ModuleDict, role):
            raise InputError(f"`weights.add`: {role!r} is taken, or is no plain word. Give it another name.")
        if not isinstance(module, torch.nn.Module | torch.nn.Parameter):
            raise InputError(f"`weights.add`: {role} is a {type(module).__name__}. Make it a Module or a Parameter.")
        model = torch.nn.ParameterDict({"weight": module}) if isinstance(module, torch.nn.Parameter) else module
        if not any(parameter.requires_grad for parameter in model.parameters()):
            model.requires_grad_(True)
        self.models[role], self.added[role] = model, Addition(lr, ema)
        return module

    def start_ema(self, *, decay: float | None = None) -> None:
        """Keep an exponential moving average of all that is trained. Without a decay, that grows towards 0.9999."""
        if self._has_started:
            raise CallOrderError("`start_ema` must come before `run.prepare`.")
        self._ema_of_all = True if decay is None else float(decay)

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        """Return the trainable parameters under the names by which checkpoints know them."""
        for role, model in self.models.items():
            if not isinstance(model, torch.nn.Module):
                raise CallOrderError(f"weights.models[{role!r}] is no Module. Use `weights.add({role!r}, parameter)`.")
        names = {  # one that two roles share belongs to the later
            parameter: f"{role}.{name}"
            for role, model in self.models.items()
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }
        return {name: parameter for parameter, name in names.items()}

    def saved_parameters(self) -> set[torch.nn.Parameter]:
        """Return the parameters that a subclass's own files hold. One that does not say holds all but the added."""
        if type(self).save is Weights.save:
            return set()
        return {item for role, model in self.models.items() if role not in self.added for item in model.parameters()}

    def extra_tensors(self) -> dict[str, torch.Tensor]:
        """Return each further model whole, and of the others what is trained and not held, with the buffers by it."""
        held, extra = self.saved_parameters(), dict[str, torch.Tensor]()
        for role, model in self.models.items():
            tensors = stored_tensors(role, model)
            if not held.isdisjoint(model.parameters()):
                trained = {name for name, item in tensors.items() if item.requires_grad and item not in held}
                owners = {name.rpartition(".")[0] for name in trained}
                buffers = {name for name, item in tensors.items() if not isinstance(item, torch.nn.Parameter)}
                kept = trained | {name for name in buffers if name.rpartition(".")[0] in owners}
                tensors = {name: item for name, item in tensors.items() if name in kept}
            extra |= tensors
        return extra

    def move_to(self, device: torch.device, leaving: Collection[torch.nn.Module] = ()) -> None:
        """Bring what a script has added to the device, and all that is trained to float32."""
        for model in self.models.values():
            tensors = () if model in leaving else (*model.parameters(), *model.buffers())
            if any(item.device.type != device.type for item in tensors):
                model.to(device)
        keep_trainable_in_float32(*self.models.values())

    def save(self, folder: Path) -> None:
        """Write a checkpoint's weights."""
        if tensors := self.extra_tensors():
            save_file(_detached(tensors), folder / EXTRA_FILE)
        if self._emas and not self._shows_ema:
            save_file(
                _detached(self._ema_tensors()), folder / EXTRA_EMA_FILE, {"ema": json.dumps(self._emas[0].settings())}
            )

    def load(self, folder: Path) -> None:
        """Read what `save` or `export` wrote, strictly and in place. Raise InputError with the reason if it misfits."""
        copy_strictly(self.extra_tensors(), read_extra_weights(folder))
        self.start_averages()
        for ema in self._emas:
            copy_strictly(ema.tensors(), ema.parameters)
        if self._emas and (path := folder / EXTRA_EMA_FILE).exists():
            copy_strictly(self._ema_tensors(), load_file(path))
            with safe_open(path, "pt") as file:
                for ema in self._emas:
                    ema.load_settings(json.loads(file.metadata()["ema"]))

    def start_afresh(self) -> None:
        """Take the place of `load` in a run that does not resume."""

    def export(self, folder: Path) -> None:
        """Write the run's result, in which the EMA stands for whatever has one."""
        with self.ema_weights():
            self.save(folder)

    def after_update(self) -> None:
        """Follow an optimizer step, before any checkpoint of it is written."""
        for ema in self._emas:
            ema.step()

    @contextlib.contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Open a block in which whatever has an EMA holds it. A backward pass would meet other weights, so none may."""
        with torch.no_grad(), contextlib.ExitStack() as swaps:
            for ema in self.averages():
                swaps.enter_context(ema.applied())
            swaps.callback(setattr, self, "_shows_ema", self._shows_ema)
            self._shows_ema = True
            yield

    def start_averages(self) -> None:
        """The run calls this once nothing more will be added."""
        if self._has_started:
            return
        self._has_started = True
        wishes = {role: added.ema for role, added in self.added.items() if added.ema is not None}
        if self._ema_of_all is False and not wishes:
            return
        extra = {item: name for name, item in self.extra_tensors().items()}
        elsewhere = {item for ema in self.averages() for item in ema.parameters.values()}
        by_decay: dict[float | None, dict[str, torch.nn.Parameter]] = {}
        for name, item in self.parameters().items():
            if item not in elsewhere and (wish := wishes.get(name.partition(".")[0], self._ema_of_all)) is not False:
                by_decay.setdefault(None if wish is True else wish, {})[extra.get(item, name)] = item
        self._emas = [MovingAverage(parameters, decay=decay) for decay, parameters in by_decay.items()]

    def averages(self) -> list[MovingAverage]:
        return list(self._emas)

    def upstream_order(self, group_sizes: Sequence[int]) -> Sequence[str | None]:
        """Name the tensors of an optimizer that an upstream script saved without names. None marks a lost one."""
        return list(self.parameters())

    def _ema_tensors(self) -> dict[str, torch.Tensor]:
        return {name: item for ema in self._emas for name, item in ema.tensors().items()}


def stored_tensors(role: str, model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return a model's live tensors, named alike whether or not it is adapted or compiled."""
    tensors = model.state_dict(prefix=f"{role}.", keep_vars=True).items()
    plain = ((name.replace(".base_layer.", ".").replace("._orig_mod.", "."), item) for name, item in tensors)
    return {name: item for name, item in plain if isinstance(item, torch.Tensor)}


def read_extra_weights(folder: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(folder / EXTRA_FILE) if (folder / EXTRA_FILE).exists() else {}
    except SafetensorError as error:
        raise InputError(f"{folder / EXTRA_FILE} is not a whole safetensors file ({error})") from error


def load_extra_weights(folder: str | PathLike[str], **models: torch.nn.Module) -> None:
    """Copy what a run saved beside its adapter or model into these modules, each under the role that it had."""
    saved = read_extra_weights(Path(folder))
    for role, model in models.items():
        if not (theirs := {name: item for name, item in saved.items() if name.startswith(f"{role}.")}):
            raise InputError(f"{Path(folder, EXTRA_FILE)} is missing, or holds nothing of {role}.")
        copy_strictly({name: item for name, item in stored_tensors(role, model).items() if name in theirs}, theirs)


def _detached(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copy them too, as safetensors refuses tied ones."""
    return {name: item.detach().to("cpu", copy=True).contiguous() for name, item in tensors.items()}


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
