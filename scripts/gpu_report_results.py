"""What `gpu_report.py` has found so far, and the report of it."""

import json
import os
import platform
import subprocess
from collections import Counter
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

SETTLED = ("passed", "skipped", "measured")
LIBRARIES = ("torch", "triton", "accelerate", "diffusers", "transformers", "peft", "bitsandbytes", "deepspeed")


class Results:
    """A file that gets a line whenever a check's state changes, so that a crash or a kill loses nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()

    def record(self, part: str, name: str, outcome: str, details: str = "") -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"part": part, "name": name, "outcome": outcome, "details": details}) + "\n")

    def latest(self, part: str) -> list[dict[str, str]]:
        rows = map(json.loads, self.path.read_text().splitlines())
        return list({row["name"]: row for row in rows if row["part"] == part}.values())

    def outcomes(self, part: str) -> dict[str, str]:
        return {row["name"]: row["outcome"] for row in self.latest(part)}

    def summary(self, part: str) -> str:
        counts = Counter(self.outcomes(part).values())
        return ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "not run"


def describe_machine(device: str, size: str, checkout: Path) -> dict[str, str]:
    import torch

    facts = {"Device": "the CPU, so this says nothing about a GPU"}
    if device == "cuda":
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        facts["Device"] = ", ".join(f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards)
        facts["Driver"] = _first_line(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"])
        facts["CUDA"] = f"{torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
        if torch.cuda.device_count() == 1:
            facts["Two ranks"] = "share the card, over gloo"
    facts["Host"] = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    facts["Commit"] = _first_line(["git", "-C", str(checkout), "describe", "--always", "--dirty"])
    installed = {package.name: package.version for package in reversed(list(metadata.distributions()))}
    facts |= {"Size": size, "Python": platform.python_version()}
    return facts | {name: installed.get(name, "not installed") for name in LIBRARIES}


def markdown_report(machine: dict[str, str], results: Results, parts: Sequence[str]) -> str:
    lines = ["# steadytrain's GPU report", "", "| Machine | |", "|---|---|"]
    lines += [f"| {name} | {value} |" for name, value in machine.items()]
    lines += ["", "| Part | Result |", "|---|---|", *(f"| {part} | {results.summary(part)} |" for part in parts)]
    for part in parts:
        if not (rows := results.latest(part)):
            continue
        brief = [row for row in rows if row["outcome"] == "skipped" or not row["details"]]
        lines += ["", f"## {part}"]
        for row in [row for row in rows if row not in brief]:
            lines += ["", f"### {row['name']}: {row['outcome']}", "", row["details"].strip()]
        lines += [""] if brief else []
        for row in sorted(brief, key=lambda row: row["outcome"] == "passed"):
            lines.append(f"- {row['outcome']}: `{row['name']}`" + (f" ({row['details']})" if row["details"] else ""))
    return "\n".join(lines) + "\n"


def _first_line(command: list[str]) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.partition("\n")[0]
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
