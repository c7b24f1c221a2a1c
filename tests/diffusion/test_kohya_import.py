"""`--init_lora` continues a file in kohya's format as the model that the file describes."""

import pytest
import torch
from diffusers import DiffusionPipeline, Flux2Pipeline, FluxPipeline, FluxTransformer2DModel
from safetensors.torch import save_file

from steadytrain.core.errors import InputError
from steadytrain.core.lora.format import read_adapter
from steadytrain.diffusion.kohya.importing import in_diffusers_names
from tests.diffusion.test_adapter_layouts import KOHYA, PEFT, XLABS, xlabs_tensors
from tests.diffusion.test_families import TRAINERS, opened
from tests.support.original_layout import clip_tensors, flow_tensors, mmdit_tensors, unet_tensors
from tests.support.training import ADAPTER, assert_identical, trained_weights

SHAPES = [(2, 1.0), (4, 4.0), (3, 12.0)]


def kohya_layer(name, shape, rank=2, alpha=1.0):
    return {
        f"{name}.lora_down.weight": (torch.randn(rank, *shape[1:]) / 8).half(),
        f"{name}.lora_up.weight": (torch.randn(shape[0], rank, *[1] * (len(shape) - 2)) / 8).half(),
        f"{name}.alpha": torch.tensor(alpha).half(),
    }


def weights_as_kohya_sees_them(name, stock):
    parts = {"lora_te": stock.text_encoder}
    if name != "sd":
        parts = {"lora_te2": stock.text_encoder_2}
    parts = {
        prefix: {k: v for k, v in clip_tensors(model).items() if ".layers.0." in k} for prefix, model in parts.items()
    }
    if name == "sd3":
        parts["lora_unet"] = {key: item for key, item in mmdit_tensors(stock.transformer).items() if "joint_" in key}
    else:
        parts["lora_unet"] = stock.unet.state_dict() if name == "sd" else unet_tensors(stock.unet)
    return {
        f"{prefix}_{key.removesuffix('.weight').replace('.', '_')}": weight.clone()
        for prefix, weights in parts.items()
        for key, weight in weights.items()
        if weight.dim() > 1
    }


def write_mixed_file(name, stock, path, without=()):
    """Adapt every layer, with several ranks and alphas. Return the weights that result."""
    tensors, merged = {}, {}
    for place, (layer, weight) in enumerate(weights_as_kohya_sees_them(name, stock).items()):
        if not layer.startswith(without):
            rank, alpha = SHAPES[place % len(SHAPES)]
            tensors |= (own := kohya_layer(layer, weight.shape, rank, alpha))
            down, up = (own[f"{layer}.lora_{half}.weight"].float().flatten(1) for half in ("down", "up"))
            merged[layer] = weight + alpha / rank * (up @ down).view_as(weight)
    save_file(tensors, path)
    return merged


@pytest.mark.parametrize("name", ["sdxl", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sd", "sd3"))])
def test_every_layer_keeps_its_rank_and_alpha_through_to_stock_diffusers(name, train, models, tmp_path):
    stock = DiffusionPipeline.from_pretrained(models[TRAINERS[name]])
    expected = write_mixed_file(name, stock, file := tmp_path / "theirs.safetensors")

    output = train(TRAINERS[name], init_lora=file, max_train_steps=0, train_text_encoder=True)

    stock.load_lora_weights(output, weight_name=ADAPTER)
    stock.fuse_lora()
    stock.unload_lora_weights()
    found = weights_as_kohya_sees_them(name, stock)
    if name == "sd3":  # the last block's queries of the text are thrown away, and so not adapted
        unused = "lora_unet_joint_blocks_1_context_block_attn_qkv"
        found[unused], expected[unused] = found[unused][32:], expected[unused][32:]
    torch.testing.assert_close({layer: found[layer] for layer in expected}, expected)


def test_a_run_from_a_mixed_file_resumes_exactly(train, models, tmp_path):
    file = tmp_path / "theirs.safetensors"
    write_mixed_file("sd", DiffusionPipeline.from_pretrained(models["lora"]), file, ("lora_te_", "lora_unet_up"))
    flags = {"init_lora": file, "checkpointing_steps": 1, "lora_layers": "to_q"}
    whole = train(name="whole", **flags)

    resumed = train(resume_from_checkpoint=whole / "checkpoint-1", **flags)

    assert_identical(whole, resumed)
    result = read_adapter(resumed)
    assert {(result.rank(layer), alpha) for layer, alpha in result.alphas.items()} == set(SHAPES)
    assert {result.rank(layer) for layer in result.alphas if "up_blocks" in layer} == {4}


@pytest.mark.parametrize(
    "name", [name if name == "sdxl" else pytest.param(name, marks=pytest.mark.slow) for name in TRAINERS]
)
def test_our_own_export_comes_back_as_it_was(name, train):
    kind = {"train_text_encoder": True} if name in ("sdxl", "sd3", "flux") else {}
    kind |= {"lora_layers": "to_q,conv1,proj_out"} if name in ("sd", "sdxl") else {}
    first = train(TRAINERS[name], "first", export_kohya=True, max_train_steps=1, use_dora=True, **kind)

    again = train(TRAINERS[name], init_lora=first / "kohya/first.safetensors", max_train_steps=0, **kind)

    torch.testing.assert_close(trained_weights(again), trained_weights(first), rtol=0, atol=0)


def updates(tensors, alphas):
    """Each layer's update, applied to one vector."""
    found = {}
    for layer in (key.removesuffix(".lora_A.weight") for key in tensors if key.endswith(".lora_A.weight")):
        down, up = (tensors[f"{layer}.lora_{half}.weight"].float() for half in "AB")
        found[layer] = up @ down.sum(1) * alphas.get(layer, len(down)) / len(down)
    return found


@pytest.mark.parametrize(
    ("name", "loader", "layout", "prefix", "halves"),
    [
        ("flux", FluxPipeline, flow_tensors, "lora_unet_", KOHYA),
        ("flux", FluxPipeline, xlabs_tensors, "", XLABS),
        ("flux2_klein", Flux2Pipeline, flow_tensors, "diffusion_model.", PEFT),
    ],
)
def test_fused_layers_are_split_as_diffusers_splits_them(
    name, loader, layout, prefix, halves, models, tmp_path, monkeypatch
):
    """Only the names are compared with diffusers', which loses the alpha of FLUX.1's final layer."""
    model, stock = opened(name, models)
    denoiser = stock.transformer
    if name == "flux":  # diffusers converts only at the published width
        with torch.device("meta"):
            denoiser = FluxTransformer2DModel(num_layers=1, num_single_layers=1, guidance_embeds=True)
        monkeypatch.setattr(model.pipeline, "on_meta", lambda role: denoiser)
    tensors = {}
    for key, weight in layout(denoiser).items():
        if weight.dim() > 1:
            layer = key.removesuffix(".weight")
            layer = prefix + (layer.replace(".", "_") if halves == KOHYA else layer)
            tensors[f"{layer}.{halves[0]}.weight"] = torch.randn(2, weight.shape[1])
            tensors[f"{layer}.{halves[1]}.weight"] = torch.randn(len(weight), 2)
    save_file(tensors, file := tmp_path / "theirs.safetensors")

    ours = in_diffusers_names(model, read_adapter(file))

    theirs = {
        "transformer." + key.removeprefix("transformer."): item for key, item in loader.lora_state_dict(tensors).items()
    }
    torch.testing.assert_close(updates(ours.tensors, ours.alphas), updates(theirs, {}), atol=1e-2, rtol=1e-2)


LAYER = "lora_unet_mid_block_attentions_0_proj_in"


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (kohya_layer("lora_unet_double_blocks_0_img_attn_qkv", (8, 8)), "adapts lora_unet_double_blocks_0_img_attn"),
        (kohya_layer("lora_te2_text_model_encoder_layers_0_mlp_fc1", (8, 8)), "adapts lora_te2_text_model"),
        (kohya_layer(LAYER, (1280, 1280)), "trained on another base model"),
        (kohya_layer(LAYER, (32, 32), alpha=torch.nan), "an alpha that is no positive number"),
        (kohya_layer(LAYER, (32, 32)) | {f"{LAYER}.dora_scale": torch.ones(1, 32)}, "magnitude for each output"),
        (kohya_layer(LAYER, (32, 32)) | {f"{LAYER}.lora_up.weight": torch.ones(32, 3)}, "do not fit together"),
        (kohya_layer("lora_te3_encoder_block_0_layer_0_SelfAttention_q", (8, 8)), "adapts lora_te3_encoder"),
        (kohya_layer(LAYER, (32, 32)) | {f"{LAYER}.lora.alpha": torch.tensor(8.0)}, "it holds .*lora.alpha"),
        (kohya_layer(LAYER, (32, 32)) | {"bundle_emb.me.clip_l": torch.ones(1, 8)}, "it holds bundle_emb"),
        (kohya_layer(LAYER, (32, 32)) | kohya_layer("mid_block.attentions.0.proj_in", (32, 32)), "twice"),
        ({f"{LAYER}.hada_w1_a": torch.ones(32, 2)}, "not a LoRA adapter"),
    ],
)
def test_a_file_that_cannot_be_followed_in_full_is_refused(train, tmp_path, tensors, cause):
    save_file(tensors, tmp_path / "theirs.safetensors")
    with pytest.raises(InputError, match=cause):
        train(init_lora=tmp_path / "theirs.safetensors")
