"""Size mismatch in CLIPTextModelWithProjection on resume (diffusers#8955): hooks told the encoders apart by class."""

import os
import signal
import subprocess

import pytest
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict

from tests.support.image_models import clip
from tests.support.training import (
    accelerate_launch,
    assert_alike,
    checkpoint_names,
    metrics,
    script_path,
    train_in_process,
    trained_weights,
    wait_for_step,
)


def test_hooks_that_go_by_class_load_one_encoders_adapter_into_the_other(device, tmp_path):
    accelerator = Accelerator()
    encoders = [clip(32), clip(48)]
    for encoder in encoders:
        encoder.add_adapter(LoraConfig(r=4, target_modules=["q_proj"]))
    accelerator.prepare(*encoders)
    by_class = {}

    def save(models, weights, folder):
        by_class.update({type(model): get_peft_model_state_dict(model) for model in models})

    def load(models, folder):
        for model in models:
            set_peft_model_state_dict(model, by_class[type(model)])

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)
    accelerator.save_state(tmp_path)

    with pytest.raises(RuntimeError, match=r"(?s)CLIPTextModelWithProjection.*size mismatch"):
        accelerator.load_state(tmp_path)


@pytest.mark.slow
def test_the_reporter_stops_with_ctrl_c_adds_a_validation_prompt_and_resumes(
    device, models, pictures, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    reported = f"""--pretrained_model_name_or_path={models["sd3"]} --instance_data_dir={pictures}
        --instance_prompt=sks --resolution=18 --train_batch_size=1 --train_text_encoder
        --gradient_accumulation_steps=16 --optimizer=adamw --learning_rate=1e-6 --text_encoder_lr=1e-6
        --lr_scheduler=cosine --lr_warmup_steps=3 --max_train_steps=10 --rank=32 --seed=42 --gradient_checkpointing
        --resume_from_checkpoint latest --center_crop --report_to=wandb --checkpointing_steps 2
        --checkpoints_total_limit 3 --lora_dropout=0.1""".split()
    stopped, unbroken = tmp_path / "sd3-dreambooth", tmp_path / "unbroken"

    command = [*accelerate_launch(), script_path("sd3"), *reported]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as launcher:
        try:
            wait_for_step(launcher, stopped, 3)
        finally:
            os.killpg(launcher.pid, signal.SIGINT)  # as a terminal does
        printed = launcher.stdout.read()  # to the end, as accelerate 1.15's launcher does not wait for the script
    last = max(metrics(stopped))
    assert f"Step {last} is saved" in printed
    assert last < 10
    assert f"checkpoint-{last}" in checkpoint_names(stopped)

    quiet = [*reported, "--report_to=none"]
    samples = ["--validation_prompt=sks", "--validation_epochs=1", "--validation_inference_steps=1"]
    train_in_process("sd3", [*quiet, *samples, "--num_validation_images=1"])
    train_in_process("sd3", [*quiet, f"--output_dir={unbroken}"])

    assert "--resolution 18 is rounded down to 16" in capsys.readouterr().out
    exact = device == "cpu"  # the launched half did not ask for deterministic GPU kernels
    assert_alike(stopped, unbroken, tolerance=0 if exact else 2e-6)
    assert metrics(stopped) == pytest.approx(metrics(unbroken), rel=0 if exact else 1e-2, abs=0)
    assert (stopped / "samples" / "step-000010.png").exists()
    for folder in (stopped, stopped / "checkpoint-10"):
        roles = {key.partition(".")[0] for key in trained_weights(folder)}
        assert roles == {"transformer", "text_encoder", "text_encoder_2"}
