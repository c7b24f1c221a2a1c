"""Diffusion-DPO: its loss is the paper's, it resumes exactly, and it comes to prefer the chosen images."""

import json
import math
import shutil

import pytest
import torch
from diffusers import DDPMScheduler, StableDiffusionPipeline
from PIL import Image

from steadytrain.api import InputError
from steadytrain.commands.copy import copy_script
from steadytrain.commands.demo.shipped import DEMO_BASE_MODEL, DEMO_HELD_OUT_PHOTOS, DEMO_PROMPT, DEMO_TRAINING_PHOTOS
from tests.support.training import ROOT, assert_alike, assert_identical, metrics, run_file

SCRIPT = ROOT / "examples/research/train_dpo.py"


@pytest.fixture
def dpo_flags(flags, pairs):
    preferences = {"train_data_dir": pairs, "rejected_image_column": "conditioning_image"}
    return lambda name, **changes: flags("lora", name, **preferences | changes)


def test_the_copy_command_offers_it(tmp_path):
    with pytest.raises(InputError, match=r"one of: .*train_dpo"):
        copy_script("another_script", tmp_path)


def test_it_starts_at_its_reference_and_resumes_exactly(dpo_flags, tmp_path):
    settings = {"train_text_encoder": True, "gradient_checkpointing": True, "checkpointing_steps": 1}

    run_file(SCRIPT, dpo_flags("whole", **settings))
    run_file(SCRIPT, dpo_flags("resumed", resume_from_checkpoint=tmp_path / "whole/checkpoint-1"))

    losses = metrics(tmp_path / "whole")
    assert losses[1] == pytest.approx(math.log(2), abs=1e-3)
    assert losses[2] != pytest.approx(math.log(2), abs=1e-2)
    assert_identical(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.slow
def test_two_processes_train_as_one_does(dpo_flags, start, tmp_path):
    script = tmp_path / SCRIPT.name  # the VAE's own draw depends on how a step is split
    script.write_text(
        SCRIPT.read_text().replace("_image_column])\n            noise", "_image_column], False)\n            noise")
    )
    settings = {"train_batch_size": 1, "gradient_checkpointing": True, "beta_dpo": 10, "adam_epsilon": 1e-5}

    job = start(script, dpo_flags("two", **settings), ranks=2)
    run_file(script, dpo_flags("one", gradient_accumulation_steps=2, **settings))

    job.succeed()
    assert_alike(tmp_path / "one", tmp_path / "two")


def with_rejects(photos, folder):
    """Pair each photo with itself upside down."""
    shutil.copytree(photos, folder)
    (folder / "rejected").mkdir()
    rows = [json.loads(line) for line in (folder / "metadata.jsonl").read_text().splitlines()]
    for row in rows:
        row["rejected_image"] = f"rejected/{row['file_name']}"
        Image.open(folder / row["file_name"]).rotate(180).save(folder / row["rejected_image"])
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@torch.no_grad()
def denoising_errors(pipe, paths):
    """Give the stock pipeline's error on each image, at the same ten noise levels."""
    scheduler, timesteps = DDPMScheduler.from_config(pipe.scheduler.config), torch.arange(50, 1000, 100)
    text, errors = pipe.encode_prompt(DEMO_PROMPT, "cpu", 10, False)[0], []
    for path in paths:
        pixels = pipe.image_processor.preprocess(Image.open(path).convert("RGB"), 32, 32)
        latents = (pipe.vae.encode(pixels).latent_dist.mean * pipe.vae.config.scaling_factor).repeat(10, 1, 1, 1)
        noise = torch.randn(latents.shape, generator=torch.Generator().manual_seed(0))
        is_velocity = scheduler.config.prediction_type == "v_prediction"
        target = scheduler.get_velocity(latents, noise, timesteps) if is_velocity else noise
        prediction = pipe.unet(scheduler.add_noise(latents, noise, timesteps), timesteps, text).sample
        errors.append((prediction - target).square().mean())
    return torch.stack(errors)


@pytest.mark.slow
def test_it_comes_to_prefer_the_chosen_images(flags, tmp_path):
    held_out = with_rejects(DEMO_HELD_OUT_PHOTOS, tmp_path / "held-out")
    data = {"train_data_dir": with_rejects(DEMO_TRAINING_PHOTOS, tmp_path / "pairs"), "eval_data_dir": held_out}
    settings = {"resolution": 32, "train_batch_size": 8, "max_train_steps": 40, "learning_rate": 1e-3, "beta_dpo": 100}

    run_file(SCRIPT, flags(pretrained_model_name_or_path=DEMO_BASE_MODEL, **data, **settings))

    pipe = StableDiffusionPipeline.from_pretrained(DEMO_BASE_MODEL).to(torch.float32)
    sides = [sorted(folder.glob("*.png")) for folder in (held_out, held_out / "rejected")]
    before = [denoising_errors(pipe, paths) for paths in sides]
    pipe.load_lora_weights(tmp_path / "out")
    chosen, rejected = (denoising_errors(pipe, paths) - base for paths, base in zip(sides, before, strict=True))
    assert (chosen < rejected).float().mean() >= 0.9
    assert metrics(tmp_path / "out", "eval_accuracy")[40] > 0.75
