"""Compiled runs have no graph break, match eager ones, and share their checkpoints."""

import pytest
import torch
from torch._dynamo.utils import counters

from tests.support.training import FLOW_TRAINERS, assert_alike, metrics

TRAINERS = {"lora": {}, "full": {}, "sdxl": {"train_text_encoder": True}, "sd3": {"train_text_encoder": True}}
STEADY = {"train_batch_size": 5, "gradient_checkpointing": True}


@pytest.fixture
def one_graph(monkeypatch):
    def choose(backend):
        monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", backend)
        monkeypatch.setenv("ACCELERATE_DYNAMO_USE_FULLGRAPH", "true")

    torch.compiler.reset()
    counters.clear()
    yield choose
    torch.compiler.reset()


def assert_compiled_run_continues_the_eager_one(train, trainer, compile_now, **compiled):
    eager = train(trainer, "eager", checkpointing_steps=1, **STEADY, **TRAINERS.get(trainer, {}))
    compile_now()
    samples = {"validation_prompt": "x", "num_validation_images": 1, "validation_inference_steps": 1}

    output = train(
        trainer,
        resume_from_checkpoint=eager / "checkpoint-1",
        **STEADY,
        **TRAINERS.get(trainer, {}),
        **samples,
        **compiled,
    )

    assert counters["stats"]["unique_graphs"] > 0
    assert not counters["graph_break"]
    assert metrics(output)[2] == pytest.approx(metrics(eager)[2], rel=1e-4)
    assert_alike(eager, output, tolerance=1e-3 if trainer == "full" else 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", [*TRAINERS, *FLOW_TRAINERS])
def test_compiling_by_block(device, train, one_graph, trainer):
    assert_compiled_run_continues_the_eager_one(train, trainer, lambda: one_graph("aot_eager"), compile=True)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", [*TRAINERS, *FLOW_TRAINERS])
def test_the_launchers_dynamo_settings_compile_whole_models(device, train, one_graph, trainer):
    assert_compiled_run_continues_the_eager_one(train, trainer, lambda: one_graph("eager"))


@pytest.mark.slow
def test_the_compile_flag_alone_uses_inductor(device, train, one_graph):
    assert_compiled_run_continues_the_eager_one(train, "lora", lambda: None, compile=True)
    assert counters["inductor"]


@pytest.mark.slow
def test_compiled_blocks_keep_norms_in_half_precision_without_a_graph_break(device, train, one_graph):
    eager = train("lora", "eager", mixed_precision="fp16")
    one_graph("eager")

    assert metrics(train("lora", mixed_precision="fp16", compile=True)) == pytest.approx(metrics(eager), rel=0.01)
    assert counters["stats"]["unique_graphs"] > 0
    assert not counters["graph_break"]


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_cuda_graphs_keep_what_earlier_batches_of_a_step_gave(device, train, one_graph, monkeypatch):
    run = {"train_batch_size": 1, "gradient_accumulation_steps": 2, "max_train_steps": 4, "adam_epsilon": 1e-4}
    eager = train("flux", "eager", gradient_checkpointing=True, **run)
    one_graph("inductor")
    monkeypatch.setenv("ACCELERATE_DYNAMO_MODE", "reduce-overhead")

    graphed = train("flux", gradient_checkpointing=True, compile=True, **run)

    assert counters["inductor"]
    assert not counters["inductor"]["cudagraph_skips"]
    assert metrics(graphed) == pytest.approx(metrics(eager), rel=1e-3)
    assert_alike(eager, graphed, 1e-4)
