"""The demo: teach a small Stable Diffusion what trousers look like, and show the difference."""

import json
import os
from pathlib import Path

from steadytrain.commands.demo.launch import launch_demo_training
from steadytrain.core.console import say
from steadytrain.core.errors import InputError
from steadytrain.core.tracking.metrics import METRICS_FILE

DEMO_PICTURE_NAME = "before_and_after.png"
# Some libraries call the Hub as they are imported, and give advice that does not concern the demo.
OFFLINE_AND_QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "DIFFUSERS_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
}


def run_demo(output_dir: Path) -> None:
    """Train an adapter into `output_dir`, and leave a before-and-after picture and a report beside it."""
    output_dir = output_dir.expanduser()
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--output_dir: cannot create {output_dir}: {error.strerror}. Name another folder.") from error
    os.environ.update(OFFLINE_AND_QUIET)

    say("This small Stable Diffusion knows shirts, shoes and bags, but has never seen trousers. Teaching it:\n")
    launch_demo_training(output_dir)

    # Imported only now, because diffusers takes seconds to load and reads the environment as it does.
    from steadytrain.commands.demo.picture import before_and_after
    from steadytrain.commands.report.page import write_report

    say("\nDrawing with stock diffusers, without and with the adapter.")
    before_and_after(output_dir).save(picture := output_dir / DEMO_PICTURE_NAME)
    say(f"\n{describe_eval_loss(output_dir / METRICS_FILE)}\nBefore and after: {picture}")
    say(f"Curves and samples, for a browser: {write_report([str(output_dir)])}")


def describe_eval_loss(metrics_file: Path) -> str:
    """Compare a run's first evaluation with its last."""
    rows = map(json.loads, metrics_file.read_text(encoding="utf-8").splitlines())
    first, *_, last = (row for row in rows if "eval_loss" in row)
    return (
        f"Held-out eval_loss: {first['eval_loss']:.3f} at step {first['step']}, "
        f"{last['eval_loss']:.3f} at step {last['step']} ({last['eval_loss'] / first['eval_loss'] - 1:+.0%})"
    )
