"""Checkpoints that lost text encoders are recognised, and continue from all that survives."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from steadytrain.core.errors import InputError
from steadytrain.core.lora.format import read_adapter
from steadytrain.diffusion.families.sd3 import SD3
from steadytrain.diffusion.kohya.export import export_adapter
from tests.support.training import ADAPTER, ROOT, assert_identical, metrics, trained_weights

RESUME = {"train_batch_size": 1, "train_text_encoder": True, "resume_from_checkpoint": "latest", "max_train_steps": 3}
STAND_STILL = {"learning_rate": 0, "text_encoder_lr": 0, "max_grad_norm": 1e-30, "checkpointing_steps": 1}


@pytest.fixture
def damaged(tmp_path):
    return (
        shutil.copytree(ROOT / "tests/data/upstream-checkpoints/sd3-v0.30-text-encoder", tmp_path / "out")
        / "checkpoint-2"
    )


def test_the_damaged_checkpoint_is_refused_with_an_account(train, damaged):
    for change in ({}, {"train_text_encoder": None}):
        with pytest.raises(InputError) as refusal:
            train("sd3", **RESUME | change)

        for fact in ("transformer's adapter (8 layers)", "encoder 2's adapter", "encoder 1's adapter was overwritten"):
            assert fact in str(refusal.value)
        assert "--recover_checkpoint" in str(refusal.value)


def test_recovery_restores_the_true_weights_and_their_moments(train, damaged):
    before = {path.name: path.read_bytes() for path in damaged.iterdir()}

    output = train("sd3", recover_checkpoint=True, checkpoints_total_limit=1, **RESUME, **STAND_STILL)

    truth, recovered = load_file(output / "true_weights_at_step_2.safetensors"), trained_weights(output)
    assert recovered.keys() == truth.keys()
    for key, tensor in recovered.items():
        if not key.startswith("text_encoder."):
            assert torch.equal(tensor, truth[key])
        elif "lora_B" in key:
            assert not tensor.any()

    old, new = (torch.load(folder / "optimizer.bin")["state"] for folder in (damaged, output / "checkpoint-3"))
    names = json.loads((output / "checkpoint-3" / "steadytrain.json").read_text())["parameters"]
    for place, name in enumerate(names):
        if name.startswith("text_encoder."):
            assert new[place]["step"] == 1
        else:
            assert new[place]["step"] == 3
            torch.testing.assert_close(new[place]["exp_avg"], 0.9 * old[place]["exp_avg"], rtol=1e-5, atol=1e-20)
            if "lora_B" in name:  # Adam moved it against its gradient, which shows that the moments are its own
                assert (truth[name].sign() == -new[place]["exp_avg"].sign()).float().mean() > 0.65
    assert {path.name: path.read_bytes() for path in damaged.iterdir()} == before


def test_a_recovered_run_resumes_like_any_other_and_never_prunes_its_origin(train, damaged):
    unbroken = train(
        "sd3", "unbroken", recover_checkpoint=True, **RESUME | {"resume_from_checkpoint": damaged, "max_train_steps": 5}
    )
    limited = {"checkpointing_steps": 1, "checkpoints_total_limit": 1}

    train("sd3", recover_checkpoint=True, **RESUME, **limited)
    output = train("sd3", **RESUME | {"max_train_steps": 5}, **limited)

    assert_identical(unbroken, output)
    assert damaged.exists()


def test_a_checkpoint_without_any_encoder_is_recognised_too(train, damaged):
    tensors = {key: tensor.clone() for key, tensor in load_file(damaged / ADAPTER).items() if "transformer" in key}
    save_file(tensors, damaged / ADAPTER)

    with pytest.raises(InputError, match=r"(?s)none for the text encoders.*--recover_checkpoint"):
        train("sd3", **RESUME)
    recovered = trained_weights(train("sd3", recover_checkpoint=True, **RESUME, **STAND_STILL))

    assert all(torch.equal(recovered[key], tensor) for key, tensor in tensors.items())
    assert not any(tensor.any() for key, tensor in recovered.items() if "text_encoder" in key and "lora_B" in key)


def test_encoders_can_join_a_run_that_began_without_them(train):
    train("sd3", train_batch_size=1, checkpointing_steps=2)

    with pytest.raises(InputError, match="--recover_checkpoint"):
        train("sd3", **RESUME)
    assert list(metrics(train("sd3", recover_checkpoint=True, **RESUME))) == [1, 2, 3]


def test_neither_init_lora_nor_the_export_takes_encoder_2_for_encoder_1(train, damaged, tmp_path):
    start = {"name": "new", "init_lora": damaged, "train_text_encoder": True}
    with pytest.raises(InputError, match="--recover_checkpoint"):
        export_adapter(read_adapter(damaged), tmp_path / "exported.safetensors", [SD3], "sd3")
    with pytest.raises(InputError, match="--recover_checkpoint"):
        train("sd3", **start)

    recovered = trained_weights(train("sd3", recover_checkpoint=True, **start, **STAND_STILL))

    truth = load_file(damaged.parent / "true_weights_at_step_2.safetensors")
    assert all(torch.equal(recovered[key], truth[key]) for key in truth if not key.startswith("text_encoder."))
