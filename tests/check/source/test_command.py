import argparse
import json
import os
from pathlib import Path

import pytest

from steadytrain.check.arguments import add_arguments
from tests.check.source.conftest import CLIPPING, HALF, HOOKS, PRUNING, RESUME, TRAINER, edited, fixed
from tests.support.training import run_command

NOTED = edited("trained = filter", '_ = "größer"; trained = filter', "# Make room.", "# Räumen.\f")
FORMS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "latin-1": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def command(monkeypatch, tmp_path, capfdbinary):
    """Return the exit code, stdout and stderr."""

    def run(line):
        add_arguments(parser := argparse.ArgumentParser())
        with pytest.raises(SystemExit) as ending:  # noqa: PT012
            options = parser.parse_args(line.split())
            options.run(options)
        return ending.value.code, *(text.decode("latin-1") for text in capfdbinary.readouterr())

    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(TRAINER)
    return run


def test_reading_reports_suspicions_and_changes_nothing(command):
    code, out, _ = command("--source . --json report.json")

    findings = json.loads(Path("report.json").read_text())["findings"]
    assert [item["kind"] for item in findings] == [HALF, HOOKS, RESUME, CLIPPING, PRUNING]
    assert [item["kind"] for item in findings if not item["fixable"]] == [RESUME]
    assert all(TRAINER.splitlines()[item["line"] - 1].strip() == item["code"] for item in findings)
    assert code == 1
    assert "suspicions from reading" in out
    assert Path("train.py").read_text() == TRAINER


@pytest.mark.parametrize("form", FORMS)
def test_the_fix_keeps_the_form_of_the_file_and_is_what_the_patch_makes(command, form):
    old, new = FORMS[form](NOTED), FORMS[form](fixed(NOTED))
    for name in ("train.py", "patched.py"):
        Path(name).write_bytes(old)
    Path("train.py").chmod(0o750)

    code, patch, _ = command("--diff patched.py")
    assert (code, Path("patched.py").read_bytes()) == (1, old)
    Path("fix.patch").write_bytes(patch.encode("latin-1"))
    run_command(["git", "apply", "fix.patch"], cwd=Path.cwd())
    command("--source train.py --fix")

    assert Path("train.py").read_bytes() == Path("patched.py").read_bytes() == new != old
    assert Path("train.py").stat().st_mode & 0o777 == 0o750
    assert command("--source train.py --fix --diff")[:2] == (0, "")


def test_the_fix_exits_with_0_only_when_nothing_is_left(command):
    assert command("--fix train.py")[0] == 1
    Path("train.py").write_text(edited("step // len(loader)", "0"))
    assert command("--fix train.py")[0] == 0


def test_a_failed_write_leaves_the_file_whole(command, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    code, out, err = command("--fix train.py")

    assert (code, {path.name: path.read_text() for path in Path().iterdir()}) == (1, {"train.py": TRAINER})
    assert "No space left" in err
    assert "Fixed" not in out


def test_a_folder_is_mended_without_its_environments_and_links(command):
    for name in ("project/env/pyvenv.cfg", "project/env/train.py", "project/.git/train.py", "project/a/train.py"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(TRAINER)
    Path("project/old.py").write_text("print 'backward'")
    Path("project/link.py").symlink_to("../train.py")

    _, _, err = command("--fix project")
    assert [str(path) for path in Path().rglob("train.py") if path.read_text() != TRAINER] == ["project/a/train.py"]
    assert "project/old.py was left alone" in err

    command("--fix project/link.py")
    assert Path("project/link.py").is_symlink()
    assert Path("train.py").read_text() == fixed(TRAINER)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "name a script"),
        ("--fix", "name the files"),
        ("--fix train.py --steps 3", "no flags of the script"),
        ("--steps 3 --source train.py", "for a run"),
        ("--source absent.py", "There is no absent.py"),
        ("--source empty", "holds none"),
        ("--source notes.ipynb", "no Python file"),
        ("--source broken.py", "line 1"),
        ("--json train.py --source .", "not a script"),
    ],
)
def test_what_cannot_be_read_is_no_pass(command, line, cause):
    Path("empty").mkdir()
    Path("notes.ipynb").write_text("{}")
    Path("broken.py").write_text("def (")

    code, _, err = command(line)

    assert code == 2
    assert cause in err
