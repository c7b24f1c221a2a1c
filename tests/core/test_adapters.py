"""What the LoRA trainers save is what they trained, in stock diffusers too."""

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline, UNet2DConditionModel
from peft import LoraConfig, get_peft_model
from PIL import Image

from steadytrain.core.errors import InputError
from steadytrain.core.randomness import derive_seed, seeded_generator
from tests.support.training import ADAPTER, assert_identical, metrics, trained_weights
from tests.support.watching import watch_passes, watch_updates

KINDS = [
    ("lora", {}),
    ("lora", {"lora_alpha": 12, "use_dora": True, "lora_layers": "to_q,ff.net.2,conv1"}),
    ("sdxl", {"train_text_encoder": True}),
    ("sdxl", {"train_text_encoder": True, "lora_alpha": 1, "use_dora": True}),
    ("sd3", {"train_text_encoder": True, "text_encoder_lr": 0.02}),
    ("sd3", {"train_text_encoder": True, "text_encoder_lr": 0.02, "lora_alpha": 12, "use_dora": True}),
]


@pytest.mark.parametrize(("trainer", "kind"), KINDS, ids=str)
def test_every_tensor_learns_and_stock_diffusers_reproduces_the_model(train, models, monkeypatch, trainer, kind):
    updates = watch_updates(monkeypatch)
    samples = {"validation_prompt": "a thing", "validation_steps": 2, "validation_inference_steps": 2}
    output = train(
        trainer,
        learning_rate=0.02,
        max_train_steps=3,
        checkpointing_steps=2,
        num_validation_images=1,
        gradient_checkpointing=True,
        **samples,
        **kind,
    )
    assert all(gradient is not None and gradient.any() for gradient in updates[-1].gradients)
    pipeline = DiffusionPipeline.from_pretrained(models[trainer])

    def distance_to_sample(step):
        generator = seeded_generator(derive_seed(1, "sample", 0))
        drawn = pipeline("a thing", num_inference_steps=2, generator=generator).images[0]
        ours = Image.open(output / "samples" / f"step-{step:06d}-prompt-0-0.png")
        return np.abs(np.asarray(drawn, dtype=int) - np.asarray(ours)).max()

    assert distance_to_sample(3) > 5
    for folder, step in ((output, 3), (output / "checkpoint-2", 2)):
        pipeline.load_lora_weights(folder, weight_name=ADAPTER)
        assert distance_to_sample(step) <= 1
        pipeline.unload_lora_weights()


def test_lora_layers_choose_the_layers_and_a_typo_is_refused(train):
    layers = {key.split(".")[-3] for key in trained_weights(train(lora_layers="to_k, proj_in"))}

    assert layers == {"to_k", "proj_in"}
    with pytest.raises(InputError, match=r"'to_qq'\. Did you mean to_q\?"):
        train(lora_layers="to_k,to_qq")


def test_init_lora_continues_from_the_file_and_takes_its_shape(train):
    first = train(name="first", rank=2, lora_alpha=8, use_dora=True, lora_layers="to_v")

    again = train(init_lora=first / ADAPTER, learning_rate=0, checkpointing_steps=2)
    train(init_lora=first, learning_rate=0, max_train_steps=3, resume_from_checkpoint="latest")

    assert (first / ADAPTER).read_bytes() == (again / ADAPTER).read_bytes()
    with pytest.raises(InputError, match="--rank 2, and this run asks for 4"):
        train(init_lora=first, rank=4)


def test_init_lora_never_drops_part_of_the_file(train):
    first = train("sdxl", "first", train_text_encoder=True)

    with pytest.raises(InputError, match="Add --train_text_encoder"):
        train("sdxl", init_lora=first)
    wider = trained_weights(train("sdxl", init_lora=first, train_text_encoder=True, lora_layers="ff.net.2"))
    added = wider.keys() - trained_weights(first).keys()
    assert wider.keys() > trained_weights(first).keys()
    assert all(".ff.net.2." in key for key in added)


@pytest.mark.parametrize("writer", ["peft", "save_lora_adapter"])
def test_init_lora_takes_the_adapter_of_a_lone_unet_at_its_strength(train, models, tmp_path, writer):
    unet = UNet2DConditionModel.from_pretrained(models["lora"] / "unet")
    config = LoraConfig(r=2, lora_alpha=6, target_modules=["to_q"], init_lora_weights=False)
    if writer == "peft":
        get_peft_model(unet, config).save_pretrained(tmp_path / "theirs")
    else:
        unet.add_adapter(config)
        unet.save_lora_adapter(tmp_path / "theirs")
    pipeline = DiffusionPipeline.from_pretrained(models["lora"])

    pipeline.load_lora_weights(train(init_lora=tmp_path / "theirs", learning_rate=0), weight_name=ADAPTER)

    inputs = (torch.randn(1, 4, 8, 8), 5, torch.randn(1, 77, 32))
    torch.testing.assert_close(pipeline.unet(*inputs).sample, unet(*inputs).sample)


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_dora_on_8_bits_is_refused(train, kind):
    with pytest.raises(InputError, match="Use nf4"):
        train(use_dora=True, quantize_base=kind)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "bits"), [("lora", "nf4"), ("lora", "int8"), ("sdxl", "int8"), ("sd3", "nf4"), ("sd3", "fp8")]
)
def test_a_quantized_base_trains_resumes_and_gives_an_ordinary_adapter(device, train, monkeypatch, trainer, bits):
    pytest.importorskip("bitsandbytes")
    plain = train(trainer, "plain")
    passes = watch_passes(monkeypatch)
    output = train(trainer, quantize_base=bits, checkpointing_steps=1)

    assert {torch.uint8, torch.int8} & {parameter.dtype for parameter in passes[0].model.parameters()}
    assert metrics(output) == pytest.approx(metrics(plain), rel=0.05)
    assert trained_weights(output).keys() == trained_weights(plain).keys()
    assert all(tensor.any() for tensor in trained_weights(output).values())
    assert_identical(
        output, train(trainer, "resumed", quantize_base=bits, resume_from_checkpoint=output / "checkpoint-1")
    )
