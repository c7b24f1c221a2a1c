"""Unpack a base model that comes as one .safetensors file into a diffusers folder, once."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers.loaders.single_file_utils import fetch_diffusers_config
from safetensors import SafetensorError, safe_open

from steadytrain.core.console import first_few, say
from steadytrain.core.data.cache import cache_key, files_identity
from steadytrain.core.errors import InputError
from steadytrain.core.files import file_lock, remove_tree, writing_folder
from steadytrain.diffusion.pretrained.components import SMALL_FILE_PATTERNS, ModelFiles


@dataclass(frozen=True)
class SingleFileLayout:
    """How a family's original files name their tensors."""

    marks: tuple[str, ...]  # each occurs in some key
    parts: dict[str, tuple[str, ...]]  # how the keys of each part of the pipeline begin
    foreign_marks: tuple[str, ...] = ()  # none of these occurs
    optional_parts: tuple[str, ...] = ()  # text encoders that the pipeline can do without
    # Given the converted pipeline, the open file and whether its configs were a guess, mends what diffusers misreads.
    mend: Callable[[Any, Any, bool], None] | None = None
    # Given the keys and the header's metadata, returns what they say of the scheduler's config, or refuses the file.
    schedule: Callable[[Collection[str], Mapping[str, str]], dict[str, Any]] | None = None
    mirrors: dict[str, str] = field(default_factory=dict)  # for repositories that diffusers names and that are gone

    def fits(self, keys: Collection[str]) -> bool:
        return all(_holds_key(keys, mark) for mark in self.marks) and not _holds_key(keys, *self.foreign_marks)


def single_file_keys(path: Path) -> list[str]:
    """List a file's tensors, after refusing a file that is no base model in any family."""
    keys = list(_single_file_dtypes(path))
    if _holds_key(keys, "lora_down.", "lora_A.", "lora.down."):
        raise InputError(
            f"{path} is an adapter, not a base model. Name the model that it was trained on. "
            "Only the LoRA trainers continue from an adapter, with --init_lora."
        )
    if _holds_key(keys, ".scale_weight", ".weight_scale", ".quant_state"):
        raise InputError(f"{path} holds quantized weights. Use the model's fp16, bf16 or fp32 file.")
    return keys


def _holds_key(keys: Collection[str], *fragments: str) -> bool:
    return any(fragment in key for key in keys for fragment in fragments)


def convert_single_file(
    path: Path,
    pipeline_class: type,
    layout: SingleFileLayout,
    *,
    config: str | None,
    cache_root: Path,
    token: str | None,
) -> Path:
    """Give a pipeline folder with the file's weights, converting them unless an earlier run has.

    `config` is a repository or folder with the configs and tokenizers, and with the weights of any part that the
    file lacks. By default, diffusers chooses the repository of the official model.
    """
    config_files = Path(config).expanduser().glob("*/*") if config else ()
    schedule = _declared_schedule(path, layout)
    key = cache_key(
        files_identity([path]), pipeline_class.__name__, files_identity(config_files), config, *schedule.items()
    )
    folder = cache_root / "single-file" / key
    if (folder / "model_index.json").is_file():
        return folder

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # The system frees the lock of a killed run, and the next run clears what that one left.
        with file_lock(folder.with_suffix(".lock")):
            if not (folder / "model_index.json").is_file():
                say(f"Unpacking {path.name} into {folder}. Later runs will find it there.")
                remove_tree(folder)
                with writing_folder(folder, folder.with_suffix(".partial")) as partial:
                    pipeline = _pipeline_from_single_file(path, layout, pipeline_class, config, token)
                    pipeline.scheduler.register_to_config(**schedule)
                    pipeline.save_pretrained(partial)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{path.name} cannot be unpacked into {folder}: {error}. Free some space or set --cache_dir."
        ) from error
    return folder


def _single_file_dtypes(path: Path) -> dict[str, str]:
    """Read the type of each tensor from the header."""
    if path.suffix != ".safetensors":
        raise InputError(
            f"{path} is not a .safetensors file. Pickled models such as .ckpt can run code when they load, and are "
            "refused. Use the model's .safetensors version, or a diffusers folder."
        )
    if not path.is_file():
        raise InputError(f"--pretrained_model_name_or_path: there is no file {path}.")
    try:
        with safe_open(path, "pt") as file:
            return {key: file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118 - it is no dict
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is not a whole safetensors file ({error}). Download it again.") from error


def _pipeline_from_single_file(
    path: Path, layout: SingleFileLayout, pipeline_class: Any, config: str | None, token: str | None
) -> Any:
    dtypes = _single_file_dtypes(path)
    # The narrowest type that loses nothing: float32 would double the memory and the disk space of most files.
    stored = {dtype for key, dtype in dtypes.items() if key.endswith((".weight", ".bias")) and dtype[:2] != "F8"}
    dtype = torch.float16 if stored <= {"F16"} else torch.bfloat16 if stored == {"BF16"} else torch.float32
    absent = [part for part, prefixes in layout.parts.items() if not any(key.startswith(prefixes) for key in dtypes)]
    source = config or _default_single_file_config(path, layout)
    files = ModelFiles(source, token=token)
    try:
        folder = files.provide(SMALL_FILE_PATTERNS, needs_all=False)
        borrowed = _parts_from_config(absent, layout, files)
        pipeline = pipeline_class.from_single_file(str(path), config=str(folder), torch_dtype=dtype, **borrowed)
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
    if layout.mend:
        with safe_open(path, "pt") as file:
            layout.mend(pipeline, file, not config)
    return pipeline


def _default_single_file_config(path: Path, layout: SingleFileLayout) -> str:
    with safe_open(path, "pt") as file:  # the choice depends on names and shapes alone
        keys = file.keys()
        shapes = {key: torch.empty(file.get_slice(key).get_shape(), device="meta") for key in keys}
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
        files.weights(part, None)
        parts[part] = model_class.from_pretrained(files.folder(part), use_safetensors=True)
    return parts


def _declared_schedule(path: Path, layout: SingleFileLayout) -> dict[str, Any]:
    if not layout.schedule:
        return {}
    with safe_open(path, "pt") as file:
        return layout.schedule(file.keys(), file.metadata() or {})
