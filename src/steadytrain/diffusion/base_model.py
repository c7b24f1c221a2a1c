"""The pretrained pipeline, read one component at a time."""

import functools
import json
import os
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError

from steadytrain.core.cache import cache_key, cache_root, files_identity
from steadytrain.core.console import first_few, say
from steadytrain.core.errors import InputError
from steadytrain.core.folders import existing_folder
from steadytrain.core.stages import stage
from steadytrain.diffusion.image_options import ImageOptions
from steadytrain.diffusion.single_file import unpack_single_file

MODEL_FLAG = "--pretrained_model_name_or_path"
# The components by which the three families are told apart, and the trainer for each.
MODEL_FAMILIES = {
    "StableDiffusion3Pipeline": ("transformer", "Stable Diffusion 3", "train_dreambooth_lora_sd3.py"),
    "StableDiffusionXLPipeline": ("text_encoder_2", "Stable Diffusion XL", "train_text_to_image_lora_sdxl.py"),
    "StableDiffusionPipeline": ("unet", "Stable Diffusion 1 or 2", "train_text_to_image_lora.py"),
}


class BaseModel:
    """Creating one reads only configs. Weights are downloaded and loaded when they are asked for."""

    def __init__(self, options: ImageOptions, pipeline_class: type, separate_vae: str | None = None) -> None:
        self.options, self.pipeline_class = options, pipeline_class
        self.source = _locate_model(options.pretrained_model_name_or_path, MODEL_FLAG)
        self._separate_vae = separate_vae and _locate_model(separate_vae, "--pretrained_vae_model_name_or_path")
        self._variant = options.variant
        if isinstance(self.source, Path):
            options.note_unused("on a local model", "revision")
        if isinstance(self.source, Path) and self.source.is_file():
            options.note_unused("on a single file", "variant")
            self._variant = None
            self.source = unpack_single_file(
                self.source,
                pipeline_class,
                config=options.single_file_config,
                cache_root=cache_root(options),
                token=options.hub_token,
            )
        else:
            options.note_unused("unless the model is a single file", "single_file_config")

        self._index = self._read_json(self.source, "model_index.json", options.revision)
        family = next((name for name, (role, _, _) in MODEL_FAMILIES.items() if self.has(role)), None)
        if family != pipeline_class.__name__:
            hint = " It looks like {}: use {}.".format(*MODEL_FAMILIES[family][1:]) if family else ""
            wanted = MODEL_FAMILIES[pipeline_class.__name__][1]
            raise InputError(f"{MODEL_FLAG}: {options.pretrained_model_name_or_path} is no {wanted} model.{hint}")

    @property
    def is_local(self) -> bool:
        return isinstance(self.source, Path)

    def require_apart_from(self, output_dir: str) -> None:
        if Path(self.source).resolve() == Path(output_dir).resolve():
            raise InputError("--output_dir is the base model's folder, which the result would overwrite. Use another.")

    def has(self, role: str) -> bool:
        listed = isinstance(self._index.get(role), list) and self._index[role][1] is not None
        return listed and (not isinstance(self.source, Path) or (self.source / role).is_dir())

    def config(self, role: str) -> dict[str, Any]:
        if role == "vae" and self._separate_vae:
            return self._read_json(self._separate_vae, "config.json", None)
        name = "scheduler_config.json" if role == "scheduler" else "config.json"
        return self._read_json(self.source, f"{role}/{name}", self.options.revision)

    @property
    def downscale(self) -> int:
        """Pixels along one side of a latent cell."""
        return 2 ** (len(self.config("vae")["block_out_channels"]) - 1)

    @functools.cached_property
    def folder(self) -> Path:
        return self.source if isinstance(self.source, Path) else self._download(self.options.revision)

    def identity(self, *roles: str) -> str:
        """Return a key that changes whenever these components' files do."""
        return cache_key(self._variant, files_identity(path for role in roles for path in self._place(role).glob("*")))

    def scheduler(self, **changes: Any) -> Any:
        """Return a new instance of the scheduler with which the pipeline draws images."""
        return self._class_of("scheduler").from_config(self.config("scheduler"), **changes)

    def tokenizer(self, role: str) -> Any:
        try:
            return self._class_of(role).from_pretrained(self._place(role))
        except (OSError, ValueError) as error:
            raise InputError(f"{MODEL_FLAG}: cannot load {self._place(role)}: {error}") from error

    @stage("loading a model")
    def load(self, role: str, dtype: torch.dtype, revision: str | None = None) -> Any:
        """Load a component straight into `dtype`, frozen and on the CPU. A missing tensor is an error."""
        place = self._place(role)
        if revision and not isinstance(self.source, Path):
            place = self._download(revision) / role
        # Repositories often have a variant of the large components only.
        variant = self._variant if any(place.glob(f"*.{self._variant}[.-]*")) else None
        if self._variant and not variant:
            if not any(self.folder.glob(f"*/*.{self._variant}[.-]*")):
                raise InputError(f"--variant: {self.folder} has no weight files of the variant {self._variant!r}.")
            say(f"The {role} has no {self._variant} variant, so its ordinary weights are used.")
        try:
            model, report = self._class_of(role).from_pretrained(
                place, dtype=dtype, variant=variant, output_loading_info=True
            )
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(f"Cannot load the {role} from {place}. Does it need --variant? {error}") from error
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"The {role} in {place} lacks weights: {first_few(missing, 3)}.")
        return model.requires_grad_(False).eval()

    def pipeline(self, **replacements: Any) -> Any:
        """Load the whole pipeline on the CPU, around the components that are given."""
        return self.pipeline_class.from_pretrained(self.folder, variant=self._variant, **replacements)  # type: ignore[attr-defined]

    def _class_of(self, role: str) -> Any:
        if not self.has(role):
            raise InputError(f"{MODEL_FLAG}: {self.options.pretrained_model_name_or_path} has no {role}.")
        library, name = self._index[role]
        found = getattr({"diffusers": diffusers, "transformers": transformers}.get(library), name, None)
        if found is None:
            raise InputError(f"{MODEL_FLAG}: its {role} is a {library}.{name}, which diffusers does not know.")
        return found

    def _place(self, role: str) -> Path:
        return self._vae_folder if role == "vae" and self._separate_vae else self.folder / role

    @functools.cached_property
    def _vae_folder(self) -> Path:
        source = self._separate_vae or ""
        if isinstance(source, Path):
            return source
        try:
            return self._fetch(source, "diffusion_pytorch_model.safetensors", None).parent
        except InputError:
            return self._fetch(source, "diffusion_pytorch_model.bin", None).parent

    def _download(self, revision: str | None) -> Path:
        options = self.options
        try:
            folder = self.pipeline_class.download(  # type: ignore[attr-defined]
                self.source,
                revision=revision,
                variant=self._variant,
                cache_dir=options.cache_dir,
                token=options.hub_token,
            )
        except (OSError, ValueError) as error:
            raise InputError(f"{MODEL_FLAG}: cannot download {self.source}: {error}") from error
        return Path(folder)

    def _fetch(self, repository: str, name: str, revision: str | None) -> Path:
        options = self.options
        try:
            return Path(
                hf_hub_download(
                    repository, name, revision=revision, cache_dir=options.cache_dir, token=options.hub_token
                )
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"{repository} is no local folder, and its {name} cannot be fetched from the Hub. Check the model's "
                f"name and --revision; a gated model needs a token. {error}"
            ) from error

    def _read_json(self, source: Path | str, name: str, revision: str | None) -> dict[str, Any]:
        path = source / name if isinstance(source, Path) else self._fetch(source, name, revision)
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{source} is not a model in diffusers' format: cannot read {name} ({error}).") from error


def _locate_model(name: str, flag: str) -> Path | str:
    """Return a local path as a Path, and a name on the Hub as it is."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if name and path.exists():
        return path
    if path.suffix in (".safetensors", ".ckpt"):
        raise InputError(f"{flag}: there is no file {name}.")
    could_be_on_hub = name.count("/") <= 1 and name[:1].isalnum() and name.isascii() and not set(name) & set("\"' \\")
    return name if could_be_on_hub else existing_folder(name, flag)
