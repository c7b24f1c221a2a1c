"""Consistency and adversarial distillation resume exactly, and draw better in two steps than the base does."""

from types import SimpleNamespace

import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler, LCMScheduler, StableDiffusionPipeline
from PIL import Image

from steadytrain.api.images import denoising_target, split_prediction
from steadytrain.commands.copy import copy_script
from steadytrain.commands.demo.shipped import DEMO_BASE_MODEL
from tests.support.training import ROOT, assert_identical, differ, run_file
from tests.support.watching import count_calls

PROMPT = "a photo of a t-shirt"
SETTINGS = {
    "consistency": {"max_train_steps": 80, "train_batch_size": 8, "learning_rate": 5e-3, "ema_decay": 0.5}
    | {"teacher_guidance_scale": 2, "teacher_steps": 6},
    "adversarial": {"max_train_steps": 130, "train_batch_size": 16, "learning_rate": 1.5e-3, "discriminator_lr": 3e-3},
}


@pytest.mark.parametrize("kind", ["epsilon", "v_prediction"])
def test_a_perfect_prediction_splits_into_the_latents_and_the_noise(kind):
    scheduler, timesteps = DDPMScheduler(prediction_type=kind), torch.tensor([10, 600])
    latents, noise = torch.randn(2, 2, 4, 3, 3)

    noisy, perfect = (
        scheduler.add_noise(latents, noise, timesteps),
        denoising_target(scheduler, latents, noise, timesteps),
    )

    torch.testing.assert_close(split_prediction(scheduler, noisy, perfect, timesteps), (latents, noise))


@pytest.mark.slow
@pytest.mark.parametrize("method", SETTINGS)
def test_a_copy_resumes_exactly_and_samples_as_its_adapter_needs(flags, tmp_path, monkeypatch, method):
    copy_script(f"train_{method}", tmp_path)
    script, whole = tmp_path / f"train_{method}.py", tmp_path / "whole"
    samples = {"validation_prompt": "x", "num_validation_images": 1, "eval_steps": 3}
    sampler_steps = count_calls(monkeypatch, LCMScheduler, "set_timesteps")

    run_file(script, flags("lora", "whole", max_train_steps=3, checkpointing_steps=1, gradient_checkpointing=True))
    run_file(script, flags("lora", max_train_steps=3, resume_from_checkpoint=whole / "checkpoint-1", **samples))

    assert differ(whole, whole / "checkpoint-1")
    assert_identical(whole, tmp_path / "out")
    assert sampler_steps


def draw(steps, guidance, sampler=DDIMScheduler, adapter=None, count=64, seed=1):
    pipe = StableDiffusionPipeline.from_pretrained(DEMO_BASE_MODEL)
    pipe.scheduler = sampler.from_config(pipe.scheduler.config)
    if adapter:
        pipe.load_lora_weights(adapter)
    settings = {"num_inference_steps": steps, "guidance_scale": guidance, "num_images_per_prompt": count}
    images = pipe(PROMPT, **settings, generator=torch.Generator().manual_seed(seed), output_type="np").images
    return torch.tensor(images).mean(dim=-1)


def energy_distance(first, second):
    """Between two sets of images, in pixels. It is near 0 for sets of one kind, and grows with blur or lost variety."""
    first, second = first.flatten(1), second.flatten(1)
    return (2 * torch.cdist(first, second).mean() - torch.pdist(first).mean() - torch.pdist(second).mean()).item()


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """The base's own images in twelve steps: half to train on, and half to measure by. Neither has a new subject."""
    folder, (training, held_out) = tmp_path_factory.mktemp("drawn"), draw(12, 2, count=128, seed=0).chunk(2)
    for number, image in enumerate(training):
        Image.fromarray((image * 255).round().byte().numpy()).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(PROMPT)
    in_two_steps = (draw(2, guidance, sampler) for guidance in (1, 2) for sampler in (DDIMScheduler, LCMScheduler))
    best = min(energy_distance(images, held_out) for images in in_two_steps)
    return SimpleNamespace(folder=folder, held_out=held_out, best_in_two_steps=best)


@pytest.mark.slow
@pytest.mark.parametrize("method", SETTINGS)
def test_two_steps_come_closer_to_the_teachers_twelve_than_any_two_of_the_base(flags, tmp_path, teacher, method):
    settings = {"pretrained_model_name_or_path": DEMO_BASE_MODEL, "train_data_dir": teacher.folder, "resolution": 32}
    settings |= {"seed": 0, "rank": 16, "lr_scheduler": "linear", "lr_warmup_steps": 0}

    run_file(ROOT / f"examples/research/train_{method}.py", flags(**settings | SETTINGS[method]))

    distance = energy_distance(draw(2, 1, LCMScheduler, tmp_path / "out"), teacher.held_out)
    assert distance < {"consistency": 0.7, "adversarial": 0.9}[method] * teacher.best_in_two_steps
