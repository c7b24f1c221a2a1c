"""Test and time steadytrain on this machine's GPU, and write one Markdown report.

    python scripts/gpu_report.py
    python scripts/gpu_report.py --parts first --diffusers ~/diffusers --parler_tts ~/parler-tts

It runs from a bare checkout, with a Python that has the dependencies, pytest and hypothesis. Nothing is installed or
downloaded. The first part takes five minutes and tells the most; each other ends within nine. The same command again
takes up what has not passed.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmark import ALL_WORKLOADS, OFFLINE, SCRIPTS, existing_path
from gpu_report_results import SETTLED, Results, describe_machine, markdown_report

ROOT = SCRIPTS.parent
TEST_PARTS = {
    "failures": ["tests/regressions"],
    "tests": ["tests"],  # those that no other part has
    "ranks": ["tests/core/test_many_devices.py", "tests/parler/test_many_ranks.py", "tests/core/fsdp"],
    "compiling": ["tests/core/test_compile.py"],
}
# A job on two ranks takes half a minute, so each engine and each kind of model is tried once.
RANKS_TESTS = "cuda-lora-ddp or cuda-flux-deepspeed or cuda-ddp-whole or in_fp16 or fsdp"
# One test from each file of reported failures. The part `failures` has the others.
FIRST_TESTS = "reporters_command or reporter_stops or resumes_with_that_vae or (reported_command and aot_eager)"
FIRST_MINUTES = 5
FIRST_SIZES = {"sd": "full", "flux": "tenth", "parler": "quarter"}  # built in under a minute
BENCHMARK_PARTS = [f"{workload}-{variant}" for workload in ALL_WORKLOADS for variant in ("plain", "compile", "nf4")]
BENCHMARK_PARTS += ["sd-fp16", "sd-cuda_graphs", "parler-varied_clips"]
BENCHMARK_PARTS += ["flux-fraction", "flux-auto", "flux-offload", "flux-fp8_products"]
MEMORY_PARTS = ["sd-memory", "sd3-memory", "flux-memory"]
PARTS = ["first", *TEST_PARTS, *BENCHMARK_PARTS, *MEMORY_PARTS]
UNCHUNKED_BATCH = "the SIGSEGV report's batch, unchunked"
BENCHMARK_SIZES = {
    "full": ["--sd_resolution=512", "--sd3_resolution=1024", "--flux_resolution=1024", "--steps=20"],
    "toy": ["--sd_resolution=128", "--sd3_resolution=32", "--flux_resolution=32", "--steps=1"],
}
LIBRARIES = ("torch", "accelerate", "transformers", "diffusers", "peft", "datasets", "soundfile", "soxr")
LAST_START = 0.65  # the share of a part's time after which it begins nothing new


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--output_dir", type=Path, default=Path("gpu-report"), help="for report.md and the logs")
    parser.add_argument("--work_dir", type=Path, help="keep the benchmark's models (40 GB) here, and reuse them")
    parser.add_argument("--diffusers", type=existing_path, metavar="FOLDER", help="holds diffusers' examples/")
    parser.add_argument("--diffusers_python", type=existing_path, default=sys.executable, metavar="PYTHON")
    parser.add_argument("--parler_tts", type=existing_path, metavar="FOLDER", help="a checkout of parler-tts")
    parser.add_argument("--parler_tts_python", type=existing_path, default=sys.executable, metavar="PYTHON")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--size", choices=BENCHMARK_SIZES, default="full", help="toy only checks the set-up")
    parser.add_argument("--minutes", type=float, default=8.5, help="the most that a part may take")
    parser.add_argument("-k", dest="keywords", default="", help="run only the tests that match, as pytest's -k does")
    options = parser.parse_args()
    if options.device == "cpu" and options.size != "toy":
        parser.error("--device cpu needs --size toy: the full size would exhaust its memory.")
    if options.diffusers and not (options.diffusers / "examples" / "text_to_image").is_dir():
        parser.error(f"--diffusers: {options.diffusers} holds no examples/text_to_image.")
    for library in (*LIBRARIES, "pytest", "hypothesis") if {"first", *TEST_PARTS} & {*options.parts} else LIBRARIES:
        if not importlib.util.find_spec(library):
            parser.error(f"{sys.executable} has no {library}. `make setup` creates a .venv with all that is needed.")
    if options.device == "cuda" and not importlib.import_module("torch").cuda.is_available():
        parser.error("torch sees no CUDA device. `--device cpu --size toy` checks the set-up without one.")
    # An older card only emulates bf16.
    is_old = options.device == "cuda" and importlib.import_module("torch").cuda.get_device_capability() < (8, 0)
    options.precision = "fp16" if is_old else "bf16"
    options.output_dir = options.output_dir.expanduser().absolute()
    return options


class Part:
    """Runs one part's checks in child processes, until they are done or its time is up."""

    def __init__(self, name: str, options: argparse.Namespace, results: Results, scratch: Path) -> None:
        self.name, self.options, self.results, self.scratch = name, options, results, scratch
        self.seconds = 60 * (min(options.minutes, FIRST_MINUTES) if name == "first" else options.minutes)
        self.last_start, self.deadline = time.time() + self.seconds * LAST_START, time.time() + self.seconds

    def run(self) -> None:
        if self.name == "failures":
            trial = [SCRIPTS / "gpu_report_vae.py", self.options.device, self.options.size]
            self.check(UNCHUNKED_BATCH, trial, any_outcome=True)
        if self.name == "first":
            self.run_first()
        elif self.name in TEST_PARTS:
            others = [path for name in TEST_PARTS if name not in ("tests", self.name) for path in TEST_PARTS[name]]
            self.run_tests(TEST_PARTS[self.name], RANKS_TESTS if self.name == "ranks" else "", others)
        elif self.name in MEMORY_PARTS:
            self.compare_memory()
        else:
            self.run_benchmarks()

    def run_first(self) -> None:
        """The five failures side by side, while the host builds the models. Then a few timed steps of each."""
        commands = {workload: self.benchmark(workload, size) for workload, size in FIRST_SIZES.items()}
        files = [path.relative_to(ROOT).as_posix() for path in sorted(ROOT.glob("tests/regressions/test_*.py"))]
        self.last_start = self.deadline
        with ThreadPoolExecutor(len(files) + len(commands)) as pool:
            jobs: list[Future[Any]] = [pool.submit(self.run_tests, [file], FIRST_TESTS) for file in files]
            jobs += [pool.submit(self.child, [*command, "--build_only"]) for command in commands.values()]
        for job in jobs:
            job.result()
        for workload, command in commands.items():
            self.check(f"{workload} in {self.options.precision}", [*command, "--untimed_steps=4", "--steps=2"])

    def run_tests(self, paths: list[str], chosen: str, ignored: Sequence[str] = ()) -> None:
        """Run the tests that match `chosen`, unless -k chooses others."""
        keywords, whole = self.options.keywords or chosen, f"pytest {' '.join(paths)}"
        command = ["-m", "pytest", *paths, *(f"--ignore={path}" for path in ignored), "-k", keywords]
        command += ["-p", "gpu_report_plugin", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
        plan = {"results": str(self.results.path), "part": self.name, "device": self.options.device}
        crashed: list[str] = []
        while True:
            settings = json.dumps(plan | {"last_start": self.last_start, "leave_out": crashed})
            code, _, errors = self.child([*command, f"--gpu-report={settings}"])
            outcomes = self.results.outcomes(self.name)
            running = [name for name in outcomes if outcomes[name] == "running" and name.startswith(tuple(paths))]
            if not running:
                break
            for name in running:
                self.results.record(self.name, name, "timed out" if code is None else "crashed", ending(code, errors))
            if code is None:
                return
            crashed += running
        if code not in (0, 1, 5):  # 1 is for failed tests, and 5 for none
            self.results.record(self.name, whole, "failed", ending(code, errors))
        elif whole in outcomes:
            self.results.record(self.name, whole, "passed")

    def benchmark(self, workload: str, size: str) -> list[object]:
        options = self.options
        work_dir = (options.work_dir or self.scratch).expanduser().absolute()
        command = [SCRIPTS / "benchmark.py", f"--workloads={workload}", f"--precision={options.precision}"]
        command += [f"--device={options.device}", f"--size={'toy' if options.size == 'toy' else size}"]
        command += [*BENCHMARK_SIZES[options.size], "--rounds=1", f"--work_dir={work_dir}"]
        for peer in ("diffusers", "parler_tts"):
            if checkout := getattr(options, peer):
                command += [f"--{peer}={checkout}", f"--{peer}_python={getattr(options, f'{peer}_python')}"]
        return [*command]

    def run_benchmarks(self) -> None:
        workload, variant = self.name.split("-")
        precision, variant = ("fp16", "plain") if variant == "fp16" else (self.options.precision, variant)
        command = self.benchmark(workload, "quarter" if workload == "flux" else "full")  # whole, it fits few cards
        command += [f"--variants={variant}", f"--precision={precision}"]
        for batch in (1,) if workload == "flux" else (1, 4):
            name = f"{self.name} in {precision}, batch {batch}"
            if variant == "nf4" and not importlib.util.find_spec("bitsandbytes"):
                self.results.record(self.name, name, "skipped", "needs bitsandbytes")
            else:
                self.check(name, [*command, f"--batch_size={batch}"])

    def compare_memory(self) -> None:
        options, workload = self.options, self.name.partition("-")[0]
        size, side = options.size, 512 if workload == "sd" else 1024
        if size == "toy":
            side = 128
        elif workload == "flux":
            size = "quarter"  # whole, it would not fit most cards
        command = [SCRIPTS / "memory_accuracy.py", f"--workloads={workload}", f"--device={options.device}"]
        command += [f"--size={size}", f"--resolution={side}"]
        command += [f"--work_dir={(options.work_dir or self.scratch).expanduser().absolute()}"]
        for case in ("bf16", "checkpointing", "fp8", "nf4"):
            name = f"{workload}, {case}: forecast and measured memory"
            if case == "nf4" and not importlib.util.find_spec("bitsandbytes"):
                self.results.record(self.name, name, "skipped", "needs bitsandbytes")
            else:
                self.check(name, [*command, f"--cases={case}"])

    def check(self, name: str, command: list[object], any_outcome: bool = False) -> None:
        """Record what a command prints. With `any_outcome`, its failure is a finding like any other."""
        if self.results.outcomes(self.name).get(name) in SETTLED:
            return
        self.results.record(self.name, name, "not run")
        if time.time() > self.last_start:
            return
        code, output, errors = self.child(command)
        if code == 0 or (code is not None and any_outcome and output):
            self.results.record(self.name, name, "measured", output + (f"\n{ending(code, errors)}" if code else ""))
        else:
            self.results.record(self.name, name, "timed out" if code is None else "failed", ending(code, errors))

    def child(self, arguments: list[str] | list[object]) -> tuple[int | None, str, str]:
        """Return the exit code, or None if the time ran out, and what the child wrote to its two streams."""
        paths = [str(self.scratch / "package"), str(SCRIPTS), os.environ.get("PYTHONPATH")]
        environment = os.environ | OFFLINE | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        # DeepSpeed looks for the ninja that it installed.
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        streams = folder / "stdout", folder / "stderr"
        with streams[0].open("w") as output, streams[1].open("w") as errors:
            command = [sys.executable, *map(str, arguments)]
            process = subprocess.Popen(
                command, stdout=output, stderr=errors, env=environment, cwd=ROOT, start_new_session=True
            )
        try:
            code = process.wait(max(0, self.deadline - time.time()))
        except subprocess.TimeoutExpired:
            code = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever it has started
            process.wait()
        printed, complaints = (stream.read_text(errors="replace") for stream in streams)
        with (self.options.output_dir / f"{self.name}.log").open("a") as log:
            log.write(printed + complaints)
        return code, printed, complaints


def ending(code: int | None, errors: str) -> str:
    cause = f"The process ended with code {code}."
    if code is None or code < 0:
        cause = f"The process died of {signal.Signals(-code).name}." if code else "The part's time ran out."
    lines = errors.strip().splitlines()[-20:]
    return "\n".join([cause, "", "```", *lines, "```"]) if lines else cause


def assemble_package(folder: Path) -> None:
    """Lay the checkout out as an install would, with the scripts inside the package."""
    shutil.copytree(ROOT / "src" / "steadytrain", folder / "steadytrain")
    shutil.copytree(ROOT / "examples", folder / "steadytrain" / "examples")


def main() -> None:
    options = parse_arguments()
    options.output_dir.mkdir(parents=True, exist_ok=True)
    results, report = Results(options.output_dir / "results.jsonl"), options.output_dir / "report.md"
    machine = describe_machine(options.device, options.size, ROOT)
    record = options.output_dir / "machine.json"
    if record.exists() and json.loads(record.read_text()) != machine:
        sys.exit(
            f"error: {options.output_dir} holds results of another machine, commit or size. Use a new --output_dir."
        )
    record.write_text(json.dumps(machine))

    with tempfile.TemporaryDirectory() as scratch:
        assemble_package(Path(scratch, "package"))
        for name in [name for name in PARTS if name in options.parts]:
            try:
                Part(name, options, results, Path(scratch)).run()
            finally:
                report.write_text(markdown_report(machine, results, PARTS), encoding="utf-8")
            print(f"{name}: {results.summary(name)}", flush=True)
    print(f"The report is in {report}.")
    if any(outcome not in SETTLED for name in options.parts for outcome in results.outcomes(name).values()):
        sys.exit("Some checks failed or were not run. The same command takes them up again.")


if __name__ == "__main__":
    main()
