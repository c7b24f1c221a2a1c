"""What users do between a stop and a resume: mend data, train on, repeat the command, use an odd drive."""

import errno
import fcntl
import json
import os
import shutil
import stat
from pathlib import Path

import datasets
import pytest

from steadytrain.core import files
from steadytrain.core.errors import InputError
from steadytrain.core.tracking.metrics import MetricsLog
from steadytrain.diffusion.data import splits
from tests.support.image_models import write_pictures
from tests.support.training import assert_identical, checkpoint_names, metrics
from tests.support.watching import watch_passes

LATEST = {"resume_from_checkpoint": "latest"}
HELD_BY_0_1 = [12, 3, 6, 8]  # of 20 pictures
ONE_EPOCH = {"max_train_steps": None, "num_train_epochs": 1, "train_batch_size": 1}


def with_caption_files(folder, count):
    (write_pictures(folder, count) / "metadata.jsonl").unlink()
    for path in list(folder.iterdir()):
        path.with_suffix(".txt").write_text(f"caption of {path.stem}")
    return folder


def shown(passes):
    return [name for seen in passes for name in seen.batch.names]


def as_written_by_0_1(folder):
    manifest = json.loads((folder / "steadytrain.json").read_text())
    for key in ("eval_split", "family", "data_fingerprint", "data_rows", "model_fingerprint"):
        del manifest["options"][key]
    manifest["files"].pop("seen_samples.u64", None)
    (folder / "steadytrain.json").write_text(json.dumps(manifest))


@pytest.mark.slow
@pytest.mark.parametrize("change", ["remove a shown one", "remove a coming one", "add one"])
def test_the_rest_of_the_epoch_trains_on_changed_data(train, tmp_path, monkeypatch, change):
    folder, passes = with_caption_files(tmp_path / "data", 8), watch_passes(monkeypatch)
    run = ONE_EPOCH | {"train_data_dir": folder, "checkpointing_steps": 1}
    first = train(name="first", **run)
    order = shown(passes)
    if change == "add one":
        for suffix in (".png", ".txt"):
            shutil.copy(folder / f"picture-0{suffix}", folder / f"new{suffix}")
    else:
        (gone := folder / order[0 if "shown" in change else -1]).unlink()
        gone.with_suffix(".txt").unlink()
    passes.clear()

    resumed = train(resume_from_checkpoint=first / "checkpoint-3", **run)

    assert sorted(shown(passes)) == sorted({path.name for path in folder.glob("*.png")} - set(order[:3]))
    assert_identical(resumed, train(name="again", resume_from_checkpoint=resumed / "checkpoint-5", **run))


@pytest.mark.parametrize(("count", "steps"), [(7, 7), (2, 5)])
def test_a_checkpoint_of_0_1_is_not_shortened_either(train, tmp_path, count, steps):
    first = train(name="first", checkpointing_steps=3, **ONE_EPOCH)
    as_written_by_0_1(first / "checkpoint-3")
    changed = write_pictures(tmp_path / "changed", count)

    output = train(train_data_dir=changed, resume_from_checkpoint=first / "checkpoint-3", **ONE_EPOCH)

    assert max(metrics(output)) == steps


@pytest.mark.slow_except("lora")
@pytest.mark.parametrize(("trainer", "extra"), [("lora", {}), ("full", {"use_ema": True}), ("sd3", {})])
def test_a_finished_run_can_be_extended(train, monkeypatch, trainer, extra):
    output = train(trainer, seed=None, **extra)
    seed, passes = json.loads((output / "options.json").read_text())["seed"], watch_passes(monkeypatch)

    train(trainer, seed=None, max_train_steps=4, **LATEST, **extra)

    assert len(passes) == 2
    assert_identical(output, train(trainer, "unbroken", seed=seed, max_train_steps=4, **extra))
    assert checkpoint_names(output) == set()
    assert [path.name for path in output.glob("last-state*")] == ["last-state-4"]
    assert list(metrics(output / "earlier-runs/1")) == [1, 2]


def test_a_finished_run_without_its_state_starts_again_with_its_seed(train):
    output = train(seed=None)
    seed = json.loads((output / "options.json").read_text())["seed"]
    shutil.rmtree(output / "last-state-2")

    assert_identical(train(seed=None, max_train_steps=3, **LATEST), train(name="whole", seed=seed, max_train_steps=3))


@pytest.fixture
def sides(train, monkeypatch):
    """Do a run, and return the captions of the held-out rows and of the others."""
    made, image_data = [], splits.ImageData
    monkeypatch.setattr(splits, "ImageData", lambda *parts: made.append(parts) or image_data(*parts))

    def run(**settings):
        train(**{"eval_fraction": 0.2, "dry_run": True} | settings)
        return [sorted(part.all_captions()) for part in reversed(made[-1])]

    return run


@pytest.mark.parametrize("kind", ["folder", "parquet"])
def test_an_images_side_depends_on_the_image_alone(sides, tmp_path, kind):
    def split(name, numbers):
        folder = write_pictures(tmp_path / name, 31)
        rows = [{"file_name": f"picture-{number}.png", "text": str(number)} for number in numbers]
        if kind == "folder":
            (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
            return sides(train_data_dir=folder, skip_bad_samples=True)  # the first table leaves one out
        rows = [{"image": {"bytes": (folder / row["file_name"]).read_bytes()}, "text": row["text"]} for row in rows]
        datasets.Dataset.from_list(rows).to_parquet(tmp_path / f"{name}-set/train.parquet")
        return sides(train_data_dir=None, dataset_name=tmp_path / f"{name}-set", cache_dir=tmp_path / "cache")

    held, trained = split("first", range(30))
    held_now, trained_now = split("second", [30, *range(30), *range(30)])

    assert 2 <= len(held) <= 12
    assert [text for text in held_now if text != "30"] == sorted(held * 2)
    assert [text for text in trained_now if text != "30"] == sorted(trained * 2)


@pytest.mark.slow
def test_a_run_of_0_1_keeps_its_split_through_every_resume(sides, tmp_path):
    run = {"train_data_dir": write_pictures(tmp_path / "data", 20), "dry_run": None, "checkpointing_steps": 1}
    released = sides(max_train_steps=1, eval_split="position", **run)
    as_written_by_0_1(tmp_path / "out/checkpoint-1")

    assert released[0] == [f"picture number {number}" for number in HELD_BY_0_1]
    assert sides(max_train_steps=2, **LATEST, **run) == sides(max_train_steps=3, **LATEST, **run) == released
    assert sides(name="new", **run | {"dry_run": True}) != released


@pytest.mark.parametrize("torn", [b'{"step": 2, "lo', b'{"step": 2, "lo\n', b"\0\0\xff\n"])
def test_a_torn_row_costs_only_itself(tmp_path, torn):
    log = MetricsLog(tmp_path / "metrics.jsonl")
    log.path.write_bytes(b'{"step": 1, "loss": 1}\n' + torn + b'{"step": 3, "loss": 3}\n{"step": 4, "loss": 4}\n')

    log.rewind(3, cut=True)
    log.append(4, {"loss": 5})

    assert metrics(tmp_path) == {1: 1, 3: 3, 4: 5}


def failing(number):
    def fail(*arguments, **settings):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize(("call", "notice"), [("fsync", "cannot confirm"), ("flock", "no file locks")])
def test_a_drive_without_fsync_or_locks_works_with_one_notice(train, monkeypatch, capsys, call, notice):
    files._warn_of_drive.cache_clear()
    if call == "flock":
        monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    else:
        monkeypatch.setattr(os, "fsync", lambda file: stat.S_ISDIR(os.fstat(file).st_mode) and failing(errno.EINVAL)())

    output = train(checkpointing_steps=1)

    assert checkpoint_names(output) == {"checkpoint-1", "checkpoint-2"}
    assert capsys.readouterr().err.count(notice) == 1
    assert list(metrics(train(max_train_steps=3, **LATEST))) == [1, 2, 3]


def test_a_drive_that_cannot_rename_folders_is_refused_before_training(train, monkeypatch):
    passes = watch_passes(monkeypatch)
    monkeypatch.setattr(Path, "rename", failing(errno.EPERM))

    with pytest.raises(InputError, match=r"--output_dir: cannot write to .*not permitted"):
        train()
    assert passes == []
