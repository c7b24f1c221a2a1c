"""Faulty and sound scripts that differ in little, for the two kinds that depend on how a script counts."""

import runpy
import sys
from unittest.mock import patch

import pytest

from tests.check.test_faults import SCRIPTS
from tests.support.training import ROOT, run_command, torchrun

SCHEDULE = """
from argparse import Namespace
from diffusers.optimization import get_scheduler
args = Namespace(max_train_steps=500, lr_warmup_steps=2000 if '{name}' == 'constant_with_warmup' else 50)
accelerator = Accelerator(gradient_accumulation_steps=4)
model = two_layers()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
lengths = args.lr_warmup_steps * {factor}, args.max_train_steps * {factor}
schedule = get_scheduler("{name}", optimizer, None, *lengths)
if {is_prepared}: schedule = accelerator.prepare(schedule)
while True:
    with accelerator.accumulate(model):
        accelerator.backward(loss_of(model)); update(optimizer); schedule.step()
"""
RESUME = """
import itertools
from torch.utils.data import DataLoader, WeightedRandomSampler
data, model, step = torch.randn(60, 4), two_layers(), 0
optimizer = torch.optim.AdamW(model.parameters())
if os.path.exists("last.pt"):
    step, state = torch.load("last.pt", weights_only=True); optimizer.load_state_dict(state)
epoch, done = divmod(step, 30)
seeded = {{"shuffle": True, "generator": torch.Generator().manual_seed(epoch)}}
for batch in {batches}:
    model(batch).square().mean().backward(); update(optimizer)
    step += 1
    if step % 4 == 0: torch.save((step, optimizer.state_dict()), "last.pt")
"""


def outcome(report, kind):
    assert {finding.kind for finding in report.findings} <= {kind}
    assert report.error is None
    return report.findings[0].summary if report.findings else "passed" if kind in report.passed else "not checked"


@pytest.mark.parametrize(
    ("name", "factor", "is_prepared", "expected"),
    [
        ("cosine", 1, True, "passed"),
        ("cosine", 4, True, "step 500 comes at step 2,000"),
        ("constant_with_warmup", 4, True, "step 2,000 comes at step 8,000"),
        ("constant_with_warmup", 1, True, "passed"),
        ("linear", 1, False, "step 500 comes at step 125"),
        ("linear", 4, False, "passed"),
        ("constant", 4, True, "not checked"),
    ],
)
def test_a_schedule_under_accumulation(check_text, name, factor, is_prepared, expected):
    report = check_text(SCHEDULE.format(name=name, factor=factor, is_prepared=is_prepared), steps=3)
    assert expected in outcome(report, "schedule_at_wrong_rate")


@pytest.mark.slow
def test_a_schedule_on_two_processes(write_script, tmp_path):
    script = write_script("""
        accelerator, model = Accelerator(), two_layers()
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 500)
        model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
        for _ in range(500): accelerator.backward(loss_of(model)); update(optimizer); schedule.step()
    """)
    done = run_command([*torchrun(2), ROOT / "scripts/check.py", script], expect=1, cwd=tmp_path)
    assert "advances 2 times in each optimizer step. What is planned for step 500 comes at step 250" in done.stdout


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        ("DataLoader(data, 2, **seeded)", "shows samples again"),
        ("itertools.islice(DataLoader(data, 2, **seeded), done, None)", "passed"),
        (
            "itertools.islice(DataLoader(data, 2, **seeded, num_workers=1, persistent_workers=True), done, None)",
            "passed",
        ),
        ("itertools.islice(DataLoader(data, 2, sampler=torch.randperm(60).roll(step).tolist()), done, None)", "again"),
        (
            "DataLoader(data, 2, sampler=WeightedRandomSampler(torch.ones(60), 60, True, torch.manual_seed(step)))",
            "passed",
        ),
        ("DataLoader(data[2 * done :], 2)", "not checked"),
    ],
    ids=["starts over", "skips", "skips with a worker", "skips in another order", "with replacement", "cuts the data"],
)
def test_a_script_that_resumes_by_itself(check_text, tmp_path, batches, expected):
    report = check_text(RESUME.format(batches=batches), steps=5)
    assert expected in outcome(report, "resume_repeats_samples")
    assert not (tmp_path / "last.pt").exists()


@pytest.mark.parametrize(("step", "expected"), [(12, "shows samples again"), (32, "not checked")])
def test_resuming_from_the_users_own_checkpoint(check, step, expected):
    script = SCRIPTS / "resume_repeats_samples.py"
    with patch.object(sys, "argv", [str(script)]):
        runpy.run_path(str(script))
    report = check(script, f"--resume_from_checkpoint=out/checkpoint-{step}", steps=3)
    assert expected in outcome(report, "resume_repeats_samples")


@pytest.mark.slow_except("done")
@pytest.mark.parametrize(
    ("seed", "skipped", "expected"), [("step", "0", "again"), ("step", "done", "again"), ("1", "step", "passed")]
)
def test_a_large_set_is_judged_beyond_the_steps_that_are_run(check_text, seed, skipped, expected):
    loader = f"DataLoader(torch.randn(10_000, 4), 2, shuffle=True, generator=torch.Generator().manual_seed({seed}))"
    report = check_text(RESUME.format(batches=f"itertools.islice({loader}, {skipped}, None)"), steps=5)
    assert expected in outcome(report, "resume_repeats_samples")
