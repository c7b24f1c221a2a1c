"""A base model that cannot be trained as it lies is refused with the reason, before the denoiser loads."""

import json
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from steadytrain.api import Runtime
from steadytrain.api.images import SD, SDXL, Flux1, QwenImage
from steadytrain.commands.demo.shipped import DEMO_BASE_MODEL
from steadytrain.core.errors import InputError
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline, import_pipeline_class
from tests.support.image_models import sd_pipeline
from tests.support.original_layout import in_fp8
from tests.support.training import assert_identical, metrics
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


def published(models, tmp_path, trainer, unet=None, **changes):
    """Copy a tiny model, with the changes in its index that a published one has."""
    base = shutil.copytree(models[trainer], tmp_path / "base")
    edits = {base / "model_index.json": changes} | ({base / "unet/config.json": unet} if unet else {})
    for path, more in edits.items():
        path.write_text(json.dumps(json.loads(path.read_text()) | more))
    return base


@pytest.mark.parametrize(
    ("trainer", "index"),
    [
        ("lora", {"_class_name": "StableDiffusionInpaintPipeline"}),
        ("lora", {"_class_name": "StableDiffusionInstructPix2PixPipeline"}),
        ("sdxl", {"_class_name": "StableDiffusionXLImg2ImgPipeline", "text_encoder": [None, None]}),  # the refiner
        ("sdxl", {"text_encoder": ["kolors", "ChatGLMModel"], "text_encoder_2": [None, None]}),  # it calls itself SDXL
        ("flux", {"_class_name": "FluxControlPipeline"}),
        ("qwen_image", {"_class_name": "QwenImageEditPlusPipeline"}),
    ],
)
def test_a_model_for_another_task_is_sent_to_no_script(models, tmp_path, trainer, index):
    base = published(models, tmp_path, trainer, **index)
    for family in (SD, SDXL, Flux1, QwenImage):
        with pytest.raises(InputError, match=f"It is a {index.get('_class_name', '')}.* no trainer here"):
            family.from_pretrained(base)


def test_kontext_is_sent_to_its_own_script(models, tmp_path):
    with pytest.raises(InputError, match="use train_dreambooth_lora_flux_kontext"):
        Flux1.from_pretrained(published(models, tmp_path, "flux", _class_name="FluxKontextPipeline"))


def test_a_run_that_began_on_a_model_of_another_class_resumes(train, models, tmp_path):
    base = published(models, tmp_path, "lora")
    train(pretrained_model_name_or_path=base, max_train_steps=1)
    index = base / "model_index.json"
    index.write_text(index.read_text().replace("StableDiffusionPipeline", "LatentConsistencyModelPipeline"))

    assert list(metrics(train(pretrained_model_name_or_path=base, resume_from_checkpoint="latest"))) == [1, 2]


def test_another_way_of_sampling_is_the_same_model(models, tmp_path):
    base = published(models, tmp_path, "sdxl", _class_name="StableDiffusionXLImg2ImgPipeline")
    assert SDXL.from_pretrained(base).pipeline.has("unet")
    with pytest.raises(InputError, match=r"use train_text_to_image_lora_sdxl\.py"):
        SD.from_pretrained(base)


def test_playground_is_sent_to_the_script_that_knows_its_schedule(models, tmp_path):
    with pytest.raises(InputError, match=r"use train_dreambooth_lora_sdxl\.py"):
        SD.from_pretrained(published(models, tmp_path, "sdxl", scheduler=["diffusers", "EDMEulerScheduler"]))


def test_an_editing_model_opens_in_a_script_that_fills_its_channels(models, tmp_path):
    base = published(models, tmp_path, "lora", {"in_channels": 8}, _class_name="StableDiffusionInstructPix2PixPipeline")
    options = SD.options_class(pretrained_model_name_or_path=str(base))
    assert SD(Runtime.local(), options, extra_channels=4).pipeline.config("unet")["in_channels"] == 8
    with pytest.raises(InputError, match="takes 8 channels, and this script gives 9"):
        SD(Runtime.local(), options, extra_channels=5)


def test_a_quantized_repository_is_refused_when_it_is_opened(models, tmp_path):
    base = published(models, tmp_path / "a", "lora", {"quantization_config": {"quant_method": "bitsandbytes"}})
    with pytest.raises(InputError, match=r"already quantized, by bitsandbytes.*--quantize_base"):
        SD.from_pretrained(base)

    (weights,) = published(models, tmp_path / "b", "flux").glob("transformer/*.safetensors")
    save_file(in_fp8(load_file(weights), "weight_scale")[0], weights.with_name("scaled"))
    weights.with_name("scaled").replace(weights)
    with pytest.raises(InputError, match=r"already quantized.*weight_scale"):
        Flux1.from_pretrained(weights.parents[1])

    (tmp_path / "flux1-dev-Q4_0.gguf").write_bytes(b"GGUF")
    with pytest.raises(InputError, match="holds GGUF files"):
        Flux1.from_pretrained(tmp_path)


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
