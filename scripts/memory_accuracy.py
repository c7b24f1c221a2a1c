"""Set the forecast of memory beside a real run's, on the benchmark's models with random weights.

    python scripts/memory_accuracy.py
    python scripts/memory_accuracy.py --device cuda --size full --resolution 1024

The measurement shares nothing with the forecast. On a GPU it is the allocator's own peak. On a CPU it is the tensors
alive before the second step, and the most that the profiler then sees allocated on top of them.
"""

import argparse
import contextlib
import gc
import importlib
import itertools
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmark import OFFLINE, build_workload, positive, print_markdown

TRAINERS = {
    "sd": "text_to_image.train_text_to_image_lora",
    "sd3": "dreambooth.train_dreambooth_lora_sd3",
    "flux": "dreambooth.train_dreambooth_lora_flux",
}
CASES = {
    "float32": ["--mixed_precision=no"],
    "bf16": ["--mixed_precision=bf16"],
    "checkpointing": ["--mixed_precision=bf16", "--gradient_checkpointing"],
    "fp8": ["--mixed_precision=bf16", "--gradient_checkpointing", "--quantize_base=fp8"],
    "nf4": ["--mixed_precision=bf16", "--gradient_checkpointing", "--quantize_base=nf4"],
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["bf16", "checkpointing"])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--size", choices=("toy", "tenth", "quarter", "full"), default="tenth", help="of all but SD")
    parser.add_argument("--resolution", type=positive, default=512)
    parser.add_argument("--batch_size", type=int, choices=(1, 2, 4), default=1)
    parser.add_argument("--work_dir", type=Path, help="keep the models here, as benchmark.py does")
    return parser.parse_args()


def live_tensor_bytes() -> int:
    import torch

    gc.collect()
    tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor) and item.is_cpu]
    return sum(
        {storage.data_ptr(): storage.nbytes() for storage in map(torch.Tensor.untyped_storage, tensors)}.values()
    )


def most_allocated(profile: Any) -> int:
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def compare(workload: str, flags: list[str]) -> dict[str, tuple[int, int]]:
    """Return the forecast and the measurement of a step, and on a GPU of the whole run. It needs a fresh process."""
    sys.stdout = sys.stderr
    script = importlib.import_module(f"steadytrain.examples.{TRAINERS[workload]}")
    import torch

    from steadytrain.api import Run, parse_options
    from steadytrain.diffusion.forecast.process import simulations
    from steadytrain.diffusion.forecast.simulation import STEP_STAGE

    options = parse_options(script.Options, flags)
    with simulations(script.main, options) as forecaster:
        forecast = forecaster.given()
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
    found, marks, original = {}, [], Run.update

    def update(run: Run) -> None:
        original(run)
        if run.device.type == "cuda":
            marks.append(torch.cuda.max_memory_allocated())
            torch.cuda.reset_peak_memory_stats()
            found.update({"a step": (forecast.peaks[STEP_STAGE], marks[-1]), "the run": (forecast.peak, max(marks))})
        elif run.step == 1:
            marks.append(live_tensor_bytes())
            profile.start()
        else:
            profile.stop()
            found["a step"] = forecast.peaks[STEP_STAGE], marks[0] + most_allocated(profile)

    with patch.object(Run, "update", update):
        script.main(options)
    return found


def run_flags(options: argparse.Namespace, workload: str, folder: Path, scratch: str) -> list[str]:
    data = [f"--train_data_dir={folder / 'photos'}"]
    if workload != "sd":
        data = [f"--instance_data_dir={folder / 'photos'}", "--instance_prompt=a photo"]
    return [
        f"--pretrained_model_name_or_path={folder / 'model'}",
        *data,
        *(f"--resolution={options.resolution}", f"--train_batch_size={options.batch_size}", "--center_crop"),
        *(f"--output_dir={scratch}/output", f"--cache_dir={scratch}/cache", "--max_train_steps=2", "--seed=0"),
        *("--report_to=none", "--dataloader_num_workers=0", "--no_cpu_kernels"),
    ]


def main() -> None:
    options, rows = parse_arguments(), []
    os.environ.update(OFFLINE, ACCELERATE_USE_CPU=str(options.device == "cpu").lower())
    with contextlib.ExitStack() as stack:
        work_dir = options.work_dir or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for workload, case in itertools.product(options.workloads, options.cases):
            build_workload(workload, options.size, folder := work_dir / f"{workload}-{options.size}")
            with (
                tempfile.TemporaryDirectory() as scratch,
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
            ):
                flags = run_flags(options, workload, folder, scratch) + CASES[case]
                found = process.submit(compare, workload, flags).result()
            for span, (forecast, measured) in found.items():
                sizes = [f"{forecast / 1e9:.3f}", f"{measured / 1e9:.3f}"]
                rows.append([f"{workload}, {case}", span, *sizes, f"{forecast / measured - 1:+.1%}"])
    print_markdown(["Run", "Peak of", "Forecast GB", "Measured GB", "Error"], rows)


if __name__ == "__main__":
    main()
