"""The names inside an output folder, for those who only read one and should not have to wait for torch."""

import re
from pathlib import Path

# Upstream's Parler trainer adds the epoch. Such folders are resumed, but never pruned.
CHECKPOINT_NAME = re.compile(r"checkpoint-([0-9]+)(-epoch-[0-9]+)?")
# The state after a run's last step. Tools count the folders that have "checkpoint" in their names.
LAST_STATE_NAME = re.compile(r"last-state-([0-9]+)")
SAMPLES_NAME = re.compile(r"step-([0-9]{6,})\b")
STEP_EXPORT_NAME = re.compile(r".*-step-([0-9]{6,})\.safetensors$")
EXPORT_PATTERNS = ("kohya/*.safetensors", "*_kohya.safetensors")  # copies of weights in other tools' formats
BEST_FOLDER = "best"
EARLIER_RUNS = "earlier-runs"
MANIFEST_NAME = "steadytrain.json"
OPTIONS_FILE = "options.json"
WEIGHTS_OF_STEP = "weights_of_step"  # in the manifest of a result that holds the best weights and not the last


def numbered_folders(folder: Path, *names: re.Pattern[str]) -> list[tuple[int, Path]]:
    """List the folders that have one of these names, with their steps, oldest first."""
    matches = ((name.fullmatch(path.name), path) for path in folder.iterdir() if path.is_dir() for name in names)
    return sorted((int(match[1]), path) for match, path in matches if match)
