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
from steadytrain.core.options.script import run_script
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
        ("a.toml", '[one]\nmodel = "m"\n[rate]\nrate = 1e-4\n[[many]]\nwidth = 3\n[[many]]\nwidth = 3\n'),
        ("a.yaml", "model: m\r\nrate: 1e-4\r\nprompts:\r\nmore:\r\n  width: 3\r\n  flip: off\r\n"),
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
        ("--model my model", "A word after --model belongs to no flag"),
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
        ('{"prompts": "a\\u0000"}', "takes text"),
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
        f"--seed={2**64}",
        f"--seed={-(2**63) - 1}",
        f"--gradient_accumulation_steps={10**20}",
        f"--lr_warmup_steps={10**400}",
    ],
    ids=lambda flag: flag[:40],
)
def test_a_trainer_keeps_its_bounds(flag):
    with pytest.raises(InputError, match=f"{flag.partition('=')[0]} must be"):
        parse_options(Trainer, [flag])


@pytest.mark.parametrize("flag", ["output_dir", "cache_dir", "init_lora", "resume_from_checkpoint", "config"])
@pytest.mark.parametrize("value", ["", " "])
def test_a_path_from_an_unset_variable_is_refused(flag, value):
    with pytest.raises(InputError, match=f"--{flag} is empty"):
        parse_options(Trainer, [f"--{flag}={value}"])


@pytest.mark.parametrize(
    "line",
    [
        "--hub_token= @",
        "--hub=@",
        "--hub @",
        "--hub_token:@",
        "--hub_token@",
        "--hub-token @",
        "--hub_tokn=@",
        "-token=@",
        "--hub_token x @",
        "--hub_token~@",
        "--rank 1 @",
        "@",
    ],
)
def test_no_slip_gets_a_token_shown(line):
    with pytest.raises(InputError) as refusal:
        parse_options(Trainer, [word.replace("~", " ") for word in line.replace("@", "hf_Secret9").split()])

    assert "Secret" not in str(refusal.value)


@pytest.mark.parametrize("flag", ["--push_to_hub", "--seed", "--lr_scheduler", "--config"])
def test_a_token_that_another_flag_gets_is_not_shown(flag):
    with pytest.raises(InputError) as refusal:
        parse_options(Trainer, [flag, "hf_" + "Secret" * 6])

    assert "Secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "rank: 1\nhub_token: Secret: x\n", "not valid YAML: see line 2"),
        ("a.yaml", "hub_token: [Secret]\n", "takes text"),
        ("a.json", '{"hub_token=Secret": 1}', "no option"),
        ("a.yml", "seed: !!python/object/apply:os.getpid []\n", "not valid YAML"),
        ("a.toml", "[a]\nrank = 1\n[b]\nrank = 2\n", "give rank different values"),
    ],
)
def test_a_bad_file_of_any_format_names_the_cause_and_no_token(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)

    with pytest.raises(InputError, match=message) as refusal:
        parse_options(Trainer, [str(tmp_path / name)])
    assert "Secret" not in str(refusal.value)


def test_yaml_guesses_no_types(tmp_path):
    (tmp_path / "a.yaml").write_text("mixed_precision: no\nseed: 010\ntracker_run_name: 2024-01-01\n")

    options = parse_options(Trainer, [str(tmp_path / "a.yaml")])

    assert (options.mixed_precision, options.seed, options.tracker_run_name) == ("no", 10, "2024-01-01")


def test_advice_on_memory_names_the_flags_that_are_not_yet_set(monkeypatch, capsys):
    monkeypatch.setattr("steadytrain.core.options.script.best_half_precision", lambda: "bf16")  # on any card

    def main(options):
        raise MemoryError

    monkeypatch.setattr(sys, "argv", ["script", "--gradient_checkpointing", "--quantize_base=fp8"])
    monkeypatch.setattr("faulthandler.enable", lambda: None)
    with pytest.raises(SystemExit, match="2"):
        run_script(main, Trainer)

    advice = [line.partition(",")[0].strip() for line in capsys.readouterr().err.splitlines() if line.startswith(" ")]
    assert advice == ["--mixed_precision bf16", "--train_batch_size 1", "--use_8bit_adam", "--quantize_base nf4"]


def test_a_deeply_nested_toml_file_is_refused(tmp_path):
    (tmp_path / "a.toml").write_text("rate = " + "[" * 5000 + "]" * 5000)

    with pytest.raises(InputError, match="nested too deeply"):
        parse(f"{tmp_path / 'a.toml'}")


@pytest.mark.parametrize(
    ("typed", "offer"),
    [
        ("train_data_dir", "--instance_data_dir?"),
        ("network_dim", "--rank?"),
        ("evl-data-dir", "--eval_data_dir?"),
        ("learningrate", "--learning_rate?"),
        ("mask_data_dir", None),
    ],
)
def test_only_a_flag_of_the_same_meaning_is_offered(typed, offer):
    said = suggest_flag(
        typed,
        ["eval_data_dir", "instance_data_dir", "class_data_dir", "rank", "learning_rate"],
        {"network_dim": ("rank", "")},
        "--",
    )

    assert offer in said if offer else not said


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
