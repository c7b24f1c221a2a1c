"""'Attempting to unscale FP16 gradients' (diffusers#6363): fp16 from accelerate's config left the adapter in fp16."""

import pytest
import torch
from peft import LoraConfig

from tests.support.image_models import tiny_unet
from tests.support.training import accelerate_launch, metrics, run_command, script_path, trained_weights


def test_an_adapter_left_in_the_frozen_weights_precision_cannot_be_unscaled(device):
    unet = tiny_unet().requires_grad_(False).to(device, torch.float16)
    unet.add_adapter(LoraConfig(r=4, target_modules=["to_q"]))
    optimizer = torch.optim.AdamW([parameter for parameter in unet.parameters() if parameter.requires_grad])
    scaler = torch.amp.GradScaler(device)

    with torch.autocast(device, torch.float16):
        output = unet(torch.randn(1, 4, 8, 8, device=device), 10, torch.randn(1, 77, 32, device=device)).sample
    scaler.scale(output.float().square().mean()).backward()

    with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
        scaler.step(optimizer)


@pytest.mark.slow
def test_the_reporters_command_trains(device, models, pictures, tmp_path):
    config = tmp_path / "accelerate.yaml"
    config.write_text("compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nmixed_precision: fp16\n")
    reported = f"""--pretrained_model_name_or_path={models["lora"]} --dataset_name={pictures} --resolution=16
        --train_batch_size=2 --max_train_steps=6 --checkpointing_steps=3 --learning_rate=1e-4 --lr_scheduler=constant
        --lr_warmup_steps=0 --noise_offset=0.05 --cache_dir={tmp_path / "cache"} --report_to=wandb --seed=1"""
    samples = ["--validation_prompt", "cat icon", "--validation_inference_steps=2"]

    launch = accelerate_launch("--config_file", config)
    done = run_command([*launch, script_path("lora"), *reported.split(), *samples], cwd=tmp_path)

    output = tmp_path / "sd-model-finetuned-lora"
    assert "fp16 (from accelerate launch or its config file)" in done.stdout
    assert "failed" not in done.stdout
    assert list(metrics(output)) == [1, 2, 3, 4, 5, 6]
    assert (output / "checkpoint-6" / "scaler.pt").exists()
    weights = trained_weights(output)
    assert {tensor.dtype for tensor in weights.values()} == {torch.float32}
    assert all(tensor.isfinite().all() and tensor.any() for tensor in weights.values())
