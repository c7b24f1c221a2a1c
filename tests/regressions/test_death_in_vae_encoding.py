"""SIGSEGV in VAE encoding (diffusers#6695). Its cause is unconfirmed; the likely one is an activation above 2^31."""

import ctypes
import signal

import pytest
import torch
from diffusers import AutoencoderKL, StableDiffusionPipeline
from diffusers.models.autoencoders.vae import Encoder

from steadytrain.core.errors import InputError
from steadytrain.diffusion.encoders.vae import encode_in_chunks
from tests.support.training import accelerate_launch, metrics, run_command, script_path


def encode_and_measure(encode, device, shape):
    """Encode with SD's real VAE, and return the output's shape and the most elements in any activation."""
    with torch.device(device):
        vae = AutoencoderKL(
            block_out_channels=(128, 256, 512, 512),
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            layers_per_block=2,
            sample_size=1024,
        ).half()
        pixels = torch.zeros(shape, dtype=torch.float16)
    sizes = []
    for module in vae.encoder.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_hook(lambda _, given, output: sizes.extend([given[0].numel(), output.numel()]))
    with torch.no_grad():
        return encode(vae, pixels).shape, max(sizes)


def in_chunks(vae, pixels):
    return encode_in_chunks(vae, pixels, torch.float16)


def test_encoding_the_reporters_batch_at_once_passes_32_bit_indices():
    def at_once(vae, pixels):
        return vae.encode(pixels).latent_dist.parameters

    assert encode_and_measure(at_once, "meta", (176, 3, 512, 512))[1] > 5.9e9 > 2**31


@pytest.mark.parametrize("place", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("shape", [(176, 3, 512, 512), (1, 3, 4096, 4352)], ids=["reported batch", "one huge image"])
def test_our_encoding_stays_within_32_bit_indices(place, shape):
    output, largest = encode_and_measure(in_chunks, place, shape)

    assert output == (shape[0], 8, shape[2] // 8, shape[3] // 8)
    assert largest < 2**31


def crash_inside_the_vae():
    Encoder.forward = lambda *arguments: ctypes.string_at(0)


def test_a_native_crash_prints_the_stack_and_the_stage(start, flags):
    job = start("full", flags("full"), prelude=crash_inside_the_vae)

    assert job.exit_codes() == [-signal.SIGSEGV]
    assert "Segmentation fault" in job.output
    assert "<stage: VAE encoding>" in job.output
    assert "train_text_to_image.py" in job.output


def exhaust_memory_inside_the_vae():
    Encoder.forward = lambda *arguments: torch.empty(2**60, dtype=torch.uint8)


def test_running_out_of_memory_names_the_stage_and_the_flags_that_help(start, flags):
    job = start("full", flags("full"), prelude=exhaust_memory_inside_the_vae)

    assert job.exit_codes() == [2]
    assert "out of memory during VAE encoding" in job.output
    assert all(flag in job.output for flag in ("--train_batch_size 1", "--gradient_checkpointing"))
    assert "Traceback" not in job.output


@pytest.mark.parametrize("flag", ["train_data_dir", "pretrained_model_name_or_path"])
def test_the_curly_quote_in_the_posted_path_is_pointed_at(train, pictures, flag):
    with pytest.raises(InputError, match=r"(?s)quotation mark.*\^"):
        train("full", **{flag: f"{pictures}\u201d"})


@pytest.mark.slow
def test_the_reporters_command_trains(device, models, pictures, tmp_path):
    reported = f"""--pretrained_model_name_or_path={models["full"]} --train_data_dir={pictures} --use_ema
        --train_batch_size=1 --gradient_accumulation_steps=4 --gradient_checkpointing --max_train_steps=4
        --learning_rate=1e-05 --max_grad_norm=1 --lr_scheduler=constant --lr_warmup_steps=0 --resolution=16"""

    run_command([*accelerate_launch("--mixed_precision=fp16"), script_path("full"), *reported.split()], cwd=tmp_path)

    assert list(metrics(tmp_path / "sd-model-finetuned")) == [1, 2, 3, 4]
    trained = StableDiffusionPipeline.from_pretrained(tmp_path / "sd-model-finetuned").unet
    assert trained.dtype == torch.float32
    assert all(parameter.isfinite().all() for parameter in trained.parameters())
