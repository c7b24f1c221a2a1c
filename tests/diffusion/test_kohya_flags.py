"""One table answers kohya's flags on the command line, and the manual shows a part of it."""

import json
import re

import pytest

from steadytrain.core.errors import InputError
from steadytrain.core.options.fields import option_types
from steadytrain.core.options.parser import parse_options
from steadytrain.diffusion.kohya.flags import KOHYA_ANSWERS, KOHYA_FLAGS
from tests.support.training import ROOT, SCRIPTS, script_module

ROWS = [row for rows in KOHYA_FLAGS.values() for row in rows]


def flags_of(trainer):
    options = script_module(trainer).Options
    return {options.flag(name).removeprefix("--") for name in option_types(options)} | {"config"}


def refusal(trainer, *words):
    with pytest.raises(InputError) as caught:
        parse_options(script_module(trainer).Options, list(map(str, words)))
    return str(caught.value)


def test_the_page_agrees_with_the_table():
    pairs = re.findall(r"^\| `--(\w+)` \| `--(\w+)` \|$", (ROOT / "docs/kohya.md").read_text(), re.MULTILINE)
    assert pairs
    assert [(theirs, ours) for theirs, ours in pairs if ours not in KOHYA_ANSWERS[theirs][0].split()] == []


def test_the_table_names_our_flags_and_denies_none_of_them():
    ours = set().union(*(flags_of(trainer) for trainer in SCRIPTS if trainer != "parler"))
    for row in ROWS:
        assert {*row.ours.split(), *re.findall(r"--(\w+)", row.note)} <= ours, row
        assert set(row.theirs.split()) & ours <= set(row.ours.split()), row


@pytest.mark.parametrize("trainer", ["lora", "flux"])
def test_a_whole_command_line_is_answered_at_once(trainer):
    own = flags_of(trainer) | {"resume", "dataset_config"}  # which abbreviate flags of ours
    foreign = {name: row for row in ROWS for name in row.theirs.split() if name not in own}

    message = refusal(trainer, *(word for name in foreign for word in (f"--{name}", "a-secret")))

    answers = dict(re.findall(r"^  --(\w+):(.+)$", message, re.MULTILINE))
    assert answers.keys() == foreign.keys()
    for name, row in foreign.items():
        assert row.note in answers[name]
        assert all(f"--{ours}?" in answers[name] for ours in [name for name in row.ours.split() if name in own][:1])
    assert "a-secret" not in message


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", "[network]\nnetwork_dim = 8\nseed = 1\n[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'x'\n"),
        ("a.yaml", "network:\n  network_dim: 8\n  seed: 1\ndatasets:\n- subsets:\n  - image_dir: x\n"),
    ],
)
def test_each_key_in_a_files_sections_is_answered(tmp_path, name, text):
    (tmp_path / name).write_text(text)

    answers = dict(re.findall(r"^  (\w+): (.+?\?)", refusal("lora", tmp_path / name), re.MULTILINE))

    assert answers == {"network_dim": "Did you mean rank?", "image_dir": "Did you mean train_data_dir?"}


@pytest.mark.parametrize("words", [["512,768"], ["512x768"], ["512", "768"], ["[512,", "768]"]])
def test_two_sides_as_the_resolution_point_to_buckets(words, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"general": {"resolution": words}}))

    assert "--aspect_buckets" in refusal("lora", "--resolution", *words)
    assert "--aspect_buckets" in refusal("flux", tmp_path / "a.json")


def test_a_config_file_and_a_trainer_without_the_counterpart_are_answered(tmp_path):
    (tmp_path / "kohya.toml").write_text("network_dim = 8\nxformers = true\n")

    assert "network_dim: Did you mean rank?\n  xformers: Not needed" in refusal("lora", tmp_path / "kohya.toml")
    assert refusal("full", "--network_dim=8") == "There is no option --network_dim. This trainer has nothing like it."
    assert "Give a folder" in refusal("lora", "--pretrained_model_name_or_path=m", "--dataset_config=data.toml")
    assert "--proportion_empty_prompts?" in refusal("controlnet", "--caption_dropout_rate=0.1")
    assert "Only the DreamBooth trainers" in refusal("lora", "--class_prompt=a")
    assert "Did you mean --class_data_dir?" in refusal("flux", "--reg_data_dir=a")
