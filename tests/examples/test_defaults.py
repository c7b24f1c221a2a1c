"""The defaults give a model that works, and a flag restores each of diffusers'."""

import json
import math
from types import SimpleNamespace

import pytest

from steadytrain.api import Run, parse_options
from steadytrain.api.images import Flux2Klein
from tests.support.training import DREAMBOOTH_TRAINERS, as_flags, script_module


@pytest.fixture
def planned(tmp_path):
    """Lay out a run over so many samples, without a model."""

    def plan(trainer, count=5, **flags):
        required = {"pretrained_model_name_or_path": "m", "dataset_name": "d", "output_dir": tmp_path}
        required |= {"instance_prompt": "p"} if trainer in DREAMBOOTH_TRAINERS else {}
        words = as_flags(required | {"report_to": "none"} | flags)
        with Run(parse_options(script_module(trainer).Options, words)) as run:
            run.plan(list(range(count)))
        return run

    return plan


@pytest.mark.parametrize("trainer", DREAMBOOTH_TRAINERS)
def test_dreambooth_takes_an_epoch_or_500_steps_whichever_is_more(planned, trainer):
    assert planned(trainer).progress.total_steps == 500
    assert planned(trainer, 2004).progress.total_steps == 501
    assert planned(trainer, num_train_epochs=1).progress.total_steps == 2
    assert planned(trainer, max_train_steps=7).progress.total_steps == 7


def test_epochs_on_the_command_line_win_over_a_stored_step_count(planned, tmp_path):
    (tmp_path / "stored.json").write_text(json.dumps(planned("sd3").options.public_values()))

    assert planned("sd3", config=tmp_path / "stored.json").progress.total_steps == 500
    assert planned("sd3", config=tmp_path / "stored.json", num_train_epochs=3).progress.total_steps == 6


@pytest.mark.parametrize(
    ("flags", "warmup"),
    [({"max_train_steps": 305}, 30), ({"max_train_steps": 9000}, 500), ({"lr_warmup_steps": 500}, 500), ({}, 10)],
)
def test_the_warm_up_takes_at_most_a_tenth_unless_it_is_given(planned, tmp_path, flags, warmup):
    options = planned("lora", lr_scheduler="cosine", **flags).options
    (tmp_path / "stored.json").write_text(json.dumps(options.public_values()))

    assert options.lr_warmup_steps == warmup
    assert planned("lora", config=tmp_path / "stored.json").options.lr_warmup_steps == warmup


@pytest.mark.parametrize("trainer", ["lora", "controlnet", "flux"])
def test_prodigys_learning_rate_is_1_unless_it_is_given(planned, trainer):
    pytest.importorskip("prodigyopt")
    assert planned(trainer, optimizer="prodigy").options.learning_rate == 1
    assert planned(trainer, optimizer="prodigy", learning_rate=1e-4).options.learning_rate == 1e-4


def test_kleins_automatic_shift_is_the_one_that_it_was_trained_with(models):
    def shift(**flags):
        model = Flux2Klein.from_pretrained(models["flux2_klein"], timestep_shift="auto", **flags)
        side = 64 * 2 * model.space.downscale  # 4,096 tokens, as at 1024 px
        return model.timestep_shift(SimpleNamespace(views=[SimpleNamespace(target=(side, side))]))

    assert shift() == pytest.approx(math.exp(1.15))
    assert shift(auto_shift="sampling") == pytest.approx(7.6, abs=0.05)
