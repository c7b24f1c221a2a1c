"""Find the weights that a path stands for, and the base model that they belong to. Nothing is locked or written."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from steadytrain.core.checkpoints.folder import OutputFolder
from steadytrain.core.checkpoints.format import (
    DamagedCheckpointError,
    options_behind,
    read_manifest,
)
from steadytrain.core.checkpoints.names import BEST_FOLDER, MANIFEST_NAME, OPTIONS_FILE, STEP_EXPORT_NAME
from steadytrain.core.console import first_few, warn
from steadytrain.core.errors import InputError
from steadytrain.core.lora.applying import adapted_modules
from steadytrain.core.lora.format import ADAPTER_FILE, PEFT_ADAPTER_FILE, AdapterFile, read_adapter
from steadytrain.core.models.pretrained import hide_loading_bars, locate_model
from steadytrain.core.models.weights import EXTRA_FILE, copy_strictly
from steadytrain.core.options.fields import option_types
from steadytrain.core.stages import is_out_of_memory
from steadytrain.diffusion.families.family import Family
from steadytrain.diffusion.families.known import known_families
from steadytrain.diffusion.families.sdxl import SDXL, SDXLWithEDM
from steadytrain.diffusion.kohya.format import BASE_MODEL_OPTION, HEADER_OPTIONS_KEY, shareable_options
from steadytrain.diffusion.kohya.names import in_diffusers_names
from steadytrain.diffusion.options import BaseModelOptions
from steadytrain.diffusion.pretrained.pipeline import MODEL_FLAG, PretrainedPipeline
from steadytrain.diffusion.pretrained.single_file import single_file_keys
from steadytrain.diffusion.weights import read_model_folder

# Where a trained model lies in a checkpoint or a result. An EMA comes first, as it would become the result.
MODEL_PLACES = ("unet_ema", "transformer_ema", "controlnet_ema", "unet", "transformer", "controlnet", "")
OPTIONS_OF_ONE_BASE = ("revision", "variant", "single_file_config")


@dataclass(frozen=True)
class SavedWeights:
    kind: str  # adapter, denoiser, controlnet or pipeline
    path: Path  # of the adapter's file, or the model's folder
    options: dict[str, Any]  # of the run, as far as they are known
    step: int | None
    label: str
    adapter: AdapterFile | None = None

    def copy_into(self, model: Any) -> None:
        try:
            copy_strictly(model.state_dict(), read_model_folder(self.path))
        except InputError as error:
            raise InputError(f"Cannot use {self.path}: {error}.") from error


def open_weights(path: Path) -> SavedWeights:
    """The output folder of a run that has not finished stands for its newest checkpoint."""
    path = path.expanduser()
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    is_unfinished = (path / OPTIONS_FILE).is_file() and not (path / MANIFEST_NAME).exists()
    if is_unfinished and (states := OutputFolder(path).states()):
        path = states[-1][1]
    if path.is_dir() and (path / EXTRA_FILE).exists():
        warn(f"{path / EXTRA_FILE} is left out: only the script that trained it knows its use.")
    if not path.is_dir() or any((path / name).exists() for name in (ADAPTER_FILE, PEFT_ADAPTER_FILE)):
        return _open_adapter(path)

    manifest = read_manifest(path) if (path / MANIFEST_NAME).exists() else None
    options, step = (manifest.options, manifest.step) if manifest else ({}, None)
    if (path / "model_index.json").exists():
        return SavedWeights("pipeline", path, options, step, str(path))
    for folder in (path / place for place in MODEL_PLACES):
        if any(folder.glob("diffusion_pytorch_model*.safetensors")):
            is_controlnet = _json_object(folder / "config.json").get("_class_name") == "ControlNetModel"
            return SavedWeights("controlnet" if is_controlnet else "denoiser", folder, options, step, str(path))
    if is_unfinished:
        raise InputError(f"The run in {path} has saved no weights yet. Wait for its first checkpoint.")
    raise InputError(f"{path} holds no adapter and no image model. Give an output folder, a checkpoint or a file.")


def open_every_step(folder: Path) -> list[SavedWeights]:
    """Open the checkpoints, the best weights and the result, and the exports that have outlived their checkpoints."""
    if not (folder := folder.expanduser()).is_dir():
        raise InputError(f"--checkpoints: {folder} is no output folder.")
    exports = ((STEP_EXPORT_NAME.match(path.name), path) for path in folder.glob("kohya/*.safetensors"))
    places = {int(match[1]): path for match, path in exports if match} | dict(OutputFolder(folder).states())
    marks: dict[int, str] = {}
    for place, mark in ((folder, ""), (folder / BEST_FOLDER, " (best)")):
        with contextlib.suppress(DamagedCheckpointError):
            places[step := read_manifest(place).step], marks[step] = place, mark
    found = []
    for step, place in sorted(places.items()):
        with unless_pruned(place):
            found.append(replace(open_weights(place), step=step, label=f"step {step}{marks.get(step, '')}"))
    if not found:
        raise InputError(f"--checkpoints: {folder} holds no checkpoint.")
    return found


@contextlib.contextmanager
def unless_pruned(path: Path) -> Iterator[None]:
    """A live run may remove a checkpoint at any moment."""
    try:
        yield
    except (InputError, FileNotFoundError):
        if path.exists():
            raise
        warn(f"The run has just pruned {path}, so it is left out.")


@contextlib.contextmanager
def advice_on_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"Out of memory. {advice}\n{error}") from error


def find_base_model(saved: SavedWeights, given: Mapping[str, Any]) -> tuple[type[Family], BaseModelOptions]:
    """Return the family and the options that open the base model as the run did, but for what is `given`."""
    hide_loading_bars()
    if saved.kind == "pipeline":
        if BASE_MODEL_OPTION in given:
            raise InputError(f"{MODEL_FLAG}: {saved.path} is a whole pipeline, and needs no base model. Drop the flag.")
        given = {**given, BASE_MODEL_OPTION: str(saved.path)}
    replaced = OPTIONS_OF_ONE_BASE if BASE_MODEL_OPTION in given else ()
    values = {name: value for name, value in saved.options.items() if name not in replaced} | dict(given)
    if not values.get(BASE_MODEL_OPTION):
        raise InputError(f"{saved.label} does not say which base model it is for. Name it with {MODEL_FLAG}.")
    try:
        family = _family_of_base(_options_from(values, BaseModelOptions))
    except InputError as error:
        if BASE_MODEL_OPTION in given:
            raise
        raise InputError(f"{error}\nThat is the base model that {saved.label} has recorded.") from error
    for name in given.keys() - option_types(family.options_class).keys():
        raise InputError(f"--{name} does not apply to {family.title}. Drop it.")
    options = _options_from(values, family.options_class)
    vars(options)["resolution"] = values.get("resolution", 0)  # at which the flow models draw
    return SDXLWithEDM if family is SDXL else family, options


def fitted_adapter(adapter: AdapterFile, model: Family) -> AdapterFile:
    """Translate the adapter for the model, and try it on the outline of the denoiser."""
    adapter, role = in_diffusers_names(model, adapter), model.denoiser_role
    if foreign := [name for name in adapter.roles if name not in (role, *model.clip_roles)]:
        raise InputError(f"{adapter.path} adapts {first_few(foreign)}, so it is not for {model.title}.")
    adapted_modules(adapter, role, model.pipeline.on_meta(role))
    return adapter


def _open_adapter(path: Path) -> SavedWeights:
    adapter = read_adapter(path)
    home = adapter.path.parent
    if options := options_behind(adapter.path):
        return SavedWeights("adapter", adapter.path, options, read_manifest(home).step, str(path), adapter)
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        options = shareable_options(dict(json.loads(adapter.header.get(HEADER_OPTIONS_KEY, "{}"))))
    if not adapter.path.exists():
        raise InputError(f"{adapter.path} was removed while it was being read. Run the command again.")
    # An export's header leaves out paths, and the best weights get their manifest last.
    run = home.resolve().parent if home.resolve().name in ("kohya", BEST_FOLDER) else home
    options = _json_object(run / OPTIONS_FILE) | options
    return SavedWeights("adapter", adapter.path, options, None, str(path), adapter)


def _json_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: it holds no JSON object.") from error


def _options_from(values: Mapping[str, Any], options_class: type[BaseModelOptions]) -> Any:
    try:
        return options_class(**{name: values[name] for name in option_types(options_class) if name in values})
    except TypeError as error:
        raise InputError(f"The options that are recorded with the weights are damaged: {error}.") from error


def _family_of_base(options: BaseModelOptions) -> type[Family]:
    source, families = locate_model(options.pretrained_model_name_or_path, MODEL_FLAG), known_families().values()
    if isinstance(source, Path) and source.is_file():
        keys = single_file_keys(source)
        found = (family for family in families if family.single_file and family.single_file.fits(keys))
    else:
        classes = PretrainedPipeline(options, source, "").classes
        found = (family for family in families if family.fits(classes))
    if (family := next(found, None)) is None:
        raise InputError(f"{MODEL_FLAG}: {source} is no model of the families {', '.join(known_families())}.")
    return family
