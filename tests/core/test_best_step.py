"""`--keep_best`, `--early_stopping_patience`, and the line that names the best step."""

import json
import math
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from steadytrain.core.checkpoints.evaluations import Evaluations
from steadytrain.core.checkpoints.format import open_checkpoint
from steadytrain.core.errors import InputError
from steadytrain.core.loop.run import Run
from steadytrain.core.lora.format import read_adapter
from tests.support.training import assert_identical, checkpoint_names, metrics

# Step 3 sets no record, step 4 does, and steps 5 to 7 do not. A patience of 3 thus never sees step 9.
CURVE = [0.9, 0.7, 0.6, 0.65, 0.5, 0.5, math.nan, 0.55, 0.6, 0.1, 0.2]
STEPS = {"max_train_steps": 10, "eval_steps": 1, "checkpointing_steps": 1}
WATCHED = STEPS | {"early_stopping_patience": 3}


def report_the_curve(assign=setattr):
    evaluate = Run.evaluate

    def known(run, _, samples, batch_size):
        evaluate(run, lambda _: torch.zeros(()), samples, len(samples))  # which notes what data is held out
        return {"eval_loss": CURVE[run.step]}

    assign(Run, "evaluate", known)


@pytest.fixture
def curved(train, unseen_pictures, monkeypatch):
    """Train for real, but report a known curve."""
    report_the_curve(monkeypatch.setattr)
    return lambda name="out", **changes: train("lora", name, **{"eval_data_dir": unseen_pictures} | changes)


def best_step(output):
    return open_checkpoint(output / "best").step


def evaluated_steps(output):
    rows = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [row["step"] for row in rows if "eval_loss" in row]


@pytest.mark.slow
def test_a_run_stops_and_keeps_its_best_however_it_is_resumed(curved, capsys, tmp_path):
    whole = curved("whole", **WATCHED)

    assert evaluated_steps(whole) == list(range(8))
    assert_identical(whole / "best", whole / "checkpoint-4")
    assert_identical(whole, whole / "checkpoint-4")
    last_line = capsys.readouterr().out.splitlines()[-1]
    best = f"The best step is 4, with eval_loss 0.5000. Its weights are in {whole / 'best'}."
    assert last_line == f"{best} It cannot be told apart from step 5."

    for step in (4, 6):  # before the best was measured, and with some patience used up; in a folder with no history
        moved = shutil.copytree(whole / f"checkpoint-{step}", tmp_path / f"moved-{step}")
        resumed = curved(f"from-{step}", **WATCHED, resume_from_checkpoint=moved)
        assert max(metrics(resumed)) == 7
        assert_identical(resumed / "best", whole / "best")

    before = {path: path.read_bytes() for path in whole.rglob("*") if path.is_file()}
    curved("whole", **WATCHED, resume_from_checkpoint="latest")
    assert "nothing left to train" in capsys.readouterr().out
    assert {path: path.read_bytes() for path in whole.rglob("*") if path.is_file()} == before

    curved("whole", **WATCHED | {"early_stopping_patience": 5}, resume_from_checkpoint="latest")
    assert (best_step(whole), evaluated_steps(whole)) == (9, list(range(11)))
    assert_identical(whole, whole / "checkpoint-9")

    curved("whole", **WATCHED | {"max_train_steps": 7}, resume_from_checkpoint="checkpoint-6")
    assert_identical(whole / "best", whole / "checkpoint-4")
    assert [best_step(path.parent) for path in whole.glob("earlier-runs/*/best")] == [9]


@pytest.mark.slow
def test_the_exports_and_the_last_samples_are_of_the_best_step(curved):
    run = STEPS | {"early_stopping_patience": 1, "export_kohya": True, "learning_rate": 0.1, "validation_prompt": "a"}
    run |= {"num_validation_images": 1, "validation_inference_steps": 1}
    best, last = (
        curved(**run, validation_epochs=0),
        curved("last", **run, validation_steps=2, load_best_model_at_end=False),
    )

    assert_identical(best, last / "checkpoint-2")
    assert_identical(last, last / "checkpoint-3")
    assert not (last / "best").exists()
    (sample,) = best.glob("samples/*-prompt-*")
    assert sample.read_bytes() == (last / "samples" / sample.name).read_bytes()
    assert sample.read_bytes() != (last / "samples/step-000003-prompt-0-0.png").read_bytes()
    exports = (load_file(best / f"kohya/out{ending}.safetensors") for ending in ("", "-step-000002"))
    torch.testing.assert_close(*exports, rtol=0, atol=0)
    assert read_adapter(best / "kohya/out.safetensors").header["ss_steps"] == "2"


@pytest.mark.slow
def test_two_ranks_hand_back_the_best_step(start, flags, pictures, tmp_path):
    run = STEPS | {"early_stopping_patience": 1, "eval_data_dir": pictures, "export_kohya": True}
    run |= {"validation_prompt": "a", "num_validation_images": 1, "validation_inference_steps": 1}
    output = tmp_path / "out"

    start("lora", flags(**run, validation_epochs=0), ranks=2, prelude=report_the_curve).succeed()

    assert max(metrics(output)) == 3
    assert_identical(output, output / "checkpoint-2")
    assert [path.name for path in output.glob("samples/*-prompt-*")] == ["step-000002-prompt-0-0.png"]
    exports = (load_file(output / f"kohya/out{ending}.safetensors") for ending in ("", "-step-000002"))
    torch.testing.assert_close(*exports, rtol=0, atol=0)


def test_an_export_of_the_last_step_leaves_when_the_best_becomes_the_result(curved):
    run = STEPS | {"max_train_steps": 3, "keep_best": True}
    output = curved(**run, export_kohya=True)

    curved(**run, load_best_model_at_end=True, resume_from_checkpoint="latest")

    assert_identical(output, output / "checkpoint-2")
    assert not (output / "kohya/out.safetensors").exists()


@pytest.mark.slow
def test_pruning_spares_the_best_and_the_last_line_says_where_it_is(curved, capsys):
    pruned = STEPS | {"max_train_steps": 5, "checkpoints_total_limit": 1}
    output = curved(**pruned, keep_best=True)
    assert (checkpoint_names(output), best_step(output)) == ({"checkpoint-5"}, 4)

    curved(**pruned)
    assert not (output / "best").exists()
    assert capsys.readouterr().out.count("0.5000. Its weights were not kept; --keep_best would keep them.") == 1


@pytest.mark.slow
def test_the_best_of_a_whole_model_is_a_pipeline_with_the_ema(train, pictures):
    settings = {"eval_data_dir": pictures, "use_ema": True, "learning_rate": 1e-4, "max_train_steps": 4}
    output = train("full", **settings, keep_best=True, train_batch_size=4)
    losses = metrics(output, "eval_loss")
    step = min(losses, key=losses.get)

    assert len(losses) > 2, "without --eval_steps, each epoch is evaluated"
    assert best_step(output) == step > 0
    assert (output / "best/model_index.json").exists()
    assert_identical(
        output / "best", train("full", "short", **settings | {"max_train_steps": step}, train_batch_size=4)
    )


@pytest.mark.slow
def test_losses_on_other_held_out_data_are_not_compared(curved, pictures, tmp_path, capsys):
    held_out = shutil.copytree(pictures, tmp_path / "held-out")
    output = curved(**WATCHED | {"max_train_steps": 7}, eval_data_dir=held_out, checkpoints_total_limit=1)
    Image.new("RGB", (32, 32), "red").save(min(held_out.glob("*.png")))

    curved(**STEPS | {"max_train_steps": 8}, keep_best=True, eval_data_dir=held_out, resume_from_checkpoint="latest")

    assert "The held-out data has changed" in capsys.readouterr().out
    assert best_step(output) == 7


@pytest.mark.parametrize("flag", [{"keep_best": True}, {"early_stopping_patience": 2}])
def test_a_run_that_measures_nothing_is_refused(train, flag):
    with pytest.raises(InputError, match=f"--{next(iter(flag))} goes by eval_loss.*--eval_fraction"):
        train(**flag)


def test_the_record_is_strict_json_and_keeps_the_count():
    evaluations = Evaluations()
    for step, loss in enumerate(CURVE[:8]):
        evaluations.add(step, loss)
    read = Evaluations.from_records(json.loads(json.dumps(evaluations.as_records(), allow_nan=False)))

    assert (read.best_step, read.exhaust(3), read.exhaust(4), read.exhaust(None)) == (4, True, False, False)
