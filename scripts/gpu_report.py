"""Test and time steadytrain on this machine's GPU, and write one Markdown report.

    python scripts/gpu_report.py
    python scripts/gpu_report.py --parts failures sd-plain --diffusers ~/diffusers

It runs from a bare checkout, with a Python that has the dependencies, pytest and hypothesis. Nothing is installed or
downloaded. Each part ends within nine minutes. The same command again takes up what has not passed.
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
from pathlib import Path

from benchmark import OFFLINE, SCRIPTS, WORKLOADS, existing_path
from gpu_report_results import SETTLED, Results, describe_machine, markdown_report

ROOT = SCRIPTS.parent
TEST_PARTS = {
    "failures": ["tests/regressions"],
    "tests": ["tests"],  # those that no other part has
    "ranks": ["tests/core/test_many_devices.py", "tests/parler/test_many_ranks.py"],
    "compiling": ["tests/core/test_compile.py"],
}
BENCHMARK_PARTS = [f"{workload}-{variant}" for workload in WORKLOADS for variant in ("plain", "compile", "nf4")]
MEMORY_PARTS = ["sd-memory", "sd3-memory", "flux-memory"]
PARTS = [*TEST_PARTS, *BENCHMARK_PARTS, *MEMORY_PARTS]
UNCHUNKED_BATCH = "the SIGSEGV report's batch, unchunked"
BENCHMARK_SIZES = {
    "full": ["--sd_resolution=512", "--sd3_resolution=1024", "--steps=20"],
    "toy": ["--sd_resolution=128", "--sd3_resolution=32", "--steps=1"],
}
LAST_START = 0.65  # the share of a part's time after which it begins nothing new


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--output_dir", type=Path, default=Path("gpu-report"), help="for report.md and the logs")
    parser.add_argument("--work_dir", type=Path, help="keep the benchmark's models (40 GB) here, and reuse them")
    parser.add_argument("--diffusers", type=existing_path, metavar="FOLDER", help="holds diffusers' examples/")
    parser.add_argument("--diffusers_python", type=existing_path, default=sys.executable, metavar="PYTHON")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--size", choices=BENCHMARK_SIZES, default="full", help="toy only checks the set-up")
    parser.add_argument("--minutes", type=float, default=8.5, help="the most that a part may take")
    parser.add_argument("-k", dest="keywords", default="", help="run only the tests that match, as pytest's -k does")
    options = parser.parse_args()
    if options.device == "cpu" and options.size != "toy":
        parser.error("--device cpu needs --size toy: the full size would exhaust its memory.")
    if options.diffusers and not (options.diffusers / "examples" / "text_to_image").is_dir():
        parser.error(f"--diffusers: {options.diffusers} holds no examples/text_to_image.")
    for library in ("torch", "pytest", "hypothesis") if TEST_PARTS.keys() & options.parts else ("torch",):
        if not importlib.util.find_spec(library):
            parser.error(f"{sys.executable} has no {library}. `make setup` creates a .venv with all that is needed.")
    if options.device == "cuda" and not importlib.import_module("torch").cuda.is_available():
        parser.error("torch sees no CUDA device. `--device cpu --size toy` checks the set-up without one.")
    options.output_dir = options.output_dir.expanduser().absolute()
    return options


class Part:
    """Runs one part's checks in child processes, until they are done or its time is up."""

    def __init__(self, name: str, options: argparse.Namespace, results: Results, scratch: Path) -> None:
        self.name, self.options, self.results, self.scratch = name, options, results, scratch
        self.last_start = time.time() + 60 * options.minutes * LAST_START
        self.deadline = time.time() + 60 * options.minutes

    def run(self) -> None:
        if self.name == "failures":
            trial = [SCRIPTS / "gpu_report_vae.py", self.options.device, self.options.size]
            self.check(UNCHUNKED_BATCH, trial, any_outcome=True)
        if self.name in TEST_PARTS:
            self.run_tests()
        elif self.name in MEMORY_PARTS:
            self.compare_memory()
        else:
            self.run_benchmarks()

    def run_tests(self) -> None:
        paths = TEST_PARTS[self.name]
        others = [path for name in TEST_PARTS if name != "tests" for path in TEST_PARTS[name] if path not in paths]
        command = ["-m", "pytest", *paths, *(f"--ignore={path}" for path in others), "-k", self.options.keywords]
        command += ["-p", "gpu_report_plugin", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
        plan = {"results": str(self.results.path), "part": self.name, "device": self.options.device}
        crashed: list[str] = []
        while True:
            settings = json.dumps(plan | {"last_start": self.last_start, "leave_out": crashed})
            code, _, errors = self.child([*command, f"--gpu-report={settings}"])
            outcomes = self.results.outcomes(self.name)
            if not (running := [name for name in outcomes if outcomes[name] == "running"]):
                break
            for name in running:
                self.results.record(self.name, name, "timed out" if code is None else "crashed", ending(code, errors))
            if code is None:
                return
            crashed += running
        if code not in (0, 1, 5):  # 1 is for failed tests, and 5 for none
            self.results.record(self.name, "pytest", "failed", ending(code, errors))
        elif "pytest" in outcomes:
            self.results.record(self.name, "pytest", "passed")

    def run_benchmarks(self) -> None:
        options, (workload, variant) = self.options, self.name.split("-")
        work_dir = (options.work_dir or self.scratch).expanduser().absolute()
        command = [SCRIPTS / "benchmark.py", f"--workloads={workload}", f"--variants={variant}", "--precision=bf16"]
        command += [f"--device={options.device}", f"--size={options.size}", *BENCHMARK_SIZES[options.size]]
        command += ["--rounds=1", f"--work_dir={work_dir}"]
        if options.diffusers:
            command += [f"--diffusers={options.diffusers}", f"--diffusers_python={options.diffusers_python}"]
        for batch in (1, 4):
            name = f"{self.name} in bf16, batch {batch}"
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
        streams = self.scratch / "stdout", self.scratch / "stderr"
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
