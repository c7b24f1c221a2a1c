"""NaN from the first step, then 'loss scale already at minimum' (FaithDiff#34): a VAE that overflows fp16."""

import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from steadytrain.core.errors import NumericalError
from tests.support.image_models import make_overflow_in_fp16, sdxl_pipeline, tiny_unet, tiny_vae
from tests.support.training import ADAPTER, accelerate_launch, metrics, run_command, script_path, trained_weights


@pytest.fixture
def overflowing_vae(tmp_path):
    make_overflow_in_fp16(sdxl_pipeline().vae).save_pretrained(tmp_path / "vae")
    return tmp_path / "vae"


@pytest.mark.slow
def test_an_fp16_vae_drives_deepspeeds_loss_scale_to_its_minimum(device, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", device)
    loss_scaler = pytest.importorskip("deepspeed.runtime.fp16.loss_scaler")
    monkeypatch.setattr(loss_scaler.dist, "get_rank", lambda: 0)  # asked only for a log line
    scaler = loss_scaler.DynamicLossScaler(2**16, 1000, 1, delayed_shift=1, consecutive_hysteresis=False)
    vae = make_overflow_in_fp16(tiny_vae()).to(device, torch.float16).requires_grad_(False)
    unet = tiny_unet().to(device, torch.float16)
    pixels, text = (torch.randn(shape, device=device).half() for shape in ((1, 3, 16, 16), (1, 4, 32)))
    losses = []

    def train():
        for _ in range(100):
            unet.zero_grad()
            losses.append(unet(vae.encode(pixels).latent_dist.sample(), 10, text).sample.float().square().mean())
            (losses[-1] * scaler.cur_scale).backward()
            scaler.update_scale(any(not parameter.grad.isfinite().all() for parameter in unet.parameters()))

    with pytest.raises(Exception, match="loss scale already at minimum"):
        train()
    assert len(losses) == 17
    assert all(loss.isnan() for loss in losses)


def assert_sound_run(output):
    assert all(math.isfinite(loss) for loss in metrics(output).values())
    assert all(tensor.isfinite().all() and tensor.any() for tensor in trained_weights(output).values())
    assert np.asarray(Image.open(output / "samples" / "step-000004-prompt-0-0.png")).std() > 1


FP16_RUN = {"max_train_steps": 4, "validation_prompt": "x", "num_validation_images": 1, "validation_inference_steps": 2}


def test_the_sdxl_script_trains_with_that_vae_as_a_separate_model(device, flags, overflowing_vae, tmp_path):
    arguments = flags("sdxl", pretrained_vae_model_name_or_path=overflowing_vae, **FP16_RUN)

    done = run_command([*accelerate_launch("--mixed_precision=fp16"), script_path("sdxl"), *arguments])

    assert done.stdout.count("The VAE overflows in fp16") == 1
    assert_sound_run(tmp_path / "out")


@pytest.mark.parametrize("trainer", ["lora", "full", "sdxl", "sd3"])
def test_every_script_trains_with_that_fault_in_the_base_models_own_vae(
    device, train, models, tmp_path, trainer, capsys
):
    base = shutil.copytree(models[trainer], tmp_path / "base")
    make_overflow_in_fp16(type(tiny_vae()).from_pretrained(models[trainer] / "vae")).save_pretrained(base / "vae")

    output = train(trainer, pretrained_model_name_or_path=base, mixed_precision="fp16", **FP16_RUN)

    assert capsys.readouterr().err.count("The VAE overflows in fp16") == 1
    assert_sound_run(output)


def test_an_overflow_in_the_trained_model_stops_the_first_step_and_names_the_module(device, train, tmp_path):
    pipeline = sdxl_pipeline()
    with torch.no_grad():
        pipeline.unet.mid_block.resnets[0].conv2.weight *= 5e5
    pipeline.save_pretrained(tmp_path / "base")

    with pytest.raises(NumericalError) as failure:
        train("sdxl", pretrained_model_name_or_path=tmp_path / "base", mixed_precision="fp16", max_train_steps=30)

    for fact in ("at step 1,", "unet.mid_block.resnets.0.conv2", "finite outputs reach", "65504", "bf16"):
        assert fact in str(failure.value)
    assert not (tmp_path / "out" / ADAPTER).exists()
    assert metrics(train("sdxl", pretrained_model_name_or_path=tmp_path / "base", mixed_precision="bf16"))
