"""The scripts keep giving the losses that were recorded for them."""

import json
from pathlib import Path

import pytest

from tests.stored.runs import RUNS, arguments, write_inputs
from tests.support.training import ROOT, metrics, run_file

LOSSES = json.loads(Path(__file__).with_name("losses.json").read_text())


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("recorded-inputs"))


@pytest.mark.slow_except("train_text_to_image_lora", "run_parler_tts_training")
@pytest.mark.parametrize("script", RUNS)
def test_a_script_gives_the_recorded_losses(script, inputs, tmp_path):
    (path,) = ROOT.glob(f"examples/*/{script}.py")
    run_file(path, arguments(script, inputs, tmp_path))
    for column, recorded in LOSSES[script].items():
        assert list(metrics(tmp_path, column).values()) == pytest.approx(recorded, rel=2e-4)
