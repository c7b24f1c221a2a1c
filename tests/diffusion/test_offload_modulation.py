"""`--offload_modulation` leaves the modulation layers on the host, and the result as it is."""

import os
import threading

import pytest
import torch
from diffusers import FluxTransformer2DModel

from steadytrain.api import InputError, Runtime
from steadytrain.core.engine.limits import refuse_what_cannot_run
from steadytrain.core.loop.run import Run
from steadytrain.core.models.compile import CompileSettings
from steadytrain.core.models.fp8 import Fp8Linear
from steadytrain.core.options.parser import parse_options
from steadytrain.diffusion.pretrained import modulation
from tests.core.test_placement import SAMPLES, waits_by_pass
from tests.support.pretend_gpu import is_on_gpu, pretend_gpu
from tests.support.training import assert_alike, assert_identical, metrics, script_module

OFFLOAD = {"offload_modulation": True}


@pytest.fixture
def denoisers(monkeypatch):
    found, prepare = [], Run.prepare
    monkeypatch.setattr(Run, "prepare", lambda *args: (prepare(*args), found.append(args[1].models["transformer"])))
    return found


@pytest.fixture
def flux(models):
    model = FluxTransformer2DModel.from_pretrained(models["flux"] / "transformer").requires_grad_(False)
    modulation.keep_modulation_on_host(model)
    return model


def call(model, pooled=None):
    texts = torch.ones(1, 4, 48), torch.ones(1, 32) if pooled is None else pooled
    return model(torch.ones(1, 16, 16), *texts, torch.ones(1), *torch.ones(20, 3).split(16), torch.ones(1)).sample


@pytest.mark.parametrize(
    ("trainer", "count"),
    [("flux", 3), *(pytest.param(*row, marks=pytest.mark.slow) for row in [("qwen_image", 4), ("sd3", 3)])],
)
def test_they_stay_on_the_host_are_computed_once_a_pass_and_change_nothing(
    train, monkeypatch, denoisers, trainer, count
):
    run = {"center_crop": True, "gradient_checkpointing": True, "adam_epsilon": 1e-4}
    products, linear = [], modulation.linear
    monkeypatch.setattr(modulation, "linear", lambda *args: (products.append(None), linear(*args))[1])
    plain = train(trainer, "plain", **run)
    with pretend_gpu(monkeypatch) as gpu:
        passes = waits_by_pass(monkeypatch, gpu)
        offloaded = train(trainer, **run, **OFFLOAD)

    on_host = {name.rpartition(".")[0] for name, item in denoisers[1].named_parameters() if not is_on_gpu(item)}
    assert on_host == set(modulation.modulation_layers(denoisers[1]))
    assert (len(on_host), len(products)) == (count, 2 * count)
    assert list(map(len, passes)) == [1, 1]
    assert_alike(plain, offloaded, 1e-6)


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_real_card_gives_the_same_with_them_on_the_host(device, train, denoisers):
    run = {"gradient_checkpointing": True, "adam_epsilon": 1e-4}

    assert_alike(train("flux", "plain", **run), train("flux", **run, **OFFLOAD))
    assert {item.device.type for item in denoisers[1].parameters()} == {"cpu", "cuda"}


def test_the_first_block_does_not_wait_for_the_later_ones(flux, monkeypatch):
    first_block_is_done, linear = threading.Event(), modulation.linear
    last, overlapped = flux.single_transformer_blocks[0].norm.linear, []

    def slow(rows, weight, bias):
        if weight is last.weight:
            overlapped.append(
                threading.current_thread() is not threading.main_thread() and first_block_is_done.wait(60)
            )
        return linear(rows, weight, bias)

    monkeypatch.setattr(modulation, "linear", slow)
    flux.transformer_blocks[0].register_forward_hook(lambda *_: first_block_is_done.set())
    call(flux)

    assert overlapped == [True]


def test_the_host_uses_several_cores_though_the_launcher_gives_torch_one(flux, monkeypatch):
    all_at_once, linear = threading.Barrier(3, timeout=10), modulation.linear
    monkeypatch.setattr(modulation, "linear", lambda *args: (all_at_once.wait(), linear(*args))[1])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)

    assert call(flux).isfinite().all()


def test_cuda_graphs_around_the_whole_model_are_refused_as_they_would_replay_an_old_timestep(flags):
    options = parse_options(script_module("flux").Options, flags("flux", **OFFLOAD))
    runtime, graphs = Runtime.local("no", "cpu"), {"mode": "reduce-overhead"}

    refuse_what_cannot_run(options, runtime, CompileSettings(True, graphs))
    with pytest.raises(InputError, match="--compile"):
        refuse_what_cannot_run(options, runtime, CompileSettings(False, graphs))


def test_an_edit_that_trains_them_or_their_input_is_refused(flux):
    with pytest.raises(InputError, match="depends on something that is trained"):
        call(flux, torch.ones(1, 32, requires_grad=True))
    flux.transformer_blocks[0].norm1.requires_grad_(True)
    with pytest.raises(InputError, match="the script trains them"):
        call(flux)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_text_encoder": True}, "--train_text_encoder trains their input"),
        ({"lora_layers": "all-linear"}, "the adapter has transformer_blocks.0.norm1.linear"),
        ({"lora_layers": "to_q,timestep_embedder.linear_1"}, "the adapter has time_text_embed"),
    ],
)
def test_flags_that_reach_them_are_refused_before_a_model_loads(train, monkeypatch, changes, message):
    monkeypatch.setattr("steadytrain.diffusion.pretrained.pipeline.PretrainedPipeline.load", None)
    with pytest.raises(InputError, match=message):
        train("flux", **OFFLOAD, **changes)


@pytest.mark.slow
def test_with_a_quantized_base_under_another_adapter_it_samples_and_resumes(train, monkeypatch, denoisers, capsys):
    wide = train("flux", "wide", lora_layers="all-linear", max_train_steps=1)
    with pytest.raises(InputError, match="the adapter has"):
        train("flux", init_lora=wide, **OFFLOAD)
    run = SAMPLES | {"base_lora": wide, "quantize_base": "fp8", "mixed_precision": "bf16", "checkpointing_steps": 1}
    with pretend_gpu(monkeypatch):
        whole = train("flux", "whole", **run, **OFFLOAD)
        resumed = train("flux", "resumed", resume_from_checkpoint=whole / "checkpoint-1", **run)

    block = denoisers[-1].single_transformer_blocks[0]
    assert (type(block.norm.linear), type(block.proj_mlp)) == (modulation.HostLinear, Fp8Linear)
    assert "failed" not in capsys.readouterr().err
    assert (resumed / "samples" / "step-000002.png").exists()
    assert metrics(resumed, "eval_loss")[2] == metrics(whole, "eval_loss")[2]
    assert_identical(whole, resumed)


@pytest.mark.slow
def test_compiled_blocks_give_the_same(flux):
    expected = call(flux)
    for block in (*flux.transformer_blocks, *flux.single_transformer_blocks):
        block.compile(backend="eager")

    torch.testing.assert_close(call(flux), expected)
