import json

import pytest
from steadytrain.examples.text_to_speech.run_parler_tts_training import Options

from steadytrain.core.errors import InputError
from steadytrain.core.options.fields import Ignored, option_types
from steadytrain.core.options.parser import parse_options
from tests.support.speech import GOLDEN

UPSTREAM_FLAGS = json.loads((GOLDEN / "flags.json").read_text())
FIELDS = {Options.flag(name)[2:]: name for name in option_types(Options)}


@pytest.fixture
def parse(tmp_path):
    required = ["--model_name_or_path=m", "--train_dataset_name=d", f"--output_dir={tmp_path / 'out'}"]
    return lambda *arguments: parse_options(Options, [*required, *arguments])


def test_every_flag_of_parler_tts_is_known_and_those_that_it_reads_are_options():
    groups = [set(FIELDS), set(Options.IGNORED_FLAGS), set(Options.REFUSED_FLAGS)]
    assert [flag for flag in UPSTREAM_FLAGS if sum(flag in group for group in groups) != 1] == []
    without_field = [flag for flag, facts in UPSTREAM_FLAGS.items() if facts["read"] and flag not in FIELDS]
    assert all(isinstance(Options.IGNORED_FLAGS[flag], Ignored) for flag in without_field)


def test_defaults_are_those_of_parler_tts():
    ours = {flag: Options.__dataclass_fields__[name].default for flag, name in FIELDS.items()}
    different = {flag for flag, facts in UPSTREAM_FLAGS.items() if flag in ours and ours[flag] != facts["default"]}
    required, unset_there = {"model_name_or_path", "output_dir"}, {"logging_dir", "tf32"}
    assert different == required | unset_there | {"do_train", "dtype", "hub_private_repo", "load_best_model_at_end"}


def test_a_json_file_with_every_flag_at_its_default_is_accepted(tmp_path, capsys):
    settings = {flag: facts["default"] for flag, facts in UPSTREAM_FLAGS.items() if facts["default"] is not None}
    settings |= {
        "model_name_or_path": "m",
        "train_dataset_name": "d",
        "output_dir": str(tmp_path / "o"),
        "do_train": True,
    }
    (tmp_path / "run.json").write_text(
        json.dumps(settings | {"report_to": ["wandb", "tensorboard"], "dtype": "bfloat16"})
    )

    options = parse_options(Options, [str(tmp_path / "run.json")])
    assert (options.report_to, options.mixed_precision, options.max_train_steps) == ("wandb,tensorboard", "bf16", None)
    assert "eval_strategy is ignored" in capsys.readouterr().out


def test_the_resolved_options_can_be_read_back(parse, tmp_path):
    options = parse("--dtype=float16", "--codebook_weights", "2", "1", "--use_lora")
    (tmp_path / "options.json").write_text(json.dumps(options.public_values()))
    assert parse_options(Options, [str(tmp_path / "options.json")]) == options


def test_the_options_that_a_release_stored_still_open(tmp_path, capsys):
    stored = json.loads((GOLDEN / "format-1/whole/checkpoint-2/steadytrain.json").read_text())["options"]
    assert "bandwidth" in stored
    (tmp_path / "options.json").write_text(json.dumps(stored))
    assert parse_options(Options, [str(tmp_path / "options.json")]).learning_rate == stored["learning_rate"]
    assert "bandwidth" not in capsys.readouterr().out


def test_a_flag_overrides_the_precision_in_the_resolved_options(parse, tmp_path):
    (tmp_path / "options.json").write_text(json.dumps(parse("--bf16").public_values()))
    assert parse_options(Options, [str(tmp_path / "options.json")]).mixed_precision == "bf16"
    assert parse_options(Options, [str(tmp_path / "options.json"), "--dtype=float32"]).mixed_precision == "no"


def test_shares_in_place_of_row_counts_take_every_row(parse, capsys):
    options = parse("--train_dataset_name=a+b", "--train_dataset_samples=0.7+0.3")
    assert [source.rows for source in options.source_names("train")] == [None, None]
    assert "--train_dataset_samples 0.7+0.3 has no effect" in capsys.readouterr().out


def test_parallel_lists(parse):
    options = parse(
        "--train_dataset_name=a+b",
        "--train_dataset_config_name=x+y",
        "--train_dataset_samples=1e3+5",
        "--train_metadata_dataset_name=+m",
    )
    assert options.source_names("train") == [("a", "x", "train", None, 1000), ("b", "y", "train", "m", 5)]
    assert options.source_names("eval") == [("a", "x", "test", None, None), ("b", "y", "test", "m", None)]
    assert parse("--train_dataset_config_name=x", "--eval_dataset_name=e").source_names("eval") == [
        ("e", None, "test", None, None)
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--train_split_name=a+b"], "--train_split_name comes to 2 values, but there are 1"),
        (["--train_dataset_samples=many"], "--train_dataset_samples takes row counts"),
        (["--dtype=float16", "--bf16"], "disagree"),
        (["--do_eval", "--resume_from_checkpoint=latest"], "name it with --model_name_or_path"),
        (["--do_train=false"], "nothing to do"),
        (["--train_dataset_name="], "--train_dataset_name is empty"),
        (["--codebook_weights", "0", "0"], "all zero"),
        ([f"--max_steps={10**20}"], "--max_steps must be at most"),
        (["--max_prompt_token_length=1000000000"], "--max_prompt_token_length must be at most"),
        (["--per_device_train_batch_size=0"], "--per_device_train_batch_size must be at least 1"),
    ],
)
def test_bad_flags_are_named(arguments, message, parse):
    with pytest.raises(InputError, match=message):
        parse(*arguments).source_names("train")


@pytest.mark.parametrize(
    "flag", ["--bandwidth=3", "--attn_implementation=sdpa", "--trust_remote_code", "--rank=2", "--eval_steps=3"]
)
def test_a_flag_that_cannot_matter_says_so(flag, parse, capsys):
    parse(flag)
    assert f"{flag.partition('=')[0]} has no effect" in capsys.readouterr().out


def test_tracker_keys_are_those_of_parler_tts(parse):
    keys = map(parse().tracker_key, ["loss", "lr", "codebook_0_loss", "eval_wer", "eval_codebook_1_loss"])
    assert list(keys) == [
        "train/loss",
        "train/learning_rate",
        "codebook_train/codebook_0_loss",
        "eval/wer",
        "codebook_eval/codebook_1_loss",
    ]
