"""A quantized base: read layer by layer, stored in fp8, and set up by a file of bitsandbytes' settings."""

import json
import weakref

import diffusers
import pytest
import torch
from torch.nn.functional import linear

from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError
from steadytrain.core.models import quantize as quantizing
from steadytrain.core.models.fp8 import Fp8Linear, widen_fp8
from steadytrain.core.options.quantization import Quantization, read_bnb_config
from steadytrain.diffusion.families.flux import Flux1
from steadytrain.diffusion.pretrained.converting import StoredTensors
from tests.support.training import assert_identical
from tests.support.watching import watch_predictions

SAMPLES = {"validation_prompt": "a", "validation_steps": 1, "num_validation_images": 1, "validation_inference_steps": 1}


@pytest.mark.parametrize("kind", ["fp8", "nf4", "int8"])
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_one_unquantized_layer_is_in_memory_at_a_time(device, models, monkeypatch, kind, precision):
    pytest.importorskip("torch" if kind == "fp8" else "bitsandbytes")
    runtime = Runtime.local(precision, device)
    whole = Flux1.from_pretrained(models["flux"], runtime).load_denoiser().cpu()
    quantizing.quantize_blocks(whole, kind, runtime.device)
    storages, alive, mapped, quantized = [], [], StoredTensors.mapped, quantizing._quantized_linear

    def watched_reading(self, name):
        storages.append(weakref.ref((tensor := mapped(self, name)).untyped_storage()))
        return tensor

    def watched_quantizing(dense, *arguments):
        storages.append(weakref.ref(dense.weight.untyped_storage()))
        alive.append((len(storages), sum(storage() is not None for storage in storages)))
        return quantized(dense, *arguments)

    monkeypatch.setattr(StoredTensors, "mapped", watched_reading)
    monkeypatch.setattr(quantizing, "_quantized_linear", watched_quantizing)
    monkeypatch.delattr(diffusers.ModelMixin, "from_pretrained")
    model = Flux1.from_pretrained(models["flux"], runtime).load_denoiser(quantize=kind)

    assert alive == [(3 * layer, 1) for layer in range(1, 21)]  # its weight and bias are read when its turn comes
    torch.testing.assert_close(model.state_dict(), whole.to(device).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("settings", [Quantization("nf4"), Quantization("fp4", double=False)], ids=["nf4", "fp4"])
def test_four_bits_in_pieces_are_those_of_bitsandbytes(monkeypatch, settings):
    functional = pytest.importorskip("bitsandbytes.functional")
    monkeypatch.setattr(quantizing, "WEIGHTS_A_PIECE", 1024)
    dense = torch.nn.Linear(333, 77, dtype=torch.bfloat16)
    codes, state = functional.quantize_4bit(
        dense.weight.data, quant_type=settings.kind, compress_statistics=settings.double
    )

    ours = quantizing._quantized_linear(dense, settings, torch.device("cpu")).weight

    assert torch.equal(ours.data, codes)
    torch.testing.assert_close(ours.quant_state.as_dict(packed=True), state.as_dict(packed=True), rtol=0, atol=0)


def test_a_four_bit_layer_answers_in_the_autocast_type_as_a_plain_one_does(device):
    pytest.importorskip("bitsandbytes")
    plain = torch.nn.Linear(64, 64, dtype=torch.bfloat16)
    layer = quantizing._quantized_linear(plain, Quantization("nf4"), torch.device(device))
    with torch.autocast(device, torch.bfloat16):
        assert layer(torch.ones(2, 64, device=device)).dtype == torch.bfloat16


def test_pickled_weights_are_quantized_too(models, tmp_path):
    diffusers.DiffusionPipeline.from_pretrained(models["flux"]).save_pretrained(tmp_path, safe_serialization=False)
    ours, theirs = (Flux1.from_pretrained(base).load_denoiser(quantize="fp8") for base in (tmp_path, models["flux"]))

    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_fp8_keeps_its_precision_at_every_magnitude(device, dtype):
    magnitudes = torch.tensor([[0], [1e-3], [1], [1e4]])
    weight = (torch.randn(4, 64, generator=torch.Generator().manual_seed(0)) * magnitudes).to(device, dtype)
    layer = Fp8Linear(weight, None)

    assert layer.weight.element_size() == 1
    errors = (widen_fp8(layer.weight, layer.scale).float() - weight.float()).abs()
    assert (errors <= weight.float().abs() / 16 + layer.scale.float() / 1024).all()


def test_fp8_has_a_linear_layers_gradients_and_keeps_no_wide_weight_for_them(device):
    torch.manual_seed(0)
    dense, saved = torch.nn.Linear(8, 6, device=device), []
    layer, inputs = Fp8Linear(dense.weight.data, dense.bias), torch.randn(2, 3, 8, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        ours = layer(inputs)
    theirs = linear(inputs, widen_fp8(layer.weight, layer.scale), dense.bias)

    gradients = [torch.autograd.grad(outputs.square().sum(), (inputs, dense.bias)) for outputs in (ours, theirs)]
    torch.testing.assert_close(*gradients)
    assert sum(tensor.nbytes for tensor in saved) == 6 * 8 + 6 * 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fp8", "nf4"])
def test_validation_leaves_a_quantized_run_as_it_is(train, kind):
    pytest.importorskip("torch" if kind == "fp8" else "bitsandbytes")
    run = {"quantize_base": kind, "mixed_precision": "bf16", "gradient_checkpointing": True}
    validated = train("flux", "validated", **run, **SAMPLES)

    assert (validated / "samples" / "step-000001.png").exists()
    assert_identical(validated, train("flux", **run))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"load_in_4bit": True}, ("fp4", False)),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}, ("nf4", True)),
        ({"load_in_8bit": True, "llm_int8_threshold": 3}, 3.0),
    ],
)
def test_a_bitsandbytes_file_sets_up_the_layers(train, tmp_path, monkeypatch, config, expected):
    pytest.importorskip("bitsandbytes")
    (tmp_path / "bnb.json").write_text(json.dumps(config | {"llm_int8_skip_modules": ["ff"]}), "utf-8-sig")
    passes = watch_predictions(monkeypatch)
    train("flux", bnb_quantization_config_path=tmp_path / "bnb.json", max_train_steps=1)

    block = passes[0].model.denoiser.transformer_blocks[0]
    layer = block.ff_context.net[2].base_layer
    state = getattr(layer.weight, "quant_state", None)
    assert ((state.quant_type, state.nested) if state else layer.state.threshold) == expected
    assert block.ff.net[2].base_layer.weight.dtype == torch.float32


def test_a_file_that_diffusers_wrote_is_read(tmp_path):
    pytest.importorskip("bitsandbytes")
    config = diffusers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    config.to_json_file(tmp_path / "bnb.json")

    assert read_bnb_config(str(tmp_path / "bnb.json"), "--flag") == Quantization("nf4", False, 6.0)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "one of load_in_4bit and load_in_8bit"),
        ({"load_in_4bit": "true"}, "load_in_4bit must be true or false"),
        ({"load_in_4bit": True, "bnb_4bit_quant_typ": "nf4"}, "bnb_4bit_quant_type"),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "int4"}, '"nf4" or "fp4"'),
        ({"load_in_8bit": True, "llm_int8_threshold": -1}, "at least 0"),
        ({"load_in_8bit": True, "llm_int8_skip_modules": "ff"}, "a list of names"),
        ({"load_in_8bit": True, "llm_int8_has_fp16_weight": True}, "must be false"),
        ({"load_in_8bit": True}, "asks for int8, and --quantize_base does not"),
    ],
)
def test_a_bad_file_is_refused(train, tmp_path, config, message):
    (tmp_path / "bnb.json").write_text(json.dumps(config))

    with pytest.raises(InputError, match=message):
        train("flux", bnb_quantization_config_path=tmp_path / "bnb.json", quantize_base="nf4")


def test_class_images_come_from_a_model_no_larger_than_the_one_that_trains(train, tmp_path, monkeypatch):
    types, generate = [], Flux1.generate_with

    def watched(model, denoiser, prompt, seeds, steps):
        types.append({parameter.dtype for parameter in denoiser.parameters()})
        return generate(model, denoiser, prompt, seeds, 1)

    monkeypatch.setattr(Flux1, "generate_with", watched)
    prior = {"with_prior_preservation": True, "class_prompt": "a", "num_class_images": 1, "max_train_steps": 1}
    train("flux", quantize_base="fp8", mixed_precision="bf16", class_data_dir=tmp_path / "class", **prior)

    assert types == [{torch.uint8, torch.bfloat16}]
