"""What a run's folder holds, read without torch and without its lock. A live run may be writing to it."""

import contextlib
import os
from pathlib import Path
from typing import Any

from steadytrain.core.checkpoints.manifest import DamagedCheckpointError, Manifest, read_manifest, read_record
from steadytrain.core.checkpoints.names import (
    BEST_FOLDER,
    CHECKPOINT_NAME,
    LAST_STATE_NAME,
    MANIFEST_NAME,
    OPTIONS_FILE,
    numbered_folders,
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def is_unfinished(self) -> bool:
        """Tell whether the last run here has no result yet. What looks like one is then an earlier run's."""
        return os.path.isfile(self.path / OPTIONS_FILE) and not (self.path / MANIFEST_NAME).exists()  # noqa: PTH113

    def options(self) -> dict[str, Any]:
        """Return the options of the newest run, or nothing if they cannot be read."""
        with contextlib.suppress(OSError, ValueError):
            return read_record((self.path / OPTIONS_FILE).read_bytes())
        return {}

    def states(self) -> list[tuple[int, Path]]:
        """List all that a run could continue from, oldest first."""
        return numbered_folders(self.path, CHECKPOINT_NAME, LAST_STATE_NAME)

    def place_of(self, name: str) -> Path:
        """Find a checkpoint by its name in this folder, or by a path, which is taken exactly as it stands."""
        path = Path(name).expanduser()
        return self.path / path if path.name == name.rstrip("/") and (self.path / path).is_dir() else path

    def weights_by_step(self) -> dict[int, Path]:
        """Tell which folder has each step's weights. The best weights win over the result, and that over a state."""
        places = dict(self.states())
        for place in (self.path, self.path / BEST_FOLDER):
            if manifest := manifest_if_readable(place):
                places[manifest.weights_step] = place
        return places


def manifest_if_readable(folder: Path) -> Manifest | None:
    with contextlib.suppress(DamagedCheckpointError):
        return read_manifest(folder)
    return None
