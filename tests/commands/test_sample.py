"""`steadytrain sample` draws what the stock pipeline draws with the same weights."""

import shutil

import numpy as np
import pytest
import torch
from diffusers import ControlNetModel, DiffusionPipeline, StableDiffusionControlNetPipeline, UNet2DConditionModel
from PIL import Image

from steadytrain.__main__ import main as steadytrain_command
from steadytrain.commands import sampling
from steadytrain.core.files import file_lock
from steadytrain.core.lora.format import read_adapter
from steadytrain.diffusion.validation import image_seed
from tests.diffusion.test_families import STOCK_SETTINGS, TRAINERS, difference, stock_image
from tests.diffusion.test_sample_settings import FLAGS, SETTINGS, stock_sample
from tests.support.pretend_gpu import GPU, pretend_gpu
from tests.support.training import ADAPTER, as_flags

STRONG = {"learning_rate": 0.05, "checkpointing_steps": 1}


@pytest.fixture
def sample(tmp_path):
    def draw(*weights, **flags):
        flags = {"prompt": "a cat", "seed": 5, "steps": 2, "device": "cpu", "output": tmp_path / "new/x.png"} | flags
        steadytrain_command(["sample", *map(str, weights), *as_flags(flags)])
        return Image.open(flags["output"]).copy()

    return draw


@pytest.fixture
def grids(monkeypatch):
    """The columns and rows of each grid that is drawn."""
    seen, lay_out = [], sampling.comparison_grid
    monkeypatch.setattr(sampling, "comparison_grid", lambda *parts: seen.append(parts) or lay_out(*parts))
    return seen


def with_adapter(base, folder, strength=1):
    stock = DiffusionPipeline.from_pretrained(base)
    stock.load_lora_weights(folder, weight_name=ADAPTER, adapter_name="ours")
    stock.set_adapters("ours", strength)
    return stock


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINERS)
def test_a_run_and_its_export_give_the_stock_picture(name, train, models, sample):
    kind = {"train_text_encoder": True} if name in ("sdxl", "sd3", "flux") else {}
    rate = 0.3 if "klein" in name else 0.05
    output = train(TRAINERS[name], export_kohya=True, lora_alpha=8, learning_rate=rate, **kind)

    expected = stock_sample(name, with_adapter(models[TRAINERS[name]], output, 0.6), 5)

    assert difference(sample(output, strength=0.6, **SETTINGS), expected) <= 1
    assert difference(sample(output / "kohya/out.safetensors", strength=0.6, **SETTINGS), expected) <= 1
    assert difference(sample(output, **SETTINGS), expected) > 1


@pytest.mark.slow
def test_the_settings_default_to_those_of_the_runs_validation(train, models, sample):
    output = train(**STRONG, **FLAGS | {"num_validation_images": 0})
    assert difference(sample(output, steps=None), stock_sample("sd", with_adapter(models["lora"], output), 5)) <= 1


@pytest.mark.slow
def test_the_model_is_read_as_the_run_read_it(train, sample, tmp_path):
    reading = {"clip_skip": 2, "max_token_length": 150, "zero_terminal_snr": True, "prediction_type": "v_prediction"}
    prompt = "a cat " * 20
    flags = FLAGS | {"validation_prompt": prompt, "caption_prefix": "ohwx, ", "train_text_encoder": True}
    output = train(export_kohya=True, **STRONG, **reading, **flags)
    expected, seed = Image.open(output / "samples/step-000002-prompt-0-0.png"), image_seed(1, "sample", 0)

    for weights in (output, output / "kohya/out-step-000002.safetensors"):
        assert difference(sample(weights, prompt=prompt, seed=seed), expected) <= 1
    assert read_adapter(output / "kohya/out.safetensors").header["modelspec.trigger_phrase"] == "ohwx"
    steadytrain_command(["export", str(output), str(tmp_path / "merged"), "--merge"])
    text = {"clip_skip": 2, "max_token_length": 150}
    assert difference(sample(tmp_path / "merged", prompt=prompt, seed=seed, **text, **SETTINGS), expected) <= 1


@pytest.mark.slow
def test_a_flow_model_draws_at_the_runs_resolution(train, models, sample):
    output = train("flux", max_train_steps=1)
    expected = stock_image(with_adapter(models["flux"], output), "a cat", 5, **STOCK_SETTINGS["flux"])
    assert difference(sample(output), expected) <= 1


@pytest.mark.slow
def test_a_grid_has_every_step_at_every_strength(train, models, sample, grids):
    output = train(max_train_steps=3, checkpoints_total_limit=1, export_kohya=True, use_dora=True, **STRONG)
    first = train(name="first", max_train_steps=1, use_dora=True, **STRONG)

    sample(output, checkpoints=True, strength=[1, 0])

    ((columns, rows),) = grids
    assert columns == ["strength 1", "strength 0"]
    assert [label for label, _ in rows] == [f"step {step}, seed 5, a cat" for step in (1, 2, 3)]
    base = stock_image(DiffusionPipeline.from_pretrained(models["lora"]), "a cat", 5)
    assert all(difference(row[1], base) <= 1 < difference(row[0], base) for _, row in rows)
    for (_, row), folder in ((rows[0], first), (rows[2], output)):
        assert difference(row[0], stock_image(with_adapter(models["lora"], folder), "a cat", 5)) <= 1


def test_each_prompt_and_seed_has_its_place_in_the_grid(models, sample, grids, tmp_path):
    words = ["sample", str(models["lora"]), "--prompt=a cat", "--prompt=dog", "--seed", "1", "2", "--steps=2"]
    steadytrain_command([*words, "--device=cpu", f"--output={tmp_path / 'grid.png'}"])

    ((columns, rows),) = grids
    assert (columns, [label for label, _ in rows]) == (["seed 1", "seed 2"], ["a cat", "dog"])
    stock = DiffusionPipeline.from_pretrained(models["lora"])
    assert all(difference(row[n], stock_image(stock, prompt, n + 1)) <= 1 for prompt, row in rows for n in (0, 1))
    assert difference(rows[0][1][0], rows[1][1][0]) > 1


@pytest.mark.slow
@pytest.mark.parametrize("saving", [{"mixed_precision": "bf16"}, {"quantize_base": "fp8"}, {"quantize_base": "fp4"}])
def test_saving_memory_comes_close(train, sample, saving):
    output = train("sdxl", train_text_encoder=True, **STRONG)
    exact, near, base = (np.asarray(sample(output, **flags), float) for flags in ({}, saving, {"strength": 0}))
    assert 0 < np.abs(near - exact).mean() < np.abs(base - exact).mean() / 2


@pytest.mark.slow
def test_every_tensor_reaches_the_device(train, sample, monkeypatch):
    output = train("sdxl", train_text_encoder=True, use_dora=True, **STRONG)
    expected = sample(output)
    with pretend_gpu(monkeypatch):
        assert difference(sample(output, device=GPU), expected) <= 1


def test_beside_a_live_run_it_takes_the_newest_checkpoint_and_writes_nothing(train, sample):
    output = train(**STRONG)
    (output / "steadytrain.json").unlink()  # as in a run that has begun again
    shutil.rmtree(output / "checkpoint-2")
    with file_lock(output / ".lock"):
        before = sorted(output.rglob("*"))
        assert difference(sample(output), sample(output / "checkpoint-1")) == 0
        assert sorted(output.rglob("*")) == before


@pytest.mark.slow
def test_a_whole_unet_is_drawn_with_its_ema_and_the_best_step_is_marked(train, models, sample, grids):
    run = {"use_ema": True, "max_train_steps": 3, "keep_best": True, "eval_steps": 1, "eval_fraction": 0.3}
    output = train("full", checkpointing_steps=1, **run)
    stock = DiffusionPipeline.from_pretrained(output)
    assert difference(sample(output), stock_image(stock, "a cat", 5)) <= 1
    best = stock_image(DiffusionPipeline.from_pretrained(output / "best"), "a cat", 5)
    assert difference(sample(output / "best"), best) <= 1

    stock.unet = UNet2DConditionModel.from_pretrained(output / "checkpoint-3/unet_ema")
    assert difference(sample(output / "checkpoint-3"), stock_image(stock, "a cat", 5)) <= 1
    sample(output, checkpoints=True)
    ((columns, ((_, row),)),) = grids
    (marked,) = (place for place, label in enumerate(columns) if label.endswith("(best)"))
    assert difference(row[marked], best) <= 1


@pytest.mark.slow
def test_a_controlnet_takes_a_hint_and_a_strength(train, models, sample, tmp_path):
    output = train("controlnet", **STRONG)
    hint = Image.fromarray(torch.randint(256, (16, 16, 3), dtype=torch.uint8).numpy())
    hint.save(tmp_path / "hint.png")
    controlnet = ControlNetModel.from_pretrained(output)
    stock = StableDiffusionControlNetPipeline.from_pretrained(models["lora"], controlnet=controlnet)
    expected = stock_image(stock, "a cat", 5, image=hint, controlnet_conditioning_scale=0.5)
    for weights in (output, output / "checkpoint-2"):
        assert difference(sample(weights, image=tmp_path / "hint.png", strength=0.5), expected) <= 1


def test_bad_input_is_named_before_a_model_loads(train, models, sample, tmp_path, capsys, monkeypatch):
    output = train(max_train_steps=0)
    alone = shutil.copy(output / ADAPTER, tmp_path / "alone.safetensors")
    monkeypatch.delattr("steadytrain.diffusion.pretrained.pipeline.PretrainedPipeline.load")
    for weights, flags, cause in [
        (tmp_path / "none", {}, "There is no file or folder"),
        (tmp_path, {}, "holds no adapter and no image model"),
        (alone, {}, "Name it with --pretrained_model_name_or_path"),
        (alone, {"base_model": models["sdxl"]}, "trained on another base model"),
        (alone, {"base_model": models["sd3"]}, "adapts unet, so it is not for Stable Diffusion 3"),
        (output, {"output": tmp_path / "x.jpg"}, "must name a .png file"),
        (output, {"output": alone / "x.png"}, "cannot be written"),
        (output, {"width": 20}, "--width must be a multiple of 8"),
        (output, {"strength": "nan"}, "a finite number"),
        (output, {"device": "abacus"}, "--device abacus cannot be used"),
        (output, {"image": alone}, "other weights take none"),
        (output, {"max_sequence_length": 8}, "does not apply to Stable Diffusion 1 or 2"),
        (models["lora"], {"strength": 0.5}, "has no strength"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            sample(weights, **flags)
        assert cause in capsys.readouterr().err
