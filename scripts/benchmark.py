"""Measure steadytrain and its peers side by side, on models with random weights and real shapes.

    python scripts/benchmark.py --diffusers ~/diffusers --sd_scripts ~/sd-scripts --parler_tts ~/parler-tts
    python scripts/benchmark.py --table --diffusers ~/diffusers

Each peer is a checkout that you have set up, with its interpreter named by --diffusers_python and so on. A peer that is
not named is left out. Nothing is downloaded.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmark_contenders import OURS, PEERS, TABLE_ROWS, VARIANTS, Contender, contenders

SCRIPTS = Path(__file__).resolve().parent
WORKLOADS = ("sd", "sd3", "parler")
ALL_WORKLOADS = (*WORKLOADS, "flux")  # which needs a smaller --size than the others
FRACTION_FOR_48_GB = 0.0  # what the forecast asks of FLUX.1 at 1024 px, as in docs/memory.md
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}


class Measurement(NamedTuple):
    steps: list[float]  # seconds
    first_step: float  # seconds from the launch to the end of the first step
    peak_gb: float
    trained: int  # parameters
    operators: int  # of a step; 0 if it is compiled or watched
    platform: str
    # The peaks before and after the optimizer is made, and the memory that importing the script takes.
    phases_gb: tuple[float, ...] = (0, 0, 0)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for peer in PEERS:
        flag = "--" + peer.replace("-", "_")
        parser.add_argument(flag, type=existing_path, metavar="FOLDER", help=f"a checkout of {peer}")
        parser.add_argument(
            f"{flag}_python", type=existing_path, default=sys.executable, metavar="PYTHON", help="default: this one"
        )
    parser.add_argument(
        "--table", nargs="*", choices=TABLE_ROWS, help="measure the README's table of speeds, or these rows of it"
    )
    parser.add_argument("--workloads", nargs="+", choices=ALL_WORKLOADS, default=WORKLOADS)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["plain"], help="of our runs")
    parser.add_argument("--batch_size", type=int, choices=(1, 2, 4), help="default: 1 image, or 4 clips")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--precision", choices=("no", "bf16", "fp16"), default="no", help="for all contenders")
    parser.add_argument(
        "--fraction",
        type=float,
        default=FRACTION_FOR_48_GB,
        help="of its blocks that the variant 'fraction' recomputes",
    )
    parser.add_argument("--size", choices=("toy", "tenth", "quarter", "full"), default="quarter", help="of all but SD")
    parser.add_argument("--sd_resolution", type=positive, default=256)
    parser.add_argument("--sd3_resolution", type=positive, default=512)
    parser.add_argument("--flux_resolution", type=positive, default=512)
    parser.add_argument("--steps", type=positive, default=6, help="timed steps of each run")
    parser.add_argument("--untimed_steps", type=positive, default=8, help="before them, while runs settle")
    parser.add_argument("--rounds", type=positive, default=2, help="runs of each contender")
    parser.add_argument("--work_dir", type=Path, help="keep the models (14 GB) and logs here, and reuse the models")
    parser.add_argument("--build_only", action="store_true", help="write the models to --work_dir, and time nothing")
    return parser.parse_args()


def existing_path(text: str) -> Path:
    path = Path(text).expanduser().absolute()  # not resolved: a virtual environment's python is a link out of it
    if not path.exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return path


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def checkout_and_python(tool: str, options: argparse.Namespace) -> tuple[Path | None, Path]:
    if tool == OURS:
        return SCRIPTS.parent, Path(sys.executable)
    name = tool.replace("-", "_")
    return getattr(options, name), getattr(options, f"{name}_python")


def run_logged(command: list[object], log: Path, environment: dict[str, str], cwd: Path | None = None) -> None:
    with log.open("w") as output:
        done = subprocess.run(
            list(map(str, command)), stdout=output, stderr=output, env=os.environ | OFFLINE | environment, cwd=cwd
        )
    if done.returncode:
        ending = "\n".join(log.read_text(errors="replace").splitlines()[-25:])
        sys.exit(f"{ending}\n\nerror: {log.stem} ended with code {done.returncode}, after the lines above.")


def build_workload(workload: str, size: str, folder: Path) -> None:
    """Build in another process: on Linux, a child's peak memory starts from that of its parent."""
    if folder.exists():
        return
    print(f"Building {folder.name}", file=sys.stderr)
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    command = [sys.executable, SCRIPTS / "benchmark_workloads.py", workload, size, partial]
    run_logged(command, folder.with_name(f"building {workload}.log"), {})
    partial.rename(folder)


def measure(name: str, contender: Contender, options: argparse.Namespace, work_dir: Path) -> Measurement:
    """Run a contender once, in a new process and with empty caches."""
    checkout, python = checkout_and_python(contender.tool, options)
    assert checkout is not None
    with tempfile.TemporaryDirectory(dir=work_dir) as temporary:
        scratch = Path(temporary)
        report = scratch / "report.json"
        environment = {name: str(scratch / name) for name in ("HF_HOME", "HF_ASSETS_CACHE", "HF_DATASETS_CACHE")}
        environment["ACCELERATE_USE_CPU"] = str(options.device == "cpu").lower()
        if contender.variant == "cuda_graphs":
            environment["ACCELERATE_DYNAMO_MODE"] = "reduce-overhead"
        if contender.tool == "parler-tts":  # its trainer imports its own folder as a package
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
        probe = [python, SCRIPTS / "benchmark_probe.py", report, options.untimed_steps + options.steps]
        trainer = [checkout / contender.script, *contender.flags, f"--output_dir={scratch / 'output'}"]
        launched = time.time()
        run_logged([*probe, *trainer], work_dir / f"{name}.log", environment, cwd=scratch)
        if not report.exists():
            sys.exit(f"error: {name} ended before its last step. --work_dir keeps its log.")
        found = json.loads(report.read_text())
    if found["device"].startswith("CPU") != (options.device == "cpu"):
        sys.exit(f"error: {name} ran on {found['device']}, and --device is {options.device}.")
    ends = found["step_ends"]
    return Measurement(
        steps=[end - start for start, end in itertools.pairwise(ends[options.untimed_steps - 1 :])],
        first_step=ends[0] - launched,
        peak_gb=max(found["loading_bytes"], found["training_bytes"]) / 1e9,
        trained=found["trained"],
        operators=0 if is_watched(len(ends)) or is_watched(len(ends) + 1) else found["operators"],
        platform=f"{found['device']}, torch {found['torch']}",
        phases_gb=tuple(found[f"{phase}_bytes"] / 1e9 for phase in ("loading", "training", "libraries")),
    )


def is_watched(step: int) -> bool:
    """In steps 1, 2, 4, 8 and so on, our runs take checksums of the models. Few steps of a real run do."""
    return step.bit_count() == 1


def combined(runs: list[Measurement]) -> Measurement:
    return runs[0]._replace(
        steps=[seconds for run in runs for seconds in run.steps],
        first_step=median(run.first_step for run in runs),
        peak_gb=max(run.peak_gb for run in runs),
        phases_gb=tuple(map(max, zip(*(run.phases_gb for run in runs), strict=True))),
    )


def contender_row(name: str, result: Measurement) -> list[str]:
    step = f"{median(result.steps):.3g} ({min(result.steps):.3g} to {max(result.steps):.3g})"
    operators = f"{result.operators:,}" if result.operators else ""
    return [name, step, operators, f"{result.first_step:.0f}", f"{result.peak_gb:.2f}", f"{result.trained:,}"]


def ratios(ours: Measurement, theirs: Measurement) -> list[str]:
    """Speed is their time over ours, so more is better. The others are ours over theirs, so less is."""
    operators = f"{ours.operators / theirs.operators:.2f}x" if ours.operators else ""
    return [f"{median(theirs.steps) / median(ours.steps):.2f}x", operators, f"{ours.peak_gb / theirs.peak_gb:.2f}x"]


def print_markdown(header: list[str], rows: list[list[str]]) -> None:
    print()
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |")


def print_report(results: dict[str, Measurement], present: dict[str, Contender]) -> None:
    print("; ".join(sorted({result.platform for result in results.values()})))
    header = [
        "Run",
        "Step in s: median (range)",
        "Operators",
        "First step done after, s",
        "Peak GB",
        "Trained parameters",
    ]
    print_markdown(header, [contender_row(name, result) for name, result in results.items()])
    phases = [[name, *(f"{size:.2f}" for size in result.phases_gb)] for name, result in results.items()]
    print_markdown(["Run", "Peak GB while loading", "Peak GB while training", "Libraries alone, GB"], phases)
    pairs = [(name, ours.against) for name, ours in present.items() if ours.against and ours.against in results]
    if rows := [[ours, theirs, *ratios(results[ours], results[theirs])] for ours, theirs in pairs]:
        print_markdown(["Run", "Against", "Speed", "Operators", "Peak memory"], rows)


def choose_contenders(options: argparse.Namespace, folders: dict[str, Path]) -> dict[str, Contender]:
    everyone = contenders(options, folders)
    chosen = [
        item for item in everyone.values() if item.workload in options.workloads and item.variant in options.variants
    ]
    if not chosen:
        sys.exit("error: none of these --workloads has any of these --variants.")
    present = {}
    for name, contender in everyone.items():
        checkout, _ = checkout_and_python(contender.tool, options)
        if checkout and not (checkout / contender.script).is_file() and contender.workload in options.workloads:
            sys.exit(f"error: {checkout} is no checkout of {contender.tool}: it lacks {contender.script}.")
        if checkout and any(contender is item or name == item.against for item in chosen):
            present[name] = contender
    return present


def workload_folders(options: argparse.Namespace, work_dir: Path) -> dict[str, Path]:
    return {workload: work_dir / f"{workload}-{options.size}" for workload in ALL_WORKLOADS}


def measure_in_turn(
    present: dict[str, Contender], options: argparse.Namespace, work_dir: Path
) -> dict[str, Measurement]:
    runs: dict[str, list[Measurement]] = {name: [] for name in present}
    for workload in dict.fromkeys(contender.workload for contender in present.values()):
        build_workload(workload, options.size, workload_folders(options, work_dir)[workload])
        names = [name for name in present if present[name].workload == workload]
        for number in range(options.rounds):
            # Every other round runs backwards, so that a machine that drifts favours nobody.
            for name in reversed(names) if number % 2 else names:
                runs[name].append(measure(name, present[name], options, work_dir))
                print(f"Round {number + 1}:", *contender_row(name, runs[name][-1]), sep="  ", file=sys.stderr)
    return {name: combined(measurements) for name, measurements in runs.items()}


def run_table(options: argparse.Namespace, work_dir: Path) -> None:
    """Set each row's peer beside our run with torch's kernels and with ours. A row without its peer is left out."""
    results: dict[str, Measurement] = {}
    compared: dict[str, Contender] = {}
    speeds = []
    for key in options.table or TABLE_ROWS:
        row = TABLE_ROWS[key]
        own = argparse.Namespace(**vars(options) | row.settings)
        own.size = "toy" if options.size == "toy" else own.size
        everyone = contenders(own, workload_folders(own, work_dir))
        ours, peer = everyone[row.contender], everyone[everyone[row.contender].against or ""]
        if not checkout_and_python(peer.tool, options)[0]:
            continue
        theirs, ours = f"{key}, {peer.tool}", ours._replace(against=f"{key}, {peer.tool}")
        runs = {f"{key} no_cpu_kernels": ours._replace(flags=[*ours.flags, "--no_cpu_kernels"]), key: ours}
        results |= measure_in_turn({theirs: peer} | runs, own, work_dir)
        compared |= runs
        cells = [ratios(results[name], results[theirs])[0] for name in runs]
        speeds.append([row.title, peer.tool, *cells])
    if not speeds:
        sys.exit("error: --table compares with peers. Name a checkout, as with --diffusers.")
    print_report(results, compared)
    print_markdown(["Work", "Against", "With torch's own kernels", "With ours"], speeds)


def main() -> None:
    options = parse_arguments()
    with tempfile.TemporaryDirectory() as temporary:
        work_dir = (options.work_dir or Path(temporary)).expanduser().absolute()
        folders = workload_folders(options, work_dir)
        if options.build_only:
            for workload in options.workloads:
                build_workload(workload, options.size, folders[workload])
        elif options.table is not None:
            run_table(options, work_dir)
        else:
            present = choose_contenders(options, folders)
            print_report(measure_in_turn(present, options, work_dir), present)


if __name__ == "__main__":
    main()
