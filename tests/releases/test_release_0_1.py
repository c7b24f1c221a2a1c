"""Programs written against release 0.1 keep working, and keep giving the same results."""

import importlib
import json
import re
import runpy
import shutil

import pytest
import soundfile
import torch
from safetensors.torch import load_file

from scripts import standalone
from steadytrain.compat.options import LATER_FIELDS
from steadytrain.core.cli.options import option_types
from tests.releases.runs import RELEASE, RUNS, arguments, run_file, write_inputs
from tests.releases.signatures import require_compatible
from tests.support.speech import edit_json, tiny_parler
from tests.support.training import ROOT, metrics

LOSSES = json.loads((RELEASE / "losses.json").read_text())
NAMES = json.loads((RELEASE / "names.json").read_text())
TODAYS = {path.stem: path for path in (ROOT / "examples").glob("*/*.py") if path.stem in RUNS}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("release-inputs"))


@pytest.fixture(autouse=True)
def beside_the_scripts(monkeypatch):
    monkeypatch.syspath_prepend(RELEASE)


def assert_the_recorded_losses(script, output):
    for column, recorded in LOSSES[script].items():
        assert list(metrics(output, column).values()) == pytest.approx(recorded, rel=2e-4)


def results(output):
    files = [*output.glob("*.safetensors"), *output.glob("unet/*.safetensors")]
    assert files
    return {path.name: load_file(path) for path in files}


@pytest.mark.parametrize("script", RUNS)
def test_a_released_script_trains_and_resumes(script, inputs, tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    run_file(RELEASE / f"{script}.py", arguments(script, inputs, whole))
    assert_the_recorded_losses(script, whole)

    # Today's script continues what the released one began.
    path = TODAYS.get(script, RELEASE / f"{script}.py")
    for name, continuing in ((resumed, RELEASE / f"{script}.py"), (tmp_path / "today", path)):
        shutil.copytree(whole / "checkpoint-2", name / "checkpoint-2")
        run_file(continuing, arguments(script, inputs, name, resume_from_checkpoint="latest"))
        assert list(metrics(name)) == [3, 4]
        torch.testing.assert_close(results(name), results(whole), rtol=0, atol=0)


OWN_FLAGS = """
    clip_skip: int = 0
    optimizer: str = "lion"
    max_timestep: int = 10
    caption_prefix: str = "sks"
    keep_best: int = 3
"""


def test_a_scripts_own_flags_stay_its_own_where_the_library_now_has_them(inputs, tmp_path, monkeypatch, capfd):
    script = "train_text_to_image_lora"
    text = (RELEASE / f"{script}.py").read_text()
    text = text.replace("\n    output_dir: str", OWN_FLAGS + "    output_dir: str")
    text = text.replace("    with Run(", "    print('own', options.clip_skip, options.optimizer)\n    with Run(")
    (edited := tmp_path / "edited.py").write_text(text)
    monkeypatch.setattr("sys.argv", [str(edited), *arguments(script, inputs, tmp_path, optimizer="sgd")])

    runpy.run_path(str(edited), run_name="__main__")

    assert "own 0 sgd" in capfd.readouterr().out
    assert_the_recorded_losses(script, tmp_path)
    assert json.loads((tmp_path / "options.json").read_text())["max_timestep"] == 10
    assert not (tmp_path / "best").exists()


def test_every_field_that_a_released_class_has_gained_is_listed():
    homes = {name: module for module in NAMES if module.endswith("options") for name in NAMES[module]}
    for name in LATER_FIELDS:
        released = getattr(importlib.import_module(homes[name]), name)
        listed = {field for base in released.__mro__ for field in LATER_FIELDS.get(base.__name__, "").split()}
        recorded = json.dumps(NAMES[homes[name]][name])
        assert listed == {field for field in option_types(released) if not re.search(rf"\b{field}\b", recorded)}


@pytest.mark.parametrize("script", TODAYS)
def test_todays_script_gives_the_released_losses(script, inputs, tmp_path):
    run_file(TODAYS[script], arguments(script, inputs, tmp_path))
    assert_the_recorded_losses(script, tmp_path)


@pytest.mark.parametrize("script", TODAYS)
def test_a_released_script_trains_as_one_file(script, inputs, tmp_path):
    standalone.main([str(RELEASE / f"{script}.py"), str(tmp_path / "flat.py")])
    run_file(tmp_path / "flat.py", arguments(script, inputs, tmp_path))
    assert_the_recorded_losses(script, tmp_path)


@pytest.mark.parametrize("program", ["train_controlnet_restore", "research_extras", "page_parler", "page_own_trainer"])
def test_other_released_programs_flatten(program, tmp_path):
    standalone.main([str(RELEASE / f"{program}.py"), str(tmp_path / "flat.py")])
    assert "from steadytrain" not in (tmp_path / "flat.py").read_text(encoding="utf-8").replace("\\\nfrom", "")


def test_the_page_with_a_loop_of_ones_own_trains_and_resumes(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"model": inputs / "sd", "pixels": torch.rand(2, 3, 16, 16), "text": torch.randn(2, 77, 32)}
    page = runpy.run_path(str(RELEASE / "page_own_trainer.py"), given)

    trained = [parameter for parameter in page["unet"].parameters() if parameter.requires_grad]
    saved = [parameter.clone() for parameter in trained]
    assert all(parameter.any() for parameter in saved)
    torch.nn.init.zeros_(trained[0])
    page["accelerator"].load_state("checkpoint-1")
    torch.testing.assert_close(trained, saved, rtol=0, atol=0)


def test_the_speech_page_speaks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    edit_json(tiny_parler(tmp_path / "my-voice") / "generation_config.json", lambda file: file.update(max_length=24))
    page = runpy.run_path(str(RELEASE / "page_parler.py"))
    assert soundfile.info("hello.wav").frames == len(page["audio"]) > 0


@pytest.mark.parametrize("module", NAMES)
def test_every_released_name_takes_its_arguments(module):
    require_compatible(importlib.import_module(module), NAMES[module])
