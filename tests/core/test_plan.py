"""The plan at a run's start shows what decides the result."""

import shutil

import torch

from steadytrain.api import Run, parse_options
from steadytrain.api.images import SD, open_text_to_image_data
from tests.support.training import script_module


def rows_of(printed):
    return {line[:11].strip(): line[11:] for line in printed.splitlines()}


def test_a_dry_run_shows_the_settings_as_they_will_be_used(train, pictures, tmp_path, capsys):
    for folder in ("1_cat", "3_dog"):
        shutil.copytree(pictures, tmp_path / "data" / folder, ignore=shutil.ignore_patterns("*.jsonl"))
    settings = {"train_data_dir": tmp_path / "data", "folder_repeats": True, "max_train_steps": 25, "rank": 8}

    train(**settings, dry_run=True, scale_lr=True, lr_scheduler="cosine", optimizer="adafactor")

    rows = rows_of(capsys.readouterr().out)
    assert "at 16x16" in rows["Data"]
    assert rows["Epochs"] == "2.5, in which each image is seen 2.5 to 7.5 times"
    assert rows["Adapter"] == "LoRA, rank 8, alpha 8"
    rate = "Adafactor at a learning rate of 0.002 (after --scale_lr)"
    assert rows["Optimizer"] == f"{rate}; schedule cosine with 2 steps of warm-up"


def test_a_scripts_own_optimizer_corrects_the_plan(flags, capsys):
    with Run(options := parse_options(script_module("lora").Options, flags())) as run:
        model = SD(run.runtime, options)
        adapters, data = model.create_adapters(run), open_text_to_image_data(run, model)
        run.plan(data.training)
        model.attach(adapters)
        run.prepare(adapters, torch.optim.SGD(adapters.parameters().values(), lr=0.5))

    assert rows_of(capsys.readouterr().out)["Optimizer"].startswith("the script's own SGD at a learning rate of 0.5")
