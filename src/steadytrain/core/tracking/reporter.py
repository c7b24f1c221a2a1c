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
from steadytrain.core.tracking.metrics import METRICS_FILE, MetricsLog
from steadytrain.core.tracking.trackers import Trackers
from steadytrain.core.tracking.usage import WaitWatch


def print_table(rows: Mapping[str, str]) -> None:
    say("\n".join(f"{title:<11}{text}" for title, text in rows.items()))


def describe_steps(progress: Progress, ranks: int) -> str:
    options, plan = progress.options, progress.plan
    if not progress.total_steps:
        return "none: nothing is trained"
    done = f", {progress.step:,} done" if progress.step else ""
    epoch = "" if progress.epochs_done is None else f"{plan.steps_per_epoch:,} an epoch; up to "
    return (
        f"{progress.total_steps:,}{done}; {epoch}{plan.step_size} samples each "
        f"(batch {options.train_batch_size} x accumulation {options.gradient_accumulation_steps} x devices {ranks})"
    )


class Reporter:
    """Does nothing until `start`, which only the first rank calls."""

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self.trackers = Trackers(options)
        self.metrics = MetricsLog(Path(options.output_dir, METRICS_FILE))
        self._waits = WaitWatch(options)
        self._bar: Any = None

    def start(self, progress: Progress, keep_history: bool) -> None:
        try:
            self.metrics.rewind(progress.step if keep_history else -1, cut=progress.steps_left > 0 or not keep_history)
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

    def evaluated(self, step: int, values: Mapping[str, float]) -> None:
        if self._bar is not None:
            self.metrics.append(step, values)
            self.trackers.log(values, step)
            shown = (f"{name} {value:.4f}" for name, value in values.items() if "codebook" not in name)
            say(f"Step {step}: {', '.join(shown)}")

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def finish(self) -> None:
        self.close_bar()
        self.trackers.finish()
