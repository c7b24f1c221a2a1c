import copy
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from steadytrain.api.images import SD, SD3, SDXL
from steadytrain.core.errors import InputError, NumericalError
from steadytrain.core.lora.format import ADAPTER_FILE, read_adapter
from steadytrain.diffusion.kohya.export import export_adapter
from tests.support.image_models import sd3_pipeline, sd_pipeline, sdxl_pipeline
from tests.support.original_layout import unet_tensors

ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
TARGETS = {
    "unet": [*ATTENTION, "proj_in", "ff.net.2", "conv1", "time_emb_proj"],
    "transformer": [*ATTENTION, "add_k_proj", "to_add_out", "ff_context.net.0.proj"],
    "text_encoder": ["q_proj", "out_proj", "fc1"],
    "text_encoder_2": ["q_proj", "v_proj", "out_proj"],
}
FAMILIES = {
    "sd": (sd_pipeline, {"unet": "lora_unet", "text_encoder": "lora_te"}),
    "sdxl": (sdxl_pipeline, {"unet": "lora_unet", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"}),
    "sd3": (
        sd3_pipeline,
        {"transformer": "lora_transformer", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"},
    ),
}


def exported(folder):
    export_adapter(read_adapter(folder), folder / "kohya/style.safetensors", [SD3, SDXL, SD])
    return load_file(folder / "kohya/style.safetensors")


def save_trained_adapter(family, folder, **settings):
    """Give the base pipeline, and the weights that peft itself computes with a random adapter merged in."""
    build, prefixes = FAMILIES[family]
    base, merged, saved = build(), {}, {}
    for role in prefixes:
        config = LoraConfig(r=4, lora_alpha=6, target_modules=TARGETS[role], init_lora_weights=False, **settings)
        model = inject_adapter_in_model(config, copy.deepcopy(getattr(base, role)))
        for name, parameter in model.named_parameters():
            if "magnitude" in name:
                parameter.data *= 1 + torch.rand_like(parameter)
        saved[f"{role}_lora_layers"] = get_peft_model_state_dict(model)
        saved[f"{role}_lora_adapter_metadata"] = config.to_dict()
        merged |= merged_weights(model, role)
    base.save_lora_weights(folder, **saved)
    return base, merged


def merged_weights(model, role):
    layers = {f"{role}.{name}": layer for name, layer in model.named_modules() if hasattr(layer, "base_layer")}
    for layer in layers.values():
        layer.merge()
    return {name: layer.base_layer.weight for name, layer in layers.items()}


def original_path(unet, layer):
    """Find a layer among the tensors of a single-file release."""
    if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
        found = (key for key, tensor in unet_tensors(unet).items() if tensor.data_ptr() == layer.weight.data_ptr())
        return next(found).removesuffix(".weight")
    return None


def weights_by_kohya_rule(base, prefixes, tensors):
    """Apply a file as the tools do: look each of the model's layers up by its name there. No key may be left over."""
    weights = {}
    for role, prefix in prefixes.items():
        for name, layer in getattr(base, role).named_modules():
            path = re.sub(r"^encoder\.", "text_model.encoder.", name)
            if role == "unet" and "text_encoder_2" in prefixes:
                path = original_path(base.unet, layer) or path
            key = f"{prefix}_{path.replace('.', '_')}"
            if f"{key}.alpha" in tensors:
                down, up, alpha = (
                    tensors.pop(f"{key}.{part}") for part in ("lora_down.weight", "lora_up.weight", "alpha")
                )
                weight = layer.weight + alpha.item() / len(down) * (up.flatten(1) @ down.flatten(1)).view_as(
                    layer.weight
                )
                if (magnitude := tensors.pop(f"{key}.dora_scale", None)) is not None:
                    weight = weight * magnitude / weight.square().sum(list(range(1, weight.dim())), keepdim=True).sqrt()
                weights[f"{role}.{name}"] = weight
    assert not tensors
    return weights


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The following .*_pattern keys")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "settings",
    [
        {"rank_pattern": {"to_k": 2}, "alpha_pattern": {"to_q": 1, "q_proj": 16}},
        {"use_rslora": True},
        {"use_dora": True},
    ],
    ids=["per-layer alpha", "rslora", "dora"],
)
def test_the_export_gives_the_trained_weights(tmp_path, family, settings, capsys):
    base, trained = save_trained_adapter(family, tmp_path, **settings)
    torch.testing.assert_close(weights_by_kohya_rule(base, FAMILIES[family][1], exported(tmp_path)), trained)
    warnings = capsys.readouterr().err
    assert ("DoRA" in warnings, "no SD3 adapter" in warnings) == ("use_dora" in settings, family == "sd3")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_diffusers_draws_the_same_picture_from_either_file(tmp_path, family):
    pipeline, _ = save_trained_adapter(family, tmp_path)
    exported(tmp_path)

    def picture():
        return pipeline("cat", num_inference_steps=1, output_type="latent", generator=torch.manual_seed(0)).images

    untrained, pictures = picture(), []
    for file in (tmp_path / ADAPTER_FILE, tmp_path / "kohya/style.safetensors"):
        pipeline.load_lora_weights(file.parent, weight_name=file.name)
        pictures.append(picture())
        pipeline.unload_lora_weights()
    torch.testing.assert_close(*pictures, atol=1e-4, rtol=1e-5)
    assert (pictures[0] - untrained).abs().max() > 0.01


def write_layers(folder, *layers, width=8, outputs=8, down=".lora_A.weight", up=".lora_B.weight", value=1.0):
    tensors = {layer + down: torch.full((2, width), value, dtype=torch.float16) for layer in layers}
    save_file(
        tensors | {layer + up: torch.ones(outputs, 2, dtype=torch.float16) for layer in layers}, folder / ADAPTER_FILE
    )
    return folder


UNET_BLOCK = "unet.mid_block.attentions.0.transformer_blocks.0"
KOHYA_BLOCK = "lora_unet_mid_block_attentions_0_transformer_blocks_0"
CLIP_LAYER = "lora_te_text_model_encoder_layers_0_self_attn_q_proj"


@pytest.mark.parametrize(
    ("layer", "spelling", "name"),
    [
        (f"{UNET_BLOCK}.attn1.to_out.0", ".lora.{}.weight", f"{KOHYA_BLOCK}_attn1_to_out_0"),
        (f"{UNET_BLOCK}.attn1.processor.to_out", "_lora.{}.weight", f"{KOHYA_BLOCK}_attn1_to_out_0"),
        ("text_encoder.text_model.encoder.layers.0.self_attn.q_proj", ".lora_linear_layer.{}.weight", CLIP_LAYER),
        ("text_encoder.encoder.layers.0.self_attn.q_proj", ".lora_linear_layer.{}.weight", CLIP_LAYER),
    ],
)
def test_older_spellings_get_alpha_equal_to_rank_and_keep_their_type(tmp_path, layer, spelling, name):
    tensors = exported(write_layers(tmp_path, layer, down=spelling.format("down"), up=spelling.format("up")))
    assert tensors.pop(f"{name}.alpha").item() == 2
    assert {key: (len(value), value.dtype) for key, value in tensors.items()} == {
        f"{name}.lora_down.weight": (2, torch.float16),
        f"{name}.lora_up.weight": (8, torch.float16),
    }


@pytest.mark.parametrize(
    ("layer", "width", "header"),
    [
        (f"{UNET_BLOCK}.attn2.to_k", 768, {"ss_base_model_version": "sd_v1"}),
        (f"{UNET_BLOCK}.attn2.to_k", 1024, {"ss_v2": "True"}),
        (f"{UNET_BLOCK}.attn2.to_v", 2048, {"ss_base_model_version": "sdxl_base_v1-0"}),
        ("unet.mid_block.attentions.0.transformer_blocks.9.attn1.to_q", 8, {"ss_base_model_version": "sdxl_base_v1-0"}),
    ],
)
def test_the_family_is_recognised_from_the_unet_alone(tmp_path, layer, width, header):
    exported(write_layers(tmp_path, layer, width=width))
    with safe_open(tmp_path / "kohya/style.safetensors", "pt") as file:
        assert file.metadata().items() >= header.items()


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        ("add_embedding.linear_2", "label_emb_0_2"),
        ("up_blocks.0.upsamplers.0.conv", "output_blocks_2_2_conv"),
        ("down_blocks.1.downsamplers.0.conv", "input_blocks_6_0_op"),
        ("down_blocks.2.resnets.0.conv_shortcut", "input_blocks_7_0_skip_connection"),
        ("up_blocks.1.attentions.1.proj_in", "output_blocks_4_1_proj_in"),
        ("mid_block.resnets.1.conv2", "middle_block_2_out_layers_3"),
    ],
)
def test_any_part_of_a_published_sdxl_gets_its_original_name(tmp_path, layer, name):
    assert f"lora_unet_{name}.alpha" in exported(
        write_layers(tmp_path, f"unet.{layer}", "text_encoder_2.text_projection", outputs=640)
    )


@pytest.mark.parametrize("layer", ["transformer.single_transformer_blocks.0.attn.to_q", "text_encoder_3.block.0.q"])
def test_other_models_are_refused(tmp_path, layer):
    with pytest.raises(InputError, match=f"adapts {layer}"):
        exported(write_layers(tmp_path, layer))
    assert not (tmp_path / "kohya").exists()


def test_nan_is_not_exported(tmp_path):
    with pytest.raises(NumericalError, match=r"unet\.conv_in\.lora_A"):
        exported(write_layers(tmp_path, "unet.conv_in", value=torch.nan))


@pytest.mark.parametrize(
    ("name", "cause"),
    [(ADAPTER_FILE, "the adapter itself"), ("a.bin", "must end in"), (f"{ADAPTER_FILE}/a.safetensors", "be written")],
)
def test_a_bad_destination_is_refused_and_harms_nothing(tmp_path, name, cause):
    before = (write_layers(tmp_path, "unet.conv_in") / ADAPTER_FILE).read_bytes()
    with pytest.raises(InputError, match=cause):
        export_adapter(read_adapter(tmp_path), tmp_path / name, [SD3, SDXL, SD])
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]
