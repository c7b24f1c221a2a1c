"""What matters only on a GPU: the range of fp16, and the masks that decide on an attention kernel."""

import shutil

import pytest
import torch
from diffusers import ZImageTransformer2DModel
from peft import LoraConfig
from PIL import Image

from steadytrain.core.engine.runtime import Runtime
from steadytrain.diffusion.families.family import Family
from steadytrain.diffusion.families.qwen_image import QwenImage
from steadytrain.diffusion.families.z_image import ZImage


def opened(family, folder, precision="no"):
    return family.from_pretrained(folder, Runtime.local(precision, "cpu"), max_sequence_length=64)


@pytest.mark.parametrize(
    "loud", [("feed_forward.w3", "feed_forward.w2"), ("attention.to_v", "attention.to_out.0"), ()], ids=str
)
def test_z_image_gives_float32s_gradients_in_fp16(models, tmp_path, loud):
    folder = shutil.copytree(models["z_image"], tmp_path / "base")
    stored = ZImageTransformer2DModel.from_pretrained(models["z_image"] / "transformer")
    for name in loud:
        stored.layers[0].get_submodule(name).weight.data *= 1000
    stored.save_pretrained(folder / "transformer")

    def gradient(precision):
        model = opened(ZImage, folder, precision)
        text, denoiser = model.encode_text(["a cat"]), model.load_denoiser()
        denoiser.add_adapter(LoraConfig(r=2, target_modules=[*model.lora_layers, "w2", "w3"]))
        trained, generator = [item for item in denoiser.parameters() if item.requires_grad], torch.manual_seed(0)
        for item in trained:
            item.data = torch.randn(item.shape, generator=generator) / 10
        with torch.autocast("cpu", torch.float16, enabled=precision == "fp16"):
            output = model.predict(torch.randn(1, 4, 8, 8), torch.tensor([0.5]), text, None)
        return torch.cat([part.flatten() for part in torch.autograd.grad(output.float().square().sum(), trained)])

    found, expected = gradient("fp16"), gradient("no")

    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(("name", "place"), [("attention", "to_v"), ("feed_forward", "w3")])
def test_z_image_in_fp16_has_the_same_outliers_for_int8(models, name, place):
    pytest.importorskip("bitsandbytes")

    def outliers(precision):
        block = opened(ZImage, models["z_image"], precision).load_denoiser(quantize="int8").layers[0]
        part, found = block.get_submodule(name), []
        states = torch.ones(1, 4, block.dim, dtype=block.ffn_norm2.weight.dtype)
        states[..., 3] = 30
        part.get_submodule(place).register_forward_pre_hook(
            lambda layer, given: found.extend((given[0][0, 0] >= layer.state.threshold).nonzero().tolist())
        )
        part(states)
        return found

    assert outliers("fp16") == outliers("no") == [[3]]


def test_class_images_that_overflow_fp16_are_drawn_in_float32(train, tmp_path, monkeypatch, capsys):
    generate_with, types = Family.generate_with, []

    def overflowing(model, denoiser, *arguments):
        types.append(denoiser.dtype)
        if len(types) == 2:
            denoiser.proj_out.weight.data *= torch.inf
        return generate_with(model, denoiser, *arguments)

    monkeypatch.setattr(Family, "generate_with", overflowing)
    monkeypatch.setattr("steadytrain.diffusion.class_images.CLASS_IMAGE_STEPS", 1)
    prior = {"with_prior_preservation": True, "class_prompt": "a", "class_data_dir": tmp_path / "class"}

    train("sd3", num_class_images=2, sample_batch_size=1, prior_generation_precision="fp16", max_train_steps=1, **prior)

    assert types == [torch.float16, torch.float16, torch.float32]
    assert [bool(Image.open(path).getbbox()) for path in (tmp_path / "class").iterdir()] == [True, True]
    assert "generated in float32" in capsys.readouterr().err


def test_qwen_image_gets_a_mask_only_if_there_is_padding(models):
    model, masks = opened(QwenImage, models["qwen_image"]), []
    model.load_denoiser().register_forward_pre_hook(
        lambda _, given, named: masks.append(named["encoder_hidden_states_mask"]), with_kwargs=True
    )
    noisy, level = torch.randn(1, model.space.channels, 4, 4).expand(2, -1, -1, -1), torch.tensor([0.5, 0.5])

    plain, padded = (
        model.predict(noisy, level, model.encode_text(["a cat", other]), None) for other in ("a cat", "a longer text")
    )

    assert masks[0] is None
    assert not masks[1].all()
    torch.testing.assert_close(plain[0], padded[0])
