"""With its adapters switched off, the model in training is the base model."""

import pytest
import torch
from diffusers import UNet2DConditionModel

from steadytrain.api import AdapterOptions, Adapters
from steadytrain.core.models.compile import CompileSettings, compile_models
from tests.support.image_models import tiny_unet


@pytest.fixture
def adapted(request):
    """A base model, a copy with adapters that have learned something, and those."""
    torch.manual_seed(0)
    base = tiny_unet().requires_grad_(False)
    unet = UNet2DConditionModel.from_config(base.config)
    unet.load_state_dict(base.state_dict())
    adapters = Adapters(AdapterOptions(use_dora=getattr(request, "param", False)), seed=0)
    adapters.attach("unet", unet, ["to_q", "to_v", "conv1"])
    for parameter in adapters.parameters().values():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return base, unet, adapters


def predict(unet, latents):
    return unet(latents, 10, torch.ones(1, 3, 32)).sample


@pytest.mark.parametrize("adapted", [False, True], ids=["lora", "dora"], indirect=True)
def test_gradients_pass_through_the_reference_under_checkpointing(adapted):
    base, unet, adapters = adapted
    latents = torch.randn(1, 4, 8, 8)

    def gradients(reference):
        loss = reference(predict(unet, latents)).square().mean()
        return torch.autograd.grad(loss, list(adapters.parameters().values()))

    def switched_off(given):
        with adapters.disabled():
            return predict(unet, given)

    expected = gradients(lambda given: predict(base, given))
    unet.enable_gradient_checkpointing()

    torch.testing.assert_close(gradients(switched_off), expected)
    assert unet.is_gradient_checkpointing


def test_the_switch_nests_and_leaves_a_frozen_adapter_frozen(adapted):
    base, unet, adapters = adapted
    latents = torch.randn(1, 4, 8, 8)
    next(iter(adapters.parameters().values())).requires_grad_(False)
    trained, before = list(adapters.parameters()), predict(unet, latents)

    with adapters.disabled():
        with pytest.raises(ZeroDivisionError), adapters.disabled():
            _ = 1 / 0
        torch.testing.assert_close(predict(unet, latents), predict(base, latents))

    assert torch.equal(predict(unet, latents), before)
    assert list(adapters.parameters()) == trained


@pytest.mark.slow
def test_compiled_blocks_follow_the_switch(adapted):
    base, unet, adapters = adapted
    latents = torch.randn(1, 4, 8, 8)
    expected = predict(unet, latents)
    unet.enable_gradient_checkpointing()
    compile_models([unet], CompileSettings(True, {"backend": "eager", "fullgraph": True}))

    for _ in range(2):
        torch.testing.assert_close(predict(unet, latents), expected, rtol=0, atol=1e-4)
        with adapters.disabled():
            torch.testing.assert_close(predict(unet, latents), predict(base, latents))
    torch.compiler.reset()
