"""A resumed run is the unbroken run, or is refused with the reason."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from steadytrain.core.errors import InputError
from tests.support.image_models import sd_pipeline
from tests.support.training import (
    ADAPTER,
    ROOT,
    assert_identical,
    checkpoint_names,
    differ,
    metrics,
    trained_weights,
)
from tests.support.watching import watch_passes, watch_updates

SAMPLES = {"validation_prompt": "x", "num_validation_images": 1, "validation_inference_steps": 2, "eval_steps": 4}
EVERY_RANDOM_CHOICE = {
    "lora": {"lora_dropout": 0.2, "noise_offset": 0.1},
    "full": {"use_ema": True, "input_perturbation": 0.1},
    "sdxl": {"lora_dropout": 0.2, "train_text_encoder": True, "aspect_buckets": True},
    "sd3": {"lora_dropout": 0.2, "train_text_encoder": True, "caption_column": "text"},
}


def test_every_step_is_a_place_to_resume_from(device, train):
    run = {"max_train_steps": 5, "lr_scheduler": "cosine", "lr_warmup_steps": 2, "random_flip": True}
    unbroken = train(checkpointing_steps=1, **run)

    for step in range(1, 5):
        resumed = train(name=f"from-{step}", resume_from_checkpoint=unbroken / f"checkpoint-{step}", **run)

        assert_identical(unbroken, resumed)
        assert metrics(resumed) == {number: loss for number, loss in metrics(unbroken).items() if number > step}


@pytest.mark.slow_except("lora")
@pytest.mark.parametrize("trainer", EVERY_RANDOM_CHOICE)
def test_workers_validation_and_an_empty_cache_change_nothing(device, train, tmp_path, trainer):
    run = {"max_train_steps": 5, "random_flip": True, "caption_dropout": 0.3, **EVERY_RANDOM_CHOICE[trainer]}
    unbroken = train(trainer, "unbroken", **run)

    train(trainer, **run | SAMPLES | {"max_train_steps": 4, "checkpointing_steps": 4})
    resumed = train(
        trainer, resume_from_checkpoint="latest", dataloader_num_workers=2, cache_dir=tmp_path / "new", **run
    )

    assert_identical(unbroken, resumed)
    assert metrics(resumed) == metrics(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(
    "extra", [{"mixed_precision": "fp16"}, {"mixed_precision": "bf16"}, {"use_8bit_adam": True}], ids=str
)
def test_scalers_and_other_optimizers_resume_exactly(device, train, extra):
    if "use_8bit_adam" in extra:
        pytest.importorskip("bitsandbytes")
    run = {"max_train_steps": 4, "checkpointing_steps": 2, "rank": 160, **extra}  # large enough for 8-bit moments
    unbroken = train(**run)

    assert_identical(unbroken, train(name="resumed", resume_from_checkpoint=unbroken / "checkpoint-2", **run))


def test_a_mid_epoch_resume_does_not_replay_the_epoch(train, monkeypatch):
    passes = watch_passes(monkeypatch)
    train(train_batch_size=1, checkpointing_steps=2)
    train(train_batch_size=1, max_train_steps=5, resume_from_checkpoint="checkpoint-2")

    assert sorted(seen.batch.names[0] for seen in passes) == [f"picture-{number}.png" for number in range(5)]


def test_a_drawn_seed_is_printed_stored_and_used_again(train, capsys):
    train(seed=None, checkpointing_steps=2)
    resumed = train(seed=None, max_train_steps=3, resume_from_checkpoint="latest")
    seed = json.loads((resumed / "options.json").read_text())["seed"]

    assert capsys.readouterr().out.count(f" {seed}\n") == 2
    assert_identical(resumed, train(name="seeded", seed=seed, max_train_steps=3))


def test_latest_with_no_checkpoint_starts_afresh_and_says_so(train, capsys):
    assert list(metrics(train(resume_from_checkpoint="latest"))) == [1, 2]
    assert "starts afresh" in capsys.readouterr().out


def test_a_path_is_not_cut_to_its_last_part(train, tmp_path):
    theirs = train(name="theirs", seed=2, max_train_steps=3, checkpointing_steps=2)
    train(checkpointing_steps=2)

    with pytest.raises(InputError, match=r"no folder .*typo/checkpoint-2"):
        train(resume_from_checkpoint=tmp_path / "typo" / "checkpoint-2")
    assert_identical(theirs, train(seed=2, max_train_steps=3, resume_from_checkpoint=theirs / "checkpoint-2"))


def test_a_new_rate_and_step_count_are_honoured_and_announced(train, capsys, monkeypatch):
    train(checkpointing_steps=2)
    updates = watch_updates(monkeypatch)
    output = train(learning_rate=0.5, max_train_steps=3, resume_from_checkpoint="latest")

    assert [update.groups[0]["lr"] for update in updates] == [0.5]
    assert metrics(output, "lr") == {1: 1e-3, 2: 1e-3, 3: 0.5}
    printed = capsys.readouterr().out
    assert "--learning_rate was 0.001 and is now 0.5" in printed
    assert "--max_train_steps was 2 and is now 3" in printed


def test_a_checkpoint_that_does_not_fit_is_refused_with_both_values(train, tmp_path):
    output = train(checkpointing_steps=2)
    sd_pipeline(block_out_channels=(16, 48)).save_pretrained(tmp_path / "wider")
    before = {path: path.read_bytes() for path in output.rglob("*") if path.is_file()}

    for change, message in (
        ({"rank": 8}, "--rank 4, and this run asks for 8"),
        ({"lora_alpha": 16}, "--lora_alpha 4.0, and this run asks for 16"),
        ({"pretrained_model_name_or_path": tmp_path / "wider"}, r"\[32, 32\] there and \[48, 48\] here"),
        ({"use_8bit_adam": True}, "trained with AdamW, and this run uses 8-bit AdamW"),
        ({"lora_layers": "to_q"}, "tensors that this run does not train"),
    ):
        with pytest.raises(InputError, match=message):
            train(max_train_steps=4, resume_from_checkpoint="latest", **change)
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.slow
@pytest.mark.parametrize("every", [1, 2, 100], ids=["last step saved", "earlier step saved", "no checkpoint"])
@pytest.mark.parametrize("length", [{"max_train_steps": 3}, {"max_train_steps": None, "num_train_epochs": 1}], ids=str)
def test_a_finished_run_trains_no_further_step(train, monkeypatch, every, length):
    output = train(checkpointing_steps=every, **length)
    before = [(output / name).read_bytes() for name in (ADAPTER, "metrics.jsonl")]
    passes = watch_passes(monkeypatch)

    train(checkpointing_steps=every, resume_from_checkpoint="latest", **length)

    assert passes == []
    assert [(output / name).read_bytes() for name in (ADAPTER, "metrics.jsonl")] == before


def test_metrics_repeat_no_row_after_a_resume(train):
    output = train(max_train_steps=3, checkpointing_steps=2, eval_steps=2)
    with (output / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')

    train(max_train_steps=4, eval_steps=2, resume_from_checkpoint="latest")

    rows = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows if "loss" in row] == [1, 2, 3, 4]
    assert [row["step"] for row in rows if "eval_loss" in row] == [0, 2, 3, 4]
    assert rows[1].keys() >= {"step", "loss", "lr", "grad_norm", "seconds"}


def test_latest_passes_over_a_torn_checkpoint(train, capsys):
    unbroken = train(name="unbroken", max_train_steps=4)
    output = train(max_train_steps=3, checkpointing_steps=1)
    torn = output / "checkpoint-3" / "optimizer.bin"
    torn.write_bytes(torn.read_bytes()[:1000])

    with pytest.raises(InputError, match=r"checkpoint-3 is damaged: optimizer\.bin"):
        train(max_train_steps=4, resume_from_checkpoint="checkpoint-3")
    train(max_train_steps=4, checkpointing_steps=1, resume_from_checkpoint="latest")

    assert "checkpoint-3 is damaged" in capsys.readouterr().err
    assert_identical(unbroken, output)


def test_only_numbered_checkpoints_are_pruned(train, tmp_path):
    keepsakes = {"checkpoint-best", "checkpoint-1-keep", "checkpoint-"}
    for name in keepsakes:
        (tmp_path / "out" / name).mkdir(parents=True)

    output = train(max_train_steps=5, checkpointing_steps=1, checkpoints_total_limit=2, resume_from_checkpoint="latest")

    assert checkpoint_names(output) == keepsakes | {"checkpoint-4", "checkpoint-5"}


def test_a_new_run_in_a_used_folder_keeps_the_old_runs_checkpoints(train):
    first = train(name="first", max_train_steps=4)
    train(max_train_steps=3, checkpointing_steps=3)
    output = train(seed=2, checkpointing_steps=1, checkpoints_total_limit=1)

    assert checkpoint_names(output) == {"checkpoint-2"}
    assert list(metrics(output)) == [1, 2]
    archive = output / "earlier-runs" / "1"
    assert list(metrics(archive)) == [1, 2, 3]
    assert_identical(first, train(name="again", max_train_steps=4, resume_from_checkpoint=archive / "step-3"))


def test_going_back_to_an_earlier_step_keeps_the_later_result_and_history(train):
    output = train(max_train_steps=3, checkpointing_steps=2)
    final = (output / ADAPTER).read_bytes()

    train(max_train_steps=2, resume_from_checkpoint="checkpoint-2")

    assert_identical(output, output / "checkpoint-2")
    assert (output / "earlier-runs" / "1" / ADAPTER).read_bytes() == final
    assert list(metrics(output)) == [1, 2, 3]


@pytest.mark.slow
def test_extending_a_run_keeps_its_result_although_the_extension_stops_short_of_it(train):
    output = train(max_train_steps=5, checkpointing_steps=3)
    final = (output / ADAPTER).read_bytes()

    train(max_train_steps=9, max_train_minutes=1e-6, resume_from_checkpoint="latest")

    assert (output / "earlier-runs" / "1" / ADAPTER).read_bytes() == final
    assert list(metrics(output / "earlier-runs" / "1")) == [1, 2, 3, 4, 5]


def test_a_result_of_another_tool_is_kept_too_even_by_a_run_that_was_killed(train, tmp_path):
    killed = train(name="whole", checkpointing_steps=1) / "checkpoint-1"
    shutil.copytree(killed, tmp_path / "out" / killed.name)
    (tmp_path / "out" / ADAPTER).write_bytes(b"theirs")

    assert (train(resume_from_checkpoint="latest") / "earlier-runs" / "1" / ADAPTER).read_bytes() == b"theirs"


@pytest.mark.slow
def test_an_earlier_runs_samples_move_away(train):
    (train(**SAMPLES) / "samples" / "mine.png").touch()
    output = train(seed=2)

    assert [path.name for path in (output / "samples").iterdir()] == ["mine.png"]
    assert (output / "earlier-runs" / "1" / "samples" / "step-000002.png").exists()


def test_a_tilde_in_the_output_folder_is_the_home_folder(train, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    train(output_dir="~/mine")

    assert (tmp_path / "mine" / ADAPTER).exists()


def test_the_deterministic_flag_reaches_torch(train):
    before = torch.are_deterministic_algorithms_enabled()
    try:
        train(deterministic=True)
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(before)


def test_upstreams_checkpoint_resumes_with_its_weights_and_moments(device, train, tmp_path):
    theirs = shutil.copytree(ROOT / "tests/data/upstream-checkpoints/sd-lora", tmp_path / "out") / "checkpoint-2"
    run = {"train_batch_size": 1, "max_train_steps": 3, "checkpointing_steps": 1, "resume_from_checkpoint": "latest"}

    # With no rate and next to no gradient, a step only lets the moments decay.
    output = train(learning_rate=0, max_grad_norm=1e-30, checkpoints_total_limit=1, **run)

    assert list(metrics(output)) == [3]
    assert checkpoint_names(output) == {"checkpoint-2", "checkpoint-3"}, "nothing tells that theirs is of this run"
    torch.testing.assert_close(trained_weights(output), load_file(theirs / ADAPTER), rtol=0, atol=0)
    before, after = (torch.load(f / "optimizer.bin", "cpu")["state"] for f in (theirs, output / "checkpoint-3"))
    for place, moments in before.items():
        assert after[place]["step"] == 3
        torch.testing.assert_close(after[place]["exp_avg"], 0.9 * moments["exp_avg"], rtol=1e-5, atol=1e-20)
    assert differ(theirs, train(name="onward", **run | {"resume_from_checkpoint": theirs}))


class RunsCodeWhenLoaded:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_checkpoint_is_never_run_as_code(train, tmp_path):
    theirs = shutil.copytree(ROOT / "tests/data/upstream-checkpoints/sd-lora", tmp_path / "out") / "checkpoint-2"
    torch.save(RunsCodeWhenLoaded(tmp_path / "ran"), theirs / "optimizer.bin")

    with pytest.raises(InputError, match="more than tensors"):
        train(max_train_steps=3, resume_from_checkpoint="latest")
    assert not (tmp_path / "ran").exists()
