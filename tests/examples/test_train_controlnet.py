"""The ControlNet trainer, against stock diffusers and against the faults of diffusers' script."""

import json
import shutil

import datasets
import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, ControlNetModel, DDPMScheduler, StableDiffusionControlNetPipeline
from PIL import Image, ImageDraw

from steadytrain.commands.demo.shipped import DEMO_BASE_MODEL
from steadytrain.core.errors import InputError, NumericalError
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline
from steadytrain.diffusion.validation import image_seed
from tests.support.image_models import make_overflow_in_fp16, tiny_unet
from tests.support.training import assert_identical, checkpoint_names, differ, metrics, trained_weights
from tests.support.watching import count_calls, resized_mirrored_cropped, watch_passes, watch_updates


@pytest.fixture
def samples(pairs):
    hint = pairs / "hints/picture-1.png"
    return {"validation_prompt": "x", "validation_image": hint, "validation_inference_steps": 2}


@pytest.fixture
def table(pairs, tmp_path):
    return shutil.copytree(pairs, tmp_path / "data") / "metadata.jsonl"


def test_the_loss_is_that_of_stock_models_with_the_hint_in_0_to_1(train, models, pairs, monkeypatch):
    passes = watch_passes(monkeypatch)
    output = train("controlnet", checkpointing_steps=1, random_flip=True, learning_rate=1e-2)

    batch, latents, (noisy, timesteps, text) = passes[1].batch, passes[1].latents, passes[1].args
    rows = zip(batch.names, batch.views, strict=True)
    hints = [resized_mirrored_cropped(pairs / "hints" / name, view, Image.Resampling.BILINEAR) for name, view in rows]
    controlnet = ControlNetModel.from_pretrained(output / "checkpoint-1/controlnet")
    pipe = StableDiffusionControlNetPipeline.from_pretrained(models["controlnet"], controlnet=controlnet)
    down, middle = controlnet(noisy, timesteps, text, torch.stack(hints) / 2 + 0.5, return_dict=False)
    seen = passes[1].kwargs
    torch.testing.assert_close(
        (seen["down_block_additional_residuals"], seen["mid_block_additional_residual"]), (down, middle)
    )
    noise = batch.noise_like(latents)
    torch.testing.assert_close(
        noisy, DDPMScheduler.from_config(pipe.scheduler.config).add_noise(latents, noise, timesteps)
    )
    assert metrics(output)[2] == pytest.approx((passes[1].output - noise).square().mean().item(), rel=1e-5)


def test_the_samples_are_the_stock_pipelines_beside_their_hints(device, train, models, samples, pairs):
    hints = [pairs / "hints/picture-1.png", pairs / "hints/picture-0.png"]
    output = train("controlnet", **samples | {"validation_image": hints}, num_validation_images=1, learning_rate=0.1)

    controlnet = ControlNetModel.from_pretrained(output)
    pipe = StableDiffusionControlNetPipeline.from_pretrained(models["controlnet"], controlnet=controlnet)
    generator = torch.Generator().manual_seed(image_seed(1, "sample", 0))
    (expected,) = pipe("x", Image.open(hints[0]), num_inference_steps=2, generator=generator).images
    first, second = (np.array(Image.open(output / f"samples/step-000002-prompt-{n}-0.png"), int) for n in (0, 1))
    assert np.abs(first - np.array(expected)).max() <= 1 < np.abs(first - second).max()
    assert np.array_equal(Image.open(output / "samples/step-000002-input-0.png"), Image.open(hints[0]))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_it_resumes_in_the_middle_of_an_epoch_from_anywhere(device, train, samples, monkeypatch, precision):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", precision)
    run = {"max_train_steps": 4, "checkpointing_steps": 1, "gradient_checkpointing": True, "checkpoints_total_limit": 3}
    updates = watch_updates(monkeypatch)

    whole = train("controlnet", "whole", **run, **samples, validation_steps=2, num_validation_images=1)
    resumed = train("controlnet", **run, resume_from_checkpoint=whole / "checkpoint-2")
    steps = len(updates)
    train("controlnet", **run, resume_from_checkpoint="latest")

    assert_identical(whole, resumed)
    assert len(updates) == steps
    assert all(update.dtypes == {torch.float32} for update in updates)
    assert checkpoint_names(whole) == {"checkpoint-2", "checkpoint-3", "checkpoint-4"}


def test_it_starts_from_the_unrounded_unet_or_from_a_controlnet(train, models):
    fresh = train("controlnet", "fresh", mixed_precision="bf16", max_train_steps=0)
    trained = train("controlnet", "trained")

    assert torch.equal(trained_weights(fresh)["conv_in.weight"], trained_weights(models["lora"])["conv_in.weight"])
    assert_identical(trained, train("controlnet", controlnet_model_name_or_path=trained, learning_rate=0))


def test_a_controlnet_of_another_model_is_refused_before_loading(train, tmp_path, monkeypatch):
    ControlNetModel.from_unet(tiny_unet()).save_pretrained(tmp_path / "other")
    loads = count_calls(monkeypatch, PretrainedPipeline, "load")

    with pytest.raises(InputError, match="its downscaling is 8, and this one's 2"):
        train("controlnet", controlnet_model_name_or_path=tmp_path / "other")
    assert not loads


def test_nan_is_no_success_and_an_fp16_vae_causes_none(device, train, models, tmp_path):
    base = shutil.copytree(models["lora"], tmp_path / "base")
    make_overflow_in_fp16(AutoencoderKL.from_pretrained(models["lora"] / "vae")).save_pretrained(base / "vae")

    output = train("controlnet", "half", pretrained_model_name_or_path=base, mixed_precision="fp16")
    assert np.isfinite(list(metrics(output).values())).all()
    with pytest.raises(NumericalError):
        train("controlnet", learning_rate=1e30, max_train_steps=5)


@pytest.mark.slow
def test_every_form_of_the_data_gives_the_same_result(train, table, tmp_path):
    rows = [json.loads(line) for line in table.read_text().splitlines()]
    expected = train("controlnet", "plain")

    cells = {
        column: [{"bytes": (table.parent / row[key]).read_bytes(), "path": None} for row in rows]
        for column, key in (("image", "file_name"), ("edges", "conditioning_image"))
    }
    datasets.Dataset.from_dict(cells | {"text": [row["text"] for row in rows]}).to_parquet(
        tmp_path / "set/train.parquet"
    )
    packed = {"train_data_dir": None, "dataset_name": tmp_path / "set", "conditioning_image_column": "edges"}
    assert_identical(expected, train("controlnet", "packed", cache_dir=tmp_path / "cache", **packed))

    table.unlink()
    lines = [f"{row['text']};.\\hints\\{row['file_name']};{row['file_name']}\r\n" for row in rows]
    table.with_suffix(".csv").write_text(
        "text;conditioning_image_file_name;file_name\r\n" + "".join(lines), "utf-8-sig"
    )
    nested = shutil.copytree(table.parent, tmp_path / "nested/train").parent
    assert_identical(expected, train("controlnet", train_data_dir=nested))


def test_pairs_that_do_not_match_are_named_before_any_model_loads(train, table, monkeypatch, capsys):
    hints = table.parent / "hints"
    Image.new("RGB", (16, 24)).save(hints / "picture-0.png")
    (hints / "picture-1.png").unlink()
    Image.new("L", (9, 15)).save(hints / "picture-2.png")  # only smaller
    (hints / "picture-3.png").write_bytes((hints / "picture-3.png").read_bytes()[:200])
    loads = count_calls(monkeypatch, PretrainedPipeline, "load")

    with pytest.raises(InputError, match="3 of 5 images"):
        train("controlnet", train_data_dir=table.parent)

    report = capsys.readouterr().out
    assert "it is 24x16, and its 'conditioning_image' hints/picture-0.png is 16x24" in report
    assert "hints/picture-1.png: No such file" in report
    assert "left out" not in report
    assert not loads
    assert metrics(train("controlnet", train_data_dir=table.parent, skip_bad_samples=True), "epoch")[1] == 1


def test_a_folder_without_hints_is_told_the_column(train, pictures):
    with pytest.raises(InputError, match=r"no column 'conditioning_image'.*--conditioning_image_column"):
        train("controlnet", train_data_dir=pictures)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"validation_image": None}, "together"),
        ({"validation_prompt": None}, "together"),
        ({"validation_prompt": ["a", "b", "c"], "validation_image": ["a.png", "b.png"]}, "as many of each"),
        ({"validation_image": "absent.png"}, r"--validation_image: .*absent\.png"),
        ({"proportion_empty_prompts": 2}, "--proportion_empty_prompts must be at most 1"),
    ],
)
def test_bad_flags(train, samples, changes, message):
    with pytest.raises(InputError, match=message):
        train("controlnet", **samples | changes)


def test_empty_prompts_and_another_tokenizer_take_effect(train, models, tmp_path, monkeypatch):
    plain = train("controlnet", "plain", max_train_steps=3)
    folder = shutil.copytree(models["lora"] / "tokenizer", tmp_path / "tokenizer")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"model_max_length": 9}))
    passes = watch_passes(monkeypatch)

    assert differ(plain, train("controlnet", max_train_steps=3, tokenizer_name=folder, proportion_empty_prompts=1))
    assert {(seen.args[2].shape[1], *set(seen.batch.captions)) for seen in passes} == {(9, "")}


def test_the_dry_run_shows_each_image_beside_its_hint(train):
    sheet = np.array(Image.open(train("controlnet", dry_run=True) / "samples/contact-sheet.png"), int)

    assert np.abs(sheet[8:232, 8:232] + sheet[8:232, 240:464] - 255).max() <= 2


@pytest.mark.slow
def test_it_learns_to_follow_a_hint(train, tmp_path):
    rng, folder, rows = np.random.default_rng(0), tmp_path / "discs", []
    folder.mkdir()
    for number in range(130):
        left, top = rng.integers(0, 18, 2) if number < 128 else [(number - 128) * 17] * 2
        ImageDraw.Draw(image := Image.new("L", (32, 32))).ellipse((left, top, left + 14, top + 14), 220)
        image.save(folder / f"{number}.png")
        rows.append(json.dumps({"file_name": f"{number}.png", "conditioning_image": f"{number}.png", "text": "a disc"}))
    (folder / "metadata.jsonl").write_text("\n".join(rows[:128]))
    unseen = [folder / "128.png", folder / "129.png"]
    run = {"pretrained_model_name_or_path": DEMO_BASE_MODEL, "train_data_dir": folder, "resolution": 32}
    run |= {"train_batch_size": 8, "max_train_steps": 150, "learning_rate": 2e-3, "validation_steps": 1000}

    output = train("controlnet", **run, validation_prompt="a disc", validation_image=unseen, num_validation_images=1)

    for row, hint in enumerate(unseen):
        sample = Image.open(output / f"samples/step-000150-prompt-{row}-0.png").convert("L")
        assert np.corrcoef(np.ravel(sample), np.ravel(Image.open(hint)))[0, 1] > 0.7
