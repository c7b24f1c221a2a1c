"""A base model that cannot be trained as it lies is refused with the reason, before the denoiser loads."""

import shutil

import diffusers
import pytest
import torch

from steadytrain.api import Runtime
from steadytrain.api.images import SD
from steadytrain.commands.demo.shipped import DEMO_BASE_MODEL
from steadytrain.core.errors import InputError
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline, import_pipeline_class
from tests.support.image_models import sd_pipeline
from tests.support.training import assert_identical
from tests.support.watching import count_calls

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer/tokenizer.json", None, "holds no vocabulary"),
        ("tokenizer/tokenizer.json", LFS_POINTER, "git lfs pull"),
        ("text_encoder/model.safetensors", LFS_POINTER, "git lfs pull"),
        ("vae/diffusion_pytorch_model.safetensors", None, "no ordinary weight files"),
    ],
)
def test_an_incomplete_download(train, models, tmp_path, monkeypatch, name, content, message):
    path = shutil.copytree(models["lora"], tmp_path / "base") / name
    path.write_text(content) if content else path.unlink()
    loads = count_calls(monkeypatch, PretrainedPipeline, "load")

    with pytest.raises(InputError, match=message):
        train(pretrained_model_name_or_path=tmp_path / "base")
    assert "unet" not in [call[1] for call in loads]


def test_an_inpainting_model_and_a_vae_in_one_file(train, models, tmp_path):
    sd_pipeline(in_channels=9).save_pretrained(tmp_path / "inpainting")

    with pytest.raises(InputError, match="takes 9 channels, and this script gives 4"):
        train(pretrained_model_name_or_path=tmp_path / "inpainting")
    with pytest.raises(InputError, match="is not a folder"):
        train("sdxl", pretrained_vae_model_name_or_path=models["sdxl"] / "vae" / "diffusion_pytorch_model.safetensors")


@pytest.mark.parametrize(
    "name", ["EDMDPMSolverMultistepScheduler", "EDMEulerScheduler", "FlowMatchEulerDiscreteScheduler"]
)
def test_a_model_of_another_noise_schedule(train, models, tmp_path, name):
    base = shutil.copytree(models["sdxl"], tmp_path / "base")
    getattr(diffusers, name)().save_pretrained(base / "scheduler")

    with pytest.raises(InputError, match=f"{name}, has another noise schedule"):
        train("sdxl", pretrained_model_name_or_path=base, prediction_type="epsilon")


def test_a_cache_that_holds_only_the_needed_files_serves_offline(train, models, hub, tmp_path, monkeypatch):
    base = shutil.copytree(models["lora"], tmp_path / "base")
    (base / "text_encoder" / "model.safetensors.index.fp16.json").write_text("{}")
    hub.host("me/base", base)
    online = train(name="online", pretrained_model_name_or_path="me/base")
    (unneeded,) = (tmp_path / "hf" / "hub").rglob("*.index.fp16.json")
    unneeded.unlink()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    assert_identical(online, train(pretrained_model_name_or_path="me/base"))


def test_a_class_from_a_later_release_names_the_library_to_upgrade(train, models, tmp_path):
    base = shutil.copytree(models["lora"], tmp_path / "base")
    index = base / "model_index.json"
    index.write_text(index.read_text().replace("CLIPTextModel", "LaterTextModel"))

    with pytest.raises(InputError, match=r"transformers\.LaterTextModel.*pip install --upgrade transformers"):
        train(pretrained_model_name_or_path=base)
    with pytest.raises(InputError, match=f"LaterPipeline. It needs a newer diffusers than {diffusers.__version__}"):
        import_pipeline_class("LaterPipeline")


@pytest.mark.parametrize("flag", ["resolution", "num_validation_images"])
def test_an_absurd_size_is_refused_at_once(train, flag):
    with pytest.raises(InputError, match=f"--{flag} must be at most"):
        train(aspect_buckets=True, **{flag: 10**9})


def test_the_demos_model_loads():
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(DEMO_BASE_MODEL)
    stock = pipeline.encode_prompt("a photo of trousers", "cpu", 1, False)[0]

    ours = SD.from_pretrained(DEMO_BASE_MODEL, Runtime.local(device="cpu")).encode_text(["a photo of trousers"])

    torch.testing.assert_close(ours["prompt_embeds"], stock)
