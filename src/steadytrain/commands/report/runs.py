"""Read what a report shows from an output folder, which a live run may be writing to."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadytrain.core.checkpoints.evaluations import Evaluations
from steadytrain.core.checkpoints.reading import RunFolder, manifest_if_readable
from steadytrain.core.errors import InputError
from steadytrain.core.files import existing_folder
from steadytrain.core.tracking.eval_parts import EvalParts
from steadytrain.core.tracking.metrics import METRICS_FILE, read_metrics

LARGEST_DRAWN = 1e100  # a chart's arithmetic would overflow on the largest floats
Curve = dict[int, float]


@dataclass
class RecordedRun:
    folder: Path
    curves: dict[str, Curve]
    options: dict[str, Any]
    best_step: int | None  # only held-out data can name one
    ties: list[int]  # the steps that cannot be told apart from it
    held_out: int | None  # how many images or clips that is; 0 if the loss is of training data, None if unknown
    weights: dict[int, Path]  # by step, the folder that holds them
    status: str

    @property
    def name(self) -> str:
        return str(self.folder)

    @property
    def prompts(self) -> list[str]:
        more = self.options.get("validation_prompts")
        given = [self.options.get("validation_prompt"), *(more if isinstance(more, list) else [more])]
        return [prompt for prompt in given if isinstance(prompt, str)]

    @property
    def noun(self) -> str:
        return "image" if "resolution" in self.options else "clip" if "eval_split_name" in self.options else "sample"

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
            if isinstance(value, int | float) and abs(value) < LARGEST_DRAWN and 0 <= row["step"] < 2**53:
                curves[name][row["step"]] = float(value)
    last_step = max(curves.pop("step", [0]))

    run = RunFolder(folder)
    weights, options, result = run.weights_by_step(), run.options(), manifest_if_readable(folder)
    newest = manifest_if_readable(weights[max(weights)]) if weights else None
    evaluations, losses = Evaluations.from_records(newest.options if newest else {}), curves.get("eval_loss", {})
    for step, loss in losses.items():
        evaluations.add(step, loss)
    best_step = evaluations.best_step if evaluations.best_step in losses else None
    parts = EvalParts.read(folder)
    held_out = None if best_step is None else parts.held_out(best_step)
    # A run that recorded no count is known by its flags.
    if (
        held_out is None
        and "eval_data_dir" in options
        and not (options["eval_data_dir"] or options.get("eval_fraction"))
    ):
        held_out = 0
    if held_out == 0:
        best_step = None
    ties = (
        []
        if best_step is None
        else parts.ties(best_step, {step: losses[step] for step in losses if step >= evaluations.first_step})
    )

    patience = options.get("early_stopping_patience")
    if not result or result.step < result.total_steps:
        status = f"Unfinished, at step {last_step:,}"
    elif isinstance(patience, int) and Evaluations.from_records(result.options).exhaust(patience):
        status = f"Stopped early at step {last_step:,}, as eval_loss no longer improved"
    else:
        status = f"Finished at step {last_step:,}"
    return RecordedRun(folder, dict(curves), options, best_step, ties, held_out, weights, status)
