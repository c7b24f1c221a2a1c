"""Read what a report shows from an output folder, which a live run may be writing to."""

import contextlib
import json
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadytrain.core.checkpoints.evaluations import Evaluations
from steadytrain.core.checkpoints.names import (
    BEST_FOLDER,
    CHECKPOINT_NAME,
    LAST_STATE_NAME,
    MANIFEST_NAME,
    OPTIONS_FILE,
    WEIGHTS_OF_STEP,
    numbered_folders,
)
from steadytrain.core.errors import InputError
from steadytrain.core.files import existing_folder
from steadytrain.core.tracking.metrics import METRICS_FILE, read_metrics

Curve = dict[int, float]


@dataclass
class RecordedRun:
    folder: Path
    curves: dict[str, Curve]
    options: dict[str, Any]
    best_step: int | None
    weights: dict[int, str]  # by step, the folder inside the run's that holds them; the result's is ""
    status: str

    @property
    def name(self) -> str:
        return str(self.folder)

    @property
    def best_kept_step(self) -> int | None:
        """Of the evaluated steps whose weights are still there, the one with the lowest loss."""
        losses = self.curves.get("eval_loss", {})
        kept = [step for step in sorted(self.weights) if step in losses and step]
        return self.best_step if self.best_step in kept else min(kept, key=losses.__getitem__, default=None)


def read_run(path: str) -> RecordedRun:
    folder = existing_folder(path, "report")
    if not (folder / METRICS_FILE).is_file():
        parent = folder.absolute().parent
        hint = f"Did you mean {parent}?" if (parent / METRICS_FILE).is_file() else "Name a run's --output_dir."
        raise InputError(f"{folder} has no {METRICS_FILE}. {hint}")
    curves: dict[str, Curve] = defaultdict(dict)
    for row in read_metrics(folder / METRICS_FILE):
        for name, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value):
                curves[name][row["step"]] = value
    last_step = max(curves.pop("step", [0]))

    weights = {step: state.name for step, state in numbered_folders(folder, CHECKPOINT_NAME, LAST_STATE_NAME)}
    result, best = _read_object(folder / MANIFEST_NAME), _read_object(folder / BEST_FOLDER / MANIFEST_NAME)
    for name, manifest in (("", result), (BEST_FOLDER, best)):
        if "step" in manifest:
            weights[manifest["options"].get(WEIGHTS_OF_STEP, manifest["step"])] = name
    newest = _read_object(folder / weights[max(weights)] / MANIFEST_NAME) if weights else {}
    evaluations = Evaluations.from_records(newest.get("options", {}))
    for step, loss in curves.get("eval_loss", {}).items():
        evaluations.add(step, loss)

    options = _read_object(folder / OPTIONS_FILE)
    if result.get("step", -1) < result.get("total_steps", 0):
        status = f"Unfinished, at step {last_step:,}"
    elif Evaluations.from_records(result["options"]).exhaust(options.get("early_stopping_patience")):
        status = f"Stopped early at step {last_step:,}, as eval_loss no longer improved"
    else:
        status = f"Finished at step {last_step:,}"
    return RecordedRun(folder, dict(curves), options, evaluations.best_step, weights, status)


def _read_object(path: Path) -> dict[str, Any]:
    """A report can do without any of these files."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(value := json.loads(path.read_bytes()), dict):
            return value
    return {}
