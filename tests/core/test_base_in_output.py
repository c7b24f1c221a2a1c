"""A model that a run starts from is never moved or replaced by that run."""

import shutil

import pytest

from steadytrain.core.errors import InputError
from tests.support.training import ADAPTER, assert_identical


def contents(folder):
    return {path: path.stat().st_size for path in folder.rglob("*") if path.name != ".lock"}


@pytest.mark.parametrize(
    ("trainer", "flag", "place"),
    [
        ("full", "pretrained_model_name_or_path", "best"),
        ("lora", "pretrained_model_name_or_path", "."),
        ("sdxl", "pretrained_vae_model_name_or_path", "best/vae"),
        ("controlnet", "controlnet_model_name_or_path", "checkpoint-5/controlnet"),
        ("controlnet", "controlnet_model_name_or_path", "."),
        ("flux", "single_file_config", "last-state-3"),
    ],
)
def test_the_run_stops_with_it_in_place(train, models, tmp_path, trainer, flag, place):
    model = shutil.copytree(models[trainer], tmp_path / "out" / place)
    (tmp_path / "link").symlink_to(model)
    before = contents(tmp_path / "out")

    for path in (model, tmp_path / "link"):
        with pytest.raises(InputError, match=f"--{flag} .* lies where this run writes"):
            train(trainer, keep_best=True, eval_fraction=0.4, **{flag: path})
    assert contents(tmp_path / "out") == before


@pytest.mark.slow
def test_a_base_beside_the_runs_files_and_an_adapter_among_them_train(train, models, tmp_path):
    base = shutil.copytree(models["lora"], tmp_path / "out" / "base")
    output = train(pretrained_model_name_or_path=base, checkpointing_steps=1)
    start = shutil.copy(output / "checkpoint-1" / ADAPTER, tmp_path / "start.safetensors")

    train(pretrained_model_name_or_path=base, init_lora=output / "checkpoint-1")

    assert_identical(output, train(name="elsewhere", init_lora=start))
