"""scripts/check.py on Python 3.8 and torch 2.0, with no steadytrain installed. `make test-old-check` runs this."""

import json
import os

import pytest

from steadytrain.check.report import KINDS
from tests.check.source.conftest import TRAINER, fixed
from tests.check.test_faults import AT_FAULT, SCRIPTS
from tests.support.files import snapshot
from tests.support.training import ROOT, run_command

pytestmark = [pytest.mark.slow, pytest.mark.skipif("OLD_PYTHON" not in os.environ, reason="make test-old-check")]


@pytest.fixture
def check(tmp_path):
    def run(*words, expect):
        command = [os.environ["OLD_PYTHON"], ROOT / "scripts/check.py", "--json=report.json", *words]
        run_command(command, expect, cwd=tmp_path, env={"PATH": os.environ["PATH"], "HOME": str(tmp_path)})
        return json.loads((tmp_path / "report.json").read_text())

    return run


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("nonfinite", "graph_break")])
def test_a_faulty_script_gets_its_finding(check, kind):
    (finding,) = check("--mixed_precision=bf16", SCRIPTS / f"{kind}.py", expect=1)["findings"]
    assert (finding["kind"], finding["tensors"]) == (kind, AT_FAULT[kind])
    assert finding["code"].endswith("# at fault")


def test_the_first_module_with_a_bad_value_is_named(check, write_script):
    script = write_script("model = two_layers(); model[2].bias.data += torch.inf; loss_of(model).backward()")
    assert check(script, expect=1)["findings"][0]["module"] == "model.2"


def test_a_script_is_read_and_mended_and_then_runs_clean(check, tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    assert len(check("--fix", "train.py", expect=1)["fixed"]) == 4
    assert (tmp_path / "train.py").read_text() == fixed(TRAINER)

    report = check("--mixed_precision=bf16", "--steps=1", "train.py", expect=0)
    assert {"clipping_misses_weights", "checkpoint_loses_weights"} <= set(report["passed"])


def test_fp16_on_a_cpu_is_refused(check):
    assert "bf16" in check("--mixed_precision=fp16", SCRIPTS / "nonfinite.py", expect=2)["error"]


def test_a_sound_script_passes_and_changes_no_file(check, write_script, tmp_path):
    script = write_script("""
        import shutil
        from pathlib import Path
        def collate(batch):
            Path("out/log.txt").write_text("from a worker")
            return torch.randn(8, 4)
        if __name__ == "__main__":
            model = torch.compile(two_layers())
            optimizer = torch.optim.AdamW(model.parameters())
            settings = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": collate}
            for batch in torch.utils.data.DataLoader(range(3), **settings):
                model(batch).square().mean().backward(); clip_grad_norm_(model.parameters(), 1); update(optimizer)
            Path("out/log.txt").rename("out/moved.txt")
            assert [path.read_text() for path in Path("out").glob("*")] == ["from a worker"]
            shutil.rmtree("out"); Path("out").mkdir(); torch.save(model.state_dict(), "out/log.txt")
    """)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/log.txt").write_text("kept")
    before = snapshot(tmp_path / "out")
    assert {"clipping_misses_weights", "nonfinite"} <= set(check(script, expect=0)["passed"])
    assert snapshot(tmp_path / "out") == before
