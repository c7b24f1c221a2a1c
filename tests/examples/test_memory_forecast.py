"""The forecast of memory, on tiny models that have lost their weights."""

import re
import shutil

import pytest
import torch

from steadytrain.core.cli.parser import parse_options
from steadytrain.core.errors import InputError
from steadytrain.diffusion.forecast import report
from steadytrain.diffusion.forecast.process import rehearsals
from steadytrain.diffusion.forecast.report import with_memory_forecast
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline
from tests.support.training import SCRIPTS, script_module
from tests.support.watching import count_calls

pytestmark = pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="needs a newer torch")
OTHER_TRAINERS = [name for name in SCRIPTS if name not in ("parler", "flux")]


@pytest.fixture(scope="module", autouse=True)
def tracker_imported():
    """Once, rather than in each fork."""
    pytest.importorskip("torch.distributed._tools.mem_tracker")


@pytest.fixture
def options(flags, models, tmp_path):
    def parse(trainer="lora", weights=False, **changes):
        if not weights and not (bare := tmp_path / f"configs-{trainer}").exists():
            shutil.copytree(models[trainer], bare, ignore=shutil.ignore_patterns("*.safetensors"))
        model = {} if weights else {"pretrained_model_name_or_path": bare}
        return parse_options(script_module(trainer).Options, flags(trainer, **model | changes))

    return parse


@pytest.fixture
def forecast(options):
    def make(trainer="lora", **changes):
        with rehearsals(script_module(trainer).main, options(trainer, **changes)) as forecaster:
            return forecaster.given()

    return make


@pytest.fixture
def card(monkeypatch):
    """Give the check a card of this size, with nothing but tensors on it. The run itself stays on the CPU."""
    monkeypatch.setattr(report, "room_on", lambda size: size)
    return lambda size: monkeypatch.setattr(report, "gpu_memory", lambda _: size)


def test_a_dry_run_forecasts_without_weights_and_leaves_only_its_sheet(options, tmp_path, capsys):
    with_memory_forecast(script_module("flux").main)(options("flux", dry_run=True))

    printed = capsys.readouterr().out
    assert re.search(r"^Memory +[0-9.]+ MB forecast on a GPU.*frozen weights.*optimizer.*activations", printed, re.M)
    assert re.findall(r"^ +(\d+) GB +fits as it is$", printed, re.M) == ["8", "12", "16", "24", "48"]
    assert printed.count("Steps ") == 1
    assert [path.name for path in (tmp_path / "out").rglob("*.*") if path.name[0] != "."] == ["contact-sheet.png"]


@pytest.mark.parametrize("trainer", ["flux", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_TRAINERS)])
def test_each_trainer_is_rehearsed_from_its_encoders_to_its_samples(forecast, train, pairs, trainer, capsys):
    hint = {"validation_image": next(pairs.rglob("*.png"))} if trainer == "controlnet" else {}

    found = forecast(trainer, mixed_precision="fp16", validation_prompt="a thing", **hint)

    train(trainer, max_train_steps=1)
    count = int(re.search(r"Trainable +([0-9,]+)", capsys.readouterr().out)[1].replace(",", ""))
    assert found.step.trained == 4 * count
    assert 8 * count <= found.step.optimizer < 8.5 * count
    assert min(found.step) > 0
    assert all(found.peaks[stage] for stage in ("text encoding", "VAE encoding", "a step", "sample images"))


def test_a_run_that_cannot_fit_is_refused_before_it_loads_with_flags_that_do_fit(options, forecast, card, monkeypatch):
    large = {"resolution": 64, "train_batch_size": 4}
    card(size := forecast(**large).unavoidable // 3)
    loads = count_calls(monkeypatch, PretrainedPipeline, "weight_files")

    with pytest.raises(InputError, match=r"needs about .* With --mixed_precision bf16 --train_b.*no_memory") as refusal:
        with_memory_forecast(script_module("lora").main)(options(weights=True, **large))

    assert loads == []
    advised = {name: value or True for name, value in re.findall(r"--(\w+) ?(bf16|\d*)", str(refusal.value))[:-1]}
    assert int(advised["train_batch_size"]) * int(advised["gradient_accumulation_steps"]) == 4
    assert forecast(**large | advised).peak <= size
