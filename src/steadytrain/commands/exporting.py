"""The work of `steadytrain export`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from steadytrain.commands.export import ExportOptions
from steadytrain.commands.saved import SavedWeights, advice_on_memory, find_base_model, open_weights
from steadytrain.core.checkpoints.names import BEST_FOLDER, CHECKPOINT_NAME, OPTIONS_FILE
from steadytrain.core.console import say
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError, NumericalError
from steadytrain.core.files import writing_folder
from steadytrain.core.lora.format import AdapterFile
from steadytrain.core.lora.merging import merged_weights
from steadytrain.core.models.nonfinite import first_nonfinite_tensor
from steadytrain.diffusion.families.known import known_families
from steadytrain.diffusion.kohya.export import EXPORT_DTYPES, export_adapter, kohya_file_name
from steadytrain.diffusion.kohya.importing import DIFFUSERS_ROLE, fitted_adapter, with_roles


def write_export(options: ExportOptions) -> None:
    saved, given = open_weights(options.weights), options.model_options()
    if saved.kind in ("controlnet", "pipeline"):
        raise InputError(f"{saved.path} needs no export: diffusers loads it with from_pretrained.")
    if saved.adapter and not options.merge:
        destination = (options.destination or _usual_destination(options.weights.expanduser(), saved)).expanduser()
        adapter, family = _adapter_to_export(saved, saved.adapter, options)
        export_adapter(
            adapter, destination, list(known_families().values()), family, options.precision, options.trigger
        )
        is_pruned = any(CHECKPOINT_NAME.fullmatch(folder.name) for folder in destination.parents)
        return say(f"Wrote {destination}" + ". It goes when its checkpoint is pruned." * is_pruned)

    _refuse([name for name in ("trigger", "family") if getattr(options, name)], "to a pipeline")
    if not saved.adapter:
        _refuse(["strength"] * (options.strength is not None), "to a whole model")
    strength = 1 if options.strength is None else options.strength
    with advice_on_memory("--precision fp16 or bf16 needs half as much."):
        _write_pipeline(saved, given, _new_folder(options.destination), options.precision or "fp32", strength)
    say(f"Wrote the pipeline {options.destination}, from {saved.path}")


def _adapter_to_export(
    saved: SavedWeights, adapter: AdapterFile, options: ExportOptions
) -> tuple[AdapterFile, str | None]:
    """Return it in diffusers' names, with its family if that is known. Other names need the base model's configs."""
    _refuse(["strength"] * (options.strength is not None), "without --merge")
    if options.pretrained_model_name_or_path:
        _refuse(["family"] * bool(options.family), "beside a base model")
        family, base = find_base_model(saved, options.model_options())
        return fitted_adapter(family(Runtime.local(device="cpu"), base), adapter), family.name
    _refuse(list(options.model_options()), "without --merge or --base_model")
    adapter = with_roles(adapter)
    if foreign := [name for name in adapter.alphas if not DIFFUSERS_ROLE.match(name)]:
        if foreign[0].startswith(("lora_", "diffusion_model.")):
            raise InputError(f"{adapter.path} is in kohya's format already.")
        raise InputError(f"{adapter.path} adapts {foreign[0]}. To read such names, give the model with --base_model.")
    return adapter, options.family


def _refuse(names: list[str], when: str) -> None:
    if names:
        raise InputError(f"--{names[0]} does not apply {when}.")


def _usual_destination(named: Path, saved: SavedWeights) -> Path:
    home = saved.path.parent
    if named.is_dir() and home != named:  # the newest checkpoint of a run that goes on
        return named / kohya_file_name(named, int(re.findall("[0-9]+", home.name)[0]))
    if home.resolve().name == BEST_FOLDER and ((run := home.resolve().parent) / OPTIONS_FILE).exists():
        return run / kohya_file_name(run, BEST_FOLDER)
    return home / kohya_file_name(home)


def _new_folder(destination: Path | None) -> Path:
    if destination is None or destination.suffix == ".safetensors":
        raise InputError("A pipeline is a folder. Name a new one after the weights, as in `export my-run my-model`.")
    destination = destination.expanduser().resolve()
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination} exists already. Name a new folder for the pipeline.")
    return destination


def _write_pipeline(
    saved: SavedWeights, given: Mapping[str, Any], destination: Path, precision: str, strength: float
) -> None:
    """One model is in memory at a time, and the folder gets its name only when it is whole."""
    family, options = find_base_model(saved, given)
    model = family(Runtime.local(device="cpu"), options)
    base, adapter = model.pipeline, saved.adapter and fitted_adapter(model, saved.adapter)
    changed = adapter.roles if adapter else [model.denoiser_role]
    own_vae = ["vae"] * bool(model.separate_vae())
    try:
        with writing_folder(destination) as staging:
            for role in changed + own_vae:
                part = base.load(role, EXPORT_DTYPES["fp32" if role == "vae" else precision])
                if adapter:
                    for name, weight in merged_weights(adapter, role, part.state_dict(), strength):
                        part.get_parameter(name).data.copy_(weight)
                elif role in changed:
                    saved.copy_into(part)
                if spoiled := first_nonfinite_tensor(part.state_dict()):
                    raise NumericalError(f"{role}.{spoiled} is not finite in {precision}. Nothing was written.")
                part.save_pretrained(staging / role)
                del part
            base.scheduler(**model.scheduling()).save_pretrained(staging / "scheduler")
            base.copy_to(staging, leaving_out=(*changed, *own_vae, "scheduler"))
    except (OSError, SafetensorError) as error:
        raise InputError(f"{destination} cannot be written: {error}.") from error
