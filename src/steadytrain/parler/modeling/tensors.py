"""Reading a model's tensors, and checking them against its config."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from steadytrain.core.console import first_few
from steadytrain.core.errors import InputError
from steadytrain.core.models.pretrained import ModelSource, refuse_lfs_pointers
from steadytrain.core.models.weights import compare_tensors

SMALL_MODEL_FILES = ["*.json", "*.model", "vocab.txt", "merges.txt"]
MODEL_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class PretrainedFiles(ModelSource):
    """A model in transformers' layout."""

    def sibling(self, name: str) -> "PretrainedFiles":
        """Another model, reached with the same cache and token."""
        return self if name == self.name else PretrainedFiles(name, None, self.cache_dir, self.token)

    def folder(self) -> Path:
        """Return the folder, with the configs and vocabularies in it."""
        return self.provide(SMALL_MODEL_FILES, needs_all=False)

    def whole_folder(self) -> Path:
        """Return the folder with the weights in it too, so that transformers loads it without asking the Hub."""
        self.weight_files()
        return self.folder()

    def tensors(self) -> dict[str, Tensor]:
        """Every stored tensor, mapped from disk rather than read into memory."""
        return {name: tensor for path in self.weight_files() for name, tensor in read_tensor_file(path).items()}

    def weight_files(self) -> list[Path]:
        for file_name in MODEL_WEIGHT_FILES:
            index = self.read_json(f"{file_name}.index.json", required=False)
            if (self.provide([file_name]) / file_name).is_file():
                shards = [file_name]
            elif index:
                shards = sorted(set(index["weight_map"].values()))
            else:
                continue
            folder = self.provide(shards)
            return [folder / shard for shard in shards]
        raise self.lacks("model.safetensors", "Name the folder that the model was saved to.")


def holds_model_weights(folder: str) -> bool:
    return any(Path(folder, name + ending).exists() for name in MODEL_WEIGHT_FILES for ending in ("", ".index.json"))


def read_tensor_file(path: Path) -> dict[str, Any]:
    refuse_lfs_pointers([path])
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
    missing, unexpected, misshapen = compare_tensors(expected, found)
    shapes = [f"{name} ({list(found[name].shape)}, not {list(expected[name].shape)})" for name in misshapen]
    faults = {"missing": missing, "unexpected": unexpected, "of the wrong shape": shapes}
    if any(faults.values()):
        details = "; ".join(f"{fault}: {first_few(names, 3)}" for fault, names in faults.items() if names)
        raise InputError(
            f"{subject} has tensors that do not fit its config ({details}). Use weights and a config.json that were "
            "saved together."
        )
