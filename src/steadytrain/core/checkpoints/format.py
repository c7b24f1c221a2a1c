"""What a checkpoint folder holds, and how to tell a whole one from a torn one."""

import contextlib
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

from steadytrain.core.checkpoints.names import MANIFEST_NAME
from steadytrain.core.errors import InputError
from steadytrain.core.files import file_checksum, flush_to_disk, write_atomically

FORMAT_VERSION = 1
OPTIMIZER_FILE = "optimizer.bin"
SCHEDULER_FILE = "scheduler.bin"
SCALER_FILE = "scaler.pt"
SEEN_FILE = "seen_samples.u64"
# accelerate writes this last, so it marks a checkpoint that an upstream script finished. It is never opened.
UPSTREAM_LAST_FILE = "random_states_0.pkl"


class DamagedCheckpointError(InputError):
    """A checkpoint is incomplete, or has changed since it was written."""


@dataclass(frozen=True)
class Manifest:
    """Where the run stood. It is written after all other files, and lists them with their sizes and checksums."""

    step: int
    epoch: int
    offset: int
    samples: int
    total_steps: int
    skipped_steps: int
    seed: int
    parameters: list[str]  # in the optimizer's order
    options: dict[str, Any]
    protected: list[str]  # checkpoints that must never be pruned
    files: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    format_version: int = FORMAT_VERSION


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


def read_manifest(folder: Path) -> Manifest:
    try:
        values = json.loads((folder / MANIFEST_NAME).read_bytes())
        if values["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{folder} has format version {values['format_version']}, and this steadytrain reads up to "
                f"{FORMAT_VERSION}. Upgrade steadytrain."
            )
        if any(Path(name).anchor or ".." in Path(name).parts for name in values["files"]):
            raise ValueError("a file lies outside the folder")
        return Manifest(**values)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpointError(f"{folder} is damaged: {MANIFEST_NAME} cannot be read.") from error


def options_behind(path: Path) -> dict[str, Any]:
    """Return the records of the run that wrote this file, or nothing if no manifest beside it vouches for it."""
    with contextlib.suppress(DamagedCheckpointError):
        manifest = read_manifest(path.parent)
        if manifest.files.get(path.name, {}).get("xxh3") == file_checksum(path):
            return manifest.options
    return {}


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
