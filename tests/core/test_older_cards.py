"""Advice and refusals that depend on what a card can compute in."""

import sys
from types import SimpleNamespace

import pytest
import torch

from steadytrain.api import InputError, RunOptions, Runtime, run_script
from steadytrain.core.engine.accelerator import describe_precision
from steadytrain.core.engine.limits import refuse_what_cannot_run
from steadytrain.core.errors import NumericalError
from steadytrain.core.loop.step import DivergenceWatch
from steadytrain.core.models.compile import CompileSettings
from steadytrain.core.models.quantize import quantize_blocks
from steadytrain.core.options.parser import parse_options
from tests.support.pretend_gpu import GPU, pretend_gpu
from tests.support.training import script_module

T4, A100, L4 = (7, 5), (8, 0), (8, 9)


@pytest.fixture
def card(monkeypatch):
    def insert(capability):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)

    return insert


@pytest.mark.parametrize(
    ("capability", "given", "advised"),
    [(T4, "no", ["fp16"]), (T4, "bf16", ["fp16"]), (A100, "no", ["bf16"]), (A100, "bf16", [])],
)
def test_running_out_of_memory_advises_the_half_precision_of_the_card(
    card, monkeypatch, capsys, capability, given, advised
):
    def main(options):
        raise MemoryError

    card(capability)
    monkeypatch.setattr(sys, "argv", ["script", f"--mixed_precision={given}"])
    monkeypatch.setattr("faulthandler.enable", lambda: None)
    with pytest.raises(SystemExit, match="2"):
        run_script(main, RunOptions)

    assert [line.split()[1] for line in capsys.readouterr().err.splitlines() if "precision" in line] == advised


@pytest.mark.parametrize(("capability", "wider"), [(T4, "float32"), (A100, "bf16")])
def test_the_summary_and_an_overflow_know_whether_bf16_is_emulated(card, capability, wider):
    card(capability)
    summary = describe_precision(SimpleNamespace(mixed_precision="bf16", device=GPU), RunOptions())
    state = SimpleNamespace(progress=SimpleNamespace(options=RunOptions(mixed_precision="fp16")))

    assert ("emulates bf16" in summary) == (capability == T4)
    with pytest.raises(NumericalError, match=f"Try {wider}"):
        DivergenceWatch(state, None, SimpleNamespace(saved_step=None))._fail("The loss is nan.")


def test_compiling_fp8_weights_is_refused_below_the_first_card_that_has_them(card, flags, monkeypatch):
    options = parse_options(script_module("lora").Options, flags(quantize_base="fp8", compile=True))
    runtime, inductor = Runtime(GPU, torch.bfloat16), CompileSettings(True, {})
    with pretend_gpu(monkeypatch):
        card(L4)
        refuse_what_cannot_run(options, runtime, inductor)
        card(A100)
        refuse_what_cannot_run(options, runtime, None)
        with pytest.raises(InputError, match=r"8\.9"):
            refuse_what_cannot_run(options, runtime, inductor)


def test_a_device_without_fp8_is_refused_before_a_model_loads(train, monkeypatch):
    monkeypatch.setattr("steadytrain.core.models.fp8.FP8", "a type that the device lacks")
    with pytest.raises(InputError, match="--quantize_base fp8 does not work on cpu"):
        train(quantize_base="fp8", pretrained_model_name_or_path="nowhere")


def test_int8_is_not_spoilt_by_an_outlier():
    pytest.importorskip("bitsandbytes")
    torch.manual_seed(0)
    # Only outside training does a CPU take the path that a GPU always takes.
    model = torch.nn.Sequential(torch.nn.Linear(256, 64)).requires_grad_(False)
    model._repeated_blocks, inputs = ["Linear"], torch.randn(8, 256)
    inputs[:, 0], model[0].weight[:, 0] = 300, 0
    exact = model(inputs)

    quantize_blocks(model, "int8", torch.device("cpu"))

    assert (model.eval()(inputs) - exact).norm() < 0.02 * exact.norm()
