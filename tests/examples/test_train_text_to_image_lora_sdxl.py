"""The SDXL trainer's conditioning and flags."""

import numpy as np
import pytest
import torch
from diffusers import StableDiffusionXLPipeline
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from steadytrain.core.errors import InputError
from steadytrain.core.randomness import derive_seed, seeded_generator
from tests.support.image_models import tiny_vae
from tests.support.training import ADAPTER, differ, metrics, trained_weights
from tests.support.watching import resized_mirrored_cropped, watch_passes


@pytest.mark.parametrize("train_text_encoder", [True, False])
def test_the_conditioning_is_the_pipelines_and_tells_the_real_crop(
    train, models, pictures, monkeypatch, train_text_encoder
):
    passes = watch_passes(monkeypatch)
    train(
        "sdxl",
        train_batch_size=5,
        random_flip=True,
        learning_rate=0,
        no_cache=True,
        train_text_encoder=train_text_encoder,
    )
    pipeline = StableDiffusionXLPipeline.from_pretrained(models["sdxl"])

    for seen in passes:
        batch, extra = seen.batch, seen.kwargs["added_cond_kwargs"]
        tokens, _, pooled, _ = pipeline.encode_prompt(batch.captions, do_classifier_free_guidance=False)
        torch.testing.assert_close((seen.args[2], extra["text_embeds"]), (tokens, pooled))
        for name, view, told, pixels in zip(
            batch.names, batch.views, extra["time_ids"].int().tolist(), batch.pixels, strict=True
        ):
            assert told[:2] + told[4:] == [*Image.open(pictures / name).size[::-1], 16, 16]
            expected = resized_mirrored_cropped(pictures / name, view._replace(top=told[2], left=told[3]))
            torch.testing.assert_close(pixels / 127.5 - 1, expected, atol=0.01, rtol=0)
    assert any(
        view.flipped and view.left != 4 and view.original == (24, 16) for seen in passes for view in seen.batch.views
    )


def test_accumulation_does_not_stretch_the_schedule(train):
    output = train(
        "sdxl",
        max_train_steps=4,
        train_batch_size=1,
        gradient_accumulation_steps=2,
        lr_scheduler="linear",
        lr_warmup_steps=0,
    )

    assert list(metrics(output, "lr").values()) == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])


@pytest.mark.parametrize("level", ["", "text_model."])
def test_an_upstream_checkpoint_keeps_encoder_1_under_either_key_spelling(train, models, tmp_path, level):
    pipeline, tensors, parameters = StableDiffusionXLPipeline.from_pretrained(models["sdxl"]), {}, []
    for role in ("unet", "text_encoder", "text_encoder_2"):
        model = getattr(pipeline, role).requires_grad_(False)
        layers = ["to_q", "to_k", "to_v", "to_out.0"] if role == "unet" else ["q_proj", "k_proj", "v_proj", "out_proj"]
        model.add_adapter(LoraConfig(r=4, lora_alpha=4, target_modules=layers, init_lora_weights=False))
        parameters += [parameter for parameter in model.parameters() if parameter.requires_grad]
        for key, tensor in get_peft_model_state_dict(model).items():
            tensors[f"{role}.{level + key.removeprefix('text_model.') if role == 'text_encoder' else key}"] = tensor
    optimizer = torch.optim.AdamW(parameters, lr=0)
    sum(parameter.sum() for parameter in parameters).backward()
    optimizer.step()
    (folder := tmp_path / "out" / "checkpoint-1").mkdir(parents=True)
    old_names = {
        key.replace("_proj.lora_A", "_proj.lora_linear_layer.down").replace(
            "_proj.lora_B", "_proj.lora_linear_layer.up"
        ): tensor
        for key, tensor in tensors.items()
    }
    save_file(old_names, folder / ADAPTER)
    torch.save(optimizer.state_dict(), folder / "optimizer.bin")
    (folder / "random_states_0.pkl").touch()

    resumed = trained_weights(train("sdxl", train_text_encoder=True, learning_rate=0, resume_from_checkpoint="latest"))

    key = "encoder.layers.0.self_attn.q_proj.lora_B.weight"
    assert torch.equal(resumed[f"text_encoder.text_model.{key}"], tensors[f"text_encoder.{level}{key}"])


def test_a_separate_vae_is_used(train, tmp_path):
    tiny_vae().save_pretrained(tmp_path / "vae")

    assert differ(train("sdxl", "own"), train("sdxl", pretrained_vae_model_name_or_path=tmp_path / "vae"))


def test_debug_loss_reports_each_images_own_loss(train):
    output = train("sdxl", debug_loss=True, report_to="tensorboard", train_batch_size=5, max_train_steps=1)

    events = EventAccumulator(str(output / "logs" / "text2image-fine-tune")).Reload()
    losses = [events.Scalars(f"loss_for_picture-{number}.png")[0].value for number in range(5)]
    assert len(set(losses)) == 5
    assert sum(losses) / 5 == pytest.approx(metrics(output)[1])


def test_npu_attention_is_refused_elsewhere(train):
    with pytest.raises(InputError, match="needs an Ascend NPU"):
        train("sdxl", enable_npu_flash_attention=True)


def test_samples_follow_a_model_that_encodes_the_empty_prompt(train, models, tmp_path):
    pipeline = StableDiffusionXLPipeline.from_pretrained(models["sdxl"], force_zeros_for_empty_prompt=False)
    pipeline.save_pretrained(tmp_path / "base")
    samples = {"validation_prompt": "x", "num_validation_images": 1, "validation_inference_steps": 2}

    output = train("sdxl", pretrained_model_name_or_path=tmp_path / "base", learning_rate=0, **samples)

    drawn = pipeline("x", num_inference_steps=2, generator=seeded_generator(derive_seed(1, "sample", 0))).images[0]
    ours = Image.open(output / "samples" / "step-000002-prompt-0-0.png")
    assert np.abs(np.asarray(drawn, dtype=int) - np.asarray(ours)).max() <= 1
