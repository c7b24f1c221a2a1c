"""A pretrained model's files, in a folder or on the Hub, of which no more is downloaded than a run reads."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import IncompleteSnapshotError

from steadytrain.core.errors import InputError, without_token
from steadytrain.core.files import existing_folder, is_hub_name, is_lfs_pointer

# Asked for every time, since the Hub's client warns when a request matches no file.
TOP_LEVEL_CONFIGS = ("config.json", "model_index.json")
VOCABULARY_FILES = [
    "tokenizer.json",
    "spiece.model",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
]


def locate_model(name: str, flag: str) -> Path | str:
    """Return a local path as a Path, and a name on the Hub as it is."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path raises for an unknown user
    if name and path.exists():
        return path
    if path.suffix in (".safetensors", ".ckpt"):
        raise InputError(f"{flag}: there is no file {name}.")
    return name if is_hub_name(name) else existing_folder(name, flag)


def refuse_lfs_pointers(paths: Iterable[Path]) -> None:
    for path in filter(Path.is_file, paths):
        if path.stat().st_size < 1024 and is_lfs_pointer(path.read_bytes()):
            raise InputError(f"{path} is only Git LFS's pointer to the file. Run `git lfs pull` in its repository.")


def require_vocabulary(folder: Path) -> None:
    """Without one, transformers builds a tokenizer that knows no word, and says nothing."""
    if not (vocabularies := [folder / name for name in VOCABULARY_FILES if (folder / name).is_file()]):
        raise InputError(
            f"The tokenizer has no vocabulary: {folder} holds no vocabulary file, such as tokenizer.json. Restore it."
        )
    refuse_lfs_pointers(vocabularies)


@dataclass(frozen=True)
class ModelSource:
    """Small files are fetched apart from the weights, so that input can be checked early."""

    name: str
    revision: str | None = None
    cache_dir: str | None = None
    token: str | None = field(default=None, repr=False)
    _fetched: dict[tuple[str, ...], Path] = field(default_factory=dict, init=False, repr=False, compare=False)

    def provide(self, patterns: Sequence[str], needs_all: bool = True) -> Path:
        """Return the model's folder, with those of its files in it that match the patterns.

        Offline, a cache that another tool filled lacks the files that it had no use for. `needs_all` refuses that.
        """
        if isinstance(place := locate_model(self.name, "The model"), Path):
            if not place.is_dir():
                raise InputError(f"{self.name} is not a folder. Name a model's folder, or a repository on the Hub.")
            return place
        if tuple(patterns) not in self._fetched:
            self._fetched[tuple(patterns)] = self._download([*patterns, *TOP_LEVEL_CONFIGS], needs_all)
        return self._fetched[tuple(patterns)]

    def read_json(self, file_name: str, required: bool = True) -> dict[str, Any]:
        path = self.provide([file_name], needs_all=required) / file_name
        if not path.is_file():
            if required:
                raise InputError(f"{self.name} has no {file_name}. Name the folder that the model was saved to.")
            return {}
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read as JSON ({error}). Restore the file.") from error

    def _download(self, patterns: list[str], needs_all: bool) -> Path:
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
            if isinstance(error, IncompleteSnapshotError) and not needs_all:
                return Path(error.snapshot_path)
            raise InputError(
                f"{self.name} is not a folder, and cannot be fetched from the Hub. Check the name, the revision and "
                f"the connection; a gated or private model needs `hf auth login`. {without_token(error, self.token)}"
            ) from error
