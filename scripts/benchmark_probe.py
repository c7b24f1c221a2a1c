"""Run any trainer as `benchmark_probe.py REPORT STEPS SCRIPT [FLAGS]`, and watch it through torch's optimizer hook.

This file runs under each contender's own interpreter, so it imports nothing but torch.
"""

import contextlib
import json
import os
import platform
import re
import resource
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode


class OperatorCount(TorchDispatchMode):
    """Counts what torch dispatches, views aside. At small batches a GPU waits while the host launches each."""

    total = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.total += not operator.is_view and "_unsafe_view" not in str(operator)
        return operator(*args, **(kwargs or {}))


def peak_bytes(on_gpu: bool) -> int:
    if on_gpu:
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak(on_gpu: bool) -> None:
    if on_gpu:
        return torch.cuda.reset_peak_memory_stats()
    with contextlib.suppress(OSError):  # only Linux can
        Path("/proc/self/clear_refs").write_text("5")


def describe_cpu() -> str:
    facts = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else None
    instructions, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    return f"CPU: {name[1] if name else platform.machine()} with {instructions}, {threads} threads"


def main(report: str, steps: str, script: str, *flags: str) -> None:
    """Time `steps` steps, and count the operators of one more."""
    step_ends: list[float] = []
    findings: dict[str, Any] = {}
    count, create_optimizer = OperatorCount(), torch.optim.Optimizer.__init__
    uses_gpu = os.environ.get("ACCELERATE_USE_CPU") != "true" and torch.cuda.is_available()
    memory: dict[str, int] = {}

    def after_loading(*args: Any, **kwargs: Any) -> None:
        """Every trainer makes its optimizer once its models are in place."""
        if "loading_bytes" not in memory:
            memory["loading_bytes"] = peak_bytes(uses_gpu)
            reset_peak(uses_gpu)
        create_optimizer(*args, **kwargs)

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        trained = [tensor for group in optimizer.param_groups for tensor in group["params"] if tensor.requires_grad]
        if on_gpu := trained[0].is_cuda:
            torch.cuda.synchronize()
        step_ends.append(time.time())
        print(f"\nStep {len(step_ends)} ended after {time.process_time():.1f} s of processor time.", flush=True)
        if len(step_ends) < int(steps):
            return
        findings.update(
            step_ends=step_ends,
            training_bytes=peak_bytes(on_gpu),
            trained=sum(tensor.numel() for tensor in trained),
            device=torch.cuda.get_device_name() if on_gpu else describe_cpu(),
            torch=torch.__version__,
        )
        if "--compile" not in flags:  # a compiled kernel is no operator
            count.__enter__()

    def before_step(*_: Any) -> None:
        if findings:
            Path(report).write_text(json.dumps(findings | memory | {"operators": count.total}))
            # What follows the last step is not training: some trainers load a second pipeline there.
            os._exit(0)

    register_optimizer_step_post_hook(after_step)
    register_optimizer_step_pre_hook(before_step)
    sys.argv, sys.path[0] = [script, *flags], str(Path(script).parent)
    torch.optim.Optimizer.__init__ = after_loading  # type: ignore[method-assign]
    runpy.run_path(script, run_name="imports_only")
    memory["libraries_bytes"] = peak_bytes(uses_gpu)
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
