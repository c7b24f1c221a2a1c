"""`--gradient_checkpointing_fraction` trades memory for arithmetic, and never changes a result."""

import contextlib
from pathlib import Path
from types import SimpleNamespace

import diffusers
import pytest
import torch
from accelerate import DistributedType
from torch.utils.flop_counter import FlopCounterMode

from steadytrain.api import InputError, RunOptions
from steadytrain.core.engine.backends import resolve_engine_config
from steadytrain.core.loop import fitting
from steadytrain.core.models import recompute
from steadytrain.core.options.parser import parse_options
from tests.core import recomputing_toy as toy
from tests.core.edits.conftest import patched
from tests.support.small_card import SmallCard, claim_endless_room
from tests.support.speech import tiny_parler, train_parler, write_clips
from tests.support.training import as_flags, assert_identical, metrics, run_file, run_main, script_path

FRACTION = "gradient_checkpointing_fraction"
USUAL = {"max_train_steps": 4, "train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
USUAL |= {"seed": 1, "report_to": "none", "dataloader_num_workers": 0}
REFERENCE = """
 noisy = torch.lerp(...
+with adapters.disabled():
+    noisy = noisy + 0.1 * model.predict(model.encode_images(batch).requires_grad_(True), sigmas, text, batch)
"""


@pytest.fixture
def play(tmp_path, monkeypatch):
    def run(name, fraction=None, card=None, **changes):
        monkeypatch.setattr(fitting, "card_memory", lambda device: card)
        with card or contextlib.nullcontext():
            run_main(toy, as_flags(USUAL | {"output_dir": tmp_path / name, FRACTION: fraction} | changes))
        return tmp_path / name

    return run


def result(output):
    return (output / "extra_weights.safetensors").read_bytes(), metrics(output)


@pytest.fixture
def calls(monkeypatch):
    """For each block that a pass has called, whether it was kept."""
    seen, run = {}, recompute.Block.run
    monkeypatch.setattr(recompute.Block, "run", lambda *args: (seen.update({args[0]: args[0].is_kept}), run(*args))[1])
    return seen


def test_a_third_of_the_blocks_costs_about_a_third_of_the_extra_arithmetic():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6), "in_channels": 4}
    model = diffusers.FluxTransformer2DModel(
        **sizes, num_layers=2, num_single_layers=4, joint_attention_dim=8, pooled_projection_dim=8
    )
    model.enable_gradient_checkpointing()
    inputs = torch.ones(1, 16, 4), torch.ones(1, 4, 8), torch.ones(1, 8), torch.ones(1), *torch.ones(20, 3).split(16)

    def flops(fraction):
        assert recompute.recompute_fraction([model], fraction) == 6
        with FlopCounterMode(display=False) as counter:
            model(*inputs).sample.sum().backward()
        return counter.get_total_flops()

    none, some, every = map(flops, (0, 0.34, 1))
    assert 0.25 < (some - none) / (every - none) < 0.4


@pytest.mark.parametrize(
    "trainer", ["flux", *(pytest.param(name, marks=pytest.mark.slow) for name in ("controlnet", "sd3", "z_image"))]
)
def test_an_image_trainer_recomputes_its_share_and_learns_the_same(train, calls, trainer):
    run = {"max_train_steps": 2} | ({} if trainer == "controlnet" else {"lora_dropout": 0.2})
    run |= {"train_text_encoder": True} if trainer == "sd3" else {}

    assert_identical(train(trainer, **run), train(trainer, "half", **run, **{FRACTION: 0.5}))
    assert set(calls.values()) == {True, False}
    assert abs(sum(calls.values()) - len(calls) / 2) <= 1  # a UNet calls one block directly


@pytest.mark.slow
def test_the_speech_trainer_recomputes_its_share_and_learns_the_same(calls, tmp_path):
    clips, model = write_clips(tmp_path / "clips", 2), tiny_parler(tmp_path / "model", dropout=0.1)
    run = {"model_name_or_path": model, "train_dataset_name": clips, "max_steps": 2}
    train_parler(output_dir=tmp_path / "none", **run)
    train_parler(output_dir=tmp_path / "half", **run, **{FRACTION: 0.5})

    assert_identical(tmp_path / "none", tmp_path / "half")
    assert list(calls.values()).count(False) == round(len(calls) / 2) > 0


def test_auto_keeps_what_fits_and_steps_back_if_it_was_wrong(play, capsys):
    plain, tight, roomy = play("plain"), play("tight", "auto", SmallCard(0)), play("roomy", "auto", SmallCard())
    least, most = (max(metrics(output, "tensor_bytes").values()) for output in (tight, roomy))
    between = (least + most) / 2
    fitted = play("fitted", "auto", SmallCard(between, between))
    assert "ran out" not in capsys.readouterr().out
    misled = play("misled", "auto", SmallCard(capacity=between))

    assert [metrics(output, "recomputed_fraction")[4] for output in (tight, roomy)] == [1, 0]
    assert 0.3 < metrics(fitted, "recomputed_fraction")[4] <= 0.75
    assert "Memory ran out in step 1." in capsys.readouterr().out
    assert metrics(misled, "recomputed_fraction")[4] > 0
    assert all(result(output) == result(plain) for output in (tight, roomy, fitted, misled))


@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize("number", [3, 4], ids=["first batch", "second batch"])
def test_a_pass_that_runs_out_is_undone_with_all_that_it_changed(play, capsys, place, number):
    broken = play("broken", "auto", SmallCard(), critic=True, runs_out=f"{place} {number}", checkpointing_steps=2)

    assert "Memory ran out in step 2." in capsys.readouterr().out
    assert result(broken) == result(play("plain", critic=True))


@pytest.mark.slow
def test_a_real_pass_is_repeated_exactly_beside_a_reference_without_the_adapter(flags, tmp_path, monkeypatch, capsys):
    script, passes = tmp_path / "referring.py", []
    script.write_text(patched(script_path("flux").read_text(), REFERENCE))
    run = {"lora_dropout": 0.2, "mixed_precision": "fp16", "gradient_accumulation_steps": 2, "offload_modulation": True}
    run_file(script, flags("flux", "plain", **run))
    backward = torch.Tensor.backward

    def run_out_at_the_end(loss):
        passes.append(backward(loss))
        if len(passes) == 2:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.Tensor, "backward", run_out_at_the_end)
    monkeypatch.setattr(fitting, "card_memory", lambda device: SmallCard())
    run_file(script, flags("flux", "auto", **run, **{FRACTION: "auto"}))

    assert "Memory ran out in step 1." in capsys.readouterr().out
    assert_identical(tmp_path / "plain", tmp_path / "auto")


@pytest.mark.cuda
def test_auto_measures_a_real_card(train, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "false")
    run = {"deterministic": True, "max_train_steps": 3, "train_batch_size": 5}
    output = train("flux", **run, **{FRACTION: "auto"})

    assert list(metrics(output, "recomputed_fraction").values()) == [1, 0, 0]
    assert_identical(output, train("flux", "plain", **run))


def test_a_resume_may_take_another_fraction(play):
    whole = play("whole", "auto", SmallCard(), checkpointing_steps=2)

    assert result(play("resumed", 0.5, resume_from_checkpoint=whole / "checkpoint-2"))[0] == result(whole)[0]


def test_a_larger_batch_than_any_before_is_measured_with_every_block_recomputed(play):
    output = play("out", "auto", SmallCard(), grows_at=3, gradient_accumulation_steps=1)

    assert list(metrics(output, "recomputed_fraction").values()) == [1, 0, 1, 0]


def test_running_out_with_every_block_recomputed_ends_the_run(play):
    with pytest.raises(torch.OutOfMemoryError):
        play("out", "auto", SmallCard(0), runs_out="backward 3")


@pytest.mark.parametrize("value", ["1.5", "-0.1", "nan", "half"])
def test_what_is_no_fraction_is_refused(value):
    with pytest.raises(InputError, match="from 0 to 1, or auto"):
        parse_options(RunOptions, [f"--{FRACTION}={value}"])


def test_a_fraction_that_cannot_act_is_refused(play, monkeypatch):
    with pytest.raises(InputError, match="finds no blocks"):
        play("deaf", 0.5, ignores_the_flag=True)
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "eager")
    monkeypatch.setattr("accelerate.state.AcceleratorState._shared_state", {})
    with pytest.raises(InputError, match="compiled whole"):
        play("compiled", "auto")


@pytest.mark.slow
def test_one_rank_steps_back_alone(start, tmp_path):
    def job(name, fraction, **settings):
        run = {"output_dir": tmp_path / name, FRACTION: fraction, "runs_out": "backward 4" if name == "auto" else None}
        return start(Path(toy.__file__), as_flags(USUAL | run), **settings)

    job("fixed", 0.5, ranks=2).succeed()
    job("auto", "auto", ranks=2, prelude=claim_endless_room).succeed()

    assert result(tmp_path / "auto") == result(tmp_path / "fixed")


def test_auto_is_refused_where_gradients_are_exchanged_within_a_pass():
    options = RunOptions(gradient_checkpointing_fraction="auto")
    for name, kind, fsdp in (
        ("DeepSpeed", DistributedType.DEEPSPEED, None),
        ("FSDP2", DistributedType.MULTI_CPU, True),
    ):
        with pytest.raises(InputError, match=f"auto does not work under {name}"):
            resolve_engine_config(SimpleNamespace(distributed_type=kind), SimpleNamespace(fsdp=fsdp), options)


def test_cuda_graphs_cannot_overwrite_what_earlier_batches_gave(play, monkeypatch):
    """A graph's outputs lie in memory that the next pass takes over."""
    outputs, linear = [], torch.nn.functional.linear

    class Graphed(torch.autograd.Function):
        @staticmethod
        def forward(context, weight):
            return weight.clone()

        @staticmethod
        def backward(context, gradient):
            outputs.append((given := gradient.clone(memory_format=torch.contiguous_format)).numpy())
            return given

    def begin_pass():
        while outputs:
            outputs.pop().fill(torch.nan)

    plain = play("plain")
    monkeypatch.setattr(
        torch.nn.functional, "linear", lambda rows, weight, bias: linear(rows, Graphed.apply(weight), bias)
    )
    monkeypatch.setattr(torch.nn.Module, "compile", lambda *_, **__: None)
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", begin_pass)
    monkeypatch.setattr(toy.Options, "compiler", lambda *_: ("inductor", "reduce-overhead"))

    assert result(play("graphed")) == result(plain)
    assert len(outputs) == 2 * toy.BLOCKS  # those of the last pass alone
