"""Weights in another precision than the run's are read one by one, into the model that diffusers would give."""

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from steadytrain.core.errors import InputError
from steadytrain.diffusion.pretrained.converting import load_converting
from tests.support.image_models import sd_pipeline
from tests.support.watching import count_calls

KINDS = {"lora": ("unet", "UNet2DConditionModel"), "sd3": ("transformer", "SD3Transformer2DModel")}
KINDS["sdxl"] = ("vae", "AutoencoderKL")


def all_tensors(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


@pytest.mark.parametrize("trainer", KINDS)
@pytest.mark.parametrize(("stored", "wanted"), [(torch.float32, torch.bfloat16), (torch.float16, torch.float32)])
def test_the_model_is_the_one_that_diffusers_loads(models, tmp_path, monkeypatch, trainer, stored, wanted):
    role, kind = KINDS[trainer][0], getattr(diffusers, KINDS[trainer][1])
    kind.from_pretrained(models[trainer] / role, dtype=stored).save_pretrained(tmp_path, max_shard_size="200KB")
    monkeypatch.setattr(kind, "_keep_in_fp32_modules", ["conv_out", "proj_out"])

    ours = load_converting(kind, tmp_path, sorted(tmp_path.glob("*.safetensors")), wanted)
    theirs = kind.from_pretrained(tmp_path, dtype=wanted)

    torch.testing.assert_close(all_tensors(ours), all_tensors(theirs), rtol=0, atol=0)
    assert ours.config.keys() - theirs.config.keys() == set()
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "mapped"), [("bf16", 0), ("no", 1)])
def test_a_run_maps_the_denoisers_file_only_if_it_can_use_it_as_it_lies(train, monkeypatch, precision, mapped):
    loads = count_calls(monkeypatch, diffusers.UNet2DConditionModel, "from_pretrained")
    train(mixed_precision=precision, max_train_steps=1)

    assert len(loads) == mapped


@pytest.mark.parametrize(
    ("fault", "message"), [("a tensor", "lacks weights: conv_in.bias"), ("its end", "Cannot load")]
)
def test_a_file_that_lacks_something_is_refused(train, tmp_path, fault, message):
    sd_pipeline().save_pretrained(tmp_path / "base")
    path = tmp_path / "base" / "unet" / "diffusion_pytorch_model.safetensors"
    if fault == "a tensor":
        save_file({name: tensor.clone() for name, tensor in load_file(path).items() if name != "conv_in.bias"}, path)
    else:
        path.write_bytes(path.read_bytes()[:-100])

    with pytest.raises(InputError, match=message):
        train(pretrained_model_name_or_path=tmp_path / "base", mixed_precision="bf16")
