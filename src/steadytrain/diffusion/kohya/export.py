"""Export an adapter in kohya's format, for sd-scripts, ComfyUI and A1111, with a header that says how it was trained.

A layer's path is joined with underscores behind a prefix for its model, and the layer has the tensors
`lora_down.weight`, `lora_up.weight` and `alpha`. A loader adds `alpha / rank * up @ down` to the layer's weight.
"""

import contextlib
import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from steadytrain.core.checkpoints.manifest import options_behind, read_manifest
from steadytrain.core.console import first_few, warn
from steadytrain.core.errors import InputError, NumericalError, RunError
from steadytrain.core.files import is_hub_name, write_atomically
from steadytrain.core.loop.run import Run
from steadytrain.core.lora.format import AdapterFile, diffusers_header, read_adapter, stored_key
from steadytrain.diffusion.kohya.names import KohyaNames

EXPORT_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
HEADER_FAMILY_KEY = "steadytrain.family"
HEADER_OPTIONS_KEY = "steadytrain.options"
BASE_MODEL_OPTION = "pretrained_model_name_or_path"
# Exports get passed around, so of the options that are text they carry only these. The others hold paths and prompts.
SHAREABLE_TEXT_OPTIONS = (
    *("family", "revision", "variant", "prediction_type", "mixed_precision", "quantize_base", "lora_layers"),
    *("optimizer", "lr_scheduler", "weighting_scheme", "timestep_shift"),
)
HEADER_NAMES_OF_OPTIONS = {
    "learning_rate": "ss_learning_rate",
    "lr_scheduler": "ss_lr_scheduler",
    "optimizer": "ss_optimizer",
    "train_batch_size": "ss_batch_size_per_device",
    "gradient_accumulation_steps": "ss_gradient_accumulation_steps",
    "mixed_precision": "ss_mixed_precision",
    "seed": "ss_seed",
    "clip_skip": "ss_clip_skip",
    "max_token_length": "ss_max_token_length",
    "zero_terminal_snr": "ss_zero_terminal_snr",
    "noise_offset": "ss_noise_offset",
    "snr_gamma": "ss_min_snr_gamma",
}


def kohya_file_name(folder: Path, mark: str | int = "") -> str:
    """Name the export, relative to the output folder. The tools list adapters by file name. `mark` may be a step."""
    ending = f"-step-{mark:06d}" if isinstance(mark, int) else mark and f"-{mark}"
    return f"kohya/{folder.resolve().name}{ending}.safetensors"


def export_adapter(
    source: AdapterFile,
    destination: Path,
    families: Sequence[Any],
    name: str | None = None,
    precision: str | None = None,
    trigger: str | None = None,
) -> None:
    """`name` says which of the families the adapter is for, where it does not tell.

    Without a `precision` the tensors keep their type, and without a `trigger` it is that of the run.
    """
    if destination.suffix != ".safetensors":
        raise InputError(f"{destination} must end in .safetensors, or ComfyUI and A1111 will not list it.")
    if os.path.exists(destination) and destination.samefile(source.path):  # noqa: PTH110 - it never raises
        raise InputError(f"{destination} is the adapter itself. Export it under another name.")
    names = _write_kohya_file(source, _family_of_adapter(source, families, name), destination, precision, trigger)
    if source.uses_dora:
        warn(
            "This is a DoRA adapter, and the tools normalise DoRA in their own ways: ComfyUI comes close to the "
            "trained model, and A1111 does not. For an exact match there, train without --use_dora."
            + f" diffusers would drop this file's magnitudes, so give it {source.path}."
            * (not names.keeps_names)
        )
    if names.caveat:
        warn(names.caveat)


def _family_of_adapter(source: AdapterFile, families: Sequence[Any], name: str | None) -> Any:
    trained_with = options_behind(source.path)
    recorded, by_name = trained_with.get("family"), {family.name: family for family in families}
    if name and recorded and name != recorded:
        raise InputError(f"--family is {name}, but {source.path} was trained on {recorded}.")
    if name := name or recorded:
        if str(name) not in by_name:
            raise InputError(f"There is no model family {name!r}. The families are {', '.join(by_name)}.")
        return by_name[name]
    found = [family for family in by_name.values() if family.kohya.recognises(source, trained_with)]
    if found and all(issubclass(family, found[0]) for family in found):  # an editing model has its parent's layers
        return found[0]
    raise InputError(
        f"{source.path} adapts {first_few(list(source.alphas), 1)}, which does not show its model family. If it is "
        f"one of {', '.join(by_name)}, name it with --family. Adapters of other models cannot be exported."
    )


def _is_our_export(path: Path) -> bool:
    with contextlib.suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        return HEADER_FAMILY_KEY in (file.metadata() or {})
    return False


def _write_kohya_file(
    source: AdapterFile, family: Any, destination: Path, precision: str | None = None, trigger: str | None = None
) -> KohyaNames:
    if os.path.exists(destination) and not _is_our_export(destination):  # noqa: PTH110
        raise InputError(
            f"{destination} exists, and is no export of steadytrain's. Move it, or export to another name."
        )
    if family.kohya.names is None:
        raise InputError(f"{source.path} is for {family.title}, whose adapters cannot be exported.")
    if broken := [key for key, tensor in source.tensors.items() if not tensor.float().isfinite().all()]:
        raise NumericalError(
            f"{source.path} has NaN or infinite values in {first_few(broken)}. Use an earlier checkpoint."
        )
    names = family.kohya.names(source)
    tensors = _kohya_tensors(source, names, family.title)
    for key, tensor in tensors.items():
        if precision and not key.endswith(".alpha"):
            tensors[key] = tensor.to(EXPORT_DTYPES[precision])
        if not tensors[key].float().isfinite().all():
            raise NumericalError(f"{key} of {source.path} is too large for {precision or 'its type'}. Export in fp32.")
    header = _training_header(source, trigger) | {HEADER_FAMILY_KEY: family.name, **names.header}
    header["modelspec.title"] = destination.stem
    rank, alpha = max((source.rank(layer), alpha) for layer, alpha in source.alphas.items())
    if names.keeps_names:  # the scale is multiplied in
        header |= diffusers_header(source.tensors, rank, rank, {layer: source.rank(layer) for layer in source.alphas})
    else:
        header |= {"ss_network_module": "networks.lora", "ss_network_dim": rank, "ss_network_alpha": alpha}
    copies = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}  # split layers share a tensor
    texts = {key: str(value).encode(errors="replace").decode() for key, value in header.items()}
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(destination, safetensors.torch.save(copies, {"format": "pt"} | texts))
    except OSError as error:
        raise InputError(f"{destination} cannot be written: {error.strerror}.") from error
    return names


def export_each_checkpoint(run: Run, model: Any) -> None:
    """From now on, keep an export of each checkpoint where pruning does not reach."""
    if model.kohya.names is None:
        raise InputError(f"--export_kohya: adapters of {model.title} cannot be exported.")
    export = run.checkpoints.after_saving = functools.partial(_export_checkpoint, type(model), model.options)
    folder, resumed = Path(model.options.output_dir), run.resumed
    if resumed and resumed.manifest and resumed.path == folder / f"checkpoint-{resumed.step}":
        is_missing = not (folder / kohya_file_name(folder, resumed.step)).exists()  # after a kill between the two
        if is_missing and run.ranks.is_main and not model.options.dry_run:
            export(resumed.path, resumed.step)


def shareable_options(options: Mapping[str, Any]) -> dict[str, Any]:
    def is_number(value: Any) -> bool:
        return all(isinstance(item, int | float) for item in (value if isinstance(value, list) else [value]))

    kept = {name: value for name, value in options.items() if is_number(value) or name in SHAREABLE_TEXT_OPTIONS}
    base = str(options.get(BASE_MODEL_OPTION) or "")
    if "/" in base and is_hub_name(base) and not base.endswith(".safetensors") and not Path(base).exists():
        kept[BASE_MODEL_OPTION] = base
    return {name: value for name, value in kept.items() if value is not None}


def _export_checkpoint(family: Any, options: Any, checkpoint: Path, step: int) -> None:
    destination = Path(options.output_dir, kohya_file_name(Path(options.output_dir), step))
    try:
        _write_kohya_file(read_adapter(checkpoint), family, destination, options.export_precision)
    except RunError as error:
        warn(f"{checkpoint.name} was not exported, which does not affect the training: {error}")


def _training_header(source: AdapterFile, trigger: str | None) -> dict[str, Any]:
    """Use the keys of sd-scripts and ModelSpec, which A1111 and the model sites show."""
    options, header = options_behind(source.path), dict[str, Any]()
    if options:
        shared = shareable_options(options)
        header = {key: shared[name] for name, key in HEADER_NAMES_OF_OPTIONS.items() if name in shared}
        header |= {"ss_steps": read_manifest(source.path.parent).weights_step, HEADER_OPTIONS_KEY: json.dumps(shared)}
        base = str(options.get(BASE_MODEL_OPTION, "")).rstrip("/\\")
        header["ss_sd_model_name"] = shared.get(BASE_MODEL_OPTION) or re.split(r"[/\\]", base)[-1]
        if side := shared.get("resolution"):
            header |= {"ss_resolution": (side, side), "modelspec.resolution": f"{side}x{side}"}
        if predicts := shared.get("prediction_type"):
            header["modelspec.prediction_type"] = str(predicts).removesuffix("_prediction")
    if trigger := str(trigger or options.get("caption_prefix") or options.get("instance_prompt") or "").strip(", "):
        header |= {"modelspec.trigger_phrase": trigger, "ss_training_comment": f"Trigger words: {trigger}"}
    return header


def _kohya_tensors(source: AdapterFile, names: KohyaNames, title: str) -> dict[str, torch.Tensor]:
    tensors, prefixes = dict[str, torch.Tensor](), names.prefixes
    for layer, alpha in source.alphas.items():
        role, _, path = layer.partition(".")
        if role not in prefixes:
            raise InputError(
                f"{source.path} adapts {layer}. Of {title}, only {first_few(list(prefixes))} can be exported."
            )
        down, up = (source.tensors[f"{layer}.lora_{half}.weight"] for half in "AB")
        if names.keeps_names:
            name = layer
            tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up * (alpha / len(down))}
        else:
            name = f"{prefixes[role]}_{names.renamed.get(layer, path).replace('.', '_')}"
            tensors |= {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}
            tensors[f"{name}.alpha"] = torch.tensor(alpha, dtype=torch.float32)
        if (magnitude := source.tensors.get(f"{layer}.lora_magnitude_vector")) is not None:
            # The shape tells loaders that there is one magnitude for each output, rather than for each input.
            tensors[f"{name}.dora_scale"] = magnitude.reshape(-1, *[1] * (down.dim() - 1))
            if names.keeps_names:  # diffusers drops that key and reads this one, which ComfyUI passes over
                tensors[stored_key(f"{name}.lora_magnitude_vector")] = magnitude
    return tensors
