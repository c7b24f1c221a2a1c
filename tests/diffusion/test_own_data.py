"""Folders as people have them train with no preparation."""

import errno
import shutil

import datasets
import pytest
from PIL import Image

from steadytrain.core.errors import InputError
from steadytrain.diffusion.data import check as image_report
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline
from tests.support.image_models import write_pictures
from tests.support.training import ADAPTER, assert_identical, checkpoint_names, metrics
from tests.support.watching import count_calls, watch_passes


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["lora", "sdxl", "sd3"])
def test_phone_photos_with_text_files_train_in_their_own_shapes(train, tmp_path, monkeypatch, trainer):
    folder = tmp_path / "pics [v2]" / "\u00e9t\u00e9"
    folder.mkdir(parents=True)
    sideways = Image.Exif()
    sideways[0x0112] = 6
    for name, size, exif in (("wide", (400, 200), b""), ("tall", (400, 200), sideways), ("square", (90, 90), b"")):
        for copy in "12":
            Image.effect_noise(size, 50).convert("RGB").save(folder / f"{name}{copy}.JPG", exif=exif)
            (folder / f"{name}{copy}.txt").write_text(name)
    (folder / "Thumbs.db").touch()
    data = (
        {"instance_data_dir": folder.parent, "caption_column": "text"}
        if trainer == "sd3"
        else {"train_data_dir": folder.parent}
    )
    passes = watch_passes(monkeypatch)

    output = train(trainer, aspect_buckets=True, resolution=32, train_batch_size=4, export_kohya=True, **data)

    rows = [
        (caption, view.target)
        for seen in passes
        for caption, view in zip(seen.batch.captions, seen.batch.views, strict=True)
    ]
    assert sorted(rows) == [("square", (32, 32))] * 2 + [("tall", (20, 44))] * 2 + [("wide", (44, 20))] * 2
    assert (output / "kohya" / "out.safetensors").exists()


def test_excels_table_and_a_data_set_train_to_the_same_adapter_as_the_clean_folder(train, pictures, tmp_path):
    clean = train(name="clean")
    rows = [(f"picture-{number}.png", f"picture number {number}") for number in range(5)]
    folder = shutil.copytree(pictures, tmp_path / "excel", ignore=shutil.ignore_patterns("*.jsonl"))
    table = ["My pictures;", "File_Name;Text", *(";".join(row) for row in reversed(rows)), ";"]
    (folder / "metadata.csv").write_bytes("\r\n".join(table).encode("utf-16"))
    images = [{"bytes": (pictures / name).read_bytes(), "path": None} for name, _ in rows]
    packed = datasets.Dataset.from_dict({"photo": images, "words": [text for _, text in rows]})
    packed.cast_column("photo", datasets.Image()).to_parquet(tmp_path / "packed" / "train.parquet")

    assert_identical(clean, train(train_data_dir=folder))
    columns = {"image_column": "photo", "caption_column": "words", "cache_dir": tmp_path / "cache"}
    assert_identical(
        clean, train(train_data_dir=None, dataset_name=tmp_path / "packed", dataloader_num_workers=1, **columns)
    )


def test_the_runs_own_folders_inside_the_data_are_not_trained_on(train, tmp_path, capsys):
    folder = write_pictures(tmp_path / "dog")
    inside = {name: write_pictures(folder / name, 2) for name in ("class_data_dir", "eval_data_dir", "output_dir")}

    train(
        "sd3",
        instance_data_dir=folder,
        with_prior_preservation=True,
        class_prompt="a",
        num_class_images=2,
        dry_run=True,
        **inside,
    )

    assert f"5 images from {folder} at 16x16, paired with 2 class images" in capsys.readouterr().out


def test_a_dry_run_prints_the_plan_and_draws_a_sheet_without_loading_a_model(train, monkeypatch, capsys):
    loads = count_calls(monkeypatch, PretrainedPipeline, "load")

    output = train(dry_run=True, max_train_steps=100)

    assert loads == []
    assert "100; 3 an epoch" in capsys.readouterr().out
    assert Image.open(output / "samples" / "contact-sheet.png").width > 5 * 224
    assert not (output / ADAPTER).exists()


def test_a_contact_sheet_that_cannot_be_written_is_a_clear_error(train, monkeypatch):
    def fill_up(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("steadytrain.diffusion.data.contact_sheet.write_atomically", fill_up)
    with pytest.raises(InputError, match=r"contact-sheet\.png: No space left"):
        train(dry_run=True)


@pytest.mark.slow
def test_in_a_large_set_a_bad_image_is_named_when_met_and_the_steps_before_it_are_saved(
    train, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(image_report, "MAX_IMAGES_CHECKED_AT_START", 2)
    folder = write_pictures(tmp_path / "large")
    run = {"train_data_dir": folder, "train_batch_size": 1, "max_train_steps": 5}
    passes = watch_passes(monkeypatch)
    train(name="sound", **run)
    third = passes[2].batch.names[0]
    (folder / third).write_bytes((folder / third).read_bytes()[:80])

    with pytest.raises(InputError, match=f"{third}.*--skip_bad_samples"):
        train(dataloader_num_workers=1, **run)
    assert checkpoint_names(tmp_path / "out") == {"checkpoint-2"}

    assert list(metrics(train(skip_bad_samples=True, resume_from_checkpoint="latest", **run))) == [1, 2, 3, 4, 5]
    assert f"Skipping {third}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("trainer", "flag"),
    [
        *(("lora", flag) for flag in ["train_data_dir", "dataset_name", "eval_data_dir", "output_dir", "config"]),
        *(("lora", flag) for flag in ["pretrained_model_name_or_path", "resume_from_checkpoint"]),
        *(("full", flag) for flag in ["output_dir", "pretrained_model_name_or_path"]),
        *(("sd3", flag) for flag in ["instance_data_dir", "class_data_dir"]),
    ],
)
def test_a_link_that_leads_to_itself_is_refused(train, tmp_path, trainer, flag):
    (tmp_path / "loop").symlink_to("loop")
    others = {
        "dataset_name": {"train_data_dir": None},
        "class_data_dir": {"with_prior_preservation": True, "class_prompt": "x"},
    }
    with pytest.raises(InputError, match="loop"):
        train(trainer, **{flag: tmp_path / "loop"}, **others.get(flag, {}))
