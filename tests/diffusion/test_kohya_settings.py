"""The settings that users of kohya's scripts bring along, against stock diffusers and figures worked out here."""

import json
import shutil

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DiffusionPipeline, PNDMScheduler
from PIL import Image

from steadytrain.core.errors import InputError
from steadytrain.diffusion.families.sd import SD
from steadytrain.diffusion.families.sdxl import SDXL
from steadytrain.diffusion.validation import image_seed
from tests.support.image_models import BETAS, write_pictures
from tests.support.training import (
    FLOW_TRAINERS,
    assert_identical,
    differ,
    metrics,
    trained_weights,
)
from tests.support.watching import watch_passes, watch_predictions, watch_updates

SAMPLES = {"validation_prompt": "a cat", "num_validation_images": 1, "validation_inference_steps": 2}
SAMPLES |= {"validation_epochs": 0}


def slow(*trainers):
    return [pytest.param(trainer, marks=pytest.mark.slow) for trainer in trainers]


def assert_sampled_as_by(pipe, output, **arguments):
    generator = torch.Generator().manual_seed(image_seed(1, "sample", 0))
    stock = pipe("a cat", num_inference_steps=2, generator=generator, **arguments).images[0]
    ours = Image.open(output / "samples/step-000002-prompt-0-0.png")
    assert np.abs(np.array(stock, int) - np.array(ours)).max() <= 1


def adapted(output, role):
    return {key.split(".lora_")[0] for key in trained_weights(output) if key.startswith(f"{role}.")}


@pytest.mark.parametrize("negative", [None, *slow("blurry")])
def test_an_adapted_and_skipped_encoder_means_the_same_to_the_stock_pipeline(train, models, monkeypatch, negative):
    passes = watch_passes(monkeypatch)
    run = {"train_text_encoder": True, "clip_skip": 2, "text_encoder_lr": 0.05, "checkpointing_steps": 1}
    output = train(**run, **SAMPLES, validation_negative_prompt=negative)

    pipe = DiffusionPipeline.from_pretrained(models["lora"])
    pipe.load_lora_weights(output / "checkpoint-1")
    vars(pipe.text_encoder).setdefault("text_model", pipe.text_encoder)  # for transformers 5, which diffusers overlooks
    stock, _ = pipe.encode_prompt(passes[1].batch.captions, "cpu", 1, False, clip_skip=1)
    torch.testing.assert_close(passes[1].args[2], stock, rtol=0, atol=1e-4)
    assert len(adapted(output, "text_encoder")) == 4  # the skipped layer could learn nothing
    assert all(tensor.any() for tensor in trained_weights(output).values())

    pipe = DiffusionPipeline.from_pretrained(models["lora"])
    pipe.load_lora_weights(output)
    vars(pipe.text_encoder).setdefault("text_model", pipe.text_encoder)
    assert_sampled_as_by(pipe, output, clip_skip=1, negative_prompt=negative)


def test_each_clip_skip_has_its_own_cache_entries(models):
    last, skipped = (SD.from_pretrained(models["lora"], clip_skip=skip).encode_text(["a"]) for skip in (1, 2))
    assert not torch.allclose(last["prompt_embeds"], skipped["prompt_embeds"])


@pytest.mark.parametrize("trainer", ["lora", *slow("sdxl")])
def test_the_text_encoders_have_their_own_rate(train, monkeypatch, trainer):
    updates = watch_updates(monkeypatch)
    train(trainer, train_text_encoder=True, text_encoder_lr=3e-5, max_train_steps=1)

    unet, *encoders = updates[0].groups
    assert (unet["lr"], {group["lr"] for group in encoders}) == (1e-3, {3e-5})


@pytest.mark.parametrize(("family", "trainer"), [(SD, "lora"), (SDXL, "sdxl")])
def test_long_captions_are_read_in_chunks_and_short_ones_as_ever(models, family, trainer):
    plain, long = (family.from_pretrained(models[trainer], max_token_length=limit) for limit in (None, 225))
    chunks = ["a " * 75, "b " * 75, "c " * 75]  # a token a letter
    apart = plain.encode_text([*chunks, "d"])

    joined = long.encode_text(["".join(chunks) + "e", chunks[0] + "d", "d"])

    for row, order in zip(joined["prompt_embeds"], ([0, 1, 2] * 2, [0, 3] * 3, [3] * 6), strict=True):
        torch.testing.assert_close(row, apart["prompt_embeds"][order].flatten(0, 1))
    if family is SDXL:
        torch.testing.assert_close(joined["pooled_prompt_embeds"], apart["pooled_prompt_embeds"][[0, 0, 3]])
    ours, stock = (np.array(model.generate("d", [1], 2)[0], int) for model in (long, plain))
    assert np.abs(ours - stock).max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["lora", "sdxl"])
def test_the_end_of_a_long_caption_counts_only_with_max_token_length(train, tmp_path, trainer):
    for ending in "xy":
        table = write_pictures(tmp_path / ending, 2) / "metadata.jsonl"
        table.write_text(table.read_text().replace("picture number", "a " * 100 + ending))

    def differs(**run):
        runs = (train(trainer, f"{e}{len(run)}", train_data_dir=tmp_path / e, max_train_steps=1, **run) for e in "xy")
        return differ(*runs)

    assert differs(max_token_length=150)
    assert not differs()


@pytest.mark.parametrize("trainer", ["lora", "sd3", *slow("full", "controlnet", "sdxl_dreambooth", *FLOW_TRAINERS)])
def test_timesteps_keep_to_their_range_and_fill_it(train, monkeypatch, trainer):
    is_flow = trainer in ("sd3", *FLOW_TRAINERS)
    passes = watch_predictions(monkeypatch) if is_flow else watch_passes(monkeypatch)
    train(trainer, min_timestep=200, max_timestep=204, train_batch_size=5, max_train_steps=3)

    levels = torch.cat([seen.level * 1000 if is_flow else seen.args[1] for seen in passes])
    if is_flow:
        assert 200 <= levels.min() < levels.max() - 1 <= 203.001
    else:
        assert set(levels.tolist()) == {200, 201, 202, 203}


def test_zero_terminal_snr_trains_on_pure_noise_and_samples_from_it(train, models, tmp_path, monkeypatch):
    base = shutil.copytree(models["full"], tmp_path / "base")
    PNDMScheduler(**BETAS, skip_prk_steps=True).save_pretrained(base / "scheduler")  # as SD 1.5 has
    index = base / "model_index.json"
    index.write_text(index.read_text().replace("DDIM", "PNDM"))
    passes = watch_passes(monkeypatch)

    run = {"zero_terminal_snr": True, "prediction_type": "v_prediction", "min_timestep": 999}
    output = train("full", pretrained_model_name_or_path=base, **run, **SAMPLES)

    first = passes[0]
    torch.testing.assert_close(first.args[0], first.batch.noise_like(first.latents), rtol=0, atol=1e-6)
    assert metrics(output)[1] == pytest.approx((first.output + first.latents).square().mean().item())
    pipe = DiffusionPipeline.from_pretrained(output)
    assert type(pipe.scheduler) is DDIMScheduler
    assert (pipe.scheduler.alphas_cumprod[-1], pipe.scheduler.config.clip_sample) == (0, False)
    assert_sampled_as_by(pipe, output)
    assert pipe.scheduler.timesteps[0] == 999


def test_prodigy_logs_the_rate_that_it_found(train):
    output = train(optimizer="prodigy", learning_rate=2, adam_beta2=0.5, max_train_steps=5, checkpointing_steps=4)

    found = torch.load(output / "checkpoint-4/optimizer.bin")["param_groups"][0]["d"]
    assert found > 1e-6
    assert (metrics(output, "lr")[1], metrics(output, "lr")[5]) == (2e-6, 2 * found)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["lora", "full", "sdxl", "controlnet", "flux"])
def test_adafactor_takes_the_rate_and_all_the_settings_resume_exactly(train, trainer):
    run = {"optimizer": "Adafactor", "max_train_steps": 3, "min_timestep": 100, "max_timestep": 900}
    if trainer != "flux":
        run |= {"clip_skip": 2, "max_token_length": 150, "zero_terminal_snr": True, "prediction_type": "v_prediction"}
    if trainer not in ("full", "controlnet"):
        run |= {"train_text_encoder": True, "text_encoder_lr": 1e-4, "lora_layers": "all"}
    whole = train(trainer, "whole", checkpointing_steps=1, **run)

    assert_identical(whole, train(trainer, resume_from_checkpoint=whole / "checkpoint-1", **run))
    if trainer == "lora":  # its first update has the size of the rate
        first = trained_weights(whole / "checkpoint-1")
        up = next(tensor for key, tensor in first.items() if key.startswith("unet") and key.endswith("lora_B.weight"))
        assert up.square().mean().sqrt().item() == pytest.approx(1e-3, rel=0.1)
        with pytest.raises(InputError, match="trained with Adafactor, and this run uses AdamW"):
            train(name="other", resume_from_checkpoint=whole / "checkpoint-1", **run | {"optimizer": "AdamW"})


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["lora", "sdxl", "sd3", *FLOW_TRAINERS])
def test_each_preset_adds_a_kind_of_layer_that_learns_and_loads(train, models, trainer):
    presets = ("attention", "all-linear", "all")
    outputs = [train(trainer, preset, lora_layers=preset, max_train_steps=1) for preset in presets]

    pipe = DiffusionPipeline.from_pretrained(models[trainer])
    role = "unet" if hasattr(pipe, "unet") else "transformer"
    attention, linear, everything = (adapted(output, role) for output in outputs)
    kinds = {f"{role}.{name}": type(layer) for name, layer in getattr(pipe, role).named_modules()}
    assert all(".attn" in name or ".attention." in name for name in attention)
    assert attention < linear <= everything
    assert {kinds[name] for name in linear} == {torch.nn.Linear}
    assert {kinds[name] for name in everything - linear} == ({torch.nn.Conv2d} if role == "unet" else set())
    assert all(tensor.any() for tensor in trained_weights(outputs[2]).values())
    pipe.load_lora_weights(outputs[2])
    assert sum(hasattr(layer, "lora_A") for layer in getattr(pipe, role).modules()) == len(everything)


def test_impossible_settings_are_refused_before_a_model_loads(train, models, tmp_path, monkeypatch):
    monkeypatch.setattr("steadytrain.diffusion.pretrained.pipeline.PretrainedPipeline.load", None)
    edm = shutil.copytree(models["sdxl"], tmp_path / "edm")
    index = json.loads((edm / "model_index.json").read_text()) | {"scheduler": ["diffusers", "EDMEulerScheduler"]}
    (edm / "model_index.json").write_text(json.dumps(index))
    for trainer, change, message in (
        ("lora", {"clip_skip": 3}, "--clip_skip must be at most 2"),
        ("lora", {"max_token_length": 300}, "at most 225"),
        ("lora", {"zero_terminal_snr": True}, "needs --prediction_type v_prediction"),
        ("lora", {"min_timestep": 500, "max_timestep": 500}, "must be below --max_timestep"),
        ("lora", {"optimizer": "AdamW8bit"}, "--use_8bit_adam"),
        ("sdxl_dreambooth", {"pretrained_model_name_or_path": edm, "max_timestep": 9}, "--max_timestep does not apply"),
    ):
        with pytest.raises(InputError, match=message):
            train(trainer, **change)
