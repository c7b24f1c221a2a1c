"""A flow model's transformer as one file, as ComfyUI users have it, is the transformer of the folder."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from steadytrain.__main__ import main as steadytrain_command
from steadytrain.api import Runtime, parse_options
from steadytrain.api.images import Flux1, Flux2Klein, QwenImage, ZImage
from steadytrain.core.errors import InputError
from steadytrain.diffusion.forecast.process import simulations
from tests.support.original_layout import flow_tensors, in_fp8
from tests.support.training import assert_identical, script_module

FAMILIES = {family.name: family for family in (Flux1, Flux2Klein, QwenImage, ZImage)}


@pytest.fixture(autouse=True)
def narrow_flux(monkeypatch):
    """diffusers cuts FLUX.1's fused layers at the published width, 96 times that of the tiny model."""
    split = torch.split

    def narrowly(tensor, sizes, dim=0):
        return split(tensor, [size // 96 for size in sizes] if sizes == (3072, 3072, 3072, 12288) else sizes, dim)

    monkeypatch.setattr(torch, "split", narrowly)


@pytest.fixture
def release(models, tmp_path):
    class Release:
        def __init__(self, name):
            self.family, self.file = FAMILIES[name], tmp_path / "model.sft"
            self.config = shutil.copytree(models[name], tmp_path / "config")
            (self.config / "transformer/diffusion_pytorch_model.safetensors").unlink()
            self.transformer = self.family.from_pretrained(models[name]).pipeline.load("transformer", torch.float32)
            self.tensors = flow_tensors(self.transformer)
            self.flags = {"pretrained_model_name_or_path": self.file, "single_file_config": self.config}

        def open(self, tensors, prefix=""):
            self.file.unlink(missing_ok=True)  # an earlier model may still map it
            save_file({prefix + key: value for key, value in tensors.items()}, self.file)
            runtime = Runtime.local(device="cpu")
            return self.family.from_pretrained(self.file, runtime, single_file_config=str(self.config))

        def load(self, tensors, prefix=""):
            return self.open(tensors, prefix).load_denoiser().state_dict()

    return Release


def command_line(*words):
    steadytrain_command(list(map(str, words)))


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_form_gives_the_weights_that_it_means(release, name):
    release = release(name)
    expected = release.transformer.state_dict()
    for prefix in ("", "model.diffusion_model.", "diffusion_model."):
        assert_same(release.load(release.tensors, prefix), expected)
    assert_same(release.load(expected), expected)  # in diffusers' names
    renamed = {key.replace("_norm.scale", "_norm.weight"): value for key, value in release.tensors.items()}
    assert_same(release.load(renamed | {"vae.decoder.weight": torch.ones(3)}), expected)

    for scale, mark in ((None, None), ("scale_weight", "scaled_fp8"), ("weight_scale", "layer.comfy_quant")):
        stored, meant = in_fp8(release.tensors, scale)
        stored |= {mark: torch.zeros(2, dtype=torch.uint8)} if mark else {}
        assert_same(release.load(stored, "model.diffusion_model."), release.load(meant))


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_it_trains_and_merges_as_the_folder_does(release, train, tmp_path, name):
    release = release(name)
    release.open(release.tensors)
    runs = train(name, max_train_steps=1, **release.flags), train(name, "folder", max_train_steps=1)
    assert_identical(*runs)

    for run in runs:
        command_line("export", run, run / "merged", "--merge")
    assert_same(*(load_file(run / "merged/transformer/diffusion_pytorch_model.safetensors") for run in runs))


@pytest.mark.slow
def test_it_is_quantized_sampled_and_copied(release, train, tmp_path):
    release = release("z_image")
    model = release.open(in_fp8(release.tensors, "weight_scale")[0])
    run = train("z_image", max_train_steps=1, quantize_base="fp8", **release.flags)
    command_line("sample", run, "--prompt", "a cat", "--steps", 1, "--output", tmp_path / "cat.png")
    assert (tmp_path / "cat.png").is_file()

    (tmp_path / "copy").mkdir()
    model.pipeline.copy_to(tmp_path / "copy", leaving_out=())
    copied = load_file(tmp_path / "copy/transformer/diffusion_pytorch_model.safetensors")
    assert_same(copied, model.load_denoiser().state_dict())


@pytest.mark.slow
def test_it_is_forecast_as_the_folder_is(release, flags):
    release = release("z_image")
    release.open(in_fp8(release.tensors, "weight_scale")[0])
    script, forecasts = script_module("z_image"), []
    for base in (release.flags, {}):
        with simulations(script.main, parse_options(script.Options, flags("z_image", **base))) as forecaster:
            forecasts.append(forecaster.given().step)
    assert forecasts[0] == forecasts[1]


def test_what_does_not_fit_is_refused_from_the_header(release, models):
    release = release("flux")
    tensors, layer = release.tensors, "single_blocks.0.linear2"
    for changed, message in (
        ({key: value for key, value in tensors.items() if "guidance_in" not in key}, "describe one of"),
        (tensors | {"img_in.weight": torch.ones(32, 96)}, "80 channels beside its latents"),
        (tensors | {f"{layer}.weight": torch.ones(32, 160, dtype=torch.int8)}, "quantized in another form"),
        (tensors | {f"{layer}.weight_scale": torch.ones(32, 5)}, "quantized in another form"),
    ):
        with pytest.raises(InputError, match=message):
            release.open(changed)

    release.open(tensors)
    with pytest.raises(InputError, match=r"--single_file_config, such as black-forest-labs/FLUX\.1-dev"):
        Flux1.from_pretrained(release.file)
    with pytest.raises(InputError, match=r"--single_file_config: \S+ is no FLUX\.1 model"):
        Flux1.from_pretrained(release.file, single_file_config=str(models["lora"]))


def test_a_tensor_of_an_unknown_name_is_no_traceback(release):
    release = release("qwen_image")
    release.tensors["img_in.other"] = release.tensors.pop("img_in.bias")
    with pytest.raises(InputError, match="cannot be loaded as the QwenImageTransformer2DModel"):
        release.load(release.tensors)
