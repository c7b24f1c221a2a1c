import multiprocessing
import textwrap

import pytest
import torch

from steadytrain.check import command
from steadytrain.check.child import watch_script
from steadytrain.check.report import Request

PRELUDE = """\
import copy, os, sys
import torch
from accelerate import Accelerator
from torch import nn
from torch.nn.utils import clip_grad_norm_
torch.manual_seed(0)
def loss_of(model): return (model(torch.randn(8, 4)) - 1).square().mean()
def two_layers(): return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
def update(*optimizers):
    for optimizer in optimizers: optimizer.step(); optimizer.zero_grad()
"""


def run_forked(scratch):
    child = multiprocessing.get_context("fork").Process(target=watch_script, args=(str(scratch),))
    child.start()
    child.join()
    return child.exitcode


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Check a script in a fork of this process, which has imported the libraries already."""
    import steadytrain.check.session  # noqa: F401

    if not torch.cuda.is_available():  # CUDA does not survive a fork
        monkeypatch.setattr(command, "run_child", run_forked)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    return lambda script, *flags, **settings: command.check_script(Request(str(script), list(flags), **settings))


@pytest.fixture
def write_script(tmp_path):
    def write(text):
        (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(text))
        return tmp_path / "train.py"

    return write


@pytest.fixture
def check_text(check, write_script):
    return lambda text, *flags, **settings: check(write_script(text), *flags, **settings)
