"""What a run shows and records as it goes: the summary, the progress bar, metrics and trackers."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from steadytrain.core.checkpoints.names import OPTIONS_FILE
from steadytrain.core.checkpoints.progress import Progress
from steadytrain.core.console import say
from steadytrain.core.errors import InputError
from steadytrain.core.files import write_atomically
from steadytrain.core.options.shared import RunOptions
from steadytrain.core.tracking.eval_parts import EVAL_PARTS_FILE
from steadytrain.core.tracking.metrics import METRICS_FILE, MetricsLog
from steadytrain.core.tracking.trackers import Trackers
from steadytrain.core.tracking.usage import WaitWatch


def print_table(rows: Mapping[str, str]) -> None:
    say("\n".join(f"{title:<11}{text}" for title, text in rows.items()))


class Reporter:
    """Does nothing until `start`, which only the first rank calls."""

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self.trackers = Trackers(options)
        self.metrics = MetricsLog(Path(options.output_dir, METRICS_FILE))
        self._parts = MetricsLog(Path(options.output_dir, EVAL_PARTS_FILE))
        self._measured: dict[float, Mapping[str, float]] = {}  # by eval_loss, as a script may measure several sets
        self._waits = WaitWatch(options)
        self._bar: Any = None

    def start(self, progress: Progress, keep_history: bool) -> None:
        try:
            for log in (self.metrics, self._parts):
                log.rewind(progress.step if keep_history else -1, cut=progress.steps_left > 0 or not keep_history)
            flags = self.options.public_values()
            used = {flag: value for flag, value in progress.description().items() if flag in flags}
            resolved = json.dumps(used, indent=2) + "\n"
            write_atomically(Path(self.options.output_dir, OPTIONS_FILE), resolved.encode())
        except OSError as error:
            raise InputError(f"--output_dir: cannot write to {self.options.output_dir}: {error.strerror}.") from error
        self.trackers.start(first_step=progress.step + 1 if progress.step else 0, continues=keep_history)
        total = max(progress.total_steps, progress.step)
        self._bar = tqdm(
            initial=progress.step, total=total, desc="Steps", unit="step", dynamic_ncols=True, disable=not total
        )

    def step_done(self, step: int, row: Mapping[str, float], details: Mapping[str, float]) -> None:
        if self._bar is not None:
            self.metrics.append(step, row)
            self._waits.step_done(row.get("seconds", 0), row.get("data_wait_seconds", 0))
            if step % self.options.logging_steps == 0:
                self.trackers.log({**row, **details}, step)
            self._bar.set_postfix(loss=f"{row['loss']:.4f}", lr=f"{row['lr']:.2e}", refresh=False)
            self._bar.update()

    def measured(self, eval_loss: float, parts: Mapping[str, float]) -> None:
        """The parts are recorded if the script logs that loss."""
        self._measured[eval_loss] = parts

    def evaluated(self, step: int, values: Mapping[str, float]) -> None:
        parts = self._measured.pop(values["eval_loss"], None) if "eval_loss" in values else None
        if self._bar is not None:
            if self.metrics.append(step, values) and parts:
                self._parts.append(step, parts)
            self.trackers.log(values, step)
            shown = (f"{name} {value:.4f}" for name, value in values.items() if "codebook" not in name)
            say(f"Step {step}: {', '.join(shown)}")

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def finish(self) -> None:
        self.close_bar()
        self.trackers.finish()
