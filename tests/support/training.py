"""Run the trainers as tests need to: in this process, or through the real launchers."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file

from steadytrain.core.options.parser import parse_options

ROOT = Path(__file__).parents[2]
FLOW_TRAINERS = ("flux", "flux2_klein", "qwen_image", "z_image")
DREAMBOOTH_TRAINERS = ("sd3", *FLOW_TRAINERS, "sdxl_dreambooth")
EDITING_TRAINERS = ("flux_kontext", "flux2_klein_img2img")
SCRIPTS = {
    "lora": "text_to_image/train_text_to_image_lora",
    "full": "text_to_image/train_text_to_image",
    "sdxl": "text_to_image/train_text_to_image_lora_sdxl",
    "sd3": "dreambooth/train_dreambooth_lora_sd3",
    **{name: f"dreambooth/train_dreambooth_lora_{name}" for name in (*FLOW_TRAINERS, *EDITING_TRAINERS)},
    "sdxl_dreambooth": "dreambooth/train_dreambooth_lora_sdxl",
    "controlnet": "controlnet/train_controlnet",
    "parler": "text_to_speech/run_parler_tts_training",
}
CONTROLNET = ("diffusion_pytorch_model.safetensors", "controlnet/diffusion_pytorch_model.safetensors")
ADAPTER = "pytorch_lora_weights.safetensors"


def script_module(trainer):
    return importlib.import_module("steadytrain.examples." + SCRIPTS[trainer].replace("/", "."))


def script_path(trainer):
    """The path of a trainer. That of an edited script stands for itself."""
    return trainer if isinstance(trainer, Path) else ROOT / "examples" / f"{SCRIPTS[trainer]}.py"


def as_flags(settings):
    """Spell a dict as a command line. True is a bare flag, None leaves the flag out, and a list is several words."""
    words = []
    for name, value in settings.items():
        if value is True or isinstance(value, list):
            words += [f"--{name}", *map(str, [] if value is True else value)]
        elif value is not None:
            words.append(f"--{name}={value}")
    return words


def make_cuda_reproducible():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.allow_tf32 = False  # on by default, and too coarse for the tests' tolerances


def train_in_process(trainer, arguments):
    run_main(script_module(trainer), arguments)


def run_file(path, arguments):
    """Train in this process with a script that is no part of the package."""
    spec = importlib.util.spec_from_file_location(f"script_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        run_main(module, arguments)
    finally:
        del sys.modules[spec.name]  # or it would be part of the next script's cache key


def run_main(module, arguments):
    try:
        module.main(parse_options(module.Options, arguments))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def accelerate_launch(*launcher_flags):
    """The start of a command, up to the script, on the device that the test is set up for."""
    where = ["--cpu"] if os.environ["ACCELERATE_USE_CPU"] == "true" else []
    return [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1", *where, *map(str, launcher_flags)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(processes=2):
    rendezvous = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={processes}", *rendezvous]


def run_command(command, expect=0, **settings):
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900, **settings
    )
    assert expect is None or done.returncode == expect, done.stdout
    return done


def wait_for_step(process, output, step):
    deadline = time.monotonic() + 300
    while not ((output / "metrics.jsonl").exists() and f'{{"step": {step},' in (output / "metrics.jsonl").read_text()):
        assert process.poll() is None, "the run ended before it reached the step"
        assert time.monotonic() < deadline
        time.sleep(0.01)


def metrics(output, column="loss"):
    rows = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    return {row["step"]: row[column] for row in rows if column in row}


def checkpoint_names(output):
    return {path.name for path in output.iterdir() if "checkpoint" in path.name}


def trained_weights(output):
    for name in (ADAPTER, "unet/diffusion_pytorch_model.safetensors", "model.safetensors", *CONTROLNET):
        if (output / name).exists():
            return load_file(output / name)
    raise AssertionError(f"{output} holds no weights")


def assert_identical(first, second):
    torch.testing.assert_close(trained_weights(first), trained_weights(second), rtol=0, atol=0)


def assert_alike(first, second, tolerance=2e-5):
    torch.testing.assert_close(trained_weights(first), trained_weights(second), rtol=0, atol=tolerance)


def differ(first, second):
    one, other = trained_weights(first), trained_weights(second)
    return any(not torch.equal(one[name], other[name]) for name in one)
