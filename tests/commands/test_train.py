"""`steadytrain train`, which must do just what the script itself does."""

import sys

import pytest

from steadytrain import __version__
from steadytrain.__main__ import main
from tests.support.training import ROOT, accelerate_launch, assert_identical, run_command, script_path


@pytest.fixture
def ending(capsys, monkeypatch):
    """Run the command until it exits, and give the exit code and all that it printed."""
    for name in ("argv", "orig_argv"):
        monkeypatch.setattr(sys, name, [])
    monkeypatch.setattr("faulthandler.enable", lambda: None)  # it needs a real stderr

    def run(*words):
        with pytest.raises(SystemExit) as stop:
            main(words)
        return stop.value.code, "".join(capsys.readouterr())

    return run


def test_the_version(ending):
    assert ending("--version") == (0, f"steadytrain {__version__}\n")


def test_without_a_name_every_script_is_listed(capsys):
    main(["train"])
    lines = capsys.readouterr().out.splitlines()
    assert {path.stem for path in ROOT.glob("examples/*/[!_]*.py")} <= set(lines)
    assert "ControlNet" in lines[lines.index("train_controlnet") + 1]


@pytest.mark.parametrize("name", ["train_controlnet", "controlnet", "train_controlnet.py"])
def test_the_flags_go_to_the_script(ending, name):
    code, printed = ending("train", name, "--help")
    assert (code, "--conditioning_image_column" in printed) == (0, True)


def test_an_unknown_name_and_a_file_of_ones_own_are_refused(ending, tmp_path, monkeypatch):
    code, printed = ending("train", "controlnte")
    assert (code, "Did you mean controlnet?" in printed) == (2, True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train_controlnet.py").write_text("print('edited')")
    code, printed = ending("train", "train_controlnet.py")
    assert (code, "`python train_controlnet.py`" in printed) == (2, True)


@pytest.mark.slow
def test_under_the_launcher_it_has_the_scripts_cache_and_result(flags, tmp_path):
    cache = tmp_path / "cache"
    run_command([sys.executable, script_path("lora"), *flags(name="script", center_crop=True, cache_dir=cache)])
    entries = set(cache.rglob("*"))

    command = [*accelerate_launch(), "-m", "steadytrain", "train", "text_to_image_lora"]
    run_command([*command, *flags(center_crop=True, cache_dir=cache)])

    assert set(cache.rglob("*")) == entries != set()
    assert_identical(tmp_path / "out", tmp_path / "script")


@pytest.mark.slow
def test_a_spawned_forecast_finds_the_script(flags):
    """A fork would not need to, but beside a GPU there is none."""
    program = "import steadytrain.__main__ as m, torch; torch.accelerator.is_available = lambda: True; m.main()"
    printed = run_command([sys.executable, "-c", program, "train", "text_to_image_lora", *flags(dry_run=True)]).stdout
    assert "48 GB" in printed
