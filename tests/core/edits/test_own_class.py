"""A denoiser class of the script's own gets the base model's weights, and what it saves loads again."""

import functools

import pytest
import torch
from diffusers import UNet2DConditionModel
from diffusers.configuration_utils import register_to_config

from steadytrain.api import InputError
from steadytrain.api.images import SD, PipelineWeights


class WithSignature(UNet2DConditionModel):
    @functools.wraps(UNet2DConditionModel.__init__)
    def __init__(self, **config):
        super().__init__(**config)
        self.hint = torch.nn.Linear(3, 4)


class WithKeywords(UNet2DConditionModel):
    @register_to_config
    def __init__(self, hint_width=3, **config):
        super().__init__(**config)
        self.hint = torch.nn.Linear(hint_width, 4)


def opened(folder, kind):
    model = SD.from_pretrained(folder)
    model.use_denoiser_class(kind)
    return model


@pytest.mark.parametrize("kind", [WithSignature, WithKeywords])
def test_it_begins_as_the_base_model_and_loads_again(models, tmp_path, kind):
    model = opened(models["full"], kind)
    unet = model.load_denoiser(trainable=True)

    base = UNet2DConditionModel.from_pretrained(models["full"] / "unet").state_dict()
    assert type(unet) is kind
    torch.testing.assert_close(unet.state_dict(), base | unet.hint.state_dict(prefix="hint."), rtol=0, atol=0)

    unet.hint.weight.data += 1
    PipelineWeights(model.pipeline, unet).export(tmp_path)

    torch.testing.assert_close(opened(tmp_path, kind).load_denoiser().state_dict(), unet.state_dict(), rtol=0, atol=0)
    if kind is WithSignature:
        torch.testing.assert_close(kind.from_pretrained(tmp_path, subfolder="unet").state_dict(), unet.state_dict())
    with pytest.raises(InputError, match=rf"use_denoiser_class\({kind.__name__}\)"):
        SD.from_pretrained(tmp_path).load_denoiser()


@pytest.mark.parametrize("layer", [torch.nn.Sequential(torch.nn.Conv2d(4, 8, 3)), torch.nn.Conv2d(5, 8, 3)])
def test_no_weight_of_the_base_model_is_dropped(models, layer):
    class Changed(UNet2DConditionModel):
        def __init__(self, **config):
            super().__init__(**config)
            self.conv_in = layer

    with pytest.raises(InputError, match=r"Changed has no place for the base model's conv_in\."):
        opened(models["full"], Changed).load_denoiser()


def test_another_class_or_a_late_call_is_refused(models):
    with pytest.raises(InputError, match="no subclass of UNet2DConditionModel"):
        opened(models["full"], torch.nn.Linear)
    model = SD.from_pretrained(models["full"])
    model.load_denoiser()
    with pytest.raises(InputError, match="too late"):
        model.use_denoiser_class(WithSignature)
