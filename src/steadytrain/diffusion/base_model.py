"""The pretrained pipeline, read one component at a time."""

import json
import pickle
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors import SafetensorError

from steadytrain.core.cache import TensorCache, cache_root, files_identity
from steadytrain.core.console import first_few, say
from steadytrain.core.errors import InputError
from steadytrain.core.model_source import locate_model, refuse_lfs_pointers
from steadytrain.core.stages import stage
from steadytrain.diffusion.image_options import ImageOptions
from steadytrain.diffusion.model_files import ModelFiles
from steadytrain.diffusion.single_file import unpack_single_file

MODEL_FLAG = "--pretrained_model_name_or_path"
VOCABULARY_NAMES = ("tokenizer.json", "vocab.json", "spiece.model")
# The components by which the three families are told apart, and the trainer for each.
MODEL_FAMILIES = {
    "StableDiffusion3Pipeline": ("transformer", "Stable Diffusion 3", "train_dreambooth_lora_sd3.py"),
    "StableDiffusionXLPipeline": ("text_encoder_2", "Stable Diffusion XL", "train_text_to_image_lora_sdxl.py"),
    "StableDiffusionPipeline": ("unet", "Stable Diffusion 1 or 2", "train_text_to_image_lora.py"),
}


class BaseModel:
    """Creating one reads only configs. Weights are downloaded and loaded when they are asked for."""

    def __init__(self, options: ImageOptions, pipeline_name: str, separate_vae: str | None = None) -> None:
        self.options, self._pipeline_name = options, pipeline_name
        # One cache for all encoders, so that none takes another's fresh entries for old ones.
        limit = options.cache_limit_gb * 1e9
        self.cache = None if options.no_cache else TensorCache(cache_root(options) / "encoded", limit)
        self._variant = options.variant
        self._source = locate_model(options.pretrained_model_name_or_path, MODEL_FLAG)
        if self.is_local:
            options.note_unused("on a local model", "revision")
        if isinstance(self._source, Path) and self._source.is_file():
            options.note_unused("on a single file", "variant")
            self._variant = None
            self._source = unpack_single_file(
                self._source,
                self.pipeline_class,
                config=options.single_file_config,
                cache_root=cache_root(options),
                token=options.hub_token,
            )
        else:
            options.note_unused("unless the model is a single file", "single_file_config")
        self._files = ModelFiles(str(self._source), options.revision, options.cache_dir, options.hub_token)
        self._vae_files = None
        if separate_vae:
            vae_source = locate_model(separate_vae, "--pretrained_vae_model_name_or_path")
            self._vae_files = replace(self._files, name=str(vae_source), revision=None)

        self.index = self._files.read_json("model_index.json")
        listed = [role for role, entry in self.index.items() if isinstance(entry, list) and entry[1] is not None]
        self._roles = [role for role in listed if not self.is_local or self._files.folder(role).is_dir()]
        family = next((name for name, (role, _, _) in MODEL_FAMILIES.items() if self.has(role)), None)
        if family != pipeline_name:
            hint = " It looks like {}: use {}.".format(*MODEL_FAMILIES[family][1:]) if family else ""
            wanted = MODEL_FAMILIES[pipeline_name][1]
            raise InputError(f"{MODEL_FLAG}: {options.pretrained_model_name_or_path} is no {wanted} model.{hint}")
        given, taken = self.config("vae").get("latent_channels", 4), self.config(self.denoiser).get("in_channels")
        if taken not in (None, given):
            raise InputError(
                f"{MODEL_FLAG}: its {self.denoiser} takes {taken} channels, and the VAE gives {given}. "
                "Inpainting, depth and editing models cannot be trained here."
            )

    @property
    def denoiser(self) -> str:
        return "transformer" if self.has("transformer") else "unet"

    @property
    def pipeline_class(self) -> Any:
        """Imported only when needed, and without its advice to install torchvision for a part that we never use."""
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        try:
            return getattr(diffusers, self._pipeline_name)
        finally:
            transformers.logging.set_verbosity(verbosity)

    @property
    def is_local(self) -> bool:
        return isinstance(self._source, Path)

    @property
    def downscale(self) -> int:
        """Pixels along one side of a latent cell."""
        return 2 ** (len(self.config("vae")["block_out_channels"]) - 1)

    def require_apart_from(self, output_dir: str) -> None:
        if Path(self._source).resolve() == Path(output_dir).resolve():
            raise InputError("--output_dir is the base model's folder, which the result would overwrite. Use another.")

    def has(self, role: str) -> bool:
        return role in self._roles

    def config(self, role: str) -> dict[str, Any]:
        files, component = self._whereabouts(role)
        name = "scheduler_config.json" if role == "scheduler" else "config.json"
        return files.read_json(Path(component, name).as_posix())

    def identity(self, role: str, *companions: str) -> str:
        """Return a key that changes whenever a model's files do, or those of companions such as its tokenizer."""
        files, component = self._whereabouts(role)
        paths = [*self.weight_files(role), files.folder(component) / "config.json"]
        return files_identity(paths + [path for name in companions for path in self._files.folder(name).glob("*")])

    def weight_files(self, role: str) -> list[Path]:
        return self._weights_in(*self._whereabouts(role), role)

    def scheduler(self, **changes: Any) -> Any:
        """Return a new instance of the scheduler with which the pipeline draws images."""
        return self._class_of("scheduler").from_config(self.config("scheduler"), **changes)

    def outline(self, role: str) -> Any:
        """Build the denoiser without weights, to see its layers."""
        with torch.device("meta"):
            return self._class_of(role).from_config(self.config(role))

    def tokenizer(self, role: str) -> Any:
        kind, folder = self._class_of(role), self._files.folder(role)
        # Without one, transformers builds a tokenizer that knows no word, and says nothing.
        if not (vocabularies := [folder / name for name in VOCABULARY_NAMES if (folder / name).is_file()]):
            raise InputError(f"{MODEL_FLAG}: {folder} holds no vocabulary. Download the {role} again.")
        refuse_lfs_pointers(vocabularies)
        try:
            return kind.from_pretrained(folder)
        except (OSError, ValueError) as error:
            raise InputError(f"{MODEL_FLAG}: cannot load the {role}: {error}") from error

    @stage("loading a model")
    def load(self, role: str, dtype: torch.dtype, revision: str | None = None) -> Any:
        """Load a component straight into `dtype`, frozen and on the CPU. A missing tensor is an error."""
        files, component = (replace(self._files, revision=revision), role) if revision else self._whereabouts(role)
        variant, folder = self._variant_of(files, component), files.folder(component)
        weights = self._weights_in(files, component, role)
        if variant != self._variant:
            say(f"The {role} has no {self._variant} variant, so its ordinary weights are used.")
        kind = self._class_of(role)
        settings = {"dtype": dtype, "variant": variant, "use_safetensors": weights[0].suffix == ".safetensors"}
        if issubclass(kind, transformers.PreTrainedModel):
            # On a GPU, each switch between training and evaluation would fetch code from the Hub and swap it in.
            settings["use_kernels"] = False
        try:
            model, report = kind.from_pretrained(folder, **settings, output_loading_info=True)
        except (OSError, ValueError, SafetensorError, pickle.UnpicklingError) as error:
            raise InputError(f"Cannot load the {role} from {folder}: {error}") from error
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"The {role} in {folder} lacks weights: {first_few(missing, 3)}.")
        if hasattr(model, "register_to_config"):
            model.register_to_config(_name_or_path=role)  # or saving it would publish a local path
        return model.requires_grad_(False).eval()

    def fetch_all(self) -> None:
        """Get now what `copy_to` will need, as the Hub may be out of reach when the run ends."""
        for role in self._roles:
            self._files.folder(role)
            self._files.weights(role, self._variant_of(self._files, role))

    def copy_to(self, folder: Path, leaving_out: Collection[str]) -> None:
        """Write the pipeline's index and components as they are, without loading them."""
        index = {key: value for key, value in self.index.items() if key != "_name_or_path"}
        for role in [role for role, value in index.items() if isinstance(value, list) and role not in leaving_out]:
            if self.has(role):
                self._files.copy(role, self._variant_of(self._files, role), folder / role)
            else:
                index[role] = [None, None]
        (folder / "model_index.json").write_text(json.dumps(index, indent=2))

    def _whereabouts(self, role: str) -> tuple[ModelFiles, str]:
        return (self._vae_files, "") if role == "vae" and self._vae_files else (self._files, role)

    def _weights_in(self, files: ModelFiles, component: str, role: str) -> list[Path]:
        if not (weights := files.weights(component, self._variant_of(files, component))):
            raise InputError(f"The {role} of {files.name} has no ordinary weight files. Does it need --variant?")
        refuse_lfs_pointers(weights)
        return weights

    def _variant_of(self, files: ModelFiles, component: str) -> str | None:
        """Repositories often have a variant of their large components only, but the denoiser must have it."""
        if not self._variant or files.weights(component, self._variant):
            return self._variant
        if not self._files.weights(self.denoiser, self._variant):
            raise InputError(f"--variant: {self._source} has no weight files of the variant {self._variant!r}.")
        return None

    def _class_of(self, role: str) -> Any:
        if not self.has(role):
            raise InputError(f"{MODEL_FLAG}: {self.options.pretrained_model_name_or_path} has no {role}.")
        library, name = self.index[role]
        found = getattr({"diffusers": diffusers, "transformers": transformers}.get(library), name, None)
        if found is None:
            raise InputError(f"{MODEL_FLAG}: its {role} is a {library}.{name}, which diffusers does not know.")
        return found
