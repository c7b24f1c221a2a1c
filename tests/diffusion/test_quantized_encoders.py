"""A text encoder that was saved in few bits is read rightly, or stops the run before it trains."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from steadytrain.__main__ import main as steadytrain_command
from steadytrain.api.images import Flux1
from steadytrain.core.errors import InputError

FP8 = torch.float8_e4m3fn
# The type of the weights, and the name of the scale beside each.
FORMS = {
    "bitsandbytes int8": (torch.int8, "SCB"),
    "bitsandbytes nf4": (torch.uint8, "weight.absmax"),
    "transformers fp8": (FP8, "weight_scale_inv"),
    "ComfyUI fp8": (FP8, "scale_weight"),
    "another fp8": (FP8, "factor"),
}


@pytest.fixture
def base(models, tmp_path):
    return shutil.copytree(models["flux"], tmp_path / "base")


def quantize(folder, dtype, scale=None, pickled=False):
    tensors = load_file(path := folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith((".q.weight", ".q_proj.weight"))]:
        tensors[name] = tensors[name].to(dtype)
        tensors |= {name.replace("weight", scale): torch.full((), 0.5)} if scale else {}
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    path.unlink()
    torch.save(tensors, folder / "pytorch_model.bin") if pickled else save_file(tensors, path)


def test_encoders_that_bitsandbytes_saved_are_read_with_their_scales(base, models, train, tmp_path, capsys):
    pytest.importorskip("bitsandbytes")
    in_8_bits = {"quantization_config": transformers.BitsAndBytesConfig(load_in_8bit=True), "device_map": "cpu"}
    for role, kind in (("text_encoder", transformers.CLIPTextModel), ("text_encoder_2", transformers.T5EncoderModel)):
        kind.from_pretrained(models["flux"] / role, **in_8_bits).save_pretrained(base / role)

    ours, true = (Flux1.from_pretrained(folder).encode_text(["a cat"]) for folder in (base, models["flux"]))
    for name in true:
        assert torch.cosine_similarity(ours[name].flatten(), true[name].flatten(), dim=0) > 0.999

    settings = {"train_text_encoder": True, "mixed_precision": "bf16", "max_train_steps": 1}
    run = train("flux", pretrained_model_name_or_path=base, **settings)
    with pytest.raises(SystemExit, match="2"):
        steadytrain_command(["export", str(run), str(tmp_path / "merged"), "--merge"])
    assert "text_encoder is quantized" in capsys.readouterr().err


@pytest.mark.parametrize("form", FORMS)
def test_scales_that_no_config_explains_are_refused_as_the_model_is_opened(base, form):
    quantize(base / "text_encoder_2", *FORMS[form])

    with pytest.raises(InputError, match=r"text_encoder_2.* is already quantized"):
        Flux1.from_pretrained(base)


def test_the_config_alone_stops_a_dry_run(base, train):
    config = base / "text_encoder_2/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "hqq"}}))

    with pytest.raises(InputError, match=r"text_encoder_2 .* quantized, by hqq"):
        train("flux", pretrained_model_name_or_path=base, dry_run=True)


@pytest.mark.parametrize("pickled", [False, True])
def test_files_that_show_it_only_once_they_are_read_are_refused_then(base, hub, pickled):
    quantize(base / "text_encoder_2", *FORMS["bitsandbytes int8"], pickled)
    hub.host("me/base", base)
    model = Flux1.from_pretrained("me/base")

    with pytest.raises(InputError, match="already quantized"):
        model.encode_text(["a cat"])


def test_plain_fp8_is_read_as_it_is(base, tmp_path):
    quantize(base / "text_encoder_2", FP8)
    widened = shutil.copytree(base, tmp_path / "widened")
    quantize(widened / "text_encoder_2", torch.float32)

    narrow, wide = (Flux1.from_pretrained(folder).encode_text(["a"]) for folder in (base, widened))

    torch.testing.assert_close(narrow, wide, rtol=0, atol=0)
