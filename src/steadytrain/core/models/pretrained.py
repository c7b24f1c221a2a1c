"""A pretrained model's files, in a folder or on the Hub, of which no more is downloaded than a run reads."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import diffusers
import transformers
from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars

from steadytrain.core.downloads import HubSnapshot
from steadytrain.core.errors import InputError
from steadytrain.core.files import existing_folder, is_hub_name, is_lfs_pointer

TOP_LEVEL_CONFIGS = ("config.json", "model_index.json")
VOCABULARY_FILES = [
    "tokenizer.json",
    "spiece.model",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
]
# Without one of these a tokenizer would load otherwise than it was saved, and say nothing.
TOKENIZER_FILES = ("*token*.json", "merges.txt", "chat_template.jinja", *VOCABULARY_FILES)
GGUF_REMEDY = "That format is quantized for inference, and is not read here. Use the model in .safetensors files."


def hide_loading_bars() -> None:
    """Hide the bars that the libraries draw for each model that loads, and keep those of downloads."""
    shows_downloads = not are_progress_bars_disabled()
    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()  # which hides the Hub client's too
    if shows_downloads:
        enable_progress_bars()


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide its warnings where they are about settings of its own, which a user cannot act on."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def locate_model(name: str, flag: str) -> Path | str:
    """Return a local path as a Path, and a name on the Hub as it is."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path raises for an unknown user
    if name and path.exists():
        return path
    if path.suffix in (".safetensors", ".sft", ".ckpt", ".gguf"):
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
    """Small files are fetched before the weights, so that input can be checked early."""

    name: str
    revision: str | None = None
    cache_dir: str | None = None
    token: str | None = field(default=None, repr=False)

    def provide(self, patterns: Sequence[str], needs_all: bool = True) -> Path:
        """Return the model's folder, with those of its files in it that match the patterns.

        Offline, a cache that another tool filled lacks the files that it had no use for. `needs_all` refuses that;
        otherwise only tokenizers are insisted on.
        """
        if isinstance(place := locate_model(self.name, "The model"), Path):
            if not place.is_dir():
                raise InputError(f"{self.name} is not a folder. Name a model's folder, or a repository on the Hub.")
            return place
        of_tokenizers = {Path(pattern).with_name(name).as_posix() for pattern in patterns for name in TOKENIZER_FILES}
        return self._snapshot.fetch([*patterns, *TOP_LEVEL_CONFIGS], patterns if needs_all else list(of_tokenizers))

    def lacks(self, what: str, remedy: str) -> InputError:
        """Word the error for an absent file, which may be absent only from the cache."""
        snapshot = vars(self).get("_snapshot")
        if snapshot and snapshot.outage:
            return InputError(f"The cached copy of {self.name} has no {what}. Run again when the Hub can be reached.")
        home = Path(self.name).expanduser()
        names = snapshot.files if snapshot else map(str, [*home.glob("*"), *home.glob("*/*")])
        if any(name.endswith(".gguf") for name in names):
            remedy = f"It holds GGUF files. {GGUF_REMEDY}"
        return InputError(f"{self.name} has no {what}. {remedy}")

    @cached_property
    def _snapshot(self) -> HubSnapshot:
        return HubSnapshot(self.name, self.revision, self.cache_dir, self.token)

    def read_json(self, file_name: str, required: bool = True) -> dict[str, Any]:
        path = self.provide([file_name]) / file_name
        if not path.is_file():
            if required:
                raise self.lacks(file_name, "Name the folder that the model was saved to.")
            return {}
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"{path} cannot be read as JSON ({error}). Restore the file.") from error
