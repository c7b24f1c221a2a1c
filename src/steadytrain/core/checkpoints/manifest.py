"""The record in each checkpoint and result. Reading it needs no torch."""

import contextlib
import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadytrain.core.checkpoints.evaluations import Evaluations
from steadytrain.core.checkpoints.names import MANIFEST_NAME, WEIGHTS_OF_STEP
from steadytrain.core.errors import InputError
from steadytrain.core.files import file_checksum

FORMAT_VERSION = 1
DEEPEST_RECORD = 20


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

    @property
    def weights_step(self) -> int:
        """A result may hold the best weights in place of the last."""
        return self.options.get(WEIGHTS_OF_STEP, self.step)


def read_record(text: bytes | str) -> dict[str, Any]:
    """Parse a JSON object, or raise ValueError. What is nested too deeply could not be printed or written again."""
    try:
        record = json.loads(text)
    except RecursionError:
        record = None
    level = [record]
    for _ in range(DEEPEST_RECORD):
        containers = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        level = [item for container in containers for item in container]
    if level or not isinstance(record, dict):
        raise ValueError("it is no JSON object of plain values")
    return record


def read_manifest(folder: Path) -> Manifest:
    try:
        values = read_record((folder / MANIFEST_NAME).read_bytes())
        if values["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{folder} has format version {values['format_version']}, and this steadytrain reads up to "
                f"{FORMAT_VERSION}. Upgrade steadytrain."
            )
        if any(Path(name).anchor or ".." in Path(name).parts for name in values["files"]):
            raise ValueError("a file lies outside the folder")
        manifest = Manifest(**values)
        counts = [values[item.name] for item in dataclasses.fields(Manifest) if item.type is int]
        counts += [manifest.weights_step, *(file["bytes"] for file in manifest.files.values())]
        if not all(isinstance(count, int) for count in counts):
            raise ValueError("a count is no whole number")
        Evaluations.from_records(manifest.options)
        return manifest
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise DamagedCheckpointError(f"{folder} is damaged: {MANIFEST_NAME} cannot be read.") from error


def options_behind(path: Path) -> dict[str, Any]:
    """Return the records of the run that wrote this file, or nothing if no manifest beside it vouches for it."""
    with contextlib.suppress(DamagedCheckpointError):
        manifest = read_manifest(path.parent)
        if manifest.files.get(path.name, {}).get("xxh3") == file_checksum(path):
            return manifest.options
    return {}
