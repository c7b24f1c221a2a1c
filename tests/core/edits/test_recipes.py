"""Each recipe of the manual trains, resumes exactly, and does what it says."""

import json
import re
import shutil

import pytest
import torch
from diffusers import ControlNetModel, StableDiffusionPipeline
from PIL import Image
from safetensors.torch import load_file
from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

from steadytrain.api import InputError, load_extra_weights
from tests.support.training import ROOT, differ, metrics, script_path
from tests.support.watching import watch_passes, watch_updates

EXTRA = "extra_weights.safetensors"
SAMPLES = {"validation_prompt": "x", "num_validation_images": 1, "validation_inference_steps": 1}
PAGE = (ROOT / "docs/own-trainer.md").read_text()
RECIPES = dict(re.findall(r"^### (.+?)\n.*?^```diff\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))


@pytest.fixture
def follow(edit, run_and_resume, pairs):
    return lambda title, **flags: run_and_resume(edit(RECIPES[title]), **{"train_data_dir": pairs} | flags)


def test_every_recipe_has_a_test():
    text = (ROOT / "tests/core/edits/test_recipes.py").read_text()
    assert len(RECIPES) == PAGE.count("```diff")
    assert not [title for title in RECIPES if f'"{title}"' not in text]


def test_a_module_has_its_own_rate_and_its_ema_is_the_result(device, follow, monkeypatch):
    updates = watch_updates(monkeypatch)

    output = follow("A module or parameter of your own", learning_rate=1e-2)

    assert [group["lr"] for group in updates[0].groups] == [1e-2, 1e-3, 1e-2]
    live = [load_file(output / f"checkpoint-{step}" / EXTRA) for step in (1, 2, 3)]
    average = live[0]["head.weight"]
    for weights, decay in zip(live[1:], (2 / 11, 3 / 12), strict=True):
        average = torch.lerp(weights["head.weight"], average, decay)
    head = torch.nn.Conv2d(4, 4, 1)
    load_extra_weights(output, head=head)
    torch.testing.assert_close(head.weight.data, average, rtol=0, atol=1e-6)
    assert load_file(output / EXTRA)["gain.weight"] == live[2]["gain.weight"] != live[0]["gain.weight"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_an_unfrozen_layer_is_saved_beside_an_adapter_that_diffusers_loads(device, follow, models, precision):
    output = follow("A layer of the base model", mixed_precision=precision)

    pipe = StableDiffusionPipeline.from_pretrained(models["lora"])
    before = pipe.unet.conv_in.weight.clone()
    pipe.load_lora_weights(output)
    load_extra_weights(output, unet=pipe.unet)
    assert {name: item.dtype for name, item in load_file(output / EXTRA).items()} == dict.fromkeys(
        ("unet.conv_in.weight", "unet.conv_in.bias"), torch.float32
    )
    assert 0 < (pipe.unet.conv_in.weight - before).abs().max() < 0.01


@pytest.mark.slow
def test_the_reference_is_the_base_model_by_either_switch(follow, edit, run, pairs):
    title, settings = "The base model as a reference", {"gradient_checkpointing": True, "learning_rate": 0.1}
    by_diffusers = RECIPES[title].replace(
        "with torch.no_grad(), adapters.disabled():", "model.denoiser.disable_adapters()"
    )
    by_diffusers = by_diffusers.replace("+    ", "+").replace("+errors", "+model.denoiser.enable_adapters()\n+errors")

    output = follow(title, **settings)

    assert not differ(output, run(edit(by_diffusers), train_data_dir=pairs, max_train_steps=3, **settings))


@pytest.mark.slow
def test_columns_stay_with_their_rows(follow, monkeypatch):
    passes = watch_passes(monkeypatch)

    follow("Further columns", eval_fraction=0.3)

    for batch in (seen.batch for seen in passes):
        numbers = [int(name[-5]) for name in batch.names]
        assert batch.columns["weight"].tolist() == [1 + number / 4 for number in numbers]
        assert batch.columns["label"].tolist() == [number % 3 for number in numbers]
        assert batch.columns["label"].dtype == torch.int64


def test_a_cell_of_the_wrong_type_is_found_at_the_start(edit, run, pairs, tmp_path, capsys):
    table = shutil.copytree(pairs, tmp_path / "data") / "metadata.jsonl"
    table.write_text(table.read_text().replace('"weight": 1.5', '"weight": "heavy"'))

    with pytest.raises(InputError, match=r"picture-2\.png"):
        run(edit(RECIPES["Further columns"]), train_data_dir=table.parent)
    assert "in its 'weight', could not convert string to float: 'heavy'" in capsys.readouterr().out


def test_a_second_image_has_the_same_crop_and_flip(device, follow, monkeypatch):
    passes = watch_passes(monkeypatch)

    output = follow("A second image, and a wider input for it", random_flip=True)

    batches = [seen.batch for seen in passes]
    assert {view.flipped for batch in batches for view in batch.views} == {False, True}
    for batch in batches:
        assert (255 - batch.columns["conditioning_image"].int() - batch.pixels).abs().max() <= 2
    widened = load_file(output / EXTRA)["unet.conv_in.weight"]
    assert widened.shape[1] == 8
    assert 0 < widened[:, 4:].abs().max() < 0.01


@pytest.mark.slow
def test_what_a_class_of_ones_own_adds_is_trained_beside_the_adapter(device, follow):
    output = follow("A denoiser class of your own", mixed_precision="bf16")

    ((name, labels),) = load_file(output / EXTRA).items()
    assert (name, labels.dtype) == ("unet.labels.weight", torch.float32)
    assert labels.any(dim=1).tolist() == [True] * 3 + [False] * 7


def test_the_stock_pipeline_predicts_as_the_ip_adapter_in_training_does(device, follow, models, tmp_path, monkeypatch):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "projection_dim": 6, "image_size": 8, "patch_size": 4}
    clip = CLIPVisionModelWithProjection(CLIPVisionConfig(**sizes, num_hidden_layers=1, num_attention_heads=1))
    clip.save_pretrained(tmp_path / "clip")
    passes = watch_passes(monkeypatch)

    output = follow("IP-Adapter", image_encoder=tmp_path / "clip", learning_rate=1e-2, gradient_checkpointing=True)

    earlier, later = (load_file(output / f"checkpoint-{step}" / EXTRA) for step in (1, 2))
    assert not [name for name in later if torch.equal(earlier[name], later[name])]
    pipe = StableDiffusionPipeline.from_pretrained(models["lora"]).to(device)
    pipe.load_ip_adapter(output / "checkpoint-2", "", EXTRA, image_encoder_folder=None)
    torch.testing.assert_close(
        pipe.unet(*passes[2].args, **passes[2].kwargs).sample, passes[2].output, rtol=0, atol=1e-4
    )


def test_a_widened_result_samples_and_serves_as_a_base(edit, run, tmp_path):
    script = edit(
        """
        -model = ...
        +model = SD(run.runtime, options, extra_channels=1)
        -errors = ...
        +errors = squared_error(model.predict(torch.cat([noisy, noise[:, :1]], 1), timesteps, text, batch), target)
        -validator = ...
        +mask = torch.ones(1, 1, 4, 12)
        +validator = Validator(run, data, loss_of, lambda x, seed: model.generate(x, [seed], 1, extra_input=mask)[0])
        """,
        "full",
    )

    first = run(script, "first", **SAMPLES)
    second = run(script, pretrained_model_name_or_path=first, learning_rate=0)

    assert Image.open(first / "samples/step-000002-prompt-0-0.png").size == (24, 8)
    assert json.loads((second / "unet/config.json").read_text())["in_channels"] == 5
    assert not differ(first, second)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_a_pixel_loss_changes_what_is_learned(device, follow, run, pairs, precision):
    output = follow("A loss on pixels", center_crop=True, mixed_precision=precision)

    plain = run(script_path("lora"), train_data_dir=pairs, center_crop=True, mixed_precision=precision)
    assert metrics(output)[1] > metrics(plain)[1]
    assert metrics(output, "grad_norm")[1] != pytest.approx(metrics(plain, "grad_norm")[1], rel=1e-3)


@pytest.mark.slow
def test_another_layer_is_what_the_stock_pipeline_gives_for_clip_skip(follow, run, pairs, models, monkeypatch):
    run(script_path("lora"), train_data_dir=pairs)  # fills the cache
    passes = watch_passes(monkeypatch)

    follow("Another layer of the text encoder")

    pipe = StableDiffusionPipeline.from_pretrained(models["lora"])
    tokens = pipe.tokenizer(passes[0].batch.captions, padding="max_length", return_tensors="pt").input_ids
    states = pipe.text_encoder(tokens, output_hidden_states=True).hidden_states[-2]
    norm = next(item for name, item in pipe.text_encoder.named_modules() if name.endswith("final_layer_norm"))
    torch.testing.assert_close(passes[0].args[2], norm(states), rtol=0, atol=1e-5)


def test_a_learned_token_means_the_same_to_the_stock_pipeline(device, follow, pairs, models, tmp_path, monkeypatch):
    table = shutil.copytree(pairs, tmp_path / "data") / "metadata.jsonl"
    table.write_text(table.read_text().replace("picture number", "a <thing>"))
    passes = watch_passes(monkeypatch)

    output = follow("A learned token", train_data_dir=table.parent)

    earlier, vector = (load_file(output / f"checkpoint-{step}" / EXTRA)["token.weight"] for step in (1, 2))
    assert not torch.equal(earlier, vector)
    pipe = StableDiffusionPipeline.from_pretrained(models["lora"])
    pipe.load_textual_inversion({"<thing>": vector})
    expected, _ = pipe.encode_prompt(passes[2].batch.captions, "cpu", 1, False)
    torch.testing.assert_close(passes[2].args[2].cpu(), expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_dataset_trains_and_is_validated(device, follow):
    output = follow("A torch Dataset", **SAMPLES)

    assert list(metrics(output, "epoch").values()) == [0.25, 0.5, 0.75]
    assert (output / "samples/step-000003.png").exists()


def test_a_stream_takes_the_place_of_that_dataset(edit, run_and_resume):
    rest = RECIPES["A torch Dataset"].split("\n", 2)[2]

    output = run_and_resume(edit(RECIPES["A stream of your own"] + rest))

    assert torch.load(output / "checkpoint-2/stream.bin") == {"count": 4}
    assert not metrics(output, "epoch")


def test_a_sampling_function_makes_the_samples(follow):
    output = follow("A sampling function of your own", validation_prompt="x", num_validation_images=1)

    assert Image.open(output / "samples/step-000003-prompt-0-0.png").size == (64, 32)


@pytest.mark.slow
def test_the_restoration_trainer_needs_nothing_but_the_api(device, run_and_resume, pairs):
    script = ROOT / "tests/data/edited/train_controlnet_restore.py"
    hint = pairs / "hints/picture-0.png"

    output = run_and_resume(script, trainer="controlnet", validation_image=hint, eval_steps=3, **SAMPLES)

    assert ControlNetModel.from_pretrained(output).controlnet_mid_block.weight.any()
    assert load_file(output / EXTRA)["cleaner.1.num_batches_tracked"] == 3
    assert list(metrics(output, "eval_pixel")) == [3]
    assert (output / "samples/step-000003.png").exists()
