"""NaN, overflows, failures and signals on one rank, and what FSDP2 refuses."""

import itertools
import os
import signal

import pytest
import torch
from diffusers.models.resnet import ResnetBlock2D

from steadytrain.core.engine.fsdp import FsdpEngine
from steadytrain.core.errors import OutOfTime
from steadytrain.core.loop.stopping import TimeLimit
from steadytrain.diffusion.encoders.latents import CachedVAE
from tests.core.fsdp.conftest import COMPILED, FSDP, SHORT
from tests.core.test_many_devices import TRAINERS
from tests.support.scenarios import Scenario
from tests.support.training import (
    assert_identical,
    metrics,
    script_path,
)

EVALUATING = " validator = ...\n+with run.evaluating()"


def on_the_second_rank(patch, owner, name, wrapper):
    if os.environ["RANK"] == "1":
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *arguments: wrapper(original, *arguments))


def poison_the_second_rank(patch):
    on_the_second_rank(patch, CachedVAE, "encode", lambda encode, *arguments: encode(*arguments) * torch.nan)


def spoil_one_row_of_the_second_rank_once(patch):
    def spoiled(step, engine, rates):
        if not vars(engine).get("spoiled"):
            engine.spoiled, engine.gradients()[0][0] = True, torch.inf
        return step(engine, rates)

    on_the_second_rank(patch, FsdpEngine, "step", spoiled)


def run_out_of_time_on_the_second_rank(patch):
    def late(pace, limit, work):
        raise OutOfTime

    on_the_second_rank(patch, TimeLimit, "pace", late)


def disturb_the_first_sample(patch, disturb):
    forward, calls = ResnetBlock2D.forward, itertools.count()

    def disturbed(block, states, *arguments, **named):
        if len(states) == 2 and next(calls) == 3:  # only guidance makes a batch of two
            disturb()
        return forward(block, states, *arguments, **named)

    patch.setattr(ResnetBlock2D, "forward", disturbed)


def fail_inside_a_block(patch):
    disturb_the_first_sample(patch, lambda: torch.empty(-1))


def signal_inside_a_block(patch):
    disturb_the_first_sample(patch, lambda: os.kill(os.getpid(), signal.SIGTERM))


@pytest.mark.slow
def test_trouble_on_one_rank_ends_all_with_the_cause_or_does_no_harm(play, scenario, tmp_path):
    whole = TRAINERS["full"] | {"validation_inference_steps": 2, "checkpointing_steps": 4, "eval_steps": None}

    def in_the_loss(name, line):
        return scenario("full", name, edit=f" target = ...\n+{line}", eval_steps=None)

    outcomes = play(
        nan=scenario("lora", "nan", prelude=poison_the_second_rank, eval_steps=None),
        gradient=scenario("full", "gradient", prelude=spoil_one_row_of_the_second_rank_once),
        overflow=scenario(
            "full", "overflow", prelude=spoil_one_row_of_the_second_rank_once, mixed_precision="fp16", **SHORT
        ),
        failed=scenario("full", "failed", prelude=fail_inside_a_block, **whole),
        stopped=scenario("full", "stopped", prelude=signal_inside_a_block, **whole),
        resumed=scenario("full", "stopped", resume_from_checkpoint="latest", **whole),
        uneven=in_the_loss("uneven", "run.ranks.index and model.predict(noisy, timesteps, text, batch)"),
        backward=in_the_loss("backward", "model.predict(noisy, timesteps, text, batch).sum().backward()"),
        direct=scenario(
            "full", "direct", eval_steps=None, edit=" loss = ...\n+loss = loss + unet.conv_in.bias.to_local().sum()"
        ),
        outside=scenario("lora", "outside", edit=" validator = ...\n+model.generate('x', [0], 1)"),
        lone=scenario("lora", "lone", edit=f"{EVALUATING}: run.ranks.is_main and model.generate('x', [0], 1)"),
        late=scenario("lora", "late", prelude=run_out_of_time_on_the_second_rank, eval_steps=1),
        looked=scenario(
            "full",
            "looked",
            edit=f"{EVALUATING}, weights.ema_weights(), torch.enable_grad(): loss_of(*next(run.steps()))",
            **whole,
        ),
        sgd=scenario("full", "sgd", edit="-run.prepare(...\n+run.prepare(weights, torch.optim.SGD(unet.parameters()))"),
        one_graph=scenario("lora", "one_graph", COMPILED | {"ACCELERATE_DYNAMO_USE_FULLGRAPH": "True"}),
        quantized=scenario("lora", "quantized", quantize_base="nf4"),
        adafactor=scenario("full", "adafactor", optimizer="adafactor"),
        eight_bits=scenario("full", "eight_bits", use_8bit_adam=True),
        parler=Scenario(
            script_path("parler"),
            ["--model_name_or_path=voice", "--train_dataset_name=clips", f"--output_dir={tmp_path / 'parler'}"],
            FSDP,
        ),
    )

    for name, code, text in [
        ("nan", 3, "the input of unet.conv_in"),
        ("gradient", 3, "at or after unet.conv_in.weight"),
        ("overflow", 0, "Step 1 overflowed fp16"),
        ("failed", 0, "The sample images of step 2 failed"),
        ("stopped", 143, "Step 2 is saved"),
        ("resumed", 0, "at step 2"),
        ("uneven", 2, "equally often on all ranks"),
        ("backward", 2, "calls `backward` itself"),
        ("direct", 2, "reads a weight of a sharded model"),
        ("outside", 2, "a sharded model needs all ranks"),
        ("lone", 2, "equally often on all ranks"),
        ("late", 0, "Step 1 is saved"),
        ("looked", 0, "Saved the result of step 4"),
        ("sgd", 2, "only AdamW can train a whole model, not SGD"),
        ("one_graph", 2, "dynamo_use_fullgraph does not work under FSDP2"),
        ("quantized", 2, "--quantize_base does not work under FSDP2"),
        ("adafactor", 2, "--optimizer adafactor: under FSDP2, only AdamW"),
        ("eight_bits", 2, "--use_8bit_adam does not work under FSDP2"),
        ("parler", 2, "This trainer does not run under FSDP2"),
    ]:
        codes, output = outcomes[name]
        assert (codes, text in output) == ([code, code], True), f"{name}: {output}"
    assert_identical(tmp_path / "failed", tmp_path / "stopped")
    assert_identical(tmp_path / "looked", tmp_path / "stopped")
    assert (tmp_path / "failed/samples/step-000004.png").exists()
    skipped = metrics(tmp_path / "overflow", "skipped_steps")[2]
    assert torch.load(tmp_path / "overflow/checkpoint-2/scaler.pt")["scale"] == 2 ** (16 - skipped)
