"""The pretrained pipeline, read one component at a time."""

import inspect
import json
import os
import pickle
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors import SafetensorError

from steadytrain.core.console import first_few, say
from steadytrain.core.data.cache import TensorCache, cache_root, files_identity
from steadytrain.core.errors import InputError, import_extra
from steadytrain.core.models.pretrained import locate_model, quiet_transformers, refuse_lfs_pointers, require_vocabulary
from steadytrain.core.randomness import derive_seed, preserved_randomness, seed_globally
from steadytrain.core.stages import stage
from steadytrain.diffusion.options import BaseModelOptions
from steadytrain.diffusion.pretrained.components import ModelFiles
from steadytrain.diffusion.pretrained.converting import Shrink, default_dtype, load_converting, loaded_dtype
from steadytrain.diffusion.pretrained.own_class import OWN_CLASS_KEY, build_own_class, take_base_weights
from steadytrain.diffusion.pretrained.quantized import UNQUANTIZED_REMEDY, refuse_quantized_files, refuse_scales
from steadytrain.diffusion.pretrained.single_file import SingleFile

MODEL_FLAG = "--pretrained_model_name_or_path"


class PretrainedPipeline:
    """Creating one reads only configs. Weights are downloaded and loaded when they are asked for."""

    own_class: type | None = None  # the script's, for the denoiser

    def __init__(
        self,
        options: BaseModelOptions,
        source: Path | str,
        denoiser: str,
        separate_vae: str | None = None,
        denoiser_file: SingleFile | None = None,
    ) -> None:
        """`source` is the folder or Hub name that the options lead to, and `denoiser` the role of the main model."""
        self._single_files = {denoiser: denoiser_file} if denoiser_file else {}
        self.options, self._source, self.denoiser = options, source, denoiser
        # One cache for all encoders, so that none takes another's fresh entries for old ones.
        limit = options.cache_limit_gb * 1e9
        self.cache = None if options.no_cache else TensorCache(cache_root(options) / "encoded", limit)
        was_one_file = os.path.isfile(os.path.expanduser(options.pretrained_model_name_or_path))  # noqa: PTH111, PTH113
        self._variant = None if was_one_file else options.variant
        self._files = ModelFiles(str(source), options.revision, options.cache_dir, options.hub_token)
        self.index = self._files.read_json("model_index.json")
        self.classes = {role: entry[1] for role, entry in self.index.items() if isinstance(entry, list) and entry[1]}
        self._roles = [role for role in self.classes if not self.is_local or self._files.folder(role).is_dir()]
        self._separate: dict[str, ModelFiles] = {}
        self._separate_classes: dict[str, type] = {}
        if separate_vae:
            self.take_from("vae", separate_vae, "--pretrained_vae_model_name_or_path")

    def take_from(self, role: str, name: str, flag: str, kind: type | None = None) -> None:
        """Read a component from a folder or repository of its own. `kind` is the class of one that the base lacks."""
        self._separate[role] = replace(self._files, name=str(locate_model(name, flag)), revision=None)
        if kind:
            self._separate_classes[role] = kind

    @property
    def is_local(self) -> bool:
        return isinstance(self._source, Path)

    def require_apart_from(self, output_dir: str) -> None:
        """`Run` checks this too. Users' copies of the script for a whole model call it."""
        if Path(self._source).resolve() == Path(output_dir).resolve():
            raise InputError("--output_dir is the base model's folder, which the result would overwrite. Use another.")

    def has(self, role: str) -> bool:
        return role in self._roles or role in self._separate_classes

    def config(self, role: str) -> dict[str, Any]:
        files, component = self._whereabouts(role)
        name = "scheduler_config.json" if role == "scheduler" else "config.json"
        return files.read_json(Path(component, name).as_posix())

    def identity(self, role: str, *companions: str) -> str:
        """Return a key that changes whenever a model's files do, or those of companions such as its tokenizer."""
        files, component = self._whereabouts(role)
        paths = [*self.weight_files(role), files.folder(component) / "config.json"]
        return files_identity(paths + [path for name in companions for path in self._folder_of(name).glob("*")])

    def quantizer(self, role: str) -> str | None:
        settings = self.config(role).get("quantization_config")
        return settings.get("quant_method") or "a quantizer" if settings else None

    def require_readable(self, role: str) -> None:
        """Refuse quantized weights, as far as that shows without a download. transformers reads bitsandbytes'."""
        if role in self._single_files:
            return
        files, component = self._whereabouts(role)
        if (quantizer := self.quantizer(role)) == "bitsandbytes" and role != self.denoiser:
            import_extra(quantizer, f"The quantized {role} of {files.name}")
        elif quantizer:
            raise InputError(f"The {role} of {files.name} is already quantized, by {quantizer}. {UNQUANTIZED_REMEDY}")
        elif Path(files.name).is_dir():
            refuse_quantized_files(files.weights(component, self._variant))

    def weight_files(self, role: str) -> list[Path]:
        if role in self._single_files:
            return [self._single_files[role].path]
        return self._weights_in(*self._whereabouts(role), role)

    def scheduler(self, **changes: Any) -> Any:
        """Return a new instance of the scheduler with which the pipeline generates images."""
        return self._class_of("scheduler").from_config(self.config("scheduler"), **changes)

    def on_meta(self, role: str) -> Any:
        """Build a component without weights, to see its layers."""
        with torch.device("meta"):
            return self.build(role)

    def build(self, role: str) -> Any:
        """Build a component from its config alone."""
        kind, config = self._class_of(role), self.config(role)
        if role == self.denoiser and self.own_class:
            return build_own_class(self.own_class, kind, config)
        is_transformers = issubclass(kind, transformers.PreTrainedModel)
        return kind(kind.config_class.from_dict(config)) if is_transformers else kind.from_config(config)

    def tokenizer(self, role: str) -> Any:
        kind, folder = self._class_of(role), self._folder_of(role)
        require_vocabulary(folder)
        try:
            return kind.from_pretrained(folder)
        except (OSError, ValueError) as error:
            raise InputError(f"{MODEL_FLAG}: cannot load the {role}: {error}") from error
        except (TypeError, AttributeError) as error:  # as from transformers 4, given what transformers 5 has saved
            raise InputError(f"{MODEL_FLAG}: cannot load the {role} ({error}). {_too_old(transformers)}") from error

    @stage("loading a model")
    @preserved_randomness()  # whether an encoder loads depends on the cache, which must not change a script's draws
    def load(self, role: str, dtype: torch.dtype, revision: str | None = None, shrink: Shrink | None = None) -> Any:
        """Load a component straight into `dtype`, frozen and on the CPU. A missing tensor is an error.

        `shrink` takes the layers that it wants as they are read, if the files can be read piecemeal.
        """
        is_own, saved_from = role == self.denoiser and self.own_class, self.config(role).get(OWN_CLASS_KEY)
        if saved_from and not is_own:
            raise InputError(
                f"{MODEL_FLAG}: its {role} is a {saved_from}, a class of the script that trained it. Only a script "
                f"that calls `model.use_denoiser_class({saved_from})` can load it."
            )
        if role in self._single_files:
            model = self._single_files[role].load_denoiser(self._class_of(role), self._folder_of(role), dtype)
        else:
            model = self._load_from_folder(role, dtype, revision, shrink)
        model.requires_grad_(False)
        if is_own:
            seed_globally(derive_seed(getattr(self.options, "seed", None) or 0, role), devices=False)
            with default_dtype(dtype):
                model = take_base_weights(self.build(role), model, self.weight_files(role) if saved_from else [])
        if hasattr(model, "register_to_config"):
            model.register_to_config(_name_or_path=role)  # or saving it would publish a local path
        model._loaded_frozen = True  # by which `Adapters.attach` knows what a script has unfrozen
        return model.eval()

    def _load_from_folder(self, role: str, dtype: torch.dtype, revision: str | None, shrink: Shrink | None) -> Any:
        files, component = (replace(self._files, revision=revision), role) if revision else self._whereabouts(role)
        variant, folder = self._variant_of(files, component), files.folder(component)
        weights = self._weights_in(files, component, role)
        if variant != self._variant:
            say(f"The {role} has no {self._variant} variant, so its ordinary weights are used.")
        kind = self._class_of(role)
        settings: dict[str, Any] = {"variant": variant, "use_safetensors": weights[0].suffix == ".safetensors"}
        if issubclass(kind, transformers.PreTrainedModel):
            # On a GPU, each switch between training and evaluation would fetch code from the Hub and swap it in.
            settings |= {"dtype": dtype, "use_kernels": False}
        else:
            settings["torch_dtype"] = dtype  # older diffusers pass over `dtype` in silence
        try:
            model, missing = load_converting(kind, folder, weights, dtype, shrink), []
            if model is None:
                model, report = kind.from_pretrained(folder, **settings, output_loading_info=True)
                missing = sorted(report["missing_keys"])
                linear = [name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear]
                refuse_scales(folder, linear, report["unexpected_keys"])  # a pickle shows them only now
        except (OSError, ValueError, SafetensorError, pickle.UnpicklingError) as error:
            raise InputError(f"Cannot load the {role} from {folder}: {error}") from error
        if missing:
            raise InputError(f"The {role} in {folder} lacks weights: {first_few(missing, 3)}.")
        for name, weight in model.named_parameters() if getattr(model, "is_quantized", False) else ():
            if type(weight) is torch.nn.Parameter:  # transformers leaves these as they were stored
                weight.data = weight.data.to(loaded_dtype(model, name, dtype))
        return model

    def assemble(
        self,
        pipeline_class: str,
        denoiser: Any,
        downscale: int,
        components: Mapping[str, Any] | None = None,
        **scheduling: Any,
    ) -> Any:
        """Build the stock pipeline around a denoiser alone. It takes text embeddings, and gives latents."""
        kind = import_pipeline_class(pipeline_class)
        parameters = inspect.signature(kind).parameters
        parts: dict[str, Any] = {name: None for name, item in parameters.items() if item.default is item.empty}
        parts |= {self.denoiser: denoiser, "scheduler": self.scheduler(**scheduling), **(components or {})}
        if "requires_safety_checker" in parameters:
            parts["requires_safety_checker"] = False
        pipeline = kind(**parts)
        pipeline.vae_scale_factor = downscale
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def fetch_all(self) -> None:
        """Get now what `copy_to` will need, as the Hub may be out of reach when the run ends."""
        for role in self._roles - self._single_files.keys():
            self._files.folder(role)
            self._files.weights(role, self._variant_of(self._files, role))

    def copy_to(self, folder: Path, leaving_out: Collection[str]) -> None:
        """Write the pipeline's index and components as they are. Only one from a single file is loaded for that."""
        index = {key: value for key, value in self.index.items() if key != "_name_or_path"}
        for role in [role for role, value in index.items() if isinstance(value, list) and role not in leaving_out]:
            if file := self._single_files.get(role):
                self.load(role, file.dtype).save_pretrained(folder / role)
            elif self.has(role):
                self._files.copy(role, self._variant_of(self._files, role), folder / role)
            else:
                index[role] = [None, None]
        (folder / "model_index.json").write_text(json.dumps(index, indent=2))

    def _whereabouts(self, role: str) -> tuple[ModelFiles, str]:
        return (self._separate[role], "") if role in self._separate else (self._files, role)

    def _folder_of(self, role: str) -> Path:
        files, component = self._whereabouts(role)
        return files.folder(component)

    def _weights_in(self, files: ModelFiles, component: str, role: str) -> list[Path]:
        if not (weights := files.weights(component, self._variant_of(files, component))):
            raise files.lacks(f"ordinary weight files for its {role}", "Does it need --variant?")
        refuse_lfs_pointers(weights)
        if not (role.startswith("text_encoder") and self.quantizer(role)):
            refuse_quantized_files(weights)
        return weights

    def _variant_of(self, files: ModelFiles, component: str) -> str | None:
        """Repositories often have a variant of their large components only, but the denoiser must have it."""
        if not self._variant or files.weights(component, self._variant):
            return self._variant
        if not self._files.weights(self.denoiser, self._variant):
            raise self._files.lacks(f"weight files for --variant {self._variant!r}", "Choose another, or none.")
        return None

    def _class_of(self, role: str) -> Any:
        if role in self._separate_classes:
            return self._separate_classes[role]
        if not self.has(role):
            raise InputError(f"{MODEL_FLAG}: {self.options.pretrained_model_name_or_path} has no {role}.")
        library, name = self.index[role]
        module = {"diffusers": diffusers, "transformers": transformers}.get(library)
        if (found := getattr(module, name, None)) is None:
            remedy = _too_old(module) if module else "Only classes of diffusers and transformers are loaded."
            raise InputError(f"{MODEL_FLAG}: its {role} is a {library}.{name}, which is not known here. {remedy}")
        return found


def _too_old(library: Any) -> str:
    name = library.__name__
    return f"It needs a newer {name} than {library.__version__}: run `pip install --upgrade {name}`."


@quiet_transformers()
def import_pipeline_class(name: str) -> Any:
    """Import it only when it is needed, and without its advice to install torchvision for a part that we never use."""
    try:
        return getattr(diffusers, name)
    except AttributeError:
        raise InputError(f"This trainer uses {name}. {_too_old(diffusers)}") from None
