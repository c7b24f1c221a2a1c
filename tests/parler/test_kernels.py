"""What the model asks of a GPU: no attention kernel that plans for each shape, and few casts."""

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from steadytrain.core.lora.forward import fold_adapters
from steadytrain.core.models.precision import autocast_to
from steadytrain.parler import ParlerTTS
from tests.support.speech import GOLDEN, TEXT_INPUTS


@pytest.fixture
def model():
    return ParlerTTS.from_pretrained(GOLDEN / "v1")


@pytest.fixture
def batch():
    expected = load_file(GOLDEN / "v1" / "expected.safetensors")
    return {name: expected[name] for name in [*TEXT_INPUTS, "labels"]}


def test_attention_is_never_left_to_cudnn(model, batch, monkeypatch):
    attend, allowed = F.scaled_dot_product_attention, []

    def watched(*arguments, **settings):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **settings)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    model.text_encoder.requires_grad_(False)
    model.train().gradient_checkpointing_enable()

    model(**batch).loss.backward()

    assert set(allowed) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("adapted", [False, True])
def test_generating_casts_the_weights_once_and_training_goes_on(model, batch, adapted):
    if adapted:
        model.bfloat16()
        inject_adapter_in_model(LoraConfig(r=2, target_modules=["fc1", "q_proj"]), model)
        fold_adapters(model)
    trained = [item for item in model.decoder.parameters() if item.requires_grad and item.dim() == 2]
    for item in trained:
        item.data = item.data.float()
    places, casts = {item.data_ptr() for item in trained}, []

    class WeightCasts(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten._to_copy.default and args[0].data_ptr() in places:
                casts.append(args[0].data_ptr())
            return operator(*args, **kwargs or {})

    with autocast_to(torch.bfloat16, model.device):
        with WeightCasts():
            model.generate(**{name: batch[name] for name in TEXT_INPUTS}, max_new_tokens=12, min_new_tokens=12)
        loss = model(**batch).loss
    loss.backward()

    assert len(casts) == len(set(casts))
    assert all(item.grad is not None for item in trained)
