"""Start the real trainer as a user would, through `accelerate launch`."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from steadytrain.commands.demo.shipped import DEMO_BASE_MODEL, DEMO_HELD_OUT_PHOTOS, DEMO_PROMPT, DEMO_TRAINING_PHOTOS
from steadytrain.core.console import say
from steadytrain.core.errors import RunError


class DemoTrainingError(RunError):
    """The trainer ended early, and has already said why."""

    def __init__(self, exit_code: int) -> None:
        self.exit_code = exit_code if exit_code > 0 else 128 - exit_code  # a negative code is a signal's number
        super().__init__(f"The demo's training ended early, with exit code {self.exit_code}.")


def demo_command(output_dir: Path) -> list[list[str]]:
    """Give the command's words, in the lines in which it is shown."""
    return [
        [sys.executable, "-m", "accelerate.commands.launch"],
        # With --cpu the launcher reads no config file, and with the rest it has no default to warn about.
        ["--cpu", "--num_processes=1", "--num_machines=1", "--num_cpu_threads_per_process=1"],
        ["--mixed_precision=no", "--dynamo_backend=no", "--quiet"],
        ["-m", "steadytrain.examples.text_to_image.train_text_to_image_lora"],
        [f"--pretrained_model_name_or_path={DEMO_BASE_MODEL}"],
        [f"--train_data_dir={DEMO_TRAINING_PHOTOS}"],
        [f"--eval_data_dir={DEMO_HELD_OUT_PHOTOS}"],
        ["--resolution=32", "--random_flip", "--seed=0"],
        ["--train_batch_size=16", "--max_train_steps=400", "--eval_steps=50", "--keep_best"],
        [f"--validation_prompt={DEMO_PROMPT}", "--validation_steps=100", "--validation_at_start"],
        ["--num_validation_images=2", "--validation_guidance_scale=2"],
        # A model of a million parameters takes a far higher learning rate than Stable Diffusion's usual 1e-4.
        ["--rank=16", "--learning_rate=1e-2", "--lr_scheduler=cosine", "--lr_warmup_steps=20"],
        [f"--output_dir={output_dir}"],
    ]


def launch_demo_training(output_dir: Path) -> None:
    """Show the command and run it."""
    lines = demo_command(output_dir)
    say(" \\\n    ".join(map(shlex.join, lines)) + "\n")
    # These variables would configure the run just as a config file does.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ACCELERATE_")}
    with subprocess.Popen([word for line in lines for word in line], env=environment) as launcher:
        try:
            exit_code = launcher.wait()
        except KeyboardInterrupt:
            launcher.wait()  # the terminal has signalled the trainer too, which needs a moment to save
            exit_code = -signal.SIGINT
    if exit_code:
        raise DemoTrainingError(exit_code)
