"""The tables in docs/fix.md: what reading finds in diffusers' scripts is so in a run, and `--fix` cures it."""

import collections
import re
import sys

import pytest
from packaging.version import Version

from steadytrain.check.source.command import patch
from steadytrain.check.source.rules import mended, suspicions
from steadytrain.check.source.script import Script
from tests.check.source.conftest import CLIPPING, HALF, HOOKS, RESUME
from tests.support.flow_models import flux_pipeline
from tests.support.training import ROOT, as_flags, run_command

PAGE = (ROOT / "docs/fix.md").read_text()
ROWS = re.findall(r"^\| `(\S+\.py)` \| (?:`(.+?)` )?\| (.+) \|$", PAGE, re.MULTILINE)
KINDS = {"precision": HALF, "clipping": CLIPPING, "hooks": HOOKS}


@pytest.fixture(autouse=True)
def later_scripts(release):
    if Version(release) < Version("0.40"):
        pytest.skip("the tables are about later scripts")


@pytest.fixture
def trainer(examples, models, pictures, bare_pictures, tmp_path):
    """Return a script, its mended copy, and the flags of a short run."""

    def prepare(name):
        script, base = examples / name, models[next((end for end in ("sdxl", "sd3") if end in name), "lora")]
        if "flux" in name:
            flux_pipeline().save_pretrained(base := tmp_path / "flux")
        (copy := tmp_path / "mended.py").write_bytes(mended(Script(script.read_bytes())).data)
        settings = {"pretrained_model_name_or_path": base, "output_dir": tmp_path / "out", "seed": 1}
        settings |= {"resolution": 16, "train_batch_size": 1, "max_train_steps": 100}
        if "train_dreambooth" in name:
            settings |= {"instance_data_dir": bare_pictures, "instance_prompt": "sks"}
        else:
            settings |= {"train_data_dir": pictures}
        return script, copy, as_flags(settings)

    return prepare


def test_the_counts_and_the_size_of_each_patch(examples):
    counts = collections.Counter()
    for path in examples.rglob("*.py"):
        if b"backward" in (data := path.read_bytes()) and (found := suspicions(script := Script(data))):
            result = mended(script)
            left = {item.kind for item in suspicions(result)}
            counts.update((kind, "flagged") for kind in {item.kind for item in found})
            counts.update((kind, "mended") for kind in {item.kind for item in found} - left)
            assert patch(path, data, result.data).count(b"\n") < 80, path
            assert mended(result).data == result.data

    rows = re.findall(r"^\| `(\w+)` \| (\d+) \| \d+ \| (\d+) \|", PAGE, re.MULTILINE)
    assert rows == [(kind, str(counts[kind, "flagged"]), str(counts[kind, "mended"])) for kind, _, _ in rows]
    assert len(rows) == 5


@pytest.mark.parametrize(("name", "own_flags", "faults"), ROWS, ids=[row[0] for row in ROWS])
def test_a_run_agrees_with_reading_and_is_clean_after_the_fix(check, device, trainer, name, own_flags, faults):
    script, copy, flags = trainer(name)
    expected = {KINDS[word] for word in faults.split(", ")}

    before, after = (
        check(path, *flags, *own_flags.split(), mixed_precision="fp16", steps=6) for path in (script, copy)
    )

    assert {item.kind for item in suspicions(Script(script.read_bytes()))} & {*KINDS.values()} == expected
    assert {finding.kind for finding in before.findings} & {*KINDS.values()} == expected
    assert (after.error, after.steps) == (None, 6)
    assert not {finding.kind for finding in after.findings} & {*KINDS.values()}


@pytest.mark.parametrize(
    "name", ["text_to_image/train_text_to_image_lora.py", "dreambooth/train_dreambooth_lora_sd3.py"]
)
def test_a_checkpoint_from_before_the_fix_resumes(device, trainer, tmp_path, name):
    script, copy, flags = trainer(name)
    flags += ["--mixed_precision=bf16", "--checkpointing_steps=1", "--checkpoints_total_limit=2"]
    run_command([sys.executable, script, *flags, "--max_train_steps=2"])

    resumed = run_command([sys.executable, copy, *flags, "--max_train_steps=3", "--resume_from_checkpoint=latest"])

    assert "Resuming from checkpoint checkpoint-2" in resumed.stdout
    assert sorted(path.name for path in tmp_path.glob("out/checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]


@pytest.mark.parametrize(
    "name", ["text_to_image/train_text_to_image_lora.py", "dreambooth/train_dreambooth_lora_sd3.py"]
)
def test_a_run_confirms_that_a_resume_repeats_samples(check, device, trainer, name):
    script, _, flags = trainer(name)

    report = check(script, *flags, "--checkpointing_steps=2", steps=3)

    assert RESUME in {finding.kind for finding in report.findings}, report.text()
    assert RESUME in {item.kind for item in suspicions(Script(script.read_bytes()))}
