"""Unpack a base model that comes as one .safetensors file into a diffusers folder, once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers.loaders.single_file_utils import fetch_diffusers_config
from filelock import FileLock
from safetensors import SafetensorError, safe_open

from steadytrain.core.cache import cache_key, files_identity
from steadytrain.core.console import first_few, say, warn
from steadytrain.core.errors import InputError
from steadytrain.core.files import flush_to_disk, remove_tree


@dataclass(frozen=True)
class _SingleFileLayout:
    title: str
    script: str
    parts: dict[str, tuple[str, ...]]  # how the keys of each part of the pipeline begin


_SINGLE_FILE_LAYOUTS = {
    "StableDiffusionPipeline": _SingleFileLayout(
        "a Stable Diffusion 1.x or 2.x",
        "train_text_to_image_lora.py",
        {"vae": ("first_stage_model.",), "text_encoder": ("cond_stage_model.",)},
    ),
    "StableDiffusionXLPipeline": _SingleFileLayout(
        "an SDXL",
        "train_text_to_image_lora_sdxl.py",
        {
            "vae": ("first_stage_model.",),
            "text_encoder": ("conditioner.embedders.0.",),
            "text_encoder_2": ("conditioner.embedders.1.",),
        },
    ),
    "StableDiffusion3Pipeline": _SingleFileLayout(
        "an SD3",
        "train_dreambooth_lora_sd3.py",
        {
            "vae": ("first_stage_model.",),
            "text_encoder": ("text_encoders.clip_l.",),
            "text_encoder_2": ("text_encoders.clip_g.",),
            "text_encoder_3": ("text_encoders.t5xxl.",),
        },
    ),
}
_SD3_CLIP_PROJECTION = "text_encoders.clip_l.transformer.text_projection.weight"


def unpack_single_file(
    path: Path, pipeline_class: type, *, config: str | None, cache_root: Path, token: str | None
) -> Path:
    """Give a pipeline folder with the file's weights, converting them unless an earlier run has.

    `config` is a repository or folder with the configs and tokenizers, and with the weights of any part that the
    file lacks. By default, diffusers chooses the repository of the official model.
    """
    dtypes = _single_file_dtypes(path)
    _check_single_file_family(path, dtypes, pipeline_class)
    config_files = Path(config).expanduser().glob("*/*") if config else ()
    key = cache_key(files_identity([path]), pipeline_class.__name__, files_identity(config_files), config)
    folder = cache_root / "single-file" / key
    if (folder / "model_index.json").is_file():
        return folder

    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # The system frees the lock of a killed run, and the next run clears what that one left.
        with FileLock(folder.with_suffix(".lock")):
            if not (folder / "model_index.json").is_file():
                say(f"Unpacking {path.name} into {folder}. Later runs will find it there.")
                remove_tree(partial)
                remove_tree(folder)
                try:
                    _pipeline_from_single_file(path, dtypes, pipeline_class, config, token).save_pretrained(partial)
                    for written in [*partial.rglob("*"), partial]:
                        flush_to_disk(written)
                    partial.rename(folder)
                finally:
                    remove_tree(partial)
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


def _check_single_file_family(path: Path, dtypes: dict[str, str], pipeline_class: type) -> None:
    def holds(*fragments: str) -> bool:
        return any(fragment in key for key in dtypes for fragment in fragments)

    if holds("lora_down.", "lora_A.", "lora.down."):
        raise InputError(f"{path} is an adapter, not a base model. To continue from an adapter, use --init_lora.")
    if holds(".scale_weight", ".weight_scale", ".quant_state"):
        raise InputError(f"{path} holds quantized weights. Use the model's fp16, bf16 or fp32 file.")
    if holds("joint_blocks."):
        found = "StableDiffusion3Pipeline"
    elif holds("model.diffusion_model.input_blocks."):
        found = "StableDiffusionXLPipeline" if holds(".label_emb.") else "StableDiffusionPipeline"
    else:
        raise InputError(
            f"{path} is not an SD, SDXL or SD3 model in the original layout; it holds {first_few(list(dtypes), 2)}. "
            "If it is one part of a diffusers folder, give the folder that holds model_index.json."
        )
    if found != pipeline_class.__name__:
        layout = _SINGLE_FILE_LAYOUTS[found]
        raise InputError(f"{path} is {layout.title} model. Train it with {layout.script}.")


def _pipeline_from_single_file(
    path: Path, dtypes: dict[str, str], pipeline_class: Any, config: str | None, token: str | None
) -> Any:
    # The narrowest type that loses nothing: float32 would double the memory and the disk space of most files.
    stored = {dtype for key, dtype in dtypes.items() if key.endswith((".weight", ".bias")) and dtype[:2] != "F8"}
    dtype = torch.float16 if stored <= {"F16"} else torch.bfloat16 if stored == {"BF16"} else torch.float32
    parts = _SINGLE_FILE_LAYOUTS[pipeline_class.__name__].parts
    absent = [part for part, prefixes in parts.items() if not any(key.startswith(prefixes) for key in dtypes)]
    source = config or _default_single_file_config(path)
    if Path(source).expanduser().is_dir():
        source = str(Path(source).expanduser())
    try:
        borrowed = _parts_from_config(absent, pipeline_class, source, token)
        pipeline = pipeline_class.from_single_file(str(path), config=source, dtype=dtype, token=token, **borrowed)
    except MemoryError:
        raise
    except Exception as error:  # a config that does not fit surfaces as anything from KeyError to an HTTP error
        raise InputError(
            f"{path} cannot be loaded with the configs of {source}: {type(error).__name__}: {error}\n"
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
    _restore_what_diffusers_drops(pipeline, path, dtypes)
    if not config and "cond_stage_model.model.token_embedding.weight" in dtypes and "v_pred" not in dtypes:
        warn(
            f"An SD 2.x file does not say what it predicts, so the settings of {source} apply. For a 512-pixel "
            '"base" model, pass --prediction_type epsilon or set --single_file_config.'
        )
    return pipeline


def _default_single_file_config(path: Path) -> str:
    with safe_open(path, "pt") as file:  # the choice depends on names and shapes alone
        keys = file.keys()
        shapes = {key: torch.empty(file.get_slice(key).get_shape(), device="meta") for key in keys}
    return fetch_diffusers_config(shapes)["pretrained_model_name_or_path"]


def _parts_from_config(absent: list[str], pipeline_class: Any, source: str, token: str | None) -> dict[str, Any]:
    parts: dict[str, Any] = {}
    for part in absent:
        # SD3 works without T5, so its ten gigabytes are never downloaded unasked.
        if part == "text_encoder_3" and not any(Path(source, part).glob("*.safetensors")):
            say("The file has no T5 encoder, so prompts are read by the two CLIP encoders alone.")
            parts.update(text_encoder_3=None, tokenizer_3=None)
            continue
        say(f"The file has no {part}, so that of {source} is used.")
        library, class_name = pipeline_class.load_config(source, token=token)[part]
        model_class = getattr(diffusers if library == "diffusers" else transformers, class_name)
        parts[part] = model_class.from_pretrained(source, subfolder=part, token=token, use_safetensors=True)
    return parts


def _restore_what_diffusers_drops(pipeline: Any, path: Path, dtypes: dict[str, str]) -> None:
    # Models trained on another objective than their family's mark themselves with empty tensors of these names.
    if "v_pred" in dtypes:
        pipeline.scheduler.register_to_config(prediction_type="v_prediction")
    if "ztsnr" in dtypes:
        pipeline.scheduler.register_to_config(rescale_betas_zero_snr=True, timestep_spacing="trailing")
    if _SD3_CLIP_PROJECTION in dtypes:  # diffusers puts the identity there, whatever the file holds
        with safe_open(path, "pt") as file:
            pipeline.text_encoder.text_projection.weight.data.copy_(file.get_tensor(_SD3_CLIP_PROJECTION))
