"""Find the weights that a path stands for, and the base model that they belong to. Nothing is locked or written."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from steadytrain.core.checkpoints.manifest import options_behind, read_manifest, read_record
from steadytrain.core.checkpoints.names import BEST_FOLDER, EARLIER_RUNS, MANIFEST_NAME, STEP_EXPORT_NAME
from steadytrain.core.checkpoints.reading import RunFolder
from steadytrain.core.console import warn
from steadytrain.core.errors import InputError
from steadytrain.core.lora.format import (
    ADAPTER_FILE,
    PEFT_ADAPTER_FILE,
    AdapterFile,
    read_adapter,
    refuse_earlier_result,
)
from steadytrain.core.models.pretrained import hide_loading_bars
from steadytrain.core.models.weights import EXTRA_FILE, copy_strictly
from steadytrain.core.options.fields import BaseOptions, option_rules, option_types
from steadytrain.core.options.parser import field_value
from steadytrain.core.stages import is_out_of_memory
from steadytrain.diffusion.families.family import Family
from steadytrain.diffusion.families.known import known_families
from steadytrain.diffusion.families.sdxl import SDXL, SDXLWithEDM
from steadytrain.diffusion.kohya.export import BASE_MODEL_OPTION, HEADER_OPTIONS_KEY, shareable_options
from steadytrain.diffusion.options import BaseModelOptions, ImageOptions
from steadytrain.diffusion.pretrained.opening import family_of_base
from steadytrain.diffusion.pretrained.pipeline import MODEL_FLAG
from steadytrain.diffusion.weights import read_model_folder

# Where a trained model lies in a checkpoint or a result. An EMA comes first, as it would become the result.
MODEL_PLACES = ("unet_ema", "transformer_ema", "controlnet_ema", "unet", "transformer", "controlnet", "")
OPTIONS_OF_ONE_BASE = ("revision", "variant", "single_file_config")


@dataclass(frozen=True)
class SavedWeights:
    kind: str  # adapter, denoiser, controlnet or pipeline
    path: Path  # of the adapter's file, or the model's folder
    options: dict[str, Any]  # of the run, as far as they are known
    label: str
    adapter: AdapterFile | None = None

    def recorded(self, name: str, options_class: type[BaseOptions], field: str | None = None) -> Any:
        """Return one of the run's options, held to the type and the limits of a field. None if it is not recorded."""
        if (value := self.options.get(name)) is None:
            return None
        source, field = f"The options recorded with {self.label} are damaged: {name}", field or name
        value = field_value(options_class, field, value, source)
        if not isinstance(value, list | None) and (demand := option_rules(options_class, field).demand(value)):
            raise InputError(f"{source} must be {demand}.")
        return value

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
    if (run := RunFolder(path)).is_unfinished:
        if not (states := run.states()):
            raise InputError(
                f"The last run in {path} has saved no weights: it has failed, or not reached its first checkpoint. "
                f"What an earlier run left is kept in {EARLIER_RUNS}/."
            )
        path = states[-1][1]
    refuse_earlier_result(path)
    if path.is_dir() and (path / EXTRA_FILE).exists():
        warn(f"{path / EXTRA_FILE} is left out: only the script that trained it knows its use.")
    if not path.is_dir() or any((path / name).exists() for name in (ADAPTER_FILE, PEFT_ADAPTER_FILE)):
        return _open_adapter(path)

    options = read_manifest(path).options if (path / MANIFEST_NAME).exists() else {}
    if (path / "model_index.json").exists():
        return SavedWeights("pipeline", path, options, str(path))
    for folder in (path / place for place in MODEL_PLACES):
        if any(folder.glob("diffusion_pytorch_model*.safetensors")):
            is_controlnet = _json_object(folder / "config.json").get("_class_name") == "ControlNetModel"
            return SavedWeights("controlnet" if is_controlnet else "denoiser", folder, options, str(path))
    raise InputError(f"{path} holds no adapter and no image model. Give an output folder, a checkpoint or a file.")


def open_every_step(folder: Path) -> list[SavedWeights]:
    """Open the checkpoints, the best weights and the result, and the exports that have outlived their checkpoints."""
    if not (folder := folder.expanduser()).is_dir():
        raise InputError(f"--checkpoints: {folder} is no output folder.")
    exports = ((STEP_EXPORT_NAME.match(path.name), path) for path in folder.glob("kohya/*.safetensors"))
    places = {int(match[1]): path for match, path in exports if match} | RunFolder(folder).weights_by_step()
    found = []
    for step, place in sorted(places.items()):
        with unless_pruned(place):
            label = f"step {step}" + " (best)" * (place == folder / BEST_FOLDER)
            found.append(replace(open_weights(place), label=label))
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
    replaced = [*given, *(OPTIONS_OF_ONE_BASE if BASE_MODEL_OPTION in given else ())]

    def options_for(kind: type[BaseModelOptions]) -> BaseModelOptions:
        values = {
            name: given.get(name) if name in replaced else saved.recorded(name, kind) for name in option_types(kind)
        }
        return kind(**{name: value for name, value in values.items() if value is not None})

    if not {**saved.options, **given}.get(BASE_MODEL_OPTION):
        raise InputError(f"{saved.label} does not say which base model it is for. Name it with {MODEL_FLAG}.")
    options = options_for(BaseModelOptions)
    try:
        family = family_of_base(options, known_families().values())
    except InputError as error:
        if BASE_MODEL_OPTION in given:
            raise
        raise InputError(f"{error}\nThat is the base model that {saved.label} has recorded.") from error
    trained = known_families().get(str(saved.options.get("family")))
    if trained and family.pipeline_class in trained.other_pipelines:
        family = trained
    for name in given.keys() - option_types(family.options_class).keys():
        raise InputError(f"--{name} does not apply to {family.title}. Drop it.")
    options = options_for(family.options_class)
    vars(options).update(options.resolve(saved.options))
    options.resolution = saved.recorded("resolution", ImageOptions) or 0  # at which the flow models draw
    return SDXLWithEDM if family is SDXL else family, options


def _open_adapter(path: Path) -> SavedWeights:
    adapter = read_adapter(path)
    home = adapter.path.parent
    if options := options_behind(adapter.path):
        return SavedWeights("adapter", adapter.path, options, str(path), adapter)
    with contextlib.suppress(ValueError):
        options = shareable_options(read_record(adapter.header.get(HEADER_OPTIONS_KEY, "{}")))
    if not adapter.path.exists():
        raise InputError(f"{adapter.path} was removed while it was being read. Run the command again.")
    if home.resolve().name in ("kohya", BEST_FOLDER):  # a header leaves out paths, and best/ gets its manifest last
        options = RunFolder(home.resolve().parent).options() | options
    return SavedWeights("adapter", adapter.path, options, str(path), adapter)


def _json_object(path: Path) -> dict[str, Any]:
    try:
        return read_record(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is damaged: it holds no JSON object.") from error
