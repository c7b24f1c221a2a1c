"""`--do_fp8_training`, with torchao's emulation of the products."""

import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from steadytrain.api import InputError
from steadytrain.core.gpu import CARDS_WITH_FP8, FIRST_WITH_FP8, is_older_than
from steadytrain.core.models.fp8_products import Fp8ProductLinear, import_float8, multiply_in_fp8
from tests.support.training import assert_identical, differ, metrics

pytest.importorskip("torchao")
FP8 = {"do_fp8_training": True}


def frozen_layers():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Linear(64, 5)).requires_grad_(False)
    model._repeated_blocks = ["Sequential"]
    return model


def output_and_gradient(layer, rows):
    output = layer(rows := rows.clone().requires_grad_(True))
    output.sin().sum().backward()
    return output.detach(), rows.grad


def test_a_frozen_layer_gives_what_torchao_gives_with_two_products_for_three():
    float8, ours, theirs, rows = import_float8(), frozen_layers(), frozen_layers(), torch.randn(2, 7, 32)
    exact = output_and_gradient(ours[0], rows)
    multiply_in_fp8(ours)
    config = float8.Float8LinearConfig(emulate=True, round_scales_to_power_of_2=True)
    float8.convert_to_float8_training(theirs, config=config)

    with FlopCounterMode(display=False) as counter:
        found = output_and_gradient(ours[0], rows)

    torch.testing.assert_close(found, output_and_gradient(theirs[0], rows), rtol=0, atol=0)
    assert all(0.005 < (one - other).norm() / other.norm() < 0.1 for one, other in zip(found, exact, strict=True))
    assert counter.get_total_flops() == 2 * (2 * 14 * 32 * 64)
    assert list(map(type, ours)) == [Fp8ProductLinear, torch.nn.Linear]  # the kernels take no width of 5


@pytest.mark.parametrize("trainer", ["flux", pytest.param("z_image", marks=pytest.mark.slow)])
def test_a_run_learns_nearly_the_same_and_resumes_exactly(device, train, trainer):
    if is_older_than(FIRST_WITH_FP8, torch.device(device)):
        pytest.skip(f"needs {CARDS_WITH_FP8}")
    run = {"mixed_precision": "bf16", "checkpointing_steps": 1}
    plain, whole = train(trainer, "plain", **run), train(trainer, "whole", **run, **FP8)
    resumed = train(trainer, "resumed", resume_from_checkpoint=whole / "checkpoint-1", gradient_checkpointing=True)

    assert differ(plain, whole)
    assert metrics(whole) == pytest.approx(metrics(plain), rel=0.05)
    assert_identical(whole, resumed)


@pytest.mark.slow
def test_it_compiles_as_one_graph():
    model, rows = frozen_layers(), torch.randn(2, 7, 32)
    multiply_in_fp8(model)

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)

    torch.testing.assert_close(output_and_gradient(compiled, rows), output_and_gradient(model, rows))


def test_an_older_card_and_a_missing_extra_are_refused_before_a_model_loads(train, monkeypatch):
    run = FP8 | {"pretrained_model_name_or_path": "nowhere"}
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(InputError, match="pip install torchao"):
        train("flux", **run)
    monkeypatch.setattr("steadytrain.core.engine.limits.is_older_than", lambda needed, device: needed > (8, 6))
    with pytest.raises(InputError, match=r"8\.9"):
        train("flux", **run)
