"""The table in docs/check.md is what `steadytrain check` finds in diffusers' scripts."""

import re

import pytest
from packaging.version import Version

from tests.support.flow_models import flux_pipeline
from tests.support.training import ROOT, as_flags

ROWS = re.findall(r"^\| `(\S+\.py)` \| (?:`(.+?)` )?\| (.+) \|$", (ROOT / "docs/check.md").read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def bases(models, release, tmp_path_factory):
    if Version(release) < Version("0.40"):
        pytest.skip("the table is about later scripts")
    flux_pipeline().save_pretrained(flux := tmp_path_factory.mktemp("flux"))
    return {"sdxl": models["sdxl"], "sd3": models["sd3"], "flux": flux, "": models["lora"]}


@pytest.mark.parametrize(("script", "own_flags", "findings"), ROWS, ids=[" ".join(row[:2]) for row in ROWS])
def test_a_row(check, device, examples, bases, pictures, bare_pictures, tmp_path, script, own_flags, findings):
    base = next(folder for ending, folder in bases.items() if script.endswith(f"{ending}.py"))
    settings = {"pretrained_model_name_or_path": base, "output_dir": tmp_path / "out", "seed": 1}
    settings |= {"resolution": 16, "train_batch_size": 1, "max_train_steps": 100}
    if script.startswith("dreambooth"):
        settings |= {"instance_data_dir": bare_pictures, "instance_prompt": "sks"}
    else:
        settings |= {"train_data_dir": pictures}

    report = check(examples / script, *as_flags(settings), *own_flags.split(), mixed_precision="fp16", steps=6)

    assert (report.error, report.steps) == (None, 6)
    assert {finding.kind for finding in report.findings} == set(re.findall(r"`(\w+)`", findings))
    assert not (tmp_path / "out").exists()
