"""The demo's assets, its command, and the whole run as a user starts it."""

import json
import os
import re
import shlex
import sys

import numpy as np
import pytest
from PIL import Image

from steadytrain.commands.demo import launch
from steadytrain.commands.demo.picture import DEMO_COLUMNS, DEMO_TILE, draw_demo_row, load_demo_pipeline
from steadytrain.commands.demo.run import DEMO_PICTURE_NAME, describe_eval_loss, run_demo
from steadytrain.commands.demo.shipped import DEMO_ASSETS, DEMO_HELD_OUT_PHOTOS, DEMO_PROMPT, DEMO_TRAINING_PHOTOS
from steadytrain.core.errors import InputError, RunError
from steadytrain.core.options.parser import parse_options
from steadytrain.diffusion.grids import GRID_MARGIN, LABEL_LINE_HEIGHT
from tests.support.environments import Environment
from tests.support.training import metrics, run_command, script_module


@pytest.fixture(scope="module")
def base_pipeline():
    return load_demo_pipeline()


def grey_levels(images):
    return np.stack([np.asarray(image.convert("L").resize((32, 32))) / 255 for image in images])


def photographs_in(folder):
    return grey_levels(Image.open(path) for path in sorted(folder.glob("*.png")))


def distances_to_trousers(images):
    """For each image, the root mean square difference from the nearest held-out photograph."""
    differences = grey_levels(images)[:, None] - photographs_in(DEMO_HELD_OUT_PHOTOS)
    return np.sqrt(np.square(differences).mean(axis=(2, 3))).min(axis=1)


def tiles_in_row(picture, row):
    top = (row + 1) * (GRID_MARGIN + LABEL_LINE_HEIGHT) + row * DEMO_TILE
    lefts = (GRID_MARGIN + column * (DEMO_TILE + GRID_MARGIN) for column in range(DEMO_COLUMNS))
    return [picture.crop((left, top, left + DEMO_TILE, top + DEMO_TILE)) for left in lefts]


def replace_trainer(monkeypatch, code):
    command = [sys.executable, "-c", code]
    monkeypatch.setattr(launch, "demo_command", lambda output_dir: [command])
    return command


def test_assets_stay_under_five_megabytes():
    assert 0 < sum(path.stat().st_size for path in DEMO_ASSETS.rglob("*") if path.is_file()) <= 5_000_000


@pytest.mark.parametrize("folder", [DEMO_TRAINING_PHOTOS, DEMO_HELD_OUT_PHOTOS], ids=["train", "held_out"])
def test_every_photograph_has_the_prompt_as_its_caption(folder):
    rows = map(json.loads, (folder / "metadata.jsonl").read_text().splitlines())
    assert {row["file_name"]: row["text"] for row in rows} == {path.name: DEMO_PROMPT for path in folder.glob("*.png")}


def test_no_held_out_photograph_is_trained_on():
    differences = photographs_in(DEMO_TRAINING_PHOTOS)[:, None] - photographs_in(DEMO_HELD_OUT_PHOTOS)
    assert differences.any(axis=(2, 3)).all()


def test_the_new_word_is_a_token_of_its_own(base_pipeline):
    assert base_pipeline.tokenizer.tokenize(DEMO_PROMPT) == ["a</w>", "photo</w>", "of</w>", "trousers</w>"]


@pytest.mark.parametrize(("garment", "is_tall"), [("dress", True), ("sneaker", False)])
def test_the_base_model_follows_prompts_for_its_own_classes(base_pipeline, garment, is_tall):
    shapes = grey_levels(draw_demo_row(base_pipeline, f"a photo of a {garment}")) > 0.2
    heights, widths = shapes.any(axis=2).sum(axis=1), shapes.any(axis=1).sum(axis=1)
    assert (heights > widths).tolist() == [is_tall] * DEMO_COLUMNS


def test_the_trainer_accepts_the_demos_flags(tmp_path):
    words = [word for line in launch.demo_command(tmp_path) for word in line]
    trainer = script_module("lora")
    options = parse_options(trainer.Options, words[words.index(trainer.__name__) + 1 :])
    assert (options.output_dir, options.eval_data_dir) == (str(tmp_path), str(DEMO_HELD_OUT_PHOTOS))


def test_the_command_is_shown_and_runs_without_the_users_accelerate_variables(monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    command = replace_trainer(monkeypatch, "import os; print(os.environ.get('ACCELERATE_USE_DEEPSPEED'))")
    launch.launch_demo_training(tmp_path)
    shown, *_, printed = capfd.readouterr().out.splitlines()
    assert (shlex.split(shown), printed) == (command, "None")


@pytest.mark.parametrize(
    ("code", "expected"), [("raise SystemExit(3)", 3), ("import os; os.kill(os.getpid(), 9)", 137)]
)
def test_failed_training_fails_the_demo(monkeypatch, tmp_path, code, expected):
    replace_trainer(monkeypatch, code)
    with pytest.raises(RunError, match="ended early") as failure:
        launch.launch_demo_training(tmp_path)
    assert failure.value.exit_code == expected


def test_an_output_folder_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(InputError, match="--output_dir"):
        run_demo(tmp_path / "taken")


def test_the_summary_compares_the_first_evaluation_with_the_last(tmp_path):
    rows = [{"step": step, "eval_loss": loss} for step, loss in [(0, 0.4), (5, 0.1), (9, 0.3)]]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, [*rows, {"step": 9, "loss": 7.0}])))
    assert describe_eval_loss(tmp_path / "metrics.jsonl").endswith("0.400 at step 0, 0.300 at step 9 (-25%)")


@pytest.mark.slow
def test_the_demo_teaches_trousers_and_the_installed_wheel_repeats_it(tmp_path, wheel):
    config = tmp_path / "home/accelerate/default_config.yaml"
    config.parent.mkdir(parents=True)
    config.write_text("compute_environment: LOCAL_MACHINE\ndistributed_type: DEEPSPEED\nmixed_precision: fp16\n")
    environment = os.environ | {"HF_HOME": str(tmp_path / "home")}
    output = tmp_path / "demo output"
    command = [sys.executable, "-m", "steadytrain", "demo", "--output_dir", output]

    printed = run_command(command, env=environment, cwd=tmp_path).stdout
    losses = metrics(output, "eval_loss")
    first, last = losses[0], losses[max(losses)]
    assert last <= 0.9 * first
    assert f"{first:.3f} at step 0, {last:.3f} at step" in printed
    assert str(output / DEMO_PICTURE_NAME) in printed
    verdict = re.sub("<.*?>", "", (output / "report.html").read_text(encoding="utf-8"))
    assert f"step {min(losses, key=losses.get)}, in {output / 'best'}" in verdict  # alone, or the lowest of a tie
    assert "had defaults used instead" not in printed

    picture = Image.open(output / DEMO_PICTURE_NAME).copy()
    before, after = (distances_to_trousers(tiles_in_row(picture, row)) for row in (1, 2))
    assert (after < before).all()
    assert after.mean() < 0.6 * before.mean()

    (output / DEMO_PICTURE_NAME).unlink()
    installed = Environment(tmp_path / "environment")
    installed.install(wheel)
    installed.run(installed.python, *command[1:])
    assert metrics(output, "eval_loss") == losses
    assert Image.open(output / DEMO_PICTURE_NAME).tobytes() == picture.tobytes()
