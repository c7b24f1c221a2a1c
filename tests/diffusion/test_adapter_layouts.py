"""An adapter that another trainer wrote changes each weight of the base by what the file says, whatever its names."""

import re

import pytest
import torch
from diffusers import AutoModel, DiffusionPipeline
from safetensors.torch import load_file, save_file

from steadytrain.__main__ import main as steadytrain_command
from tests.support.original_layout import flow_tensors, mmdit_tensors, renamed, unet_tensors
from tests.support.training import ADAPTER

XLABS_NAMES = {
    r"img_attn\.(qkv|proj)": r"processor.\1_lora1",
    r"txt_attn\.(qkv|proj)": r"processor.\1_lora2",
    r"attn\.qkv": "processor.qkv_lora",
    r"linear2": "processor.proj_lora",
}
PEFT, KOHYA, XLABS = ("lora_A", "lora_B"), ("lora_down", "lora_up"), ("down", "up")


def diffusers_tensors(model):
    return model.state_dict()


def xlabs_tensors(model):
    tensors = flow_tensors(model)
    tensors["single_blocks.0.attn.qkv.weight"] = tensors["single_blocks.0.linear1.weight"][: 3 * model.inner_dim]
    return {key: item for key, item in renamed(tensors, XLABS_NAMES).items() if ".processor." in key}


def write_adapter(path, weights, prefix, halves=KOHYA):
    """Adapt every layer, with several ranks and alphas. Return the weights that result."""
    tensors, merged = {}, {}
    layers = [key for key, item in weights.items() if key.endswith(".weight") and item.dim() > 1]
    for place, key in enumerate(layers):
        weight, (rank, alpha) = weights[key], [(2, 1.0), (4, 4.0), (3, 12.0)][place % 3]
        name = key.removesuffix(".weight")
        name = prefix + (name.replace(".", "_") if prefix.endswith("_") else name)
        down = torch.randn(rank, *weight.shape[1:]) / 8
        up = torch.randn(len(weight), rank, *[1] * (weight.dim() - 2)) / 8
        tensors |= {f"{name}.{halves[0]}.weight": down, f"{name}.{halves[1]}.weight": up}
        if halves == KOHYA:
            tensors[f"{name}.alpha"] = torch.tensor(alpha)
        scale = alpha / rank if halves == KOHYA else 1
        merged[key] = weight + scale * (up.flatten(1) @ down.flatten(1)).view_as(weight)
    save_file(tensors, path)
    return merged


def denoiser_of(folder):
    return AutoModel.from_pretrained(str(folder), subfolder="unet" if (folder / "unet").exists() else "transformer")


def export(*words):
    steadytrain_command(["export", *map(str, words)])


def assert_merged(found, expected):
    torch.testing.assert_close({key: found[key] for key in expected}, expected)


@pytest.mark.parametrize(
    ("trainer", "layout", "prefix", "halves"),
    [
        ("lora", diffusers_tensors, "", PEFT),
        ("lora", unet_tensors, "lora_unet_", KOHYA),
        ("sdxl", diffusers_tensors, "unet.base_model.model.", PEFT),
        ("sd3", mmdit_tensors, "lora_unet_", KOHYA),
        ("flux", diffusers_tensors, "base_model.model.", PEFT),
        ("flux", flow_tensors, "base_model.model.", PEFT),  # fal
        ("flux", flow_tensors, "lora_unet_", KOHYA),
        ("flux", xlabs_tensors, "", XLABS),
        ("flux2_klein", flow_tensors, "diffusion_model.", KOHYA),
        ("qwen_image", diffusers_tensors, "", ("lora_A.default", "lora_B.default")),
        ("z_image", diffusers_tensors, "", PEFT),
        ("z_image", flow_tensors, "lora_unet_", KOHYA),
    ],
)
def test_each_weight_changes_as_the_file_says(trainer, layout, prefix, halves, models, tmp_path):
    file = tmp_path / "theirs.safetensors"
    expected = write_adapter(file, layout(denoiser_of(models[trainer])), prefix, halves)

    export(file, tmp_path / "merged", "--merge", "--base_model", models[trainer])

    assert_merged(layout(denoiser_of(tmp_path / "merged")), expected)


def test_a_run_and_an_export_carry_such_a_file_to_stock_diffusers(train, models, tmp_path):
    stock, file = DiffusionPipeline.from_pretrained(models["z_image"]), tmp_path / "theirs.safetensors"
    expected = write_adapter(file, flow_tensors(stock.transformer), "")

    output = train("z_image", init_lora=file, max_train_steps=0)
    export(file, tmp_path / "ours.safetensors", "--base_model", models["z_image"])

    for result in (output / ADAPTER, tmp_path / "ours.safetensors"):
        stock.transformer = denoiser_of(models["z_image"])
        stock.load_lora_weights(result.parent, weight_name=result.name)
        stock.fuse_lora()
        stock.unload_lora_weights()
        assert_merged(flow_tensors(stock.transformer), expected)


def test_clips_projection_is_adapted_where_the_model_has_one(train, models, tmp_path, capsys):
    stock, file = DiffusionPipeline.from_pretrained(models["sdxl"]), tmp_path / "theirs.safetensors"
    kept = re.compile(r"text_projection|layers\.0\.")
    weights = {key: item for key, item in stock.text_encoder_2.state_dict().items() if kept.search(key)}
    expected = write_adapter(file, weights, "lora_te2_")
    tensors = load_file(file)
    unused = {key.replace("te2", "te1"): item.clone() for key, item in tensors.items() if "projection" in key}
    save_file(tensors | unused, file)

    output = train("sdxl", init_lora=file, max_train_steps=0, train_text_encoder=True)

    stock.load_lora_weights(output, weight_name=ADAPTER)
    stock.fuse_lora()
    stock.unload_lora_weights()
    assert_merged(stock.text_encoder_2.state_dict(), expected)
    assert "text_projection" in "".join(capsys.readouterr())


def test_the_export_of_a_flow_models_dora_keeps_its_magnitudes_in_diffusers(train, models):
    output = train("flux", use_dora=True, train_text_encoder=True, lora_alpha=8, learning_rate=0.05, export_kohya=True)

    merged = []
    for file in (output / ADAPTER, output / "kohya/out.safetensors"):
        stock = DiffusionPipeline.from_pretrained(models["flux"])
        stock.load_lora_weights(file.parent, weight_name=file.name)
        stock.fuse_lora()
        stock.unload_lora_weights()
        merged.append(stock.transformer.state_dict() | stock.text_encoder.state_dict())
    torch.testing.assert_close(*merged)
    assert any(key.endswith(".dora_scale") for key in load_file(file))
