import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from steadytrain.core.models import cpu_kernels
from steadytrain.core.models.cpu_kernels import OneDnnLinear, OneDnnProduct, PatchConv2d, use_cpu_kernels
from tests.support.training import assert_alike, assert_identical, metrics

pytestmark = pytest.mark.skipif(not cpu_kernels.has_cpu_kernels(), reason="this processor keeps torch's own kernels")


@pytest.fixture(autouse=True)
def with_avx512(monkeypatch):
    monkeypatch.setattr(cpu_kernels, "onednn_pays_off", lambda: True)


@pytest.fixture
def products(monkeypatch):
    """Let tiny layers count as wide, and list the shapes of what oneDNN multiplies."""
    shapes, forward = [], OneDnnProduct.forward

    def recording(context, rows, *others):
        shapes.append(rows.shape)
        return forward(context, rows, *others)

    monkeypatch.setattr(cpu_kernels, "SMALLEST_WIDE_LAYER", 8)
    monkeypatch.setattr(OneDnnProduct, "forward", staticmethod(recording))
    return shapes


def converted(layer):
    use_cpu_kernels(layer := copy.deepcopy(layer))
    return layer


def output_and_gradients(layer, inputs):
    inputs = inputs.detach().requires_grad_()
    output = layer(inputs)
    trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    return output, *torch.autograd.grad(output.sin().sum(), [inputs, *trained])


@pytest.mark.parametrize("avx512", [True, False])
@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize(
    ("build", "shape", "through_onednn"),
    [
        (lambda: nn.Linear(16, 24), (2, 5, 16), True),
        (lambda: nn.Linear(16, 24, bias=False), (1, 16), True),
        (lambda: nn.Linear(16, 24), (16,), True),
        (lambda: nn.Linear(16, 24), (0, 16), False),
        (lambda: nn.Conv2d(8, 64, 1), (2, 8, 9, 7), True),
        (lambda: nn.Conv2d(8, 64, 3, padding=1), (2, 8, 3, 5), True),
        (lambda: nn.Conv2d(8, 64, 3, padding=1), (2, 8, 3, 2), True),
        (lambda: nn.Conv2d(8, 64, 3, stride=2, bias=False), (2, 8, 7, 5), True),
        (lambda: nn.Conv2d(8, 64, 3, stride=2, padding=1, bias=False), (2, 8, 7, 4), True),
        (lambda: nn.Conv2d(8, 64, (3, 2), dilation=(2, 1), padding=(1, 0)), (1, 8, 6, 5), True),
        (lambda: nn.Conv2d(8, 64, 1, stride=2), (1, 8, 5, 5), True),
        (lambda: nn.Conv2d(8, 64, 3, padding=1), (1, 8, 9, 9), False),
        (lambda: nn.Conv2d(8, 64, 3, padding=1), (8, 3, 3), False),
        (lambda: nn.Conv2d(8, 64, 3, padding="same"), (1, 8, 3, 3), False),
        (lambda: nn.Conv2d(8, 64, 3, padding=1, padding_mode="circular"), (1, 8, 3, 3), False),
        (lambda: nn.Conv2d(16, 64, 3, groups=2), (1, 16, 3, 3), False),
    ],
)
def test_a_layer_computes_what_torchs_does(products, monkeypatch, build, shape, through_onednn, trained, avx512):
    monkeypatch.setattr(cpu_kernels, "onednn_pays_off", lambda: avx512)
    torch.manual_seed(0)
    stock = build().requires_grad_(trained)
    plain = torch.randn(shape)
    for inputs in (plain, plain.transpose(0, -1).contiguous().transpose(0, -1)):
        found = output_and_gradients(converted(stock), inputs)
        torch.testing.assert_close(found, output_and_gradients(stock, inputs), rtol=1e-4, atol=1e-4)
    assert bool(products) == (through_onednn and avx512)


def test_only_wide_layers_change_and_their_names_do_not():
    stock = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 4), nn.Conv2d(256, 256, 1))
    model = converted(stock)
    assert [type(layer) for layer in model] == [OneDnnLinear, nn.Linear, PatchConv2d]
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_a_frozen_layer_costs_one_product_each_way(products):
    output_and_gradients(converted(nn.Linear(16, 24).requires_grad_(False)), torch.randn(3, 16))
    assert products == [(3, 16), (3, 24)]


def test_autocast_and_the_compiler_get_torchs_own_products(products):
    model = converted(nn.Sequential(nn.Conv2d(8, 64, 3), nn.Flatten(), nn.Linear(64, 8)))
    images = torch.randn(1, 8, 3, 3)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model(images)
    compiled = torch.compile(model, backend="eager", fullgraph=True)(images)
    assert not products
    torch.testing.assert_close(compiled, model(images))
    torch.testing.assert_close(rounded, compiled.bfloat16(), rtol=0, atol=0.02)


@pytest.mark.parametrize("change", ["gone", "other arguments", "another meaning"])
def test_torchs_own_products_serve_if_it_changes_its_private_operator(monkeypatch, request, change):
    monkeypatch.undo()
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    cpu_kernels.has_onednn_product.cache_clear()
    request.addfinalizer(cpu_kernels.has_onednn_product.cache_clear)
    assert cpu_kernels.onednn_pays_off()

    cpu_kernels.has_onednn_product.cache_clear()
    operators = {"other arguments": torch.ops.aten.mm, "another meaning": lambda rows, weight, *_: rows @ weight.T}
    library = SimpleNamespace(**{"_linear_pointwise": operators[change]} if change in operators else {})
    monkeypatch.setattr(torch.ops, "mkldnn", library)
    stock, images = nn.Sequential(nn.Conv2d(256, 256, 1), nn.Flatten(), nn.Linear(256, 256)), torch.randn(2, 256, 1, 1)

    torch.testing.assert_close(output_and_gradients(converted(stock), images), output_and_gradients(stock, images))
    assert cpu_kernels.cpu_computes_in("bf16")


def test_layers_on_a_gpu_are_left_alone(device):
    assert (type(converted(nn.Linear(256, 256, device=device))) is nn.Linear) == (device == "cuda")


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["lora", "full", "sd3"])
def test_a_run_learns_the_same_and_resumes_exactly(train, products, monkeypatch, trainer):
    # A large epsilon keeps Adam from blowing up the rounding of gradients that are next to zero.
    settings = {"max_train_steps": 3, "checkpointing_steps": 2, "adam_epsilon": 1e-4, "gradient_checkpointing": True}
    unbroken = train(trainer, "unbroken", **settings)
    assert products
    assert_identical(train(trainer, "resumed", resume_from_checkpoint=unbroken / "checkpoint-2", **settings), unbroken)

    products.clear()
    stock = train(trainer, "stock", no_cpu_kernels=True, **settings)
    assert not products
    assert metrics(stock) == pytest.approx(metrics(unbroken), rel=1e-4)
    assert_alike(stock, unbroken)
