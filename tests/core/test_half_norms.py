"""A frozen denoiser's norms and upsampling, under a copy of the rule by which CUDA's autocast widens them."""

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from steadytrain.core.engine.runtime import Runtime
from steadytrain.diffusion.families.sd import SD


class WideningAsOnCuda(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.widened = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (F.layer_norm, F.group_norm, F.interpolate) and torch.is_autocast_enabled("cpu"):
            self.widened.add(function.__name__)
            args = [value.float() if torch.is_tensor(value) else value for value in args]
            kwargs = {name: value.float() if torch.is_tensor(value) else value for name, value in kwargs.items()}
        return function(*args, **kwargs or {})


def gradient_and_widened(models, precision, edit=lambda unet: None):
    runtime = Runtime.local(precision, "cpu")
    unet = SD.from_pretrained(models["lora"], runtime).load_denoiser()
    edit(unet)
    torch.manual_seed(0)
    noisy, text = torch.randn(1, 4, 8, 8, requires_grad=True), torch.randn(1, 3, unet.config.cross_attention_dim)
    with WideningAsOnCuda() as mode, torch.autocast("cpu", runtime.dtype, enabled=precision != "no"):
        output = unet(noisy, 500, text).sample
    return torch.autograd.grad(output.float().square().sum(), noisy)[0], mode.widened


@pytest.mark.parametrize(("precision", "still_wide", "error"), [("fp16", set(), 0.005), ("bf16", {"group_norm"}, 0.04)])
def test_they_stay_in_half_and_the_gradient_stays_right(models, precision, still_wide, error):
    expected, _ = gradient_and_widened(models, "no")

    found, widened = gradient_and_widened(models, precision)

    assert widened == still_wide
    assert (found - expected).norm() < error * expected.norm()


def test_a_norm_that_a_script_trains_is_left_to_autocast(models):
    _, widened = gradient_and_widened(models, "fp16", lambda unet: unet.conv_norm_out.float().requires_grad_())

    assert widened == {"group_norm"}
