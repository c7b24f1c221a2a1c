"""Find a pretrained model's files on disk or on the Hub, and download no more of them than a run reads."""

import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download

from steadytrain.core.errors import InputError
from steadytrain.core.folders import existing_folder
from steadytrain.core.run_options import RunOptions

WEIGHT_FORMATS = ("safetensors", "bin")  # in order of preference
SMALL_FILE_PATTERNS = ("*.json", "*.txt", "*.model")


def locate_model(name: str, flag: str) -> Path | str:
    """Return a local path as a Path, and a name on the Hub as it is."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if name and path.exists():
        return path
    if path.suffix in (".safetensors", ".ckpt"):
        raise InputError(f"{flag}: there is no file {name}.")
    could_be_on_hub = name.count("/") <= 1 and name[:1].isalnum() and name.isascii() and not set(name) & set("\"' \\")
    return name if could_be_on_hub else existing_folder(name, flag)


def refuse_lfs_pointers(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is only Git LFS's pointer to the file. Run `git lfs pull` in its repository.")


class ModelFiles:
    """A folder or a repository. A component is a subfolder, or with the name "" the whole of it."""

    def __init__(self, source: Path | str, options: RunOptions, revision: str | None = None) -> None:
        self.source = source
        self._hub = {"revision": revision, "cache_dir": options.cache_dir, "token": options.hub_token}
        self._downloaded: dict[tuple[str, ...], Path] = {}

    def read_json(self, name: str) -> dict[str, Any]:
        root = self.source
        path = root / name if isinstance(root, Path) else self._from_hub(hf_hub_download, filename=name)
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{root} is not a model in diffusers' format: cannot read {name} ({error}).") from error

    def folder(self, component: str) -> Path:
        """Return a component's folder, with its configs and vocabularies in it."""
        return self._provide(component, SMALL_FILE_PATTERNS)

    def weights(self, component: str, variant: str | None) -> list[Path]:
        """Return a component's weight files of one variant, in the best format that it has them in."""
        for suffix in WEIGHT_FORMATS:
            stem = "*model" if component else "diffusion_pytorch_model"  # a whole repository holds other files too
            if variant:
                patterns = (f"{stem}*.{variant}.{suffix}", f"{stem}.{variant}-?????-of-?????.{suffix}")
            else:
                patterns = (f"{stem}.{suffix}", f"{stem}-?????-of-?????.{suffix}")
            folder = self._provide(component, patterns)
            if found := sorted(path for pattern in patterns for path in folder.glob(pattern)):
                return found
        return []

    def copy(self, component: str, variant: str | None, destination: Path) -> None:
        """Copy a component so that it loads without naming a variant, and in float32 as diffusers' own models do."""

        def plain(text: str) -> str:
            return text.replace(f".{variant}.", ".").replace(f".{variant}-", "-") if variant else text

        destination.mkdir()
        weights, folder = self.weights(component, variant), self.folder(component)
        patterns = SMALL_FILE_PATTERNS
        small = [path for path in folder.iterdir() if any(map(path.match, patterns)) and ".index" not in path.name]
        for path in (*weights, *small):
            shutil.copyfile(path, destination / plain(path.name))
        for index in folder.glob("*.index*.json"):
            if weights and weights[0].name in (listing := index.read_text()):
                (destination / plain(index.name)).write_text(plain(listing))
        config = destination / "config.json"
        if config.exists() and "model_type" in (values := json.loads(config.read_bytes())):
            config.write_text(json.dumps(values | {"dtype": "float32", "torch_dtype": "float32"}, indent=2))

    def _provide(self, component: str, patterns: tuple[str, ...]) -> Path:
        if isinstance(self.source, Path):
            return self.source / component
        wanted = tuple(Path(component, pattern).as_posix() for pattern in patterns)
        if wanted not in self._downloaded:
            self._downloaded[wanted] = self._from_hub(snapshot_download, allow_patterns=list(wanted)) / component
        return self._downloaded[wanted]

    def _from_hub(self, download: Any, **request: Any) -> Path:
        try:
            return Path(download(self.source, **request, **self._hub))
        except (OSError, ValueError) as error:
            raise InputError(
                f"{self.source} is no local folder, and cannot be fetched from the Hub. Check the model's name and "
                f"--revision; a gated model needs a token. {error}"
            ) from error
