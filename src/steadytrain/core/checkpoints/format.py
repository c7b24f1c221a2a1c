"""What a checkpoint folder holds, and how to tell a whole one from a torn one."""

import dataclasses
import json
import pickle
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from steadytrain.core.checkpoints.manifest import DamagedCheckpointError, Manifest, read_manifest
from steadytrain.core.checkpoints.names import MANIFEST_NAME
from steadytrain.core.errors import InputError
from steadytrain.core.files import file_checksum, flush_to_disk, write_atomically

OPTIMIZER_FILE = "optimizer.bin"
SCHEDULER_FILE = "scheduler.bin"
SCALER_FILE = "scaler.pt"
SEEN_FILE = "seen_samples.u64"
KEPT_FOLDER = "kept"
EXTRA_OPTIMIZERS_FILE = "extra_optimizers.bin"
# accelerate writes this last, so it marks a checkpoint that an upstream script finished. It is never opened.
UPSTREAM_LAST_FILE = "random_states_0.pkl"


@dataclass(frozen=True)
class Checkpoint:
    """A folder that has been checked. One that an upstream script wrote has no manifest."""

    path: Path
    step: int
    manifest: Manifest | None

    @property
    def has_optimizer(self) -> bool:
        """A run's result has a manifest too, but only weights."""
        return self.manifest is None or OPTIMIZER_FILE in self.manifest.files

    def read(self, name: str) -> Any:
        """Load one of the torch files, without running any code in it."""
        try:
            return torch.load(self.path / name, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError) as error:
            raise InputError(f"{name} is damaged, or holds more than tensors and plain values") from error


def write_manifest(folder: Path, manifest: Manifest) -> Manifest:
    """Flush the folder's files to disk and write the manifest that vouches for them."""
    files = {}
    for path in sorted(folder.rglob("*")):
        flush_to_disk(path)
        if path.is_file():
            files[path.relative_to(folder).as_posix()] = {"bytes": path.stat().st_size, "xxh3": file_checksum(path)}
    manifest = dataclasses.replace(manifest, files=files)
    write_atomically(folder / MANIFEST_NAME, json.dumps(dataclasses.asdict(manifest), indent=1).encode())
    flush_to_disk(folder)
    return manifest


def open_checkpoint(folder: Path) -> Checkpoint:
    """Check every file of a checkpoint, or raise DamagedCheckpointError with what is wrong."""
    if not (folder / MANIFEST_NAME).exists():
        return _open_upstream_checkpoint(folder)
    manifest = read_manifest(folder)
    for name, expected in manifest.files.items():
        path = folder / name
        if not path.is_file():
            raise DamagedCheckpointError(f"{folder} is damaged: {name} is missing.")
        if path.stat().st_size != expected["bytes"] or file_checksum(path) != expected["xxh3"]:
            raise DamagedCheckpointError(f"{folder} is damaged: {name} is not as it was written.")
    return Checkpoint(folder, manifest.step, manifest)


def _open_upstream_checkpoint(folder: Path) -> Checkpoint:
    if not (folder / UPSTREAM_LAST_FILE).is_file():
        raise DamagedCheckpointError(f"{folder} is damaged or no checkpoint: {MANIFEST_NAME} is missing.")
    if not (folder / OPTIMIZER_FILE).is_file():
        raise DamagedCheckpointError(f"{folder} cannot be resumed: {OPTIMIZER_FILE} is missing.")
    weight_files = [*folder.rglob("*.safetensors"), *folder.rglob("*model*.bin")]
    if not weight_files:
        raise DamagedCheckpointError(f"{folder} is damaged: it holds no weights.")
    for path in (*weight_files, folder / OPTIMIZER_FILE):
        if not _ends_where_it_should(path):
            raise DamagedCheckpointError(f"{folder} is damaged: {path.name} is cut short or not of its format.")
    # Upstream's only record of the step is the folder's name.
    number = re.search(r"(?:checkpoint|step)-(\d+)", folder.name)
    if number is None:
        raise InputError(f"{folder} does not say which step it holds. Name it checkpoint-<step>.")
    return Checkpoint(folder, int(number[1]), None)


def _ends_where_it_should(path: Path) -> bool:
    if path.suffix != ".safetensors":
        return zipfile.is_zipfile(path)
    try:
        with safe_open(path, "pt"):
            return True
    except SafetensorError:
        return False
