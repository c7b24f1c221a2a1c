"""Exports say what they are and outlive their checkpoints, and a merged pipeline is the adapted model."""

import json

import pytest
import torch
from diffusers import DiffusionPipeline
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from steadytrain.__main__ import main as steadytrain_command
from tests.commands.test_sample import with_adapter
from tests.diffusion.test_families import STOCK_SETTINGS, TRAINERS, difference, stock_image
from tests.diffusion.test_kohya import write_layers
from tests.support.training import as_flags, checkpoint_names, trained_weights


def export(*paths, **flags):
    steadytrain_command(["export", *map(str, paths), *as_flags(flags)])


def header_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def exports(folder):
    return sorted(path.stem for path in folder.glob("kohya/*"))


def test_an_export_in_fp16_says_what_it_is_and_names_no_path(train, tmp_path):
    output = train("sdxl_dreambooth", export_kohya=True, export_precision="fp16", lora_alpha=2)
    export(output, tmp_path / "full.safetensors", trigger="ohwx")

    half, full = (load_file(path) for path in (output / "kohya/out.safetensors", tmp_path / "full.safetensors"))
    expected = {key: item if key.endswith(".alpha") else item.half() for key, item in full.items()}
    torch.testing.assert_close(half, expected, rtol=0, atol=0)
    header = header_of(output / "kohya/out.safetensors")
    assert header.items() >= {
        ("steadytrain.family", "sdxl"),
        ("ss_base_model_version", "sdxl_base_v1-0"),
        ("ss_sd_model_name", "sdxl"),
        ("modelspec.trigger_phrase", "a sks thing"),
        ("ss_network_dim", "4"),
        ("ss_network_alpha", "2.0"),
        ("ss_steps", "2"),
        ("ss_learning_rate", "0.001"),
    }
    assert json.loads(header["steadytrain.options"])["resolution"] == 16
    assert str(tmp_path.parent) not in json.dumps(header)
    assert header_of(tmp_path / "full.safetensors")["modelspec.trigger_phrase"] == "ohwx"


def test_values_beyond_fp16_are_refused(tmp_path, capsys):
    tensors = load_file(next(write_layers(tmp_path, "unet.conv_in").iterdir()))
    save_file({key: item.float() * 1e5 for key, item in tensors.items()}, tmp_path / "large.safetensors")
    with pytest.raises(SystemExit, match="3"):
        export(tmp_path / "large.safetensors", precision="fp16")
    assert "too large for fp16" in capsys.readouterr().err


@pytest.mark.slow
def test_each_checkpoints_export_outlives_it_and_no_later_run_overwrites_it(train, tmp_path):
    run = {"export_kohya": True, "checkpointing_steps": 1, "checkpoints_total_limit": 1}
    output = train(keep_best=True, eval_steps=1, **run)
    export(train(name="short", max_train_steps=1), tmp_path / "first.safetensors")

    assert checkpoint_names(output) == {"checkpoint-2"}
    assert exports(output) == ["out", "out-best", "out-step-000001", "out-step-000002"]
    first = load_file(tmp_path / "first.safetensors")
    torch.testing.assert_close(load_file(output / "kohya/out-step-000001.safetensors"), first, rtol=0, atol=0)

    (output / "kohya/out-step-000002.safetensors").unlink()  # as if the run had been killed before it
    train(max_train_steps=3, resume_from_checkpoint="checkpoint-2", **run)
    train(max_train_steps=1, seed=2, **run)
    archived = [name for folder in sorted(output.glob("earlier-runs/*")) for name in exports(folder)]
    assert archived == [*["out", "out-best"] * 2, *(f"out-step-00000{step}" for step in (1, 2, 3))]
    assert exports(output) == ["out", "out-step-000001"]


@pytest.mark.parametrize(
    "name", [name if name == "sdxl" else pytest.param(name, marks=pytest.mark.slow) for name in TRAINERS]
)
def test_a_merged_pipeline_draws_as_the_adapted_one(name, train, models, tmp_path):
    kind = {"train_text_encoder": True} if name in ("sdxl", "sd3", "flux") else {}
    kind |= {"use_dora": True, "lora_layers": "to_q,conv1"} if name == "sd" else {}
    output = train(TRAINERS[name], lora_alpha=8, learning_rate=0.3 if "klein" in name else 0.05, **kind)
    strength = 1 if name == "sd" else 0.7

    export(output, tmp_path / "merged", merge=True, strength=strength)

    base = models[TRAINERS[name]]
    merged, adapted, plain = (
        stock_image(stock, "a cat", 5, **STOCK_SETTINGS.get(name, {}))
        for stock in (
            DiffusionPipeline.from_pretrained(tmp_path / "merged"),
            with_adapter(base, output, strength),
            DiffusionPipeline.from_pretrained(base),
        )
    )
    assert difference(merged, adapted) <= 1 < difference(merged, plain)


@pytest.mark.slow
def test_a_checkpoint_of_a_whole_unet_becomes_the_pipeline_that_its_step_would_have_given(train, tmp_path, capsys):
    output = train("full", use_ema=True, max_train_steps=3, checkpointing_steps=3, prediction_type="v_prediction")

    export(output / "checkpoint-3", tmp_path / "model")
    export(output / "checkpoint-3", tmp_path / "half", precision="fp16")

    torch.testing.assert_close(trained_weights(tmp_path / "model"), trained_weights(output), rtol=0, atol=0)
    assert {item.dtype for item in trained_weights(tmp_path / "half").values()} == {torch.float16}
    assert DiffusionPipeline.from_pretrained(tmp_path / "model").scheduler.config.prediction_type == "v_prediction"
    for paths, flags, cause in [
        ([output / "checkpoint-3", tmp_path / "model"], {}, "exists already"),
        ([output / "checkpoint-3"], {}, "A pipeline is a folder"),
        ([output / "checkpoint-3", tmp_path / "new"], {"strength": 2}, "--strength does not apply"),
        ([output, tmp_path / "new"], {}, "needs no export"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            export(*paths, **flags)
        assert cause in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["half", "model", "out"]
