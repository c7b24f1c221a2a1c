"""The optimizer and scheduler sections of a DeepSpeed config become options."""

import json

import pytest

from steadytrain.core.engine.deepspeed_sections import take_deepspeed_sections
from steadytrain.core.errors import InputError
from steadytrain.core.options.shared import RunOptions
from tests.support.processes import deepspeed
from tests.support.training import assert_alike, metrics


def sections(optimizer="AdamW", scheduler="WarmupDecayLR", adam=None, schedule=None):
    """As in accelerate's templates."""
    adam = {"lr": "auto", "weight_decay": "auto", "torch_adam": True, "adam_w_mode": True} | (adam or {})
    open_ones = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
    return {
        "optimizer": {"type": optimizer, "params": adam},
        "scheduler": {"type": scheduler, "params": open_ones | (schedule or {})},
    }


def test_auto_is_left_to_the_flags_and_numbers_win(capsys):
    assert take_deepspeed_sections(sections(adam={"betas": "auto"}), RunOptions()) == {"lr_scheduler": "linear"}

    config = sections("Adam", "WarmupLR", {"lr": 0.5, "betas": [0.8, 0.9]}, {"warmup_num_steps": 3})
    assert take_deepspeed_sections(config, RunOptions()) == {
        "learning_rate": 0.5,
        "adam_beta1": 0.8,
        "adam_beta2": 0.9,
        "lr_scheduler": "constant_with_warmup",
        "lr_warmup_steps": 3,
    }
    assert config == {}
    assert "lr of 0.5 overrides --learning_rate" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": "Lamb"}, "Only AdamW"),
        ({"scheduler": "OneCycle"}, "remove the section and set --lr_scheduler"),
        ({"adam": {"adam_w_mode": False}}, "adam_w_mode = False"),
        ({"adam": {"lr": -1}}, "lr must be at least 0"),
        ({"adam": {"eps": "small"}}, "eps must be a number"),
        ({"schedule": {"warmup_type": "log"}}, "Set it to 'linear'"),
        ({"schedule": {"total_num_steps": 7}}, "Set it to 'auto'"),
    ],
)
def test_what_cannot_be_followed_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        take_deepspeed_sections(sections(**changes), RunOptions())


@pytest.mark.parametrize("has_sections", [True, False])
def test_a_warm_up_is_called_idle_only_if_it_is(monkeypatch, capsys, has_sections):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")

    take_deepspeed_sections(sections() if has_sections else {}, RunOptions(lr_warmup_steps=7))

    assert capsys.readouterr().out.count("--lr_warmup_steps has no effect") == (not has_sections)


@pytest.mark.slow
def test_a_template_trains_as_the_flags_would(start, flags, train, tmp_path):
    config = sections(adam={"eps": 1e-5}) | {"gradient_accumulation_steps": 1, "gradient_clipping": "auto"}
    config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": "auto", "overlap_comm": True}
    config |= {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    run = {"max_train_steps": 4, "lr_warmup_steps": 1, "adam_weight_decay": 0.5}

    start("lora", flags(**run), environment=deepspeed(deepspeed_config_file=tmp_path / "ds.json")).succeed()

    alone = train(name="alone", lr_scheduler="linear", adam_epsilon=1e-5, **run)
    assert_alike(tmp_path / "out", alone)
    assert metrics(tmp_path / "out", "lr") == metrics(alone, "lr")
