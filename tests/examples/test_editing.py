"""The two trainers of editing adapters, against the stock pipelines that will use their results."""

import json
import shutil

import datasets
import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline, FluxPipeline
from PIL import Image, ImageOps
from safetensors.torch import save_file

from steadytrain.__main__ import main as steadytrain_command
from steadytrain.core.errors import InputError
from steadytrain.core.options.parser import parse_options
from steadytrain.core.randomness import Draw
from steadytrain.diffusion.data import check, contact_sheet
from steadytrain.diffusion.encoders.latents import CachedVAE
from steadytrain.diffusion.families.known import known_families
from steadytrain.diffusion.options import BaseModelOptions
from steadytrain.diffusion.pretrained.opening import family_of_base
from steadytrain.diffusion.trainers.editing import open_edit_data
from steadytrain.diffusion.validation import image_seed
from tests.core.test_uploads import SAMPLED, assert_drawn_as_sampled, run_the_card
from tests.diffusion.test_adapter_layouts import denoiser_of
from tests.diffusion.test_families import difference
from tests.support.image_data import write_folder
from tests.support.original_layout import flow_tensors
from tests.support.training import EDITING_TRAINERS, assert_alike, assert_identical, metrics, script_module
from tests.support.watching import count_calls, watch_predictions

KONTEXT, KLEIN = EDITING_TRAINERS
FAMILIES = {KONTEXT: known_families()["flux_kontext"], KLEIN: known_families()["flux2_klein"]}
each_trainer = pytest.mark.parametrize("trainer", EDITING_TRAINERS)


def noise_image(seed, width, height):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def as_image(pixels):
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())


def stock_edit(stock, source, seed=0, size=None, prompt="a cat", **settings):
    (width, height), generator = size or source.size, torch.Generator().manual_seed(seed)
    if "Kontext" in type(stock).__name__:
        settings |= {"max_area": width * height, "_auto_resize": False}
    else:
        stock.image_processor.check_image_input = lambda image: image  # which wants 64 pixels a side
    settings = {"num_inference_steps": 2, "max_sequence_length": 64, "width": width, "height": height} | settings
    return stock(image=source, prompt=prompt, generator=generator, **settings).images[0]


@pytest.fixture
def folders(tmp_path):
    """Four sources are their targets' negatives. The fifth has a shape of its own, and another suffix."""
    targets = {f"{name}.png": noise_image(seed, 24, 16) for seed, name in enumerate(["a", "b", "c", "in/a", "odd"])}
    sources = {name: ImageOps.invert(image) for name, image in targets.items() if name != "odd.png"}
    return {
        "instance_data_dir": write_folder(tmp_path / "after", targets),
        "cond_data_dir": write_folder(tmp_path / "before", sources | {"odd.bmp": noise_image(9, 8, 32)}),
        "cond_image_column": None,
        "instance_prompt": "invert it",
    }


@pytest.fixture
def open_pairs(flags):
    def opened(trainer=KONTEXT, **changes):
        options = parse_options(script_module(trainer).Options, flags(trainer, **changes))
        model = FAMILIES[trainer].from_pretrained(options.pretrained_model_name_or_path)
        model.options = options
        return open_edit_data(None, model)

    return opened


def rows_of(samples, seed=0):
    batches = (samples.batch([Draw(index, seed + index)]) for index in range(len(samples)))
    return [(batch.names[0], as_image(batch.sources.pixels[0]), as_image(batch.pixels[0]), batch) for batch in batches]


@each_trainer
def test_training_asks_the_denoiser_what_the_stock_pipeline_asks(trainer, models, open_pairs, folders):
    samples = open_pairs(trainer, **folders).training
    _, source, _, batch = rows_of(samples)[-1]
    stock, calls = DiffusionPipeline.from_pretrained(models[trainer]), []
    stock.transformer.register_forward_hook(lambda _, __, named, out: calls.append((named, out[0])), with_kwargs=True)
    stock_edit(stock, source, size=(16, 16), guidance_scale=1)
    named, output = calls[1]
    noisy, expected = (
        FluxPipeline._unpack_latents(item[:, :16], 16, 16, 2) for item in (named["hidden_states"], output)
    )
    model = FAMILIES[trainer].from_pretrained(models[trainer], max_sequence_length=64)
    model.load_denoiser()

    def predict(sources):
        return model.predict(noisy, named["timestep"], model.encode_text(["a cat"]), batch, sources=sources)

    torch.testing.assert_close(predict(model.encode_sources(batch)), expected, rtol=1e-4, atol=1e-5)
    assert not torch.allclose(predict(None), expected, atol=1e-3)


def test_a_pair_shares_its_crop_and_flip_and_a_source_of_another_shape_is_whole(open_pairs, folders):
    samples, views = open_pairs(**folders, random_flip=True).training, set()
    odd = Image.open(folders["cond_data_dir"] / "odd.bmp")
    for seed in range(0, 40, 5):
        for name, source, target, batch in rows_of(samples, seed):
            views.add(view := batch.views[0])
            expected = (ImageOps.mirror(odd) if view.flipped else odd) if name == "odd.png" else ImageOps.invert(target)
            assert (source.size, difference(source, expected)) == (expected.size, 0)
            assert name != "odd.png" or view.left == 4  # the middle
    assert len(views) > 8
    assert [samples.shape(index) for index in (0, 4)] == [(16, 16, 16, 16), (16, 16, 8, 32)]
    assert "1 of another shape" in samples.description


@pytest.mark.parametrize("layout", ["table", "table without captions", "data set", "sources inside"])
def test_each_layout_gives_the_same_pairs(layout, open_pairs, folders, tmp_path):
    expected = rows_of(open_pairs(**folders).training)
    root = folders["instance_data_dir"]
    inside = shutil.copytree(folders["cond_data_dir"], root / "before")
    rows = [{"file_name": name, "from": "before/" + name.replace("odd.png", "odd.bmp")} for name, *_ in expected]
    data = {"instance_data_dir": root, "cond_image_column": "from"}
    if layout == "sources inside":
        data = folders | {"cond_data_dir": inside}
    elif layout == "data set":
        columns = {"image": "file_name", "from": "from"}
        files = {title: [Image.open(root / row[key]).copy() for row in rows] for title, key in columns.items()}
        datasets.Dataset.from_dict(files | {"order": ["invert it"] * 5}).to_parquet(tmp_path / "set/train.parquet")
        data |= {"instance_data_dir": None, "dataset_name": tmp_path / "set", "caption_column": "order"}
        data["cache_dir"] = tmp_path / "cache"
    else:
        caption = {"text": "invert it"} if layout == "table" else {}
        (root / "metadata.jsonl").write_text("".join(json.dumps(row | caption) + "\n" for row in rows))
        data["instance_prompt"] = None if caption else "invert it"

    found = rows_of(open_pairs(**data).training)

    assert [row[1:3] for row in found] == [row[1:3] for row in expected]
    assert {batch.captions[0] for *_, batch in found} == {"invert it"}


def test_held_out_targets_get_their_own_sources(open_pairs, folders, tmp_path):
    target, source = noise_image(20, 16, 16), noise_image(21, 16, 16)
    held_out = {"eval_data_dir": write_folder(tmp_path / "test", {"a.png": target})}
    with pytest.raises(InputError, match="--eval_cond_data_dir"):
        open_pairs(**folders, **held_out)
    held_out["eval_cond_data_dir"] = write_folder(tmp_path / "test/before", {"a.png": source})
    assert all(row[1:3] == (source, target) for row in rows_of(open_pairs(**folders, **held_out).evaluation))


@pytest.mark.parametrize("most_checked", [100, 0])
def test_a_target_without_its_source_stops_the_run(most_checked, open_pairs, folders, monkeypatch):
    monkeypatch.setattr(check, "MAX_IMAGES_CHECKED_AT_START", most_checked)
    (folders["cond_data_dir"] / "in/a.png").unlink()
    with pytest.raises(InputError, match=r"in/a\.png: no source in .*before"):
        open_pairs(**folders)
    samples = open_pairs(**folders, skip_bad_samples=True).training
    for index, (name, source, target, _) in enumerate(rows_of(samples)):
        assert name != "in/a.png"
        assert (*target.size, *source.size) == samples.shape(index)


@pytest.mark.parametrize(
    ("trainer", "changes", "cause"),
    [
        (KLEIN, {"cond_image_column": None}, "--cond_image_column or --cond_data_dir"),
        (KONTEXT, {"cond_data_dir": "x"}, "not both"),
        (KONTEXT, {"cond_image_column": "image"}, "names the column of the targets"),
        (KONTEXT, {"cond_image_column": "absent"}, "no column 'absent'"),
        (KONTEXT, {"caption_files": False}, "no instruction"),
        (KONTEXT, {"validation_prompt": "x"}, "Give --validation_image"),
        (KONTEXT, {"validation_prompts": ["x", "y"], "validation_image": list("abc")}, "as many of each"),
        (KONTEXT, {"with_prior_preservation": True, "class_prompt": "x", "class_data_dir": "x"}, "have no source"),
    ],
)
def test_flags_that_do_not_make_pairs_are_refused(trainer, changes, cause, open_pairs):
    with pytest.raises(InputError, match=cause):
        open_pairs(trainer, **changes)


def test_a_lone_transformer_is_of_the_family_that_its_config_names(models, tmp_path):
    save_file(flow_tensors(denoiser_of(models[KONTEXT])), file := tmp_path / "transformer.safetensors")
    for name in ("flux", KONTEXT):
        options = BaseModelOptions(pretrained_model_name_or_path=str(file), single_file_config=str(models[name]))
        assert family_of_base(options, known_families().values()).name == name


def test_a_dry_run_draws_each_source_beside_its_target(train, folders, monkeypatch):
    sheets = count_calls(monkeypatch, contact_sheet, "contact_sheet")
    train(KONTEXT, **folders, dry_run=True, max_train_steps=3)
    tiles = sheets[0][0]
    assert [text for *_, text in tiles] == ["its source", "invert it"] * 5
    for (source, name, _), (target, *_) in zip(tiles[::2], tiles[1::2], strict=True):
        assert name == "odd.png" or source == ImageOps.invert(target)


@pytest.mark.parametrize("trainer", [KONTEXT, pytest.param(KLEIN, marks=pytest.mark.slow)])
def test_validation_and_the_sample_command_draw_what_the_stock_pipeline_draws(
    trainer, train, models, folders, tmp_path
):
    (source := noise_image(30, 32, 8)).save(path := tmp_path / "source.png")
    samples = {"validation_prompts": ["a dog", "a cat"], "validation_image": path, "validation_inference_steps": 2}
    output = train(trainer, **folders, **samples, num_validation_images=1, learning_rate=0.1, export_kohya=True)
    seed, stock = image_seed(1, "sample", 0), DiffusionPipeline.from_pretrained(models[trainer])
    command = ["sample", str(output), "--prompt=a cat", f"--seed={seed}", f"--output={tmp_path}/a.png"]
    with pytest.raises(SystemExit, match="2"):
        steadytrain_command(command)
    steadytrain_command([*command, f"--image={path}"])

    before = stock_edit(stock, source, seed)
    stock.load_lora_weights(output / "kohya/out.safetensors")
    for drawn in map(Image.open, (output / "samples/step-000002-prompt-1-0.png", tmp_path / "a.png")):
        assert difference(drawn, stock_edit(stock, source, seed)) <= 1 < difference(drawn, before)
    assert difference(Image.open(output / "samples/step-000002-input-1.png"), source) == 0


@pytest.mark.slow
def test_the_cards_code_draws_the_runs_sample(train, hub, models, tmp_path, monkeypatch):
    hub.host("someone/model", models[KONTEXT])
    Image.new("RGB", (16, 16), "grey").save(source := tmp_path / "source.png")
    run = {"pretrained_model_name_or_path": "someone/model", "validation_image": source, "guidance_scale": 3.5}
    output = train(KONTEXT, **run, **SAMPLED)

    run_the_card(hub, monkeypatch, tmp_path)

    assert_drawn_as_sampled(tmp_path, output)
    assert b"pipeline_tag: image-to-image" in hub.uploads["me/out"]["README.md"]


@pytest.mark.slow
@each_trainer
def test_both_halves_come_from_the_cache_and_a_resume_is_exact(trainer, train, folders, monkeypatch):
    run = folders | {"max_train_steps": 5, "center_crop": True, "random_flip": True, "eval_steps": 5}
    run |= {"vae_encode_mode": "sample"} if trainer == KONTEXT else {"quantize_base": "nf4"}
    encoded = count_calls(monkeypatch, CachedVAE, "_moments")
    whole = train(trainer, "whole", **run)
    assert encoded
    encoded.clear()

    train(trainer, **run | {"max_train_steps": 2, "dataloader_num_workers": 1})
    output = train(trainer, **run, resume_from_checkpoint="latest")

    assert not encoded
    assert_identical(whole, output)
    assert metrics(whole, "eval_loss")[5] == metrics(output, "eval_loss")[5]
    if trainer == KONTEXT:
        assert_alike(whole, train(trainer, "uncached", **run, no_cache=True), tolerance=2e-4)


@pytest.mark.slow
def test_kontext_trains_on_single_images_and_on_plain_flux(train, models, pictures, pairs, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=f"use {FAMILIES[KONTEXT].script}"):
        train("flux", pretrained_model_name_or_path=models[KONTEXT])
    seen = watch_predictions(monkeypatch)
    train(KONTEXT, "single", instance_data_dir=pictures, cond_image_column=None)
    assert {call.batch.sources for call in seen} == {None}

    plain, taught = train("flux", "plain"), train(KONTEXT, pretrained_model_name_or_path=models["flux"])
    words = ["--prompt=x", "--steps=1", f"--image={pairs}/picture-0.png", f"--output={tmp_path}/a.png"]
    with pytest.raises(SystemExit, match="2"):
        steadytrain_command(["sample", str(plain), *words])
    steadytrain_command(["sample", str(taught), *words])
    assert (tmp_path / "a.png").exists()


@pytest.mark.slow
@each_trainer
def test_overfitted_the_stock_pipeline_gives_each_source_its_own_target(trainer, train, models, tmp_path):
    """All pairs have one instruction, and a target is unlike its source, so only the source can tell which to draw."""
    colours = ["red", "blue", "lime"]
    sources = {f"{n}.png": Image.new("RGB", (4, 4), colours[n]) for n in range(3)}
    targets = {f"{n}.png": sources[f"{(n + 1) % 3}.png"] for n in range(3)}
    stock, base = DiffusionPipeline.from_pretrained(models[trainer]), tmp_path / "base"
    (stock.vae.quant_conv or stock.vae.encoder.conv_out).weight.data[:4] *= 8  # a random VAE's latents hardly differ
    stock.vae.save_pretrained(shutil.copytree(models[trainer], base) / "vae")
    layers = [name for name, layer in stock.transformer.named_modules() if isinstance(layer, torch.nn.Linear)]
    run = {"pretrained_model_name_or_path": base, "cond_image_column": None, "instance_prompt": "a cat"}
    run |= {"instance_data_dir": write_folder(tmp_path / "after", targets), "lora_layers": ",".join(layers)}
    run |= {"cond_data_dir": write_folder(tmp_path / "before", sources), "resolution": 4, "max_sequence_length": 2}
    run |= {"rank": 16, "repeats": 4, "train_batch_size": 12, "learning_rate": 1e-2, "lr_scheduler": "linear"}

    output = train(trainer, **run, lr_warmup_steps=0, max_train_steps=150)

    model = FAMILIES[trainer].from_pretrained(base)
    wanted = [np.array(model.vae.decode(model.vae.encode_picture(image))[0], float) for image in targets.values()]
    stock.load_lora_weights(output)
    settings = {"guidance_scale": 1, "num_inference_steps": 10, "max_sequence_length": 2}
    drawn = [np.array(stock_edit(stock, source, **settings)) for source in sources.values()]
    errors = np.array([[np.abs(image - target).mean() for target in wanted] for image in drawn])
    assert (errors.diagonal() < 0.75 * errors[~np.eye(3, dtype=bool)].reshape(3, 2).min(axis=1)).all()
