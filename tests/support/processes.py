"""Real processes that can be signalled and killed, forked from a server that has already imported the libraries."""

import contextlib
import importlib.util
import multiprocessing
import os
import runpy
import sys

import pytest
import torch

from tests.support.training import SCRIPTS, free_port, make_cuda_reproducible, script_path

PRELOADED = ["steadytrain.examples." + script.replace("/", ".") for script in SCRIPTS.values()]
PRELOADED.append("tests.support.image_models")  # for the model classes, which the libraries import on first use


def _run_script(path, arguments, environment, log, prelude, share_device):
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    # Inside a forked child, the loader would otherwise take the start method of this helper.
    multiprocessing.set_start_method("fork", force=True)
    if torch.cuda.device_count():
        make_cuda_reproducible()
    if share_device:  # NCCL refuses two ranks on one GPU. accelerate joins a group that is there already.
        os.environ["LOCAL_RANK"] = "0"
        torch.distributed.init_process_group("gloo")
    if prelude:
        prelude()
    sys.argv = [str(path), *arguments]
    runpy.run_path(str(path), run_name="__main__")


class Job:
    """A script on one process or several, with the environment that a launcher would give them.

    `prelude` is a picklable function that each process calls first. Ranks share the first device over gloo if
    `share_device` says so, or if there are too few GPUs.
    """

    def __init__(self, trainer, arguments, log, ranks=1, environment=None, prelude=None, share_device=False):
        environment = dict(os.environ) | (environment or {})
        if (
            environment["ACCELERATE_USE_CPU"] != "true"
            and ranks > max(1, torch.cuda.device_count())
            and environment.get("DS_ACCELERATOR") != "cpu"
        ):
            if "ACCELERATE_USE_DEEPSPEED" in environment:
                pytest.skip(f"DeepSpeed needs {ranks} GPUs")
            share_device = True
        context = multiprocessing.get_context("forkserver" if os.environ["ACCELERATE_USE_CPU"] == "true" else "spawn")
        multiprocessing.set_forkserver_preload(PRELOADED)
        if ranks > 1 or "ACCELERATE_USE_DEEPSPEED" in environment:
            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
            environment |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        self._log, self.processes = log, []
        for rank in range(ranks):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if "WORLD_SIZE" in environment else {}
            work = (script_path(trainer), arguments, environment | place, log, prelude, share_device)
            self.processes.append(context.Process(target=_run_script, args=work))
            self.processes[-1].start()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def poll(self):
        return self.processes[0].exitcode

    def signal(self, number, rank=0):
        os.kill(self.processes[rank].pid, number)

    def exit_codes(self):
        for process in self.processes:
            process.join(300)
        codes = [process.exitcode for process in self.processes]
        assert None not in codes, f"a process hangs:\n{self.output}"
        return codes

    def succeed(self):
        assert set(self.exit_codes()) == {0}, self.output
        return self

    def kill(self):
        for process in self.processes:
            with contextlib.suppress(ValueError):
                process.kill()
                process.join()


def deepspeed(device="cpu", **settings):
    """The environment of `accelerate launch --use_deepspeed`."""
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    chosen = {
        f"ACCELERATE_{name.upper()}": str(value) for name, value in ({"deepspeed_zero_stage": 2} | settings).items()
    }
    chosen |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    return {"ACCELERATE_USE_DEEPSPEED": "true", "DS_ACCELERATOR": device, "ACCELERATE_USE_CPU": "false"} | chosen


def allow_deepspeed_fp16():
    """DeepSpeed refuses fp16 on a CPU that lacks instructions for it, though torch computes it on any."""
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    CPU_Accelerator.is_fp16_supported = lambda accelerator: True
