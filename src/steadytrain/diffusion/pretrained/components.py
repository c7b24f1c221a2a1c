"""The components of a model in diffusers' layout, with their variants and shards."""

import json
import shutil
from pathlib import Path

from steadytrain.core.models.pretrained import ModelSource

WEIGHT_FORMATS = ("safetensors", "bin")  # in order of preference
SMALL_FILE_PATTERNS = ("*.json", "*.txt", "*.model", "*.jinja")


class ModelFiles(ModelSource):
    """A component is a subfolder, or with the name "" the whole model."""

    def folder(self, component: str) -> Path:
        """Return a component's folder, with its configs and vocabularies in it."""
        return self._provide(component, SMALL_FILE_PATTERNS, needs_all=False)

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

    def _provide(self, component: str, patterns: tuple[str, ...], needs_all: bool = True) -> Path:
        return self.provide([Path(component, pattern).as_posix() for pattern in patterns], needs_all) / component
