"""Our forward pass of a LoRA layer gives what peft's gives, whatever a script does to the model."""

import contextlib
import copy

import pytest
import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import BaseTunerLayer
from torch.autograd import forward_ad

from steadytrain.core.loop.run import Run
from steadytrain.core.lora.forward import fold_adapters
from steadytrain.core.models.divisors import UnitDivisor, skip_divisions_by_one
from steadytrain.core.models.precision import autocast_to, keep_trainable_in_float32
from tests.support.image_models import tiny_unet
from tests.support.watching import count_operators

LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "conv_in"]


def adapt(unet, name="default", **settings):
    torch.manual_seed(0)
    unet.add_adapter(LoraConfig(r=4, target_modules=LAYERS, init_lora_weights=False, **settings), name)


def pefts_and_ours(dtype=torch.float32, device="cpu", **settings):
    stock = tiny_unet().requires_grad_(False).to(device, dtype)
    adapt(stock, **settings)
    keep_trainable_in_float32(stock)
    ours = copy.deepcopy(stock)
    fold_adapters(ours)
    skip_divisions_by_one(ours)
    return stock.train(), ours.train()


def predict(unet, **extra):
    generator = torch.Generator().manual_seed(1)
    latents, text = (torch.randn(shape, generator=generator).to(unet.device) for shape in ((2, 4, 8, 8), (2, 5, 32)))
    return unet(latents, 10, text, **extra).sample


def output_and_gradients(unet, use=predict, dtype=torch.float32):
    torch.manual_seed(2)
    unet.zero_grad()
    with autocast_to(dtype, unet.device):
        output = use(unet).float()
    output.square().sum().backward()
    return output, {name: item.grad for name, item in unet.named_parameters() if item.grad is not None}


def first_layer(unet):
    return unet.mid_block.attentions[0].transformer_blocks[0].attn1.to_v


def against_the_base_model(unet):
    adapted = predict(unet)
    unet.disable_adapters()
    with torch.no_grad():
        base = predict(unet)
    unet.enable_adapters()
    return adapted - base


def first_without_gradients(unet):
    with torch.no_grad():
        target = predict(unet)
    return 2 * predict(unet) - target


def with_a_block_under_no_grad(unet):
    block = next(block for block in unet.down_blocks if hasattr(block, "attentions"))
    block.forward = torch.no_grad()(block.forward)
    output = predict(unet)
    return output + sum(0 * item.sum() for item in unet.parameters() if item.requires_grad)


def after_changing_weights_behind_autograds_back(unet):
    predict(unet)
    first_layer(unet).lora_B["default"].weight.data.mul_(3)
    return first_layer(unet)(torch.ones(3, first_layer(unet).in_features)).sum() + predict(unet)


def after_a_failed_call(unet):
    with unet.conv_out.register_forward_hook(lambda *_: 1 / 0), contextlib.suppress(ZeroDivisionError):
        predict(unet)
    first_layer(unet).lora_B["default"].weight.data.mul_(3)
    return first_layer(unet)(torch.ones(3, first_layer(unet).in_features))


def one_layer(use):
    """Attention has neither a second nor a forward-mode derivative."""
    return lambda unet: use(first_layer(unet), torch.randn(2, 3, first_layer(unet).in_features, device=unet.device))


def input_gradient(layer, x):
    return torch.autograd.grad(layer(x.requires_grad_()).sin().sum(), x, create_graph=True)[0]


def weight_gradient(layer, x):
    weight = layer.lora_B["default"].weight
    return torch.autograd.grad(layer(x).sum(), weight, create_graph=True)[0] * weight


def forward_derivative(layer, x):
    with forward_ad.dual_level():
        return sum(forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.cos()))))


def changed(change):
    def use(unet):
        change(unet)
        return predict(unet)

    return use


def second_adapter(unet, active):
    adapt(unet, "other", lora_alpha=2)
    unet.set_adapter(active)


USES = {
    "plainly": predict,
    "twice": lambda unet: predict(unet) * predict(unet),
    "against the base model": against_the_base_model,
    "first without gradients": first_without_gradients,
    "a block under no_grad": with_a_block_under_no_grad,
    "new weights": after_changing_weights_behind_autograds_back,
    "after a failed call": after_a_failed_call,
    "scaled for one call": lambda unet: predict(unet, cross_attention_kwargs={"scale": 0.5}) + 2 * predict(unet),
    "a copy": lambda unet: predict(unet) + predict(copy.deepcopy(unet)).detach(),
    "recomputed": changed(lambda unet: unet.enable_gradient_checkpointing()),
    "recomputed, one half frozen": changed(
        lambda unet: (unet.enable_gradient_checkpointing(), first_layer(unet).lora_A.requires_grad_(False))
    ),
    "one layer off": changed(lambda unet: first_layer(unet).enable_adapters(False)),
    "one layer merged": changed(lambda unet: first_layer(unet).merge()),
    "one layer scaled": changed(lambda unet: first_layer(unet).set_scale("default", 3)),
    "a hooked half": changed(
        lambda unet: first_layer(unet).lora_A["default"].register_forward_hook(lambda _, __, inner: inner.relu())
    ),
    "a hooked base": changed(
        lambda unet: first_layer(unet).base_layer.register_forward_hook(lambda _, __, output: output.relu())
    ),
    "a trained base": changed(lambda unet: first_layer(unet).base_layer.requires_grad_()),
    "a trained bias": changed(
        lambda unet: unet.mid_block.attentions[0].transformer_blocks[0].attn1.to_out[0].bias.requires_grad_()
    ),
    "changed in place": one_layer(lambda layer, x: layer(x).relu_()),
    "a penalty on the input's gradient": one_layer(input_gradient),
    "a penalty on a weight's gradient": one_layer(weight_gradient),
    "in forward mode": one_layer(forward_derivative),
    "under torch.func.jvp": one_layer(lambda layer, x: sum(torch.func.jvp(layer, (x,), (x.cos(),)))),
    "under torch.func.vmap": one_layer(lambda layer, x: torch.func.vmap(layer)(x)),
    "another adapter": changed(lambda unet: second_adapter(unet, "other")),
    "two adapters": changed(lambda unet: second_adapter(unet, ["default", "other"])),
}


def assert_near(found, expected, tolerance):
    assert found[1].keys() == expected[1].keys()
    for ours, theirs in zip((found[0], *found[1].values()), (expected[0], *expected[1].values()), strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize(("use", "dropout"), [*((use, 0) for use in USES), ("plainly", 0.2), ("recomputed", 0.2)])
def test_outputs_and_gradients_are_pefts(use, dropout):
    stock, ours = pefts_and_ours(lora_alpha=6, lora_dropout=dropout)
    assert_near(output_and_gradients(ours, USES[use]), output_and_gradients(stock, USES[use]), 1e-4)


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"lora_bias": True}], ids=["DoRA", "a bias"])
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_other_kinds_of_adapter(settings):
    stock, ours = pefts_and_ours(**settings)
    assert_near(output_and_gradients(ours), output_and_gradients(stock), 1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.15), (torch.float16, 0.02)])
def test_half_precision_gives_float32_gradients_whether_or_not_blocks_are_recomputed(device, dtype, tolerance):
    stock, ours = pefts_and_ours(dtype, device, lora_alpha=3)
    found = output_and_gradients(ours, dtype=dtype)

    assert {gradient.dtype for gradient in found[1].values()} == {torch.float32}
    assert_near(found, output_and_gradients(stock, dtype=dtype), tolerance)
    assert_near(output_and_gradients(ours, USES["recomputed"], dtype), found, 0)


def test_a_layer_that_computes_in_float32_can_be_derived_under_autocast():
    def use(layer, x):
        with torch.autocast("cpu", enabled=False):
            output = layer(x.requires_grad_())
        return output * torch.autograd.grad(output.sum(), x, retain_graph=True)[0]

    found, expected = (output_and_gradients(unet, one_layer(use), torch.bfloat16) for unet in pefts_and_ours())
    assert_near(found, expected, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["lora", "sd3"])
def test_a_layer_costs_a_run_six_operators_and_no_cast(train, monkeypatch, trainer):
    passes, layers, backward = [], [], Run.backward

    def counted(run, *arguments):
        passes.append(count_operators(lambda: backward(run, *arguments)))
        layers.append(sum(isinstance(module, BaseTunerLayer) for module in run.state.models.modules()))

    monkeypatch.setattr(Run, "backward", counted)
    run = {"mixed_precision": "bf16", "center_crop": True, "lora_alpha": 8, "max_train_steps": 1}
    train(trainer, "few", lora_layers="to_q", **run)
    train(trainer, "many", lora_layers="to_q,to_out.0", **run)

    few, many = passes
    del few["clone"], many["clone"]  # of slices, which SD3 has in some of these layers
    assert many.total() - few.total() <= 6 * (layers[1] - layers[0])
    assert many["_to_copy"] == few["_to_copy"]
    assert many["div"] <= 4  # of the loss and the timesteps' embedding


def test_the_divisor_is_otherwise_an_ordinary_one():
    one, values = UnitDivisor(1), torch.tensor([2.0, 4.0])

    assert values / one is values
    assert (one / values).tolist() == [0.5, 0.25]
    assert torch.add(values, other=one).tolist() == [3, 5]
    assert (values.long() / one).dtype == torch.float32
    unet = tiny_unet(mid_block_scale_factor=2)
    expected = predict(unet)
    skip_divisions_by_one(unet)
    assert torch.equal(predict(unet), expected)
