"""NaN from the first step, then 'loss scale already at minimum' (FaithDiff#34): a VAE that overflows fp16."""

import math
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from steadytrain.core.errors import NumericalError
from tests.support.image_models import make_overflow_in_fp16, sdxl_pipeline, tiny_vae
from tests.support.processes import allow_deepspeed_fp16, deepspeed
from tests.support.training import (
    ADAPTER,
    accelerate_launch,
    assert_alike,
    metrics,
    run_command,
    script_path,
    trained_weights,
)

FP16_RUN = {"max_train_steps": 4, "validation_prompt": "x", "num_validation_images": 1, "validation_inference_steps": 2}


@pytest.fixture
def overflowing_vae(tmp_path):
    make_overflow_in_fp16(sdxl_pipeline().vae).save_pretrained(tmp_path / "vae")
    return tmp_path / "vae"


VAE_IN_FP16 = """
import sys, torch
from accelerate import Accelerator
from diffusers import AutoencoderKL
accelerator = Accelerator(mixed_precision="fp16")
accelerator.state.deepspeed_plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 1
vae = AutoencoderKL.from_pretrained(sys.argv[1]).requires_grad_(False).to(accelerator.device, torch.float16)
model = torch.nn.Conv2d(4, 4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
for step in range(100):
    latents = vae.encode(torch.randn(1, 3, 16, 16).to(vae.device, vae.dtype)).latent_dist.sample()
    loss = model(latents).float().square().mean()
    print(f"loss={loss.item()}", flush=True)
    accelerator.backward(loss)
"""


@pytest.mark.slow
def test_an_fp16_vae_drives_deepspeeds_loss_scale_to_its_minimum(device, start, overflowing_vae, tmp_path):
    (script := tmp_path / "train.py").write_text(VAE_IN_FP16)

    job = start(script, [str(overflowing_vae)], environment=deepspeed(device), prelude=allow_deepspeed_fp16)

    assert job.exit_codes() == [1]
    assert "loss scale already at minimum" in job.output
    assert re.findall(r"loss=(\S+)", job.output) == ["nan"] * 18  # 17 steps are skipped, and the next one fails


@pytest.mark.slow
def test_the_sdxl_script_trains_and_resumes_with_that_vae_under_deepspeed(
    device, start, flags, overflowing_vae, tmp_path
):
    run = FP16_RUN | {"pretrained_vae_model_name_or_path": overflowing_vae, "mixed_precision": "fp16"}
    job, out = {"environment": deepspeed(device), "prelude": allow_deepspeed_fp16}, tmp_path / "out"

    output = start("sdxl", flags("sdxl", **run, checkpointing_steps=2), **job).succeed().output
    start("sdxl", flags("sdxl", "resumed", **run, resume_from_checkpoint=out / "checkpoint-2"), **job).succeed()

    assert "DeepSpeed ZeRO-2" in output
    assert_sound_run(out)
    assert_alike(out, tmp_path / "resumed", tolerance=0 if device == "cpu" else 2e-5)


def assert_sound_run(output):
    assert all(math.isfinite(loss) for loss in metrics(output).values())
    assert all(tensor.isfinite().all() and tensor.any() for tensor in trained_weights(output).values())
    assert np.asarray(Image.open(output / "samples" / "step-000004-prompt-0-0.png")).std() > 1


@pytest.mark.slow
def test_the_sdxl_script_trains_with_that_vae_as_a_separate_model(device, flags, overflowing_vae, tmp_path):
    arguments = flags("sdxl", pretrained_vae_model_name_or_path=overflowing_vae, **FP16_RUN)

    done = run_command([*accelerate_launch("--mixed_precision=fp16"), script_path("sdxl"), *arguments])

    assert done.stdout.count("The VAE overflows in fp16") == 1
    assert_sound_run(tmp_path / "out")


@pytest.mark.slow_except("sdxl", "full")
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
