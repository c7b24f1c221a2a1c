"""Checkpoints that a release wrote resume in every later one. Never write the stored files anew."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support.image_models import sd_pipeline
from tests.support.training import ROOT, assert_identical, trained_weights
from tests.support.watching import watch_passes

SMALLEST_UNET = {
    "block_out_channels": (4,),
    "down_block_types": ("DownBlock2D",),
    "up_block_types": ("UpBlock2D",),
    "mid_block_type": None,
    "norm_num_groups": 2,
}
WRITTEN_WITH = {
    "lora": {"rank": 2, "lora_alpha": 4, "mixed_precision": "fp16"},
    "sd3": {"rank": 1, "use_dora": True, "lora_layers": "to_v", "train_text_encoder": True},
    "full": {"use_ema": True},
}
# With no rate and next to no gradient, a step only lets the moments decay.
ONE_IDLE_STEP = {"learning_rate": 0, "max_grad_norm": 1e-30, "max_train_steps": 3, "checkpointing_steps": 1}


@pytest.mark.parametrize("trainer", WRITTEN_WITH)
def test_format_version_1_resumes_whole(train, tmp_path, monkeypatch, trainer):
    stored = shutil.copytree(ROOT / "tests/data/format-1" / trainer, tmp_path / "out") / "checkpoint-2"
    run = WRITTEN_WITH[trainer] | ONE_IDLE_STEP | ({"text_encoder_lr": 0} if trainer == "sd3" else {})
    if trainer == "full":
        sd_pipeline(**SMALLEST_UNET).save_pretrained(tmp_path / "base")
        run["pretrained_model_name_or_path"] = tmp_path / "base"
    passes = watch_passes(monkeypatch)

    output = train(trainer, seed=None, resume_from_checkpoint="latest", **run)

    resumed = output / "checkpoint-3"
    assert_identical(stored, resumed)
    assert [seen.batch.names for seen in passes] == [["picture-0.png"]]
    before, after = (torch.load(folder / "optimizer.bin")["state"] for folder in (stored, resumed))
    assert {place: state["step"] for place, state in after.items()} == dict.fromkeys(before, 3)
    for place, moments in before.items():
        torch.testing.assert_close(after[place]["exp_avg"], 0.9 * moments["exp_avg"], rtol=1e-5, atol=1e-20)
    if trainer == "lora":
        assert torch.load(resumed / "scaler.pt")["_growth_tracker"] == 3
    if trainer == "full":
        average, decay = load_file(stored / "unet_ema/diffusion_pytorch_model.safetensors"), 3 / 12
        expected = {name: weight.lerp(average[name], decay) for name, weight in trained_weights(stored).items()}
        torch.testing.assert_close(trained_weights(output), expected, rtol=0, atol=1e-6)
