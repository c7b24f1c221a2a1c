"""Report to accelerate's trackers. One that fails is dropped with a warning, and the run goes on."""

import contextlib
import math
import os
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from steadytrain.core.console import did_you_mean, warn
from steadytrain.core.errors import InputError
from steadytrain.core.files import write_atomically
from steadytrain.core.options.shared import RunOptions

WANDB_ID_FILE = "wandb-id.txt"


class Trackers:
    """The trackers that `--report_to` names. Until `start`, and so on all ranks but the first, they do nothing."""

    def __init__(self, options: RunOptions) -> None:
        self._options = options
        self._running: dict[str, Any] = {}
        installed = [str(kind) for kind in get_available_trackers()]
        self._names = [name for name in options.report_to.lower().replace(",", " ").split() if name != "none"]
        if "all" in self._names:
            self._names = installed
        for name in self._names:
            if name not in LOGGER_TYPE_TO_CLASS:
                raise InputError(f"--report_to: there is no tracker {name!r}.{did_you_mean(name, installed)}")
            if name not in installed:
                raise InputError(f"--report_to {name} needs that package. Install it with `pip install {name}`.")

    def start(self, first_step: int, continues: bool = False) -> None:
        """`continues` says that the run takes up this folder's history where it ended."""
        options = self._options
        config = {
            key: str(value) if isinstance(value, list) else value for key, value in options.public_values().items()
        }
        # TensorBoard hides what an interrupted run logged from the purge step on.
        settings: dict[str, Any] = {
            "tensorboard": {"purge_step": first_step},
            "wandb": {"name": options.tracker_run_name},
        }
        if "wandb" in self._names:
            settings["wandb"] |= _wandb_identity(Path(options.output_dir, WANDB_ID_FILE), continues)
        for name in self._names:
            kind = LOGGER_TYPE_TO_CLASS[name]
            folder = [str(Path(options.output_dir, options.logging_dir))] if kind.requires_logging_directory else []
            self._running[name] = kind(options.tracker_project_name, *folder, **settings.get(name, {}))
        self.each(lambda tracker: tracker.start())
        self.each(lambda tracker: tracker.store_init_configuration(config))

    def log(self, values: Mapping[str, float], step: int) -> None:
        named = {self._options.tracker_key(key): value for key, value in values.items() if math.isfinite(value)}
        self.each(lambda tracker: tracker.log(named, step=step))

    def each(self, report: Callable[[Any], object]) -> None:
        """Call `report` with each of accelerate's tracker objects, whose `name` tells which kind it is."""
        for name, tracker in list(self._running.items()):
            try:
                report(tracker)
            except Exception as error:
                warn(f"{name} failed and gets no more reports; metrics.jsonl still does. {error!r}")
                del self._running[name]

    def finish(self) -> None:
        self.each(lambda tracker: tracker.finish())
        self._running.clear()


def _wandb_identity(record: Path, continues: bool) -> dict[str, str]:
    """Return the arguments with which wandb goes on with the folder's run, or starts one that it can go on with."""
    earlier = record.read_text(errors="replace").strip() if continues and record.is_file() else None
    run_id = os.environ.get("WANDB_RUN_ID") or earlier or secrets.token_hex(4)
    with contextlib.suppress(OSError):  # no tracker is worth a run
        write_atomically(record, run_id.encode())
    return {"id": run_id} | ({"resume": "allow"} if run_id == earlier else {})
