"""FSDP2 on real gloo ranks. Each launch plays many scenarios."""

import itertools
import json
import os
import pickle
import signal
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate.commands.launch import launch_command_parser
from diffusers.models.resnet import ResnetBlock2D
from PIL import Image
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from steadytrain.core.engine.accelerator import take_over_fsdp
from steadytrain.core.engine.fsdp import FsdpEngine
from steadytrain.core.engine.fsdp_config import REFUSED_FSDP_SETTINGS, FsdpConfig
from steadytrain.core.errors import InputError
from steadytrain.core.loop.run import Run
from steadytrain.diffusion.encoders.latents import CachedVAE
from tests.edits.conftest import patched
from tests.examples.test_many_devices import TRAINERS
from tests.releases.runs import run_file
from tests.support import scenarios
from tests.support.image_models import tiny_unet
from tests.support.scenarios import Scenario
from tests.support.training import (
    FLOW_TRAINERS,
    assert_alike,
    assert_identical,
    free_port,
    metrics,
    run_command,
    script_path,
)

FSDP = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
RUN = {"max_train_steps": 4, "checkpointing_steps": 2, "eval_steps": 4, "max_grad_norm": 0.01}
COMPILED = FSDP | {"ACCELERATE_DYNAMO_BACKEND": "aot_eager"}
SHORT = {"max_train_steps": 2}
RUN |= {"lr_scheduler": "linear", "lr_warmup_steps": 1, "train_batch_size": 1}


def fsdp(**settings):
    return FSDP | {f"FSDP_{name.upper()}": str(value) for name, value in settings.items()}


FEW_BLOCKS = fsdp(transformer_cls_to_wrap="CrossAttnDownBlock2D")  # for speed: each block costs messages


@pytest.fixture
def play(start, tmp_path):
    """Play the scenarios in one job, and give each one's exit codes and output."""
    numbers = itertools.count()

    def launch(ranks=2, ends_with=0, **plan):
        (path := tmp_path / f"plan-{next(numbers)}").write_bytes(pickle.dumps(plan))
        job = start(Path(scenarios.__file__), [str(path)], ranks=ranks)
        assert job.exit_codes() == [ends_with] * ranks, job.output
        outcomes = [pickle.loads(path.with_suffix(f".{rank}").read_bytes()) for rank in range(ranks)]
        return {
            name: ([outcome[name][0] for outcome in outcomes], "".join(outcome[name][1] for outcome in outcomes))
            for name in outcomes[0]
        }

    return launch


@pytest.fixture
def scenario(flags, tmp_path):
    def describe(trainer, name, environment=FEW_BLOCKS, prelude=None, edit="", **changes):
        script = tmp_path / f"{name}.py"
        script.write_text(patched(script_path(trainer).read_text(), textwrap.dedent(edit)))
        return Scenario(script, flags(trainer, name, **RUN | changes), environment, prelude)

    return describe


@pytest.fixture
def alone(tmp_path):
    """Do a scenario's run in this process, with the samples of all ranks in each step."""

    def run(scenario, accumulation=2):
        output = tmp_path / f"{scenario.script.stem}-alone"
        changes = [f"--output_dir={output}", f"--gradient_accumulation_steps={accumulation}"]
        run_file(scenario.script, [*scenario.arguments, *changes])
        return output

    return run


def assert_success(outcomes):
    for name, (codes, output) in outcomes.items():
        assert set(codes) == {0}, f"{name}: {output}"
        assert "warning:" not in output, f"{name}: {output}"
        assert "UserWarning" not in output, f"{name}: {output}"


def stored(folder):
    """Every tensor of a result or a checkpoint, the optimizer's too."""
    paths = (path for path in folder.rglob("*.safetensors") if "checkpoint" not in str(path.relative_to(folder)))
    tensors = {str(path.relative_to(folder)): load_file(path) for path in paths}
    if (folder / "optimizer.bin").exists():
        tensors["optimizer"] = torch.load(folder / "optimizer.bin", "cpu")["state"]
    assert tensors
    return tensors


def assert_same_run(first, second, tolerance=2e-5):
    for part in ("", f"checkpoint-{max(metrics(second))}"):
        torch.testing.assert_close(stored(first / part), stored(second / part), rtol=0, atol=tolerance)
    for column in ("loss", "eval_loss", "lr", "grad_norm"):
        assert metrics(first, column) == pytest.approx(metrics(second, column), rel=50 * tolerance)
    names = sorted(path.name for path in second.glob("samples/*-prompt-*.png"))
    assert names == sorted(path.name for path in first.glob("samples/*-prompt-*.png"))
    for name in names:
        one, other = (np.asarray(Image.open(folder / "samples" / name), dtype=int) for folder in (first, second))
        assert abs(one - other).max() <= 1e5 * tolerance


def demand_shards(patch):
    """Fail unless a rank keeps only its rows, and never has all of a model gathered in any pass."""
    create = FsdpEngine.__init__

    def look(model):
        def gathered_size(*_):
            frozen_or_whole = [item for item in model.parameters() if hasattr(item, "_original")]
            gathered = sum(item.numel() for item in frozen_or_whole if not isinstance(item, DTensor))
            assert gathered < sum(item.numel() for item in frozen_or_whole)

        for module in model.modules():
            if isinstance(module, torch.nn.Linear) and hasattr(module.weight, "_original"):
                module.register_forward_pre_hook(gathered_size)

    def checked(engine, *arguments):
        large, ranks = list(arguments[-1].to_shard), arguments[-1].ranks
        create(engine, *arguments)
        for model in large:
            look(model)
            for name, item in model.named_parameters():
                assert isinstance(item, DTensor) != (".lora_" in name), name
        for original, shard in engine.sharded.shards.items():
            rows = -(-len(shard) // ranks.count)
            assert original.untyped_storage().nbytes() == rows * shard.numel() // len(shard) * shard.element_size()

    patch.setattr(FsdpEngine, "__init__", checked)


def die_before_the_fourth_update(patch):
    update = Run.update
    patch.setattr(Run, "update", lambda run: os.kill(os.getpid(), signal.SIGKILL) if run.step == 3 else update(run))


@pytest.mark.slow
def test_whole_models_and_adapters_match_one_process_survive_a_kill_and_move_to_and_from_ddp(
    play, scenario, alone, tmp_path
):
    def run(trainer, name, environment=FEW_BLOCKS, prelude=None, **changes):
        settings = TRAINERS[trainer] | {"gradient_accumulation_steps": 2} | changes
        return scenario(trainer, f"{trainer}-{name}", environment, prelude, **settings)

    def since(trainer, name):
        return {"resume_from_checkpoint": tmp_path / f"{trainer}-{name}" / "checkpoint-2"}

    trainers = ("full", "controlnet", "lora")
    unbroken = {
        trainer: run(trainer, "fsdp", FSDP if trainer == "lora" else FEW_BLOCKS, demand_shards) for trainer in trainers
    }
    killed = run("full", "killed", resume_from_checkpoint="latest")
    first = play(**unbroken, killed=killed._replace(prelude=die_before_the_fourth_update), ends_with=-9)
    second = play(
        killed=killed,
        ddp=run("full", "ddp", {}),
        to_ddp=run("full", "to-ddp", {}, **since("full", "fsdp")),
        from_ddp=run("full", "from-ddp", **since("full", "ddp")),
        **{trainer: run(trainer, "resumed", **since(trainer, "fsdp")) for trainer in trainers[1:]},
    )

    assert_success(first | second)
    assert "2 x cpu, FSDP2" in first["full"][1]
    assert "2 x cpu, DDP" in second["to_ddp"][1]
    assert "of the ControlNetModel, UNet2DConditionModel over 2 devices" in first["controlnet"][1]
    assert (tmp_path / "full-fsdp/samples/step-000002.png").exists()
    for trainer in trainers:
        assert_same_run(tmp_path / f"{trainer}-fsdp", alone(unbroken[trainer], 4))
    assert_same_run(tmp_path / "full-killed", tmp_path / "full-fsdp", 0)
    for trainer in trainers[1:]:
        assert_identical(tmp_path / f"{trainer}-resumed", tmp_path / f"{trainer}-fsdp")
    for moved, source in (("to-ddp", "fsdp"), ("from-ddp", "ddp")):
        ends = (stored(tmp_path / f"full-{name}" / "checkpoint-4") for name in (moved, source))
        torch.testing.assert_close(*ends, rtol=0, atol=2e-5)
    for config in ("unet/config.json", "checkpoint-2/unet_ema/config.json"):
        ours, usual = (json.loads((tmp_path / name / config).read_text()) for name in ("full-fsdp", "full-ddp"))
        assert ours == usual


@pytest.mark.slow
def test_the_frozen_base_of_every_other_family_is_sharded(play, scenario, alone, tmp_path):
    extras = {name: {"gradient_checkpointing": True} for name in ("sdxl", "flux", "z_image")}
    extras |= {"sd3": {"use_dora": True}, "flux2_klein": {"optimizer": "prodigy", "learning_rate": 1}}
    plan = {
        name: scenario(name, name, FSDP, demand_shards, **TRAINERS[name] | extras.get(name, {}) | SHORT)
        for name in ("sdxl", "sd3", *FLOW_TRAINERS)
    }
    plan["flux"] = plan["flux"]._replace(environment=COMPILED | {"ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION": "True"})

    outcomes = play(**plan)

    assert_success(outcomes)
    for name, played in plan.items():
        assert_same_run(tmp_path / name, alone(played))


ADDITIONS = """
    -run.prepare(...
    +head = weights.add("head", torch.nn.Conv2d(4, 4, 1))
    +gain = weights.add("gain", torch.nn.Parameter(torch.tensor(1.0)))
    +weights.add("idle", torch.nn.Linear(2, 2))
    +unet.mid_block.requires_grad_(False)
    +run.prepare(weights, torch.optim.AdamW(weights.parameters().values(), 0.01, eps=1e-5))
     target = ...
    +noisy = head(noisy) * gain if timesteps[0] % 2 else noisy
    +with torch.no_grad(), weights.ema_weights() if unet.training else torch.no_grad():
    +    target = target + model.predict(noisy, timesteps, text, batch)
    -errors = ...
    +prediction = model.predict(noisy, timesteps, text, batch)
    +prediction *= 0.5
    +errors = squared_error(prediction, target)
"""


@pytest.mark.slow
def test_settings_precisions_and_additions_on_three_ranks_whose_rows_are_uneven(play, scenario, alone, tmp_path):
    whole = TRAINERS["full"]
    settings = fsdp(reshard_after_forward="false", activation_checkpointing="true", ignored_modules="conv_.*")
    settings |= FEW_BLOCKS
    by_size = fsdp(auto_wrap_policy="SIZE_BASED_WRAP", min_num_params=50_000)
    plan = {
        "edited": scenario("full", "edited", settings, edit=ADDITIONS, keep_best=True, **whole),
        "fp16": scenario("full", "fp16", by_size, mixed_precision="fp16", adam_epsilon=1e-5, **SHORT),
        "bf16": scenario("lora", "bf16", mixed_precision="bf16", adam_epsilon=1e-4, **SHORT),
    }

    outcomes = play(ranks=3, **plan)

    assert {code for codes, _ in outcomes.values() for code in codes} == {0}, outcomes
    assert "switches --gradient_checkpointing on" in outcomes["edited"][1]
    one = alone(plan["edited"], 3)
    assert_same_run(tmp_path / "edited", one)
    torch.testing.assert_close(stored(tmp_path / "edited/best"), stored(one / "best"), rtol=0, atol=2e-5)
    for name, tolerance in (("fp16", 2e-5), ("bf16", 2e-4)):
        assert_same_run(tmp_path / name, alone(plan[name], 3), tolerance)
        tensors = [item for file in stored(tmp_path / name).values() for item in file.values()]
        assert {item.dtype for item in tensors} == {torch.float32}


def on_the_second_rank(patch, owner, name, wrapper):
    if os.environ["RANK"] == "1":
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *arguments: wrapper(original, *arguments))


def poison_the_second_rank(patch):
    on_the_second_rank(patch, CachedVAE, "encode", lambda encode, *arguments: encode(*arguments) * torch.nan)


def spoil_one_row_of_the_second_rank_once(patch):
    def spoiled(step, engine, rates):
        if not vars(engine).get("spoiled"):
            engine.spoiled, engine.parameters[0].grad[0] = True, torch.inf
        return step(engine, rates)

    on_the_second_rank(patch, FsdpEngine, "step", spoiled)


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
        swapped=scenario(
            "full", "swapped", edit=" validator = ...\n+with run.evaluating(), weights.ema_weights(): pass", **whole
        ),
        sgd=scenario("full", "sgd", edit="-run.prepare(...\n+run.prepare(weights, torch.optim.SGD(unet.parameters()))"),
        gradients=scenario(
            "lora",
            "gradients",
            edit=" validator = ...\n+with run.evaluating(), torch.enable_grad(): loss_of(*next(run.steps()))",
        ),
        one_graph=scenario("lora", "one_graph", COMPILED | {"ACCELERATE_DYNAMO_USE_FULLGRAPH": "True"}),
        quantized=scenario("lora", "quantized", quantize_base="nf4"),
        eight_bits=scenario("full", "eight_bits", use_8bit_adam=True),
        parler=Scenario(
            script_path("parler"),
            ["--model_name_or_path=none", "--train_dataset_name=none", f"--output_dir={tmp_path / 'parler'}"],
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
        ("swapped", 2, "Open `weights.ema_weights()` first"),
        ("sgd", 2, "only AdamW can train a whole model, not SGD"),
        ("gradients", 2, "gives no gradients inside `run.evaluating()`"),
        ("one_graph", 2, "dynamo_use_fullgraph does not work under FSDP2"),
        ("quantized", 2, "--quantize_base does not work under FSDP2"),
        ("eight_bits", 2, "--use_8bit_adam does not work under FSDP2"),
        ("parler", 2, "This trainer does not run under FSDP2"),
    ]:
        codes, output = outcomes[name]
        assert (codes, text in output) == ([code, code], True), f"{name}: {output}"
    assert_identical(tmp_path / "failed", tmp_path / "stopped")
    assert (tmp_path / "failed/samples/step-000004.png").exists()
    skipped = metrics(tmp_path / "overflow", "skipped_steps")[2]
    assert torch.load(tmp_path / "overflow/checkpoint-2/scaler.pt")["scale"] == 2 ** (16 - skipped)


@pytest.mark.slow
def test_a_config_file_of_accelerate_shards_on_a_cpu_and_class_images_are_made_in_shards(flags, train, tmp_path):
    settings = {"fsdp_version": 2, "fsdp_cpu_ram_efficient_loading": True, "fsdp_state_dict_type": "SHARDED_STATE_DICT"}
    config = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "FSDP", "num_processes": 2}
    config |= {"main_process_ip": "127.0.0.1", "main_process_port": free_port(), "fsdp_config": settings}
    (tmp_path / "fsdp.json").write_text(json.dumps(config))
    run = {"with_prior_preservation": True, "class_prompt": "a thing", "num_class_images": 3, "sample_batch_size": 1}
    run |= {"train_text_encoder": True}  # which transformers would leave empty on the second rank
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", tmp_path / "fsdp.json"]

    arguments = flags("sd3", train_batch_size=1, class_data_dir=tmp_path / "two", **run)
    output = run_command(
        [*launch, script_path("sd3"), *arguments], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ).stdout

    assert output.count("parameters of the SD3Transformer2DModel over 2 devices") == 2
    assert "fsdp_state_dict_type has no effect" in output
    assert_alike(tmp_path / "out", train("sd3", "alone", class_data_dir=tmp_path / "one", **run))
    two, one = ({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("two", "one"))
    assert len(two) == 3
    assert two == one


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"version": 1}, "FSDP1 is not supported. Set fsdp_version: 2"),
        ({"offload_params": "true"}, "fsdp_offload_params: true is not supported"),
        ({"activation_checkpointing_offload": "true"}, "fsdp_activation_checkpointing_offload: true is not"),
        ({"sharding_strategy": "HYBRID_SHARD"}, "fsdp_sharding_strategy: HYBRID_SHARD is not supported"),
        ({"reshard_after_forward": "full_shard"}, "fsdp_reshard_after_forward must be true or false"),
        ({"auto_wrap_policy": "NO_WRAP"}, "fsdp_auto_wrap_policy: NO_WRAP is not supported"),
        ({"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": "many"}, "must be a whole number"),
        ({"ignored_modules": "("}, "fsdp_ignored_modules must be a regular expression"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(train, monkeypatch, settings, message):
    for name, value in fsdp(**settings).items():
        monkeypatch.setenv(name, value)

    with pytest.raises(InputError, match=message):
        train("full")


def test_every_setting_of_the_launcher_is_read_and_the_idle_ones_say_so(monkeypatch, capsys):
    idle = {"backward_prefetch": "BACKWARD_PRE", "forward_prefetch": "true", "use_orig_params": "false"}
    idle |= {"sync_module_states": "false", "state_dict_type": "SHARDED_STATE_DICT", "min_num_params": "7"}
    idle |= {"cpu_ram_efficient_loading": "true"}
    honoured = {"version", "reshard_after_forward", "auto_wrap_policy", "transformer_layer_cls_to_wrap"}
    honoured |= {"activation_checkpointing", "ignored_modules"}
    for name, value in fsdp(**idle).items():
        monkeypatch.setenv(name, value)

    with take_over_fsdp() as config:
        assert os.environ["ACCELERATE_USE_FSDP"] == "false"

    output = capsys.readouterr().out
    assert config is None
    assert "no effect on one process" in output
    assert all(f"fsdp_{name} has no effect" in output for name in idle)
    offered = {name[5:] for name in vars(launch_command_parser().parse_args(["x"])) if name.startswith("fsdp_")}
    assert offered <= {*idle, *honoured, *REFUSED_FSDP_SETTINGS}


def test_blocks_are_chosen_by_class_or_size_and_a_wrong_name_is_refused():
    unet = tiny_unet()

    def kinds(**settings):
        return {type(block).__name__ for block in FsdpConfig(**settings).blocks(unet)}

    assert kinds() >= {"BasicTransformerBlock", "ResnetBlock2D"}
    assert kinds(block_classes=("Attention", "ModuleList")) == {"Attention"}  # a list is never called
    assert kinds(block_size=10**8) == set()
    assert kinds(block_size=1) >= {"Linear", "Conv2d", "GroupNorm"}
    with pytest.raises(InputError, match=r"has no Resnetblock\. Did you mean ResnetBlock2D\?"):
        FsdpConfig(block_classes=("Resnetblock",)).require_fit([unet])
    with pytest.raises(InputError, match="no module's whole name matches 'conv'"):
        FsdpConfig(ignored_modules="conv").require_fit([unet])
