"""`steadytrain copy` writes a script beside the modules that it needs."""

import pytest

from steadytrain.__main__ import main as steadytrain_command
from tests.support.environments import Environment
from tests.support.training import assert_identical, script_path


def copy(script, folder):
    steadytrain_command(["copy", str(script), str(folder)])
    return {path.name for path in (folder / "steadytrain").iterdir()}


def required(folder):
    names = [line.partition(">")[0] for line in (folder / "steadytrain/requirements.txt").read_text().splitlines()]
    assert len(names) == len(set(names))
    return set(names)


@pytest.mark.slow
def test_a_copy_has_only_what_its_script_needs(tmp_path):
    images, speech = copy("train_controlnet", tmp_path / "a"), copy("run_parler_tts_training.py", tmp_path / "b")

    assert images ^ speech == {"diffusion", "isolation", "parler"}
    assert not images & {"commands", "check", "examples", "__pycache__"}
    assert (tmp_path / "a/train_controlnet.py").read_bytes() == script_path("controlnet").read_bytes()
    assert {"diffusers", "pillow", "tensorboard", "sentencepiece"} < required(tmp_path / "a")
    assert not required(tmp_path / "a") & {"jinja2", "jiwer", "matplotlib", "sentencex", "soundfile", "soxr"}
    assert "soundfile" in required(tmp_path / "b")


@pytest.mark.slow
def test_no_edit_is_ever_replaced(tmp_path, capsys):
    copy("train_controlnet", tmp_path)
    edited = [tmp_path / "train_controlnet.py", tmp_path / "steadytrain/core/errors.py"]
    for path in edited:
        path.write_text("mine")

    assert "parler" in copy("run_parler_tts_training", tmp_path)
    assert {"pillow", "soundfile"} < required(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        copy("train_controlnet", tmp_path)

    assert [path.read_text() for path in edited] == ["mine", "mine"]
    printed = capsys.readouterr()
    assert f"Kept your {edited[1]}" in printed.out
    assert "exists, and differs" in printed.err


def test_an_unknown_script_is_answered_with_the_known_ones(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        copy("train_lora", tmp_path)
    assert "train_text_to_image_lora" in capsys.readouterr().err


@pytest.mark.slow
def test_a_copy_from_an_installed_package_trains_without_it(wheel, flags, train, tmp_path):
    installed, bare, name = (
        Environment(tmp_path / "installed"),
        Environment(tmp_path / "bare"),
        script_path("lora").name,
    )
    installed.install(wheel)

    installed.run(installed.programs / "steadytrain", "copy", name, tmp_path / "copy")
    bare.run(bare.python, tmp_path / "copy" / name, *flags(cache_dir=tmp_path / "cache"))

    assert "Apache" in (tmp_path / "copy/steadytrain/LICENSE").read_text()
    assert_identical(tmp_path / "out", train(name="checkout"))
