"""The GPU report, by its path for a CPU."""

import argparse
import importlib
import re
import sys

import pytest
from _pytest.mark.expression import Expression

from tests.support.environments import Environment
from tests.support.training import ROOT, run_command

ON_A_CPU = ["--device=cpu", "--size=toy"]
SUITE = """
import os, signal, time
import pytest

pytestmark = pytest.mark.cuda

def test_crashes(): os.kill(os.getpid(), signal.SIGKILL)
def test_passes(): open("passes", "a").write("x")
def test_fails(): assert os.path.exists("mended"), "the reason"
def test_skips(): pytest.importorskip("an_absent_library")
def test_hangs(): os.path.exists("mended") or time.sleep(600)
def test_comes_late(): assert os.path.exists("mended")
"""


@pytest.mark.slow
def test_it_runs_from_a_checkout_that_is_not_installed(repository, tmp_path):
    bare = Environment(tmp_path / "environment")
    chosen = "cannot_be_unscaled or 32_bit or (logits_and_losses and rope)"
    parts = ["--parts", "sd3-plain", "tests", "failures"]

    printed = bare.run(bare.python, repository / "scripts" / "gpu_report.py", *ON_A_CPU, *parts, "-k", chosen)

    report = (bare.folder / "gpu-report" / "report.md").read_text()
    assert printed.startswith("failures: ")
    for fact in (
        "| Device | the CPU",
        "| failures | 1 measured, 2 skipped, 1 passed |",
        "| tests | 1 passed |",
        "| sd3-plain | 2 measured |",
        "| sd3-nf4 | not run |",
        "That did not crash.",
        "test_our_encoding_stays_within_32_bit_indices[reported batch-cuda]` (needs a GPU)",
        "### sd3-plain in bf16, batch 4: measured",
    ):
        assert fact in report


@pytest.mark.slow
def test_a_part_outlives_crashes_keeps_its_time_and_takes_up_what_is_left(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    script = importlib.import_module("gpu_report")
    monkeypatch.setattr(script, "ROOT", tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "test_it.py").write_text(SUITE)
    results = script.Results(tmp_path / "results.jsonl")
    options = argparse.Namespace(minutes=0.3, device="cuda", keywords="", output_dir=tmp_path)

    def run():
        script.Part("tests", options, results, tmp_path).run()
        return list(results.outcomes("tests").values())

    assert run() == ["crashed", "passed", "failed", "skipped", "timed out", "not run"]
    report = script.markdown_report({}, results, ["tests"])
    assert all(fact in report for fact in ("died of SIGKILL", "the reason", "an_absent_library", "test_comes_late"))
    (tmp_path / "mended").touch()
    assert run() == ["crashed", "passed", "passed", "skipped", "passed", "passed"]
    assert (tmp_path / "passes").read_text() == "x"


def test_the_first_part_tries_each_failure_and_times_three_models_beside_their_peers(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    script, commands = importlib.import_module("gpu_report"), []
    monkeypatch.setattr(sys, "argv", ["gpu_report.py", *ON_A_CPU, f"--diffusers={ROOT}", f"--parler_tts={ROOT}"])
    monkeypatch.setattr(script.Part, "child", lambda _, command: commands.append(command) or (0, "a table", ""))
    results = script.Results(tmp_path / "results.jsonl")

    part = script.Part("first", script.parse_arguments(), results, tmp_path)
    part.run()

    assert part.seconds == 300
    assert results.outcomes("first") == {f"{name} in bf16": "measured" for name in ("sd", "flux", "parler")}
    assert all({f"--diffusers={ROOT}", f"--parler_tts={ROOT}"} < set(command) for command in commands[-3:])
    chosen = Expression.compile(next(command[command.index("-k") + 1] for command in commands if "-k" in command))
    for path in (ROOT / "tests" / "regressions").glob("test_*.py"):
        assert [command for command in commands if f"tests/regressions/{path.name}" in command]
        names = re.findall(r"def (test_\w+)", path.read_text(encoding="utf-8"))
        assert any(chosen.evaluate(f"{name}[cuda-aot_eager]".__contains__) for name in names), path.name


@pytest.mark.parametrize(
    ("flags", "message"), [(["--device=cpu"], "needs --size toy"), (["--diffusers=."], "holds no examples")]
)
def test_wrong_flags_are_refused(tmp_path, flags, message):
    command = [sys.executable, ROOT / "scripts" / "gpu_report.py", *flags]

    assert message in run_command(command, expect=2, cwd=tmp_path).stdout
    assert not list(tmp_path.iterdir())
