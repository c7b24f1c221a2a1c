"""Signals, kills, time limits, full disks and second runs lose nothing."""

import resource
import signal
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from diffusers import UNet2DConditionModel

from steadytrain.core.checkpoints.folder import OutputFolder
from steadytrain.core.checkpoints.format import open_checkpoint
from steadytrain.core.errors import InputError
from steadytrain.core.loop import stopping as time_limit
from steadytrain.core.loop.run import Run
from steadytrain.diffusion.families.family import Family
from tests.support.training import ADAPTER, assert_identical, checkpoint_names, metrics, wait_for_step
from tests.support.watching import count_calls

ENDLESS = {"max_train_steps": 100_000}


def assert_continues_to_the_unbroken_result(train, output):
    end = max(metrics(output)) + 1
    train(max_train_steps=end, resume_from_checkpoint="latest")
    assert_identical(output, train(name="unbroken", max_train_steps=end))
    assert list(metrics(output)) == list(range(1, end + 1))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_signal_to_the_run_and_its_workers_saves_the_last_step(start, flags, train, tmp_path, number):
    output = tmp_path / "out"
    job = start("lora", flags(dataloader_num_workers=1, **ENDLESS))
    wait_for_step(job, output, 2)

    for worker in psutil.Process(job.processes[0].pid).children():
        worker.send_signal(number)
    job.signal(number)

    assert job.exit_codes() == [128 + number]
    assert "Traceback" not in job.output
    assert checkpoint_names(output) == {f"checkpoint-{max(metrics(output))}"}
    assert_continues_to_the_unbroken_result(train, output)


def make_the_third_step_endless():
    forward, calls = UNet2DConditionModel.forward, []

    def slow(*arguments):
        calls.append(None)
        if len(calls) == 3:
            print("in the third step", flush=True)
            time.sleep(3600)
        return forward(*arguments)

    UNet2DConditionModel.forward = slow


@pytest.mark.slow
def test_a_step_longer_than_the_launchers_patience_is_dropped(start, flags, tmp_path):
    job = start("lora", flags(**ENDLESS), prelude=make_the_third_step_endless)
    wait_for_step(job, tmp_path / "out", 2)
    while job.poll() is None and "in the third step" not in job.output:
        time.sleep(0.01)

    job.signal(signal.SIGTERM)

    assert job.exit_codes() == [143]
    assert checkpoint_names(tmp_path / "out") == {"checkpoint-2"}


def test_a_second_run_is_refused_until_the_first_is_killed(start, flags, train, tmp_path):
    output = tmp_path / "out"
    job = start("lora", flags(checkpointing_steps=1, checkpoints_total_limit=1, dataloader_num_workers=1, **ENDLESS))
    wait_for_step(job, output, 3)

    with pytest.raises(InputError, match="Another run is writing"):
        train()
    workers = psutil.Process(job.processes[0].pid).children()
    job.kill()

    try:
        assert_continues_to_the_unbroken_result(train, output)
    finally:
        for worker in filter(psutil.Process.is_running, workers):
            worker.kill()


def test_the_time_limit_stops_cleanly_with_a_checkpoint_and_an_adapter(train):
    output = train(max_train_minutes=1e-6, validation_prompt="x", **ENDLESS)

    assert checkpoint_names(output) == {"checkpoint-1"}
    assert (output / ADAPTER).exists()
    assert not (output / "samples").exists()
    assert_continues_to_the_unbroken_result(train, output)


@pytest.fixture
def paintings(monkeypatch):
    """Stop the run's clock, but for a minute that each call of the painter takes. Returns those calls."""
    calls = count_calls(monkeypatch, Family, "generate_with")
    monkeypatch.setattr(time_limit, "time", SimpleNamespace(monotonic=lambda: 60.0 * len(calls)))
    return calls


def test_the_time_limit_cuts_a_round_of_samples_short(train, paintings):
    samples = {"validation_prompt": "x", "validation_steps": 2, "validation_inference_steps": 1}
    output = train(max_train_minutes=2.9, **samples, **ENDLESS)

    assert len(paintings) == 2
    assert checkpoint_names(output) == {"checkpoint-2"}
    assert_identical(output, output / "checkpoint-2")
    assert_continues_to_the_unbroken_result(train, output)


def test_a_last_validation_that_runs_out_of_time_is_left_to_the_next_run(train, paintings, capsys):
    run = {"validation_prompt": "x", "validation_inference_steps": 1, "resume_from_checkpoint": "latest"}

    assert (train(max_train_minutes=2.9, **run) / ADAPTER).exists()
    assert "The last validation is not done" in capsys.readouterr().out
    assert (train(**run) / "samples" / "step-000002.png").exists()


def test_the_time_limit_interrupts_the_class_images_and_the_next_run_goes_on(train, paintings, tmp_path):
    prior = {"with_prior_preservation": True, "class_data_dir": tmp_path / "class", "class_prompt": "y"}
    prior |= {"num_class_images": 3, "sample_batch_size": 1, "max_train_minutes": 2.9}

    assert not (train("sd3", **prior) / ADAPTER).exists()
    assert len(paintings) == 2
    assert (train("sd3", **prior) / ADAPTER).exists()
    assert len(paintings) == 3


@pytest.mark.parametrize("room", [1_000, 60_000], ids=["in the weights", "in the optimizer"])
def test_a_full_disk_leaves_the_only_checkpoint_whole(train, tmp_path, monkeypatch, room):
    add_checkpoint, limits = OutputFolder.add_checkpoint, resource.getrlimit(resource.RLIMIT_FSIZE)

    def run_out_of_space(folder, write, manifest):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]) if manifest.step == 2 else limits)
        try:
            return add_checkpoint(folder, write, manifest)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(OutputFolder, "add_checkpoint", run_out_of_space)
    with pytest.raises(InputError, match=r"(?s)Could not write checkpoint-2.*disk space"):
        train(max_train_steps=3, checkpointing_steps=1, checkpoints_total_limit=1)

    assert checkpoint_names(tmp_path / "out") == {"checkpoint-1"}
    assert open_checkpoint(tmp_path / "out" / "checkpoint-1").step == 1
    assert not (tmp_path / "out" / ".staging").exists()


def test_a_bug_in_an_edited_script_still_saves_the_steps_before_it(train, tmp_path, monkeypatch):
    forward, calls = UNet2DConditionModel.forward, []

    def buggy(*arguments):
        calls.append(None)
        return forward(*arguments) if len(calls) < 3 else 1 / 0

    monkeypatch.setattr(UNet2DConditionModel, "forward", buggy)
    with pytest.raises(ZeroDivisionError):
        train(max_train_steps=5)

    assert checkpoint_names(tmp_path / "out") == {"checkpoint-2"}


def test_a_failed_last_save_does_not_hide_the_error_that_ended_the_run(train, monkeypatch, capsys):
    backward = Run.backward
    monkeypatch.setattr(Run, "backward", lambda run, *work: 1 / 0 if run.step else backward(run, *work))
    monkeypatch.setattr("torch.save", lambda *arguments: torch.empty(2**60, dtype=torch.uint8))

    with pytest.raises(ZeroDivisionError):
        train()

    warning = capsys.readouterr().err
    assert "could not be saved" in warning
    assert "disk" not in warning


def test_bad_input_ends_with_exit_code_2_and_no_traceback(start, flags, tmp_path):
    job = start("lora", flags(train_data_dir=tmp_path / "nowhere"))

    assert job.exit_codes() == [2]
    assert "--train_data_dir" in job.output
    assert "Traceback" not in job.output
