"""Every trainer on a stand-in for a GPU, which fails wherever a tensor is on the wrong device."""

import shutil
from unittest.mock import Mock

import pytest
import torch

from steadytrain.core.loop.run import Run
from steadytrain.core.models.transfer import to_device
from steadytrain.parler.modeling.decoder import FEWEST_SKIPPED_ON_A_GPU
from tests.support.image_models import write_pictures
from tests.support.pretend_gpu import pretend_gpu
from tests.support.speech import tiny_parler, train_parler, write_clips
from tests.support.training import FLOW_TRAINERS, ROOT, assert_alike

SAMPLES = {"validation_prompt": "x", "num_validation_images": 1, "validation_inference_steps": 2, "eval_steps": 2}
FEATURES = {
    "lora": {"snr_gamma": 5, "noise_offset": 0.1, "use_dora": True, "export_kohya": True},
    "full": {"use_ema": True, "offload_ema": True, "foreach_ema": True, "dream_training": True},
    "sdxl": {"train_text_encoder": True, "prediction_type": "v_prediction", "debug_loss": True},
    "sd3": {"train_text_encoder": True, "with_prior_preservation": True, "class_prompt": "y", "num_class_images": 1},
    "controlnet": {"validation_image": ROOT / "docs/demo.png"},
    "flux_kontext": {"validation_image": ROOT / "docs/demo.png"},
    "sdxl_dreambooth": {"do_edm_style_training": True},
    **{name: {"caption_column": "text", "timestep_shift": "auto"} for name in FLOW_TRAINERS},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "precision"),
    [
        ("lora", "fp16"),
        ("full", "fp16"),
        ("sdxl", "bf16"),
        ("sd3", "no"),
        *((name, "no") for name in list(FEATURES)[4:]),
    ],
)
def test_an_image_run_trains_validates_and_resumes(train, monkeypatch, tmp_path, capsys, trainer, precision):
    run = FEATURES[trainer] | SAMPLES | {"mixed_precision": precision, "checkpointing_steps": 1, "center_crop": True}
    run |= {"class_data_dir": tmp_path / "class"} if trainer == "sd3" else {}
    with pretend_gpu(monkeypatch):
        unbroken = train(trainer, **run)
        resumed = train(trainer, "resumed", resume_from_checkpoint=unbroken / "checkpoint-1", **run)

    assert "failed" not in capsys.readouterr().err
    assert (resumed / "samples" / "step-000002.png").exists()
    assert_alike(unbroken, resumed, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "features"),
    [
        ("v1", {"dtype": "float16", "gradient_checkpointing": True}),
        ("rope_gqa", {"dtype": "bfloat16", "freeze_text_encoder": True}),
        ("v1", {"use_lora": True, "use_dora": True}),
    ],
    ids=["whole", "frozen T5", "LoRA"],
)
def test_a_speech_run_encodes_trains_speaks_and_resumes(monkeypatch, tmp_path, layout, features):
    clips, model = write_clips(tmp_path / "clips", 4), tiny_parler(tmp_path / "model", layout, dropout=0.1)
    run = {"model_name_or_path": model, "train_dataset_name": clips, "max_steps": 2, "save_steps": 1, **features}
    speaking = {"do_train": True, "do_eval": True, "eval_split_name": "train", "predict_with_generate": True}
    speaking |= {"max_length": 12, "asr_model_name_or_path": tmp_path / "none", "compute_clap_similarity_metric": False}
    first, second = tmp_path / "unbroken", tmp_path / "resumed"
    with pretend_gpu(monkeypatch):
        train_parler(output_dir=first, **run, **speaking)
        train_parler(output_dir=second, resume_from_checkpoint=first / "checkpoint-1", **run)

    assert len(list((first / "samples").rglob("*.wav"))) == 4
    assert_alike(first, second, 0)


def waits_by_pass(monkeypatch, gpu):
    """Return a list that gets, for each forward and backward pass, the lines at which it waited for the device."""
    passes, backward = [], Run.backward

    def watched(run, *arguments):
        gpu.waits.clear()
        backward(run, *arguments)
        passes.append(list(gpu.waits))

    monkeypatch.setattr(Run, "backward", watched)
    return passes


@pytest.mark.slow_except("lora", "flux", "qwen_image")
@pytest.mark.parametrize("trainer", FEATURES)
def test_a_pass_over_cached_images_never_waits_for_the_device(train, monkeypatch, trainer):
    with pretend_gpu(monkeypatch) as gpu:
        passes = waits_by_pass(monkeypatch, gpu)
        train(trainer, train_batch_size=5, mixed_precision="fp16", center_crop=True)

    assert passes == [[], []]


@pytest.mark.slow
def test_masks_and_long_captions_reach_the_device_without_waiting(train, pairs, monkeypatch, tmp_path):
    folder = shutil.copytree(pairs, tmp_path / "masked")
    shutil.copy(folder / "picture-0.png", folder / "picture-0-masklabel.png")
    run = {"masked_loss": True, "max_token_length": 150, "clip_skip": 2, "optimizer": "adafactor"}
    with pretend_gpu(monkeypatch) as gpu:
        passes = waits_by_pass(monkeypatch, gpu)
        train(train_data_dir=folder, train_batch_size=5, center_crop=True, **run)
        train("controlnet", "controlnet", train_data_dir=folder, max_train_steps=1, **run)

    assert passes[:2] == [[], []]


def test_a_pass_over_random_crops_never_waits_for_the_device(train, monkeypatch, tmp_path):
    folder = write_pictures(tmp_path / "wide", 4, [(40, 16)])
    with pretend_gpu(monkeypatch) as gpu:
        passes = waits_by_pass(monkeypatch, gpu)
        train(train_data_dir=folder, train_batch_size=4, mixed_precision="bf16")

    assert passes == [[], []]


def test_filling_the_cache_waits_once_for_the_images_and_once_for_the_captions(train, monkeypatch):
    monkeypatch.setattr("steadytrain.diffusion.data.splits.MOST_CAPTIONS_AHEAD", 2)
    monkeypatch.setattr("steadytrain.diffusion.encoders.latents.MOST_IMAGES_AHEAD", 2)
    with pretend_gpu(monkeypatch) as gpu:
        passes = waits_by_pass(monkeypatch, gpu)
        train(train_batch_size=5, center_crop=True)

    assert [len(waits) for waits in passes] == [2, 0]


@pytest.mark.parametrize(("device_type", "waits"), [("cuda", False), ("mps", True)])
def test_only_cuda_gets_copies_that_do_not_wait(device_type, waits):
    tensor = Mock()
    to_device(tensor, torch.device(device_type))

    tensor.to.assert_called_once_with(torch.device(device_type), non_blocking=not waits)
    assert not [path for path in (ROOT / "src").rglob("*.py") if "non_blocking=True" in path.read_text("utf-8")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spread", "least_tokens", "waits"),
    [(0.3, FEWEST_SKIPPED_ON_A_GPU, 0), (0.0, 1, 1), (0.3, 1, 3)],
    ids=["a small batch", "a large one with little padding", "a large one with much"],
)
def test_a_speech_pass_waits_only_where_padding_may_be_worth_skipping(
    monkeypatch, tmp_path, spread, least_tokens, waits
):
    clips = write_clips(tmp_path / "clips", 4, seconds=0.3, spread=spread)
    run = {"model_name_or_path": tiny_parler(tmp_path / "model"), "train_dataset_name": clips}
    monkeypatch.setattr("steadytrain.parler.modeling.decoder.FEWEST_SKIPPED_ON_A_GPU", least_tokens)
    with pretend_gpu(monkeypatch) as gpu:
        passes = waits_by_pass(monkeypatch, gpu)
        train_parler(
            output_dir=tmp_path / "out", max_steps=2, per_device_train_batch_size=4, freeze_text_encoder=True, **run
        )

    assert len(passes[-1]) == waits


def test_the_stand_in_refuses_what_a_gpu_refuses(monkeypatch):
    with pretend_gpu(monkeypatch):
        here, there = torch.ones(2), torch.ones(2).to("cuda")
        for mistake in (lambda: here + there, there.numpy, lambda: here[there.long()]):
            with pytest.raises(AssertionError, match="GPU"):
                mistake()
        assert (there * torch.tensor(2.0))[here.long()].cpu().numpy().tolist() == [2, 2]
