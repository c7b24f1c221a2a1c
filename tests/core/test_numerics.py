"""Precision has one source, and nothing non-finite is stepped on or saved."""

import itertools
import shutil

import pytest
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from safetensors.torch import load_file, save_file

from steadytrain.core.checkpoints.format import open_checkpoint
from steadytrain.core.errors import InputError, NumericalError
from steadytrain.diffusion.encoders.latents import CachedVAE
from tests.support.training import ADAPTER, checkpoint_names, metrics, trained_weights
from tests.support.watching import watch_passes, watch_updates

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
SAMPLES = {"validation_prompt": "x", "validation_steps": 1, "num_validation_images": 1, "validation_inference_steps": 1}


@pytest.mark.slow_except("lora")
@pytest.mark.parametrize(("precision", "source"), [("fp16", "launcher"), ("bf16", "flag")])
@pytest.mark.parametrize("trainer", ["lora", "full", "sdxl", "sd3"])
def test_trained_weights_are_float32_after_validation_and_resume(
    device, train, monkeypatch, trainer, precision, source
):
    run = {"checkpointing_steps": 2, "train_text_encoder": trainer in ("sdxl", "sd3") or None, **SAMPLES}
    if source == "flag":
        run["mixed_precision"] = precision
    else:
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", precision)
    passes, updates = watch_passes(monkeypatch), watch_updates(monkeypatch)

    train(trainer, **run)
    output = train(trainer, max_train_steps=4, resume_from_checkpoint="latest", **run)

    assert {seen.output.dtype for seen in passes} == {DTYPES[precision]}
    assert len(updates) >= 2
    assert all(update.dtypes == {torch.float32} for update in updates)
    assert {tensor.dtype for tensor in trained_weights(output).values()} == {torch.float32}


def test_small_updates_register_under_bf16(device, train):
    output = train("sd3", mixed_precision="bf16", learning_rate=1e-4, max_train_steps=3, checkpointing_steps=1)

    first, last = trained_weights(output / "checkpoint-1"), trained_weights(output)
    moved = torch.cat([(first[key] != last[key]).flatten() for key in first if "lora_A" in key])
    assert moved.float().mean() > 0.95


def test_fp8_is_refused(train, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp8")

    with pytest.raises(InputError, match=r"(?i)fp8"):
        train()


def test_a_nan_loss_names_step_samples_and_stage_and_keeps_the_checkpoint(device, train, tmp_path, monkeypatch):
    encode, poisoned, steps = CachedVAE.encode, [], itertools.count(1)

    def poison_the_fourth_step(codec, batch):
        if next(steps) >= 4:
            poisoned.extend(batch.names)
            return encode(codec, batch) * torch.nan
        return encode(codec, batch)

    monkeypatch.setattr(CachedVAE, "encode", poison_the_fourth_step)
    with pytest.raises(NumericalError) as failure:
        train(max_train_steps=5, checkpointing_steps=1, checkpoints_total_limit=1)

    for fact in ("at step 4,", poisoned[0], "the input of unet.conv_in", "checkpoint of step 3 is kept"):
        assert fact in str(failure.value)
    assert open_checkpoint(tmp_path / "out" / "checkpoint-3").step == 3
    assert checkpoint_names(tmp_path / "out") == {"checkpoint-2", "checkpoint-3"}
    assert list(metrics(tmp_path / "out")) == [1, 2, 3]
    assert not (tmp_path / "out" / ADAPTER).exists()


@pytest.mark.parametrize(("role", "module"), [("vae", "encoder.conv_out"), ("text_encoder", "final_layer_norm")])
def test_a_nan_in_a_frozen_model_is_traced_to_it_and_exits_with_3(start, flags, models, tmp_path, role, module):
    base = shutil.copytree(models["lora"], tmp_path / "base")
    path = next((base / role).glob("*.safetensors"))
    tensors = {
        key: tensor * torch.nan if f"{module}.bias" in key else tensor for key, tensor in load_file(path).items()
    }
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, path, {"format": "pt"})

    job = start("lora", flags(pretrained_model_name_or_path=base))

    assert job.exit_codes() == [3]
    assert f"the output of {role}." in job.output
    assert module in job.output
    assert "Traceback" not in job.output


def test_a_diverging_run_keeps_the_checkpoint_from_before_it_diverged(train, tmp_path):
    train(checkpointing_steps=2)

    with pytest.raises(NumericalError):
        train(
            learning_rate=1e30,
            max_train_steps=9,
            checkpointing_steps=1,
            checkpoints_total_limit=1,
            resume_from_checkpoint="latest",
        )

    assert "checkpoint-2" in checkpoint_names(tmp_path / "out")


def test_weights_that_are_not_finite_are_never_saved(train, tmp_path):
    with pytest.raises(NumericalError, match="not finite, so it was not saved"):
        train(learning_rate=1e300, max_train_steps=1)

    assert checkpoint_names(tmp_path / "out") == set()
    assert not (tmp_path / "out" / ADAPTER).exists()


def scale_gradients(monkeypatch, factor):
    forward = UNet2DConditionModel.forward

    def amplified(*arguments):
        output = forward(*arguments)
        if output.sample.requires_grad:
            output.sample.register_hook(lambda gradient: gradient * factor)
        return output

    monkeypatch.setattr(UNet2DConditionModel, "forward", amplified)


def test_an_fp16_overflow_is_skipped_and_counted_until_the_scale_fits(device, train, monkeypatch, capsys):
    scale_gradients(monkeypatch, 200)
    updates = watch_updates(monkeypatch)

    output = train(mixed_precision="fp16", max_train_steps=8)

    skipped = metrics(output, "skipped_steps")[8]
    assert 0 < skipped < 8
    assert len(updates) == 8 - skipped
    assert list(metrics(output, "grad_norm").values()).count(None) == skipped
    assert f"{skipped} steps were skipped" in capsys.readouterr().out
    assert all(tensor.isfinite().all() for tensor in trained_weights(output).values())


@pytest.mark.parametrize(("precision", "message"), [("fp16", "after 16 overflows in a row"), ("no", "At step 1 ")])
def test_a_gradient_that_no_scale_can_cure_stops_the_run(device, train, monkeypatch, precision, message):
    scale_gradients(monkeypatch, torch.inf)

    with pytest.raises(NumericalError, match=message):
        train(mixed_precision=precision, max_train_steps=40, train_batch_size=1)


def test_a_model_that_lacks_weights_is_refused_rather_than_filled_at_random(train, models, tmp_path):
    base = shutil.copytree(models["lora"], tmp_path / "base")
    tensors = AutoencoderKL.from_pretrained(models["lora"] / "vae").state_dict()
    del tensors["encoder.conv_in.weight"]
    save_file(tensors, base / "vae" / "diffusion_pytorch_model.safetensors")

    with pytest.raises(InputError, match=r"encoder\.conv_in\.weight"):
        train(pretrained_model_name_or_path=base)


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_only_a_gpu_gets_pinned_batches_tf32_and_channels_last_weights(device, train, monkeypatch, precision):
    passes, updates = watch_passes(monkeypatch), watch_updates(monkeypatch)
    try:
        train(mixed_precision=precision, allow_tf32=True, max_train_steps=1, no_cache=True)
        uses_tf32 = torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")

    on_gpu, weight = device == "cuda", passes[0].model.conv_in.weight
    assert (passes[0].batch.fresh_pixels.is_pinned(), uses_tf32) == (on_gpu, on_gpu)
    assert weight.is_contiguous(memory_format=torch.channels_last) == (on_gpu and precision == "bf16")
    assert updates[0].groups[0]["fused"]


def test_a_model_that_the_last_step_ruins_does_not_end_in_success_or_cost_a_checkpoint(train, tmp_path):
    run = {"eval_steps": 1, "checkpointing_steps": 1, "checkpoints_total_limit": 1, "resume_from_checkpoint": "latest"}
    train(max_train_steps=1, **run)

    with pytest.raises(NumericalError, match="last eval_loss is nan"):
        train(learning_rate=1e30, **run)
    assert (tmp_path / "out" / "checkpoint-1").is_dir()


@pytest.mark.parametrize("is_native", [True, False])
def test_the_summary_says_when_a_cpu_emulates_the_precision(train, monkeypatch, capsys, is_native):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: is_native)
    train(mixed_precision="bf16", max_train_steps=0)

    assert ("no bf16 arithmetic" in capsys.readouterr().out) != is_native
