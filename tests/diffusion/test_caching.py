"""The cache saves work and cannot change a result. These tests count calls; none measures time."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from diffusers import AutoencoderKL
from PIL import Image
from transformers import CLIPTextModel

from steadytrain.core.loop.run import Run
from steadytrain.diffusion.data import reader
from steadytrain.diffusion.data import splits as image_data
from steadytrain.diffusion.encoders import latents
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline
from tests.support.image_models import sd_pipeline, write_pictures
from tests.support.training import assert_alike, assert_identical, differ
from tests.support.watching import count_calls

THREE_EPOCHS = {"max_train_steps": 9, "center_crop": True}


def entries():
    return [path for path in Path(os.environ["HF_ASSETS_CACHE"]).rglob("*") if path.is_file()]


@pytest.mark.slow_except("lora")
@pytest.mark.parametrize("trainer", ["lora", "sdxl", "sd3"])
def test_no_cache_gives_the_same_adapter_and_writes_nothing(device, train, trainer):
    run = {"max_train_steps": 6, "center_crop": True, "random_flip": True}
    uncached = train(trainer, "uncached", no_cache=True, **run)
    assert entries() == []

    assert_alike(uncached, train(trainer, **run), tolerance=2e-5 if device == "cpu" else 2e-3)


def test_each_image_and_caption_is_encoded_once_and_a_second_run_loads_no_encoder(train, monkeypatch):
    images, texts = (
        count_calls(monkeypatch, AutoencoderKL, "encode"),
        count_calls(monkeypatch, CLIPTextModel, "forward"),
    )
    decoded = count_calls(monkeypatch, reader, "decode_image")
    loads = count_calls(monkeypatch, PretrainedPipeline, "load")
    cold = train(**THREE_EPOCHS)
    assert (len(images), len(texts), len(decoded)) == (5, 5, 5)

    loads.clear()
    assert_identical(cold, train(name="warm", **THREE_EPOCHS))
    assert [call[1] for call in loads] == ["unet"]


def test_a_crop_that_will_not_recur_is_not_stored_unless_cache_latents_fixes_it(train, tmp_path, monkeypatch, capsys):
    run = {"train_data_dir": write_pictures(tmp_path / "wide", 1, [(200, 16)]), "max_train_steps": 4}
    images = count_calls(monkeypatch, AutoencoderKL, "encode")

    train(**run)
    assert (len(images), len(entries())) == (4, 1)
    train(cache_latents=True, **run)
    assert (len(images), len(entries())) == (5, 2)
    assert "trades variety for speed" in capsys.readouterr().out


@pytest.mark.slow
def test_edited_images_and_models_never_meet_old_entries(train, models, pictures, tmp_path):
    folder, base = shutil.copytree(pictures, tmp_path / "data"), shutil.copytree(models["lora"], tmp_path / "base")
    run = {"train_data_dir": folder, "pretrained_model_name_or_path": base, "train_batch_size": 5, "center_crop": True}
    previous = train(name="start", **run)

    for name, edit in {
        "image": lambda: Image.new("RGB", (24, 16), "red").save(folder / "picture-0.png"),
        "vae": lambda: sd_pipeline(seed=4).vae.save_pretrained(base / "vae"),
        "text": lambda: sd_pipeline(seed=4).text_encoder.save_pretrained(base / "text_encoder"),
    }.items():
        edit()
        edited = train(name=name, **run)
        assert differ(previous, edited)
        assert_identical(edited, train(name="cold", cache_dir=tmp_path / f"cache-{name}", **run))
        previous = edited


@pytest.mark.slow
def test_a_full_or_unwritable_cache_costs_only_time(train, tmp_path, capsys):
    run = THREE_EPOCHS | {"deterministic": True}
    reference = train(name="reference", cache_dir=tmp_path / "roomy", **run)
    (tmp_path / "file").touch()

    assert_identical(reference, train(cache_limit_gb=25e-6, **run))
    assert 0 < sum(path.stat().st_size for path in entries()) <= 25_000
    assert_identical(reference, train(cache_dir=tmp_path / "file", **run))
    assert "takes no more" in capsys.readouterr().err


def test_deleting_the_cache_during_a_run_changes_nothing(train, monkeypatch):
    run = {"lora_dropout": 0.2, "max_train_steps": 5, "center_crop": True, "deterministic": True}
    reference, update = train(name="reference", **run), Run.update

    def update_and_delete(self):
        update(self)
        shutil.rmtree(os.environ["HF_ASSETS_CACHE"], ignore_errors=True)

    monkeypatch.setattr(Run, "update", update_and_delete)
    assert_identical(reference, train(**run))


def test_t5_is_never_loaded_whole_and_idle_encoders_leave(train, monkeypatch):
    in_memory, update = [], Run.update
    monkeypatch.setattr(Run, "update", lambda run: (in_memory.append(set(run.runtime.loaded)), update(run)))
    loads = count_calls(monkeypatch, PretrainedPipeline, "load")

    train(
        "sd3",
        caption_column="text",
        validation_prompt="x",
        validation_steps=9,
        validation_inference_steps=1,
        **THREE_EPOCHS,
    )

    assert [call[1] for call in loads] == ["text_encoder", "text_encoder_2", "vae", "transformer", "vae"]
    assert in_memory == [set()] * 9


def test_a_large_set_keeps_the_vae_until_an_epoch_has_not_needed_it(train, monkeypatch):
    in_memory, update = [], Run.update
    monkeypatch.setattr(Run, "update", lambda run: (in_memory.append("vae" in run.runtime.loaded), update(run)))
    monkeypatch.setattr(latents, "MOST_IMAGES_AHEAD", 2)

    train(**THREE_EPOCHS)

    assert in_memory == [True] * 6 + [False] * 3


def test_latents_that_were_tiled_for_lack_of_memory_are_not_stored(train, monkeypatch):
    encode = AutoencoderKL.encode
    monkeypatch.setattr(
        AutoencoderKL,
        "encode",
        lambda vae, x: encode(vae, x) if vae.use_tiling else torch.empty(2**60, dtype=torch.uint8),
    )

    train(**THREE_EPOCHS)

    assert len(entries()) == 5  # the captions


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(image_data, "MOST_CAPTIONS_AHEAD", 2)
    monkeypatch.setattr(latents, "MOST_IMAGES_AHEAD", 2)


def batch_sizes(calls):
    return [len(call[1]) for call in calls]


@pytest.mark.slow
def test_large_data_fills_the_cache_in_batches_and_resumes_exactly(train, as_if_large, monkeypatch):
    run = THREE_EPOCHS | {"checkpointing_steps": 1}
    loads = count_calls(monkeypatch, PretrainedPipeline, "load")
    images = count_calls(monkeypatch, AutoencoderKL, "encode")
    texts = count_calls(monkeypatch, CLIPTextModel, "forward")

    unbroken = train(**run)
    assert (loads[0][1], batch_sizes(images), batch_sizes(texts)) == ("unet", [2, 2, 1], [2, 2, 1])
    assert_identical(unbroken, train(name="resumed", resume_from_checkpoint=unbroken / "checkpoint-1", **run))


def test_the_end_of_a_large_run_encodes_captions_as_its_start_did(train, tmp_path, monkeypatch):
    monkeypatch.setattr(image_data, "MOST_CAPTIONS_AHEAD", 3)
    run = {"checkpointing_steps": 1, "center_crop": True}
    unbroken = train(**run)

    resumed = train(name="end", resume_from_checkpoint=unbroken / "checkpoint-1", cache_dir=tmp_path / "new", **run)

    assert_identical(unbroken, resumed)


def test_deterministic_runs_round_alike_whatever_the_cache_holds(train, as_if_large):
    run = {"max_train_steps": 4, "center_crop": True}
    train(name="in batches", **run)

    assert_identical(train(deterministic=True, **run), train(name="none", deterministic=True, no_cache=True, **run))


@pytest.mark.parametrize(("deterministic", "sizes"), [(None, [4, 4]), (True, [1] * 8)])
def test_crops_that_will_not_recur_pass_the_vae_together_in_the_runs_precision(
    train, tmp_path, monkeypatch, as_if_large, deterministic, sizes
):
    images = count_calls(monkeypatch, AutoencoderKL, "encode")
    folder = write_pictures(tmp_path / "wide", 4, [(40, 16)])

    train(train_data_dir=folder, train_batch_size=4, mixed_precision="bf16", deterministic=deterministic)

    assert batch_sizes(images) == sizes
    assert {(vae.dtype, pixels.dtype) for vae, pixels in images} == {(torch.bfloat16, torch.bfloat16)}


@pytest.mark.slow
@pytest.mark.parametrize("most_ahead", [256, 2])
def test_crops_come_from_the_cache_in_batches_and_resume_exactly_without_it(train, tmp_path, monkeypatch, most_ahead):
    run = {"train_data_dir": write_pictures(tmp_path / "wide", 3, [(30, 16)]), "train_batch_size": 3}
    run |= {"crop_places": 3, "max_train_steps": 5, "checkpointing_steps": 3}
    monkeypatch.setattr(latents, "MOST_IMAGES_AHEAD", most_ahead)
    in_memory, update = [], Run.update
    monkeypatch.setattr(Run, "update", lambda run: (in_memory.append("vae" in run.runtime.loaded), update(run)))
    images = count_calls(monkeypatch, AutoencoderKL, "encode")

    unbroken = train(**run)
    assert 3 < sum(batch_sizes(images)) == len(entries()) - 3 <= 9
    assert any(in_memory) == (most_ahead == 2)
    resumed = train(name="end", resume_from_checkpoint=unbroken / "checkpoint-3", cache_dir=tmp_path / "new", **run)
    assert_identical(unbroken, resumed)


def test_one_pass_over_a_large_set_stores_no_latents(train, monkeypatch):
    monkeypatch.setattr(latents, "MOST_IMAGES_AHEAD", 2)

    train(max_train_steps=3, center_crop=True)

    assert len(entries()) == 5  # the captions


@pytest.mark.slow
def test_a_run_with_few_crops_to_choose_from_can_be_extended_exactly(train, tmp_path):
    run = {"train_data_dir": write_pictures(tmp_path / "data", 3, [(18, 16), (18, 16), (16, 16)])}
    run |= {"train_batch_size": 3, "checkpointing_steps": 2}
    unbroken = train(name="unbroken", max_train_steps=4, cache_dir=tmp_path / "own", **run)

    train(max_train_steps=2, **run)

    assert_identical(unbroken, train(max_train_steps=4, resume_from_checkpoint="latest", **run))


def test_a_large_photo_is_decoded_once_and_its_crops_stay_the_same(train, tmp_path, monkeypatch):
    run = {"train_data_dir": write_pictures(tmp_path / "photos", 2, [(400, 130), (90, 301)]), "max_train_steps": 3}
    run |= {"random_flip": True}
    decoded = count_calls(monkeypatch, reader, "decode_image")

    cached = train(**run)
    assert len(decoded) == 2
    monkeypatch.setattr(reader, "LEAST_SHRINKING_STORED", 10**6)
    assert_identical(cached, train(name="decoded", **run))
    assert len(decoded) == 2 + 6


@pytest.mark.slow
def test_two_runs_share_a_cache(start, flags, train, tmp_path):
    jobs = [start("lora", flags(name=name, **THREE_EPOCHS)) for name in "ab"]
    reference = train(cache_dir=tmp_path / "own", **THREE_EPOCHS)

    for name, job in zip("ab", jobs, strict=True):
        job.succeed()
        assert_identical(reference, tmp_path / name)
