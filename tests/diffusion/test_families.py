"""Each family agrees with its stock pipeline, needs no run, and is never taken for another."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline, FluxPipeline
from PIL import Image
from safetensors.torch import save_file

from steadytrain.__main__ import main as steadytrain_command
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError
from steadytrain.core.randomness import Draw
from steadytrain.diffusion.data.batch import ImageBatch
from steadytrain.diffusion.data.crops import choose_view
from steadytrain.diffusion.families.known import known_families
from steadytrain.diffusion.families.sd3 import SD3
from steadytrain.diffusion.validation import image_seed
from tests.support.training import ADAPTER, FLOW_TRAINERS, ROOT, run_command, script_path

FAMILIES = {name: family for name, family in known_families().items() if name != "flux_kontext"}  # see test_editing.py
TRAINERS = {"sd": "lora", "sdxl": "sdxl", "sd3": "sd3"} | {name: name for name in FLOW_TRAINERS}
SMALL = {"height": 16, "width": 16, "max_sequence_length": 64}
STOCK_SETTINGS = dict.fromkeys(FLOW_TRAINERS, SMALL)
STOCK_SETTINGS["qwen_image"] = SMALL | {"negative_prompt": ""}
UNGUIDED = {"qwen_image": {"true_cfg_scale": 1}, "z_image": {"guidance_scale": 0}}
PROMPTS = ["a cat", "a rather longer caption about a dog"]
each_family = pytest.mark.parametrize("name", FAMILIES)


def opened(name, models):
    folder, settings = models[TRAINERS[name]], {"max_sequence_length": 64} if name in FLOW_TRAINERS else {}
    model = FAMILIES[name].from_pretrained(folder, Runtime.local(device="cpu"), **settings)
    return model, DiffusionPipeline.from_pretrained(folder)


def stock_image(stock, prompt, seed, **settings):
    generator = torch.Generator().manual_seed(seed)
    return stock(prompt=prompt, num_inference_steps=2, generator=generator, **settings).images[0]


def difference(one, other):
    return np.abs(np.asarray(one, dtype=int) - np.asarray(other, dtype=int)).max()


@each_family
def test_training_asks_the_denoiser_what_the_stock_pipeline_asks(name, models):
    model, stock = opened(name, models)
    calls = []
    getattr(stock, model.denoiser_role).register_forward_hook(
        lambda _, given, named, output: calls.append((given, named, output[0])), with_kwargs=True
    )
    settings = STOCK_SETTINGS.get(name, {}) | UNGUIDED.get(name, {"guidance_scale": 1}) | {"width": 32, "height": 16}
    stock(prompt=list(PROMPTS), num_inference_steps=3, **settings)
    given, named, expected = calls[1]
    noisy, timestep = given[:2] or (named["hidden_states"], named["timestep"])
    level = timestep.expand(2) / (1000 if name == "sd3" else 1)
    if name == "z_image":
        noisy, expected, level = torch.stack(noisy).squeeze(2), -torch.stack(expected).squeeze(2), 1 - level
    elif name in FLOW_TRAINERS:
        noisy, expected = (FluxPipeline._unpack_latents(tokens, 16, 32, 2) for tokens in (noisy, expected))

    views = [choose_view((32, 16), (32, 16), None, flipped=False)] * 2
    batch = ImageBatch([Draw(0, 0)] * 2, PROMPTS, PROMPTS, views, torch.ones(2), [], [], None, None, None)
    text = model.encode_text(PROMPTS)
    model.load_denoiser()

    stock_text = given[2] if name == "z_image" else named["encoder_hidden_states"]
    torch.testing.assert_close(text["prompt_embeds"], stock_text, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(model.predict(noisy, level, text, batch), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@each_family
def test_it_generates_the_stock_image_with_no_run(name, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, stock = opened(name, models)

    (image,) = model.generate(
        PROMPTS[0], [5], steps=2, **({"height": 16, "width": 16} if name in FLOW_TRAINERS else {})
    )

    assert difference(image, stock_image(stock, PROMPTS[0], 5, **STOCK_SETTINGS.get(name, {}))) <= 1
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@each_family
def test_a_run_records_its_family_and_stock_diffusers_draws_its_samples(name, models, train):
    samples = {"validation_prompt": "a cat", "num_validation_images": 1, "validation_inference_steps": 2}
    output = train(TRAINERS[name], checkpointing_steps=2, learning_rate=0.3 if "klein" in name else 0.05, **samples)
    _, stock = opened(name, models)
    sample, settings = Image.open(output / "samples/step-000002-prompt-0-0.png"), STOCK_SETTINGS.get(name, {})

    assert difference(sample, stock_image(stock, "a cat", image_seed(1, "sample", 0), **settings)) > 1
    stock.load_lora_weights(output)
    assert difference(sample, stock_image(stock, "a cat", image_seed(1, "sample", 0), **settings)) <= 1
    for folder in (output, output / "checkpoint-2"):
        assert json.loads((folder / "steadytrain.json").read_text())["options"]["family"] == name


@each_family
def test_a_model_is_sent_to_its_own_script(name, models):
    for other, family in FAMILIES.items():
        if other != name:
            with pytest.raises(InputError, match=f"use {FAMILIES[name].script}"):
                family.from_pretrained(models[TRAINERS[name]])


@each_family
def test_a_model_of_an_unknown_family_is_sent_to_no_script(name, models, tmp_path):
    index = json.loads((models["flux2_klein"] / "model_index.json").read_text())
    index |= {"_class_name": "Flux2Pipeline", "text_encoder": ["transformers", "Mistral3ForConditionalGeneration"]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))

    with pytest.raises(InputError, match=r"Flux2Pipeline.* for which there is no trainer"):
        FAMILIES[name].from_pretrained(tmp_path)


def test_a_qwen_image_adapter_is_not_exported_as_sd3(tmp_path, capsys):
    layers = [f"transformer.transformer_blocks.{n}.attn.to_{part}" for n in range(2) for part in "qkv"]
    shapes = {"A": (4, 3072), "B": (3072, 4)}
    tensors = {f"{layer}.lora_{half}.weight": torch.ones(shapes[half]) for layer in layers for half in shapes}
    save_file(tensors, tmp_path / ADAPTER)

    with pytest.raises(SystemExit, match="2"):
        steadytrain_command(["export", str(tmp_path)])

    assert "does not show its model family" in capsys.readouterr().err
    assert not (tmp_path / "kohya").exists()


def test_an_export_that_a_family_lacks_is_refused_before_training(train, tmp_path, monkeypatch):
    monkeypatch.delattr(SD3, "kohya")
    with pytest.raises(InputError, match="--export_kohya"):
        train("sd3", export_kohya=True)
    assert not (tmp_path / "out/metrics.jsonl").exists()


@pytest.mark.slow
def test_a_new_family_needs_one_file_and_one_script(models, flags, tmp_path):
    flux = models["flux"]
    shutil.copy(ROOT / "tests/data/new-family/flux.py", tmp_path)
    script = script_path("sd3").read_text().replace("SD3(", "Flux(").replace(", SD3Options)", ")")
    (tmp_path / "train_flux.py").write_text(script.replace("import torch\n", "import torch\nfrom flux import Flux\n"))
    samples = {"validation_prompt": "a cat", "num_validation_images": 1, "validation_inference_steps": 2}

    words = flags("sd3", pretrained_model_name_or_path=flux, learning_rate=0.05, **samples)
    run_command([sys.executable, tmp_path / "train_flux.py", *words])

    stock = DiffusionPipeline.from_pretrained(flux)
    stock.load_lora_weights(tmp_path / "out")
    expected = stock_image(stock, "a cat", image_seed(1, "sample", 0), width=16, height=16)
    assert difference(Image.open(tmp_path / "out/samples/step-000002-prompt-0-0.png"), expected) <= 1
