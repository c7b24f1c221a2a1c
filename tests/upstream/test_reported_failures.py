"""Each reported image failure, on upstream's real script and on ours, with the same command line."""

import re
import sys

import diffusers.utils
import pytest
import torch
from diffusers import AutoencoderKL

from tests.support.image_models import make_overflow_in_fp16, sd3_pipeline, sd_pipeline, tiny_vae, write_pictures
from tests.support.processes import allow_deepspeed_fp16, deepspeed
from tests.support.training import SCRIPTS, assert_alike, run_command, script_path, trained_weights

LAUNCH = """
import runpy, sys
import diffusers.utils
from steadytrain.check.cpu_fp16 import take_gpu_path_on_cpu
from steadytrain.isolation.patching import ImportHooks
diffusers.utils.check_min_version = lambda version: None
{prelude}
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
SIZE_MISMATCH = (
    r"size mismatch for text_model.encoder.layers.0.self_attn.\w_proj.lora_A.default.weight: copying a param with "
    r"shape torch.Size\(\[4, 1280\]\) from checkpoint, the shape in current model is torch.Size\(\[4, 768\]\)"
)
REPORT_FIRST_ACTIVATION = """
import os
from diffusers.models.autoencoders.vae import Encoder
def report(encoder, pixels):
    print("elements:", pixels[:, 0].numel() * encoder.conv_in.out_channels, flush=True)
    os._exit(0)
Encoder.forward = report
"""


@pytest.fixture
def run_both(examples, flags, device, monkeypatch, tmp_path):
    """Return upstream's finished process and ours. They write to tmp_path / "upstream" and tmp_path / "ours"."""

    def run(trainer, launcher_precision="no", prelude="", **changes):
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launcher_precision)
        sides = [
            ("upstream", examples / f"{SCRIPTS[trainer]}.py", f"take_gpu_path_on_cpu(ImportHooks())\n{prelude}"),
            ("ours", script_path(trainer), prelude),
        ]
        changes |= {"report_to": None, "caption_files": None}
        return [
            run_command(
                [sys.executable, "-c", LAUNCH.format(prelude=start), script, *flags(trainer, name, **changes)],
                expect=None if name == "upstream" else 0,
                cwd=tmp_path,
            )
            for name, script, start in sides
        ]

    return run


def has_learned(output):
    return all(tensor.isfinite().all() and tensor.any() for tensor in trained_weights(output).values())


def test_attempting_to_unscale_fp16_gradients(run_both, tmp_path):
    upstream, _ = run_both("lora", "fp16", max_train_steps=4)

    assert "ValueError: Attempting to unscale FP16 gradients" in upstream.stdout
    assert has_learned(tmp_path / "ours")


def test_sd3_does_not_resume_with_trained_text_encoders(run_both, release, bare_pictures, tmp_path):
    sd3_pipeline(widths=(768, 1280), text_width=2048).save_pretrained(tmp_path / "base")  # upstream goes by these
    settings = {"pretrained_model_name_or_path": tmp_path / "base", "instance_data_dir": bare_pictures}
    settings |= {"train_text_encoder": True, "checkpointing_steps": 1}
    upstream, _ = run_both("sd3", **settings, max_train_steps=1)
    assert upstream.returncode == 0, upstream.stdout

    upstream, _ = run_both("sd3", **settings, max_train_steps=2, resume_from_checkpoint="latest")

    assert re.search(r"(?s)Traceback.*in load_model_hook", upstream.stdout), upstream.stdout
    if release == "0.30.0":  # the reporter's
        assert "RuntimeError: Error(s) in loading state_dict for CLIPTextModelWithProjection:" in upstream.stdout
        assert re.search(SIZE_MISMATCH, upstream.stdout), upstream.stdout
    assert has_learned(tmp_path / "ours" / "checkpoint-2")


def test_the_vae_gets_an_activation_past_32_bit_indices(run_both, tmp_path):
    """The crash itself is unconfirmed, so this shows its likely cause, and stops before the memory is needed."""
    pipeline = sd_pipeline()
    pipeline.vae = AutoencoderKL(block_out_channels=(128,))
    pipeline.save_pretrained(tmp_path / "base")
    pictures = write_pictures(tmp_path / "pictures", count=176, sizes=[(16, 16)])
    settings = {"pretrained_model_name_or_path": tmp_path / "base", "train_data_dir": pictures}

    both = run_both("full", prelude=REPORT_FIRST_ACTIVATION, **settings, train_batch_size=176, resolution=512)

    upstream, ours = (int(re.findall(r"elements: (\d+)", done.stdout)[0]) for done in both)
    assert ours < 2**31 < upstream


def test_nan_from_the_first_step_with_a_vae_that_overflows_fp16(run_both, tmp_path):
    torch.manual_seed(0)
    make_overflow_in_fp16(tiny_vae()).save_pretrained(tmp_path / "vae")

    upstream, _ = run_both(
        "sdxl", pretrained_vae_model_name_or_path=tmp_path / "vae", mixed_precision="fp16", max_train_steps=4
    )

    assert set(re.findall(r"step_loss=([\w.]+)", upstream.stdout)) == {"nan"}, upstream.stdout
    assert upstream.returncode == 0
    assert not has_learned(tmp_path / "upstream")
    assert has_learned(tmp_path / "ours")


def test_loss_scale_already_at_minimum_under_deepspeed(examples, device, start, flags, tmp_path):
    torch.manual_seed(0)
    make_overflow_in_fp16(tiny_vae()).save_pretrained(tmp_path / "vae")
    run = {"pretrained_vae_model_name_or_path": tmp_path / "vae", "mixed_precision": "fp16", "max_train_steps": 20}
    job, ours = {"environment": deepspeed(device), "prelude": allow_any_release_and_fp16}, tmp_path / "ours"

    upstream = start(examples / f"{SCRIPTS['sdxl']}.py", flags("sdxl", "upstream", **run, report_to=None), **job)
    assert upstream.exit_codes() == [1]
    start("sdxl", flags("sdxl", "ours", **run, checkpointing_steps=16), **job).succeed()
    start("sdxl", flags("sdxl", "resumed", **run, resume_from_checkpoint=ours / "checkpoint-16"), **job).succeed()

    assert "Current loss scale already at minimum - cannot decrease scale anymore" in upstream.output
    assert max(map(int, re.findall(r"(\d+)/20 ", upstream.output))) == 17
    assert has_learned(ours)
    assert_alike(ours, tmp_path / "resumed")


def allow_any_release_and_fp16():
    diffusers.utils.check_min_version = lambda version: None
    allow_deepspeed_fp16()
