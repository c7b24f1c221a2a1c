"""Finding a model's files, in a folder or on the Hub, and reading its tensors."""

import json
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from steadytrain.core.console import first_few
from steadytrain.core.errors import InputError

SMALL_MODEL_FILES = ["*.json", "*.model", "vocab.txt", "merges.txt"]
MODEL_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class PretrainedFiles:
    """A model's name. Its small files are fetched apart from its weights, so that input can be checked early."""

    name: str
    revision: str | None = None
    cache_dir: str | None = None
    token: str | None = field(default=None, repr=False)
    _fetched: dict[tuple[str, ...], Path] = field(default_factory=dict, init=False, repr=False, compare=False)

    def sibling(self, name: str) -> "PretrainedFiles":
        """Another model, reached with the same cache and token."""
        return self if name == self.name else PretrainedFiles(name, None, self.cache_dir, self.token)

    def folder(self, patterns: list[str] = SMALL_MODEL_FILES) -> Path:
        local = Path(self.name).expanduser()
        if local.is_dir():
            return local
        if local.is_absolute() or self.name.startswith(".") or local.exists():
            raise InputError(f"{self.name} is not a folder. Name a model's folder, or a repository on the Hub.")
        if tuple(patterns) not in self._fetched:
            self._fetched[tuple(patterns)] = self._download(patterns)
        return self._fetched[tuple(patterns)]

    def _download(self, patterns: list[str]) -> Path:
        try:
            return Path(
                snapshot_download(
                    self.name,
                    revision=self.revision,
                    cache_dir=self.cache_dir,
                    token=self.token,
                    allow_patterns=patterns,
                )
            )
        except Exception as error:  # the Hub client passes on the errors of whichever HTTP library it uses
            raise InputError(
                f"{self.name} is not a folder, and could not be fetched from the Hub ({type(error).__name__}). "
                "Check the name and the connection; a private model also needs `hf auth login`."
            ) from error

    def read_json(self, file_name: str, required: bool = True) -> dict[str, Any]:
        path = self.folder() / file_name
        if not path.is_file():
            if required:
                raise InputError(f"{self.name} has no {file_name}. Name the folder that the model was saved to.")
            return {}
        try:
            return json.loads(path.read_text(encoding="utf-8"))
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON ({error}). Restore the file.") from error

    def tensors(self) -> dict[str, Tensor]:
        """Every stored tensor, mapped from disk rather than read into memory."""
        for file_name in MODEL_WEIGHT_FILES:
            index = self.read_json(f"{file_name}.index.json", required=False)
            if (self.folder([file_name]) / file_name).is_file():
                shards = [file_name]
            elif index:
                shards = sorted(set(index["weight_map"].values()))
            else:
                continue
            folder = self.folder(shards)
            return {name: tensor for shard in shards for name, tensor in read_tensor_file(folder / shard).items()}
        raise InputError(f"{self.name} has no model.safetensors. Name the folder that the model was saved to.")


def holds_model_weights(folder: str) -> bool:
    return any(Path(folder, name + ending).exists() for name in MODEL_WEIGHT_FILES for ending in ("", ".index.json"))


def read_tensor_file(path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{path} cannot be read ({cause}). Copy or download it again.") from error


def tensors_under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def require_matching_tensors(expected: Mapping[str, Tensor], found: Mapping[str, Tensor], subject: str) -> None:
    faults = {
        "missing": [name for name in expected if name not in found],
        "unexpected": [name for name in found if name not in expected],
        "of the wrong shape": [
            f"{name} ({list(found[name].shape)}, not {list(tensor.shape)})"
            for name, tensor in expected.items()
            if name in found and found[name].shape != tensor.shape
        ],
    }
    if any(faults.values()):
        details = "; ".join(f"{fault}: {first_few(names, 3)}" for fault, names in faults.items() if names)
        raise InputError(
            f"{subject} has tensors that do not fit its config ({details}). Use weights and a config.json that were "
            "saved together."
        )
