"""A flag that is left out on resume comes from the checkpoint, if it shapes the learning."""

import json
from dataclasses import dataclass

import pytest
import torch

from steadytrain.api import InputError, Run, RunOptions, Weights, option, parse_options
from steadytrain.core.options.resuming import resume_records
from tests.support.training import (
    DREAMBOOTH_TRAINERS,
    EDITING_TRAINERS,
    SCRIPTS,
    as_flags,
    assert_identical,
    metrics,
    script_module,
    train_in_process,
)

LATEST = {"resume_from_checkpoint": "latest"}


def required(trainer):
    if trainer == "parler":
        return {"model_name_or_path": "m", "train_dataset_name": "d"}
    if trainer in EDITING_TRAINERS:
        return {"pretrained_model_name_or_path": "m", "dataset_name": "d", "cond_image_column": "source"}
    subject = {"instance_data_dir": "d", "instance_prompt": "p"}
    return {"pretrained_model_name_or_path": "m"} | (
        subject if trainer in DREAMBOOTH_TRAINERS else {"dataset_name": "d"}
    )


@pytest.fixture
def parse(tmp_path):
    return lambda trainer, flags: parse_options(
        script_module(trainer).Options, as_flags({"output_dir": tmp_path} | flags)
    )


@pytest.fixture
def store(tmp_path):
    def write(options, step=2):
        (folder := tmp_path / f"checkpoint-{step}").mkdir(exist_ok=True)
        (folder / "steadytrain.json").write_text(json.dumps({"options": options}))

    return write


@pytest.fixture
def resumed(parse, store):
    """The options of a second command, after a checkpoint of the first."""

    def resume(trainer, first, second):
        options = parse(trainer, required(trainer) | first)
        store(options.public_values() | resume_records(options) | {"a_flag_of_the_future": 1})
        return parse(trainer, LATEST | second)

    return resume


def test_a_run_goes_on_from_a_bare_command_as_the_unbroken_one_does(train, tmp_path, capsys):
    learning = {"prediction_type": "v_prediction", "caption_prefix": "ohwx", "noise_offset": 0.1, "rank": 2}
    whole = train(**learning, lr_scheduler="linear", lr_warmup_steps=1, max_train_steps=3, checkpointing_steps=1)
    bare = {"output_dir": tmp_path / "resumed", "resume_from_checkpoint": whole / "checkpoint-1"}

    train_in_process("lora", as_flags(bare | {"report_to": "none", "dataloader_num_workers": 0}))

    assert_identical(whole, tmp_path / "resumed")
    assert "--noise_offset 0.1" in capsys.readouterr().out


@pytest.mark.parametrize("trainer", SCRIPTS)
def test_every_trainer_inherits_what_it_learns_by_and_no_more(resumed, parse, trainer):
    learning = {"learning_rate": 0.01, "adam_beta1": 0.5, "eval_fraction": 0.2, "early_stopping_patience": 3, "seed": 5}
    launch = {"push_to_hub": True, "max_train_minutes": 5, "report_to": "wandb", "compile": True, "cache_dir": "c"}
    launch |= {"overwrite_cache": True} if trainer == "parler" else {"num_validation_images": 9}

    options = resumed(trainer, learning | launch, {"adam_beta1": 0.9})

    assert options == parse(trainer, required(trainer) | learning | LATEST | {"adam_beta1": 0.9})


@pytest.mark.parametrize(
    ("trainer", "first", "second", "expected"),
    [
        ("lora", {"max_train_steps": 9}, {"num_train_epochs": 100}, {"max_train_steps": None}),
        ("lora", {"eval_fraction": 0.2}, {"eval_data_dir": "e"}, {"eval_fraction": None}),
        ("lora", {"eval_fraction": 0.2}, {"early_stopping_patience": 2}, {"load_best_model_at_end": True}),
        (
            "lora",
            {"snr_gamma": 5, "random_flip": True},
            {"snr_gamma": "none"},
            {"snr_gamma": None, "random_flip": True},
        ),
        ("lora", {"max_train_steps": 9, "num_train_epochs": 5}, {"num_train_epochs": 5}, {"max_train_steps": 9}),
        ("lora", {"eval_data_dir": "e"}, {"eval_data_dir": "none"}, {"eval_data_dir": None}),
        ("lora", {}, {"train_data_dir": "t"}, {"dataset_name": None}),
        ("lora", {"dataset_name": None, "train_data_dir": "t"}, {"dataset_name": "n"}, {"train_data_dir": None}),
        ("lora", {"train_data_dir": "part"}, {"dataset_name": "d"}, {"train_data_dir": "part"}),
        ("sd3", {}, {"dataset_name": "n"}, {"instance_data_dir": None}),
        ("flux", {"use_aspect_ratio_buckets": True}, {}, {"aspect_buckets": True}),
        ("flux", {"use_aspect_ratio_buckets": True}, {"aspect_buckets": "false"}, {"aspect_buckets": False}),
        ("full", {"use_ema": True, "dream_training": True}, {}, {"use_ema": True, "dream_training": True}),
        ("controlnet", {"proportion_empty_prompts": 0.3}, {}, {"caption_dropout": 0.3}),
        ("parler", {"bf16": True}, {"fp16": True}, {"mixed_precision": "fp16"}),
        ("parler", {"bf16": True, "use_lora": True}, {"resume_from_checkpoint": None}, {"mixed_precision": "bf16"}),
        ("parler", {"warmup_steps": 7}, {"warmup_ratio": 0.1}, {"lr_warmup_steps": 0}),
    ],
)
def test_flags_that_depend_on_each_other(resumed, trainer, first, second, expected):
    options = resumed(trainer, first, second)
    assert {name: getattr(options, name) for name in expected} == expected


@pytest.mark.parametrize("command", [{"do_eval": True}, {"overwrite_output_dir": True}])
def test_a_speech_command_that_does_not_resume_inherits_nothing(resumed, command):
    second = required("parler") | command | {"resume_from_checkpoint": None}
    assert not resumed("parler", {"use_lora": True}, second).use_lora


@pytest.mark.parametrize(
    ("then", "now", "kept"), [(None, "no", True), ("fp16", "no", False), ("bf16", "bf16", True), ("no", "bf16", False)]
)
def test_precision_is_inherited_unless_the_launcher_asks_for_another(store, parse, monkeypatch, then, now, kept):
    store(required("lora") | {"mixed_precision": "fp16"} | ({"launcher_precision": then} if then else {}))
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", now)

    assert parse("lora", LATEST).mixed_precision == ("fp16" if kept else None)


def test_the_newest_readable_checkpoint_or_the_named_one_counts(parse, store, tmp_path):
    for step in (2, 10, 11):
        store(required("lora") | {"noise_offset": step}, step)
    (tmp_path / "checkpoint-11/steadytrain.json").write_text("{")

    assert parse("lora", LATEST).noise_offset == 10
    assert parse("lora", {"resume_from_checkpoint": "checkpoint-2"}).noise_offset == 2
    assert parse("lora", required("lora")).noise_offset == 0


@pytest.mark.parametrize("writer", ["an earlier release", "diffusers"])
@pytest.mark.parametrize(
    ("trainer", "former"),
    [
        ("flux", {"lora_alpha": 4, "guidance_scale": 3.5, "lr_warmup_steps": 500, "num_train_epochs": 1}),
        ("sd3", {"max_sequence_length": 77, "load_best_model_at_end": False}),
        ("flux2_klein", {"auto_shift": "sampling"}),
        ("parler", {"lr_warmup_steps": 0}),
    ],
)
def test_an_older_run_keeps_the_defaults_of_its_time(parse, store, tmp_path, writer, trainer, former):
    if writer == "diffusers":
        (tmp_path / "checkpoint-2").mkdir()
        (tmp_path / "checkpoint-2/random_states_0.pkl").touch()
    else:
        store({name: value for name, value in former.items() if name not in ("auto_shift", "load_best_model_at_end")})

    options = parse(trainer, required(trainer) | LATEST | {"eval_fraction": 0.1, "early_stopping_patience": 2})

    assert {name: getattr(options, name) for name in former} == former
    assert not options.resolve_length(2)
    assert not options.resolve_warmup(20)


@dataclass(kw_only=True)
class Scaling(RunOptions):
    """A script with a flag of its own, which works out another."""

    gain: float = option(2.0, "Multiplies the learning rate.")

    def __post_init__(self):
        super().__post_init__()
        self.learning_rate *= self.gain


def fit(options):
    model = torch.nn.Linear(1, 1)
    with Run(options) as run:
        run.plan(torch.utils.data.TensorDataset(torch.ones(4, 1)))
        run.prepare(Weights(model=model))
        for step in run.steps():
            for batch in step:
                run.backward(lambda batch: model(batch[0]).square().mean(), batch)
            run.update()
        run.save_result()


@pytest.fixture
def quiet(tmp_path):
    return {"output_dir": str(tmp_path), "report_to": "none", "dataloader_num_workers": 0} | LATEST


@pytest.mark.parametrize("rate", [None, 0.01])
def test_what_a_script_works_out_is_not_worked_out_twice(quiet, tmp_path, rate):
    for steps, flags in enumerate([{"gain": 3, "learning_rate": rate}, {}, {}, {"gain": 5}], 1):
        fit(parse_options(Scaling, as_flags(quiet | flags | {"max_train_steps": steps})))

    assert list(metrics(tmp_path, "lr").values()) == pytest.approx([gain * (rate or 1e-4) for gain in (3, 3, 3, 5)])


def test_an_older_checkpoint_that_cannot_tell_the_flag_asks_for_it(quiet, tmp_path):
    fit(parse_options(Scaling, as_flags(quiet | {"max_train_steps": 1})))
    manifest = tmp_path / "last-state-1/steadytrain.json"
    manifest.write_text(manifest.read_text().replace("derived_options", "unknown"))

    with pytest.raises(InputError, match=r"changes --learning_rate from the checkpoint's 0\.0002 to 0\.0004"):
        fit(parse_options(Scaling, as_flags(quiet | {"max_train_steps": 2})))


def test_options_that_are_made_in_code_inherit_too(quiet, tmp_path):
    fit(RunOptions(**quiet, max_train_steps=1, learning_rate=0.5))
    fit(RunOptions(**quiet, max_train_steps=2))

    assert metrics(tmp_path, "lr") == {1: 0.5, 2: 0.5}
