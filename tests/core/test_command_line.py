"""Options and their parser. `make test-python` runs this on the newest Python, with no torch and no conftest.py."""

import argparse
import io
import json
import sys
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import ClassVar

import pytest

from steadytrain.commands.adding import add_command
from steadytrain.core.console import say
from steadytrain.core.errors import InputError
from steadytrain.core.options.fields import BaseOptions, Ignored, option
from steadytrain.core.options.parser import parse_options
from steadytrain.core.options.shared import AdapterOptions, RunOptions
from steadytrain.core.options.suggestions import suggest_flag


@dataclass(kw_only=True)
class Toy(BaseOptions):
    """A toy."""

    FLAG_NAMES: ClassVar = {"size": "width"}
    IGNORED_FLAGS: ClassVar = {"old": "it is old", "gone": Ignored("it is gone", -1)}
    REFUSED_FLAGS: ClassVar = {"risky": "it is risky"}

    model: str = option(MISSING, "The model.")
    rate: float = option(0.1, "100% of the rate.", above=0)
    size: int | None = option(None, "The size.")
    flip: bool = option(False, "Flip.")
    shuffle: bool = option(True, "Shuffle.")
    prompts: list[str] | None = option(None, "Prompts.")
    token: str | None = option(None, "A token.", secret=True)


def parse(line):
    return parse_options(Toy, line.split())


def test_every_spelling_of_a_flag():
    expected = Toy(model="007", rate=1e-4, size=3, flip=True, shuffle=False, prompts=["a", "b"])

    assert parse("--model 007 --rate=1e-4 --width 3 --flip --shuffle False --prompts a b") == expected
    assert parse("--model=007 --rate 1e-4 --wid 3 --flip true --no_shuffle --prompt a b") == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", 'model = "m"\r\nrate = "1e-4"\r\nwidth = 3\r\n'),
        ("a.JSON", '{"model": "m", "rate": "1e-4", "width": 3.0}'),
    ],
)
def test_a_config_file_is_read_and_flags_win(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))

    assert parse(f"{tmp_path / name}") == Toy(model="m", rate=1e-4, size=3)
    assert parse(f"--width 5 --config {tmp_path / name}") == Toy(model="m", rate=1e-4, size=5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "--model is required"),
        ("--model m --shufle", r"no option --shufle\. Did you mean --shuffle\?"),
        ("--model m --rate fast", "--rate takes a number, not 'fast'"),
        ("--model m --rate nan", "--rate must be a finite number"),
        ("--model m --rate 0", "--rate must be above 0"),
        ("--model m --width 2.5", "--width takes a whole number"),
        ("--model m --flip maybe", "--flip takes true or false"),
        ("--model my model", "'model' belongs to no flag"),
        ("--model m --risky", "--risky is not supported: it is risky"),
        ("--config nowhere.toml", "cannot read nowhere.toml"),
    ],
)
def test_a_bad_command_line_names_the_flag(line, message):
    with pytest.raises(InputError, match=message):
        parse(line)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"widht": 1}', "Did you mean width"),
        ('{"rate": null}', "takes a number"),
        ("{", "not valid"),
        ("[]", "must map"),
        pytest.param("[" * 10**6, "nested too deeply", id="nested"),
        pytest.param('{"risky": ' + "[" * 400 + "]" * 400 + "}", "not supported", id="nested value"),
    ],
)
def test_a_bad_config_file_names_the_cause(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)

    with pytest.raises(InputError, match=message):
        parse(f"--model m --config {tmp_path / 'a.json'}")


def test_an_old_flag_gets_a_notice(capsys):
    parse("--model m --old 3 --risky false")

    assert capsys.readouterr().out == "--old is ignored: it is old.\n"


def test_the_stored_default_of_a_flag_that_went_needs_no_notice(tmp_path, capsys):
    (tmp_path / "a.json").write_text('{"model": "m", "gone": -1, "risky": false}')

    parse(f"{tmp_path / 'a.json'}")
    parse("--model m --gone 2")

    assert capsys.readouterr().out == "--gone has no effect: it is gone.\n"


@dataclass(kw_only=True)
class Drawing(BaseOptions):
    """What to draw."""

    weights: Path = option(MISSING, "A run.", positional=True)
    destination: Path | None = option(None, "A file.", positional=True)
    prompt: list[str] | None = option(None, "What it shows.", repeatable=True)
    steps: int = option(3, "Steps.", aliases=("num_steps",), at_least=1, group="Speed")
    merge: bool = option(False, "Merge.")


def test_a_command_reads_an_options_class(capsys):
    parser, drawn = argparse.ArgumentParser(prog="tool"), []
    add_command(parser.add_subparsers(), "draw", Drawing, drawn.append, "draw it")

    def run(line):
        given = parser.parse_args(line.split())
        given.run(given)

    run("draw --prompt a run.json --merge out --prompt b --num_steps=2")
    run("draw run")
    assert drawn == [
        Drawing(weights=Path("run.json"), destination=Path("out"), prompt=["a", "b"], steps=2, merge=True),
        Drawing(weights=Path("run")),
    ]
    with pytest.raises(InputError, match="required: WEIGHTS"):
        run("draw --merge")
    with pytest.raises(SystemExit, match="0"):
        run("draw --help")
    usage, speed = capsys.readouterr().out.split("\nSpeed:")
    assert usage.startswith("usage: tool draw WEIGHTS DESTINATION")
    assert "--merge" in speed


def test_secrets_leave_no_trace(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["script", "--model", "m", "--token", "hush"])
    options = parse_options(Toy)
    (tmp_path / "a.json").write_text(json.dumps(options.public_values()))

    assert options.token == "hush"
    assert "hush" not in f"{sys.argv} {options.public_values()}"
    assert parse(f"{tmp_path / 'a.json'}") == Toy(model="m")
    with pytest.raises(InputError) as refusal:
        parse("--model m --tkn=hush")
    assert "hush" not in str(refusal.value)


@dataclass(kw_only=True)
class Trainer(AdapterOptions, RunOptions):
    """A trainer."""

    train_batch_size: int = 2


def test_a_trainer_keeps_its_token_to_itself():
    options = parse_options(Trainer, ["--hub_token=hush"])

    assert options.hub_token == "hush"
    assert "hush" not in json.dumps(options.public_values())


@pytest.mark.parametrize(
    "flag",
    [
        "--train_batch_size=0",
        "--lr_scheduler=steep",
        "--rank=1000000",
        "--num_train_epochs=1e300",
        "--dataloader_num_workers=100000",
        f"--max_train_steps={10**20}",
        f"--gradient_accumulation_steps={10**20}",
        f"--lr_warmup_steps={10**400}",
    ],
    ids=lambda flag: flag[:40],
)
def test_a_trainer_keeps_its_bounds(flag):
    with pytest.raises(InputError, match=f"{flag.partition('=')[0]} must be"):
        parse_options(Trainer, [flag])


def test_a_deeply_nested_toml_file_is_refused(tmp_path):
    (tmp_path / "a.toml").write_text("rate = " + "[" * 5000 + "]" * 5000)

    with pytest.raises(InputError, match="nested too deeply"):
        parse(f"{tmp_path / 'a.toml'}")


@pytest.mark.parametrize(
    ("typed", "offer"),
    [
        ("reg_data_dir", "--class_data_dir? Only the DreamBooth trainers take regularisation images, with --with"),
        ("train_data_dir", "--instance_data_dir?"),
        ("network_dim", "--rank?"),
        ("evl-data-dir", "--eval_data_dir?"),
        ("learningrate", "--learning_rate?"),
        ("mask_data_dir", None),
    ],
)
def test_only_a_flag_of_the_same_meaning_is_offered(typed, offer):
    said = suggest_flag(typed, ["eval_data_dir", "instance_data_dir", "class_data_dir", "rank", "learning_rate"], "--")

    assert offer in said if offer else not said
    assert "DreamBooth" in suggest_flag("reg_data_dir", ["eval_data_dir"])


@pytest.mark.parametrize(
    ("encoding", "shown"), [("cp1252", rb"\u5199\u771f \udcff"), ("utf-8", "写真 \\udcff".encode())]
)
def test_any_name_can_be_printed(monkeypatch, encoding, shown):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))

    say("写真 \udcff")

    assert sys.stdout.buffer.getvalue().strip() == shown


def test_only_the_polynomial_schedule_needs_a_rate_above_its_end():
    assert parse_options(Trainer, ["--lr_scheduler=cosine", "--learning_rate=1e-8"]).learning_rate == 1e-8
    with pytest.raises(InputError, match="polynomial ends at 1e-7"):
        parse_options(Trainer, ["--lr_scheduler=polynomial", "--learning_rate=1e-8"])
