"""A distilled model is sampled as it is meant to be, and `--base_lora` acts in training and nowhere else."""

import json
import shutil

import pytest
import torch
from diffusers import DiffusionPipeline, FluxTransformer2DModel
from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model
from PIL import Image
from safetensors.torch import load_file, save_file

from steadytrain.__main__ import main as steadytrain_command
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import InputError
from steadytrain.core.lora.base_lora import hook_base_lora, without_base_lora
from steadytrain.core.lora.format import read_adapter
from steadytrain.core.models.quantize import quantize_blocks
from steadytrain.core.options.parser import parse_options
from steadytrain.diffusion.card import _call_arguments
from steadytrain.diffusion.families.known import known_families
from steadytrain.diffusion.validation import image_seed
from tests.diffusion.test_adapter_layouts import denoiser_of, write_adapter
from tests.diffusion.test_families import SMALL, difference
from tests.support.original_layout import flow_tensors, unet_tensors
from tests.support.training import assert_alike, assert_identical, metrics, script_module, trained_weights

SAMPLE = {"validation_prompt": "a cat", "num_validation_images": 1}
# The file that tells, what it then says, and the settings with which the model's makers draw.
DISTILLED = {
    "flux": ("scheduler/scheduler_config.json", {"shift": 1.0, "use_dynamic_shifting": False}, 4, 0.0),
    "flux2_klein": ("model_index.json", {"is_distilled": True}, 4, 1.0),
    "z_image": ("scheduler/scheduler_config.json", {"shift": 3.0}, 8, 0.0),
}


def distilled(name, models, folder):
    file, changes, *_ = DISTILLED[name]
    path = shutil.copytree(models[name], folder) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    if name == "flux":
        config = FluxTransformer2DModel.load_config(folder / "transformer") | {"guidance_embeds": False}
        FluxTransformer2DModel.from_config(config).save_pretrained(folder / "transformer")
    return folder


@pytest.fixture
def helper(models, tmp_path):
    write_adapter(tmp_path / "helper.safetensors", denoiser_of(models["lora"]).state_dict(), "unet.")
    return tmp_path / "helper.safetensors"


@pytest.mark.parametrize(
    "name", ["z_image", *(pytest.param(name, marks=pytest.mark.slow) for name in ("flux", "flux2_klein"))]
)
def test_a_distilled_model_is_drawn_with_its_own_steps_and_guidance(name, models, train, tmp_path, capsys):
    base, (*_, steps, guidance) = distilled(name, models, tmp_path / "base"), DISTILLED[name]
    output = train(name, pretrained_model_name_or_path=base, max_train_steps=0, **SAMPLE)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("Distilled"))
    assert f"{steps} steps" in line
    assert "--base_lora" in line

    seed, settings = image_seed(1, "sample", 0), {"num_inference_steps": steps, "guidance_scale": guidance}
    stock = DiffusionPipeline.from_pretrained(base)
    expected = stock(prompt="a cat", generator=torch.Generator().manual_seed(seed), **settings, **SMALL).images[0]
    steadytrain_command(["sample", str(output), "--prompt=a cat", f"--seed={seed}", f"--output={tmp_path}/a.png"])
    for path in (output / "samples/step-000000-prompt-0-0.png", tmp_path / "a.png"):
        assert difference(Image.open(path), expected) <= 1
    family = known_families()[name]
    assert _call_arguments(family.from_pretrained(base)).get("guidance_scale", guidance) == guidance
    assert family.from_pretrained(models[name]).distillation is None


def test_given_steps_win_over_a_distilled_models_own(models, flags, tmp_path):
    base = distilled("z_image", models, tmp_path / "base")
    words = flags("z_image", pretrained_model_name_or_path=base, validation_inference_steps=50)
    known_families()["z_image"](Runtime.local(), options := parse_options(script_module("z_image").Options, words))
    assert options.validation_inference_steps == 50


@pytest.mark.parametrize(
    ("name", "flag", "cause"),
    [
        ("flux2_klein", {"validation_guidance_scale": 4}, "--validation_guidance_scale: this model is distilled"),
        ("z_image", {"validation_negative_prompt": "blur"}, "only with --validation_guidance_scale above 0"),
    ],
)
def test_guidance_that_a_distilled_model_would_not_follow_is_refused(name, flag, cause, models, train, tmp_path):
    with pytest.raises(InputError, match=cause):
        train(name, pretrained_model_name_or_path=distilled(name, models, tmp_path / "base"), **flag, **SAMPLE)


@pytest.mark.slow
@pytest.mark.parametrize(("trainer", "layout"), [("lora", unet_tensors), ("flux", flow_tensors)])
def test_base_lora_trains_as_a_merged_base_would_and_samples_without_it(trainer, layout, models, train, tmp_path):
    file, merged = tmp_path / "helper.safetensors", tmp_path / "merged"
    write_adapter(file, layout(denoiser_of(models[trainer])), "lora_unet_")
    steadytrain_command(["export", str(file), str(merged), "--merge", f"--base_model={models[trainer]}"])
    run = {"gradient_checkpointing": True, "eval_steps": 2, "validation_inference_steps": 2, **SAMPLE}

    output = train(trainer, base_lora=file, validation_at_start=True, **run)
    expected = train(trainer, "expected", pretrained_model_name_or_path=merged, **run)

    for column in ("loss", "grad_norm", "eval_loss"):
        assert metrics(output, column) == pytest.approx(metrics(expected, column), rel=1e-3)
    assert_alike(output, expected, tolerance=5e-4)
    stock, settings = DiffusionPipeline.from_pretrained(models[trainer]), SMALL if trainer == "flux" else {}
    stock.load_lora_weights(output)
    generator = torch.Generator().manual_seed(image_seed(1, "sample", 0))
    picture = stock(prompt="a cat", num_inference_steps=2, generator=generator, **settings).images[0]
    assert difference(Image.open(output / "samples/step-000002-prompt-0-0.png"), picture) <= 1


def test_a_resume_needs_the_same_base_lora_wherever_it_lies(train, helper, tmp_path):
    whole, output = train(name="whole", base_lora=helper), train(base_lora=helper, max_train_steps=1)
    other = tmp_path / "other.safetensors"
    save_file({key: 2 * tensor for key, tensor in load_file(helper).items()}, other)
    with pytest.raises(InputError, match=r"trained with --base_lora .*helper.* has .*other"):
        train(resume_from_checkpoint="latest", base_lora=other)

    moved = helper.rename(tmp_path / "moved.safetensors")
    with pytest.raises(InputError, match="Cannot use --base_lora: There is no adapter file"):
        train(resume_from_checkpoint="latest")
    other.rename(helper)
    with pytest.raises(InputError, match="another file at that place"):
        train(resume_from_checkpoint="latest")

    train(resume_from_checkpoint="latest", base_lora=moved)
    assert_identical(whole, output)


def test_a_base_lora_that_cannot_act_as_it_should_is_refused(train, helper, models):
    plain = train(max_train_steps=1)
    before = trained_weights(plain)
    with pytest.raises(InputError, match="trained with no --base_lora"):
        train(resume_from_checkpoint="latest", base_lora=helper)
    with pytest.raises(InputError, match="this run's result would replace it"):
        train(base_lora=plain)
    torch.testing.assert_close(trained_weights(plain), before)
    with pytest.raises(InputError, match="adapts unet, which this run does not"):
        train("flux", "flux", base_lora=helper, dry_run=True)
    write_adapter(helper, {"encoder.layers.0.self_attn.q_proj.weight": torch.ones(32, 32)}, "text_encoder.")
    with pytest.raises(InputError, match="Add --train_text_encoder"):
        train(name="text", base_lora=helper, dry_run=True)


class Layers(torch.nn.Module):
    _repeated_blocks = ("Sequential",)

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 4, 3, stride=2, padding=1)
        self.block = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64, bias=False))

    def forward(self, images):
        return self.block(self.conv(images).flatten(1))


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize(("kind", "error"), [(None, 1e-5), ("fp8", 0.06), ("int8", 0.03), ("nf4", 0.2)])
def test_base_lora_acts_as_peft_would_also_on_a_quantized_base(kind, error, use_dora, tmp_path):
    torch.manual_seed(0)
    ours, theirs, images = Layers(), Layers(), torch.randn(8, 3, 8, 8)
    theirs.load_state_dict(ours.state_dict())
    layers = ["conv", "block.0", "block.1"]
    inject_adapter_in_model(LoraConfig(r=4, lora_alpha=4, use_dora=use_dora, target_modules=layers), theirs)
    for weight in (item for item in theirs.parameters() if item.requires_grad):
        weight.data += torch.randn_like(weight) / 4
    tensors = {f"net.{key}": tensor for key, tensor in get_peft_model_state_dict(theirs).items()}
    save_file(tensors, tmp_path / "helper.safetensors")
    if kind:
        quantize_blocks(ours.requires_grad_(False), kind, torch.device("cpu"))
    plain, expected = ours(images), theirs(images)

    hook_base_lora(read_adapter(tmp_path / "helper.safetensors"), "net", ours)

    assert (ours(images) - expected).norm() < error * expected.norm() < (plain - expected).norm() / 2
    with without_base_lora():
        assert torch.equal(ours(images), plain)
