"""Unpack a base model that comes as one file, with its VAE and text encoders, into a diffusers folder, once."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers.loaders.single_file_utils import fetch_diffusers_config
from safetensors import SafetensorError
from safetensors.torch import save_file

from steadytrain.core.console import first_few, say
from steadytrain.core.data.cache import cache_key, files_identity
from steadytrain.core.errors import InputError
from steadytrain.core.files import file_lock, remove_tree, writing_folder
from steadytrain.diffusion.pretrained.components import SMALL_FILE_PATTERNS, ModelFiles
from steadytrain.diffusion.pretrained.quantized import refuse_quantized_files
from steadytrain.diffusion.pretrained.single_file import USUAL_PREFIX, SingleFile, SingleFileLayout


def convert_single_file(
    file: SingleFile,
    pipeline_class: type,
    layout: SingleFileLayout,
    config: str | None,
    cache_root: Path,
    token: str | None,
) -> Path:
    """Give a pipeline folder with the file's weights, converting them unless an earlier run has.

    `config` is a repository or folder with the configs and tokenizers, and with the weights of any part that the
    file lacks. By default, diffusers chooses the repository of the official model.
    """
    config_files = Path(config).expanduser().glob("*/*") if config else ()
    path, schedule = file.path, layout.declared_schedule(file)
    key = cache_key(
        files_identity([path]), pipeline_class.__name__, files_identity(config_files), config, *schedule.items()
    )
    # The forecast of earlier releases could leave zeros for weights under the bare key.
    folder = cache_root / "single-file" / f"{key}-2"
    if (folder / "model_index.json").is_file():
        return folder

    staging = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # The system frees the lock of a killed run, and the next run clears what that one left.
        with file_lock(folder.with_suffix(".lock")):
            if not (folder / "model_index.json").is_file():
                say(f"Unpacking {path.name} into {folder}. Later runs will find it there.")
                remove_tree(folder)
                with writing_folder(folder, staging) as partial, _plain_copy(file, partial) as plain:
                    pipeline = _pipeline_from_single_file(file, plain, layout, pipeline_class, config, token)
                    pipeline.scheduler.register_to_config(**schedule)
                    pipeline.save_pretrained(partial)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{path.name} cannot be unpacked into {folder}: {error}. Free some space or set --cache_dir."
        ) from error
    return folder


@contextlib.contextmanager
def _plain_copy(file: SingleFile, folder: Path) -> Iterator[Path]:
    """A pipeline loads only from a path. diffusers unpickles all but .safetensors, and passes over fp8's scales."""
    if file.path.suffix == ".safetensors" and not file.scales and file.prefix in (USUAL_PREFIX, ""):
        yield file.path
        return
    names = {key: USUAL_PREFIX + key.removeprefix(file.prefix) for key in file.denoiser_keys}
    copy = folder / "plain.safetensors"
    save_file({names.get(key, key): value for key, value in file.read(file.shapes, file.dtype).items()}, copy)
    yield copy
    copy.unlink()


def _pipeline_from_single_file(
    file: SingleFile, plain: Path, layout: SingleFileLayout, pipeline_class: Any, config: str | None, token: str | None
) -> Any:
    path, dtype = file.path, file.dtype
    absent = [part for part, prefixes in layout.parts.items() if not file.begins(*prefixes)]
    source = config or _official_config(file, layout)
    files = ModelFiles(source, token=token)
    try:
        folder = files.provide(SMALL_FILE_PATTERNS, needs_all=False)
        borrowed = _parts_from_config(absent, layout, files)
        pipeline = pipeline_class.from_single_file(str(plain), config=str(folder), torch_dtype=dtype, **borrowed)
    except MemoryError:
        raise
    except Exception as error:  # a config that does not fit surfaces as anything from KeyError to an OSError
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(
            f"{path} cannot be loaded with the configs of {source}: {cause}\n"
            "Set --single_file_config to a diffusers repository or folder of the same architecture"
            + (f", with weights for what the file lacks: {', '.join(absent)}." if absent else ".")
        ) from error

    for part, model in pipeline.components.items():
        weights = model.named_parameters() if isinstance(model, torch.nn.Module) else ()
        if unfilled := [name for name, weight in weights if weight.is_meta]:
            raise InputError(
                f"{path} lacks weights that the {part} of {source} has: {first_few(unfilled, 3)}. "
                "Set --single_file_config to a diffusers repository or folder of the same architecture."
            )
    file.require_size_of(next(filter(None, map(pipeline.components.get, ("unet", "transformer")))), source)
    if layout.mend:
        layout.mend(pipeline, file)
    return pipeline


def _official_config(file: SingleFile, layout: SingleFileLayout) -> str:
    """diffusers chooses by names and shapes alone."""
    shapes = {key: torch.empty(shape, device="meta") for key, shape in file.shapes.items()}
    name = fetch_diffusers_config(shapes)["pretrained_model_name_or_path"]
    return layout.mirrors.get(name, name)


def _parts_from_config(absent: list[str], layout: SingleFileLayout, files: ModelFiles) -> dict[str, Any]:
    parts: dict[str, Any] = {}
    for part in absent:
        # An optional part may have ten gigabytes, which are never downloaded unasked.
        if part in layout.optional_parts and not any(Path(files.name, part).expanduser().glob("*.safetensors")):
            say(f"The file has no {part}, so prompts are read by the other encoders alone.")
            parts |= {part: None, part.replace("text_encoder", "tokenizer"): None}
            continue
        say(f"The file has no {part}, so that of {files.name} is used.")
        library, class_name = files.read_json("model_index.json")[part]
        model_class = getattr(diffusers if library == "diffusers" else transformers, class_name)
        refuse_quantized_files(files.weights(part, None))
        parts[part] = model_class.from_pretrained(files.folder(part), use_safetensors=True)
    return parts
