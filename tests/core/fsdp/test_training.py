"""Sharded runs give what one process gives, and each rank holds only its part."""

import functools
import gc
import json
import os
import re
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from steadytrain.core.engine.ddp import Engine
from steadytrain.core.engine.fsdp import FsdpEngine
from steadytrain.core.loop.run import Run
from tests.core.fsdp.conftest import FEW_BLOCKS, FSDP, SHORT, fsdp
from tests.core.test_many_devices import TRAINERS
from tests.diffusion.test_adapter_layouts import denoiser_of, write_adapter
from tests.support.training import (
    FLOW_TRAINERS,
    assert_identical,
    metrics,
    trained_weights,
)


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


def demand_shards(patch, over=None):
    """Fail unless a rank keeps only its rows, and never has all of a model gathered in any pass."""
    create = FsdpEngine.__init__

    def look(model):
        sharded = {name for name, item in model.named_parameters() if isinstance(item, DTensor)}

        def require_a_sharded_rest(*_):
            assert any(isinstance(item, DTensor) for item in model.parameters())

        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear) and f"{name}.weight" in sharded:
                module.register_forward_pre_hook(require_a_sharded_rest)

    def checked(engine, *arguments):
        large, ranks = list(arguments[-1].to_shard), arguments[-1].ranks
        create(engine, *arguments)
        for model in large:
            look(model)
            for name, item in model.named_parameters():
                assert isinstance(item, DTensor) != (".lora_" in name), name
        for replaced, shard in engine.sharded.shards.items():
            rows, held = -(-len(shard) // (over or ranks.count)), shard.to_local().untyped_storage().nbytes()
            assert held == rows * shard.numel() // len(shard) * shard.element_size()
            assert replaced.untyped_storage().nbytes() == 0

    patch.setattr(FsdpEngine, "__init__", checked)


def count_bytes(patch):
    """Print the size of all tensors in the process after the first step, while its gradients are still there."""
    demand_shards(patch)
    clear = Engine.clear_gradients

    def counting(engine):
        patch.setattr(Engine, "clear_gradients", clear)
        gc.collect()
        tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
        tensors += [item.grad for item in engine.parameters if item.grad is not None]
        storages = {(item.to_local() if isinstance(item, DTensor) else item).untyped_storage() for item in tensors}
        print(f"Tensors hold {sum(storage.nbytes() for storage in storages)} bytes")
        clear(engine)

    patch.setattr(Engine, "clear_gradients", counting)


def die_before_the_fourth_update(patch):
    update = Run.update
    patch.setattr(Run, "update", lambda run: os.kill(os.getpid(), signal.SIGKILL) if run.step == 3 else update(run))


@pytest.mark.slow
def test_whole_models_and_adapters_match_one_process_survive_a_kill_and_move_to_and_from_ddp(
    device, play, scenario, alone, tmp_path
):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("FSDP2 needs two GPUs")

    def run(trainer, name, environment=FEW_BLOCKS, prelude=None, **changes):
        settings = TRAINERS[trainer] | {"gradient_accumulation_steps": 2} | changes
        return scenario(trainer, f"{trainer}-{name}", environment, prelude, **settings)

    def since(trainer, name):
        return {"resume_from_checkpoint": tmp_path / f"{trainer}-{name}" / "checkpoint-2"}

    trainers = ("full", "controlnet", "lora")
    unbroken = {trainer: run(trainer, "fsdp", prelude=demand_shards) for trainer in trainers}
    unbroken["full"] = unbroken["full"]._replace(prelude=count_bytes)
    killed = run("full", "killed", resume_from_checkpoint="latest")
    first = play(**unbroken, killed=killed._replace(prelude=die_before_the_fourth_update), ends_with=-9)
    second = play(
        killed=killed,
        ddp=run("full", "ddp", {}),
        to_ddp=run("full", "to-ddp", {}, **since("full", "fsdp")),
        from_ddp=run("full", "from-ddp", **since("full", "ddp")),
        # With the same hooks, as an adapter rounds otherwise around a layer that has one.
        **{name: run(name, "resumed", prelude=demand_shards, **since(name, "fsdp")) for name in trainers[1:]},
    )

    assert_success(first | second)
    assert ", FSDP2" in first["full"][1]
    assert ", DDP" in second["to_ddp"][1]
    size = sum(item.nbytes for item in trained_weights(tmp_path / "full-fsdp").values())
    (vae,) = (path.stat().st_size for path in tmp_path.glob("full-fsdp/vae/*.safetensors"))  # whole, for evaluating
    shares = [(int(held) - vae) / (5 * size) for held in re.findall(r"Tensors hold (\d+)", first["full"][1])]
    assert shares == pytest.approx([0.5, 0.5], abs=0.01)  # of the weights, gradients, two moments and the EMA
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
    extras = {name: {"gradient_checkpointing": True} for name in ("sdxl", "z_image")}
    extras["flux"] = {"gradient_checkpointing_fraction": 0.5}
    extras |= {"sd3": {"use_dora": True}, "flux2_klein": {"optimizer": "prodigy", "learning_rate": 1}}
    plan = {
        name: scenario(name, name, FSDP, demand_shards, **TRAINERS[name] | extras.get(name, {}) | SHORT)
        for name in ("sdxl", "sd3", *FLOW_TRAINERS)
    }

    outcomes = play(**plan)

    assert_success(outcomes)
    for name, played in plan.items():
        assert_same_run(tmp_path / name, alone(played))


@pytest.mark.slow
def test_pairs_train_under_a_base_lora_on_two_ranks(play, scenario, alone, models, pairs, tmp_path):
    write_adapter(helper := tmp_path / "helper.safetensors", denoiser_of(models["flux"]).state_dict(), "transformer.")
    run = SHORT | {"base_lora": helper, "validation_prompt": "x", "validation_image": pairs / "picture-0.png"}
    run |= {"num_validation_images": 1, "validation_inference_steps": 2, "eval_steps": None, "adam_epsilon": 1e-5}
    plan = {name: scenario("flux_kontext", name, how, **run) for name, how in (("fsdp", FSDP), ("ddp", {}))}

    assert_success(play(**plan))

    expected = alone(plan["ddp"])
    for name in plan:
        assert_same_run(tmp_path / name, expected)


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


@pytest.mark.slow
def test_hybrid_shard_on_two_machines_of_two_ranks_matches_one_process_and_resumes(play, scenario, alone, tmp_path):
    hybrid = FEW_BLOCKS | fsdp(sharding_strategy="HYBRID_SHARD") | {"LOCAL_WORLD_SIZE": "2"}
    halves, short = functools.partial(demand_shards, over=2), SHORT | {"checkpointing_steps": 1}
    whole = TRAINERS["full"] | short
    plan = {
        "whole": scenario("full", "whole", hybrid, halves, **whole),
        "adapter": scenario("lora", "adapter", hybrid, halves, **short),
    }
    resumed = scenario("full", "resumed", hybrid, resume_from_checkpoint=tmp_path / "whole/checkpoint-1", **whole)
    uneven = scenario("lora", "uneven", hybrid | {"LOCAL_WORLD_SIZE": "3"})

    outcomes = play(ranks=4, **plan, resumed=resumed, uneven=uneven)

    codes, output = outcomes.pop("uneven")
    assert (codes, "the same number of processes on each machine" in output) == ([2] * 4, True)
    assert_success(outcomes)
    assert "over 2 devices on each of 2 machines" in outcomes["whole"][1]
    for name, played in plan.items():
        assert_same_run(tmp_path / name, alone(played, 4))
    ends = (stored(tmp_path / name / "checkpoint-2") for name in ("resumed", "whole"))
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def demand_that_the_painter_is_gone(patch):
    create = FsdpEngine.__init__

    def checked(*arguments):
        assert not [item for item in gc.get_objects() if type(item) is DTensor]
        create(*arguments)

    patch.setattr(FsdpEngine, "__init__", checked)
    patch.setattr("steadytrain.diffusion.class_images.CLASS_IMAGE_STEPS", 2)


@pytest.mark.slow
def test_the_shards_that_made_the_class_images_are_freed_before_training(play, scenario, tmp_path):
    prior = {"with_prior_preservation": True, "class_prompt": "a thing", "num_class_images": 1}
    prior |= {"class_data_dir": tmp_path / "class", "max_train_steps": 1, "eval_steps": None}

    outcomes = play(prior=scenario("sd3", "prior", FSDP, demand_that_the_painter_is_gone, **prior))

    assert_success(outcomes)
    assert outcomes["prior"][1].count("FSDP2 has sharded") == 2
