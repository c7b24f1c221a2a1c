"""Two real processes under DDP and DeepSpeed ZeRO-2."""

import datetime
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from steadytrain.core.errors import InputError
from steadytrain.core.loop import stopping as time_limit
from steadytrain.core.loop.run import Run
from steadytrain.diffusion.data import check as image_report
from steadytrain.diffusion.encoders.latents import CachedVAE
from steadytrain.diffusion.families.family import Family
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline
from tests.support.image_models import write_pictures
from tests.support.processes import deepspeed
from tests.support.training import (
    FLOW_TRAINERS,
    ROOT,
    assert_alike,
    assert_identical,
    checkpoint_names,
    metrics,
    run_command,
    script_path,
    torchrun,
    trained_weights,
    wait_for_step,
)

# Qwen-Image's scheduler needs two steps at least.
SAMPLES = {"validation_prompt": "x", "num_validation_images": 1, "validation_inference_steps": 2, "validation_steps": 2}
TRAINERS = {
    "lora": {"aspect_buckets": True, **SAMPLES},
    "full": {"use_ema": True, "adam_epsilon": 1e-5, **SAMPLES},  # Adam would blow up rounding in gradients of zero
    "sdxl": {"train_text_encoder": True, **SAMPLES},
    "sd3": {"train_text_encoder": True, "text_encoder_lr": 3e-4, **SAMPLES},
    **{name: {"caption_column": "text", "cache_latents": True, **SAMPLES} for name in FLOW_TRAINERS},
    "sdxl_dreambooth": SAMPLES,
    "controlnet": {"adam_epsilon": 1e-5, "validation_image": ROOT / "docs/demo.png", **SAMPLES},
}


def die_before_the_fourth_update():
    update = Run.update
    Run.update = lambda run: os.kill(os.getpid(), signal.SIGKILL) if run.step == 3 else update(run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "backend"),
    [
        *((name, "ddp") for name in TRAINERS),
        # DeepSpeed wraps what is trained: an adapter, a whole model, several models, and one beside a frozen one.
        *((name, "deepspeed") for name in ("lora", "full", "sd3", "flux", "controlnet")),
    ],
)
def test_train_validate_save_kill_resume(device, start, flags, train, tmp_path, trainer, backend):
    run = {"max_train_steps": 5, "checkpointing_steps": 2, "eval_steps": 5, "max_grad_norm": 0.01, **TRAINERS[trainer]}
    run |= {"lr_scheduler": "linear", "lr_warmup_steps": 1, "gradient_accumulation_steps": 2}
    job = {"ranks": 2, "environment": deepspeed(device) if backend == "deepspeed" else {}}
    unbroken, killed = tmp_path / "unbroken", tmp_path / "out"

    output = start(trainer, flags(trainer, "unbroken", train_batch_size=1, **run), **job).succeed().output
    arguments = flags(trainer, train_batch_size=1, resume_from_checkpoint="latest", **run)
    assert start(trainer, arguments, prelude=die_before_the_fourth_update, **job).exit_codes() == [-9, -9]
    start(trainer, arguments, **job).succeed()
    alone = train(trainer, "alone", train_batch_size=2, **run)

    assert ("DeepSpeed ZeRO-2" if backend == "deepspeed" else "DDP") in output
    assert "2 x " in output
    assert (killed / "samples" / "step-000004.png").exists()
    assert_identical(unbroken, killed)
    assert_alike(alone, unbroken)
    for column in ("loss", "eval_loss", "lr", "grad_norm"):
        assert metrics(killed, column) == pytest.approx(metrics(alone, column), rel=1e-3)


@pytest.mark.slow
def test_deepspeed_in_bf16_keeps_float32_weights_and_its_own_settings(device, start, flags, train, tmp_path):
    config = {"zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}, "bf16": {"enabled": True}}
    config |= {"gradient_accumulation_steps": 2, "gradient_clipping": 0.01, "train_micro_batch_size_per_gpu": "auto"}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    job = {"ranks": 2, "environment": deepspeed(device, deepspeed_config_file=tmp_path / "ds.json")}
    run = {"train_batch_size": 1, "max_train_steps": 4, "checkpointing_steps": 2, **TRAINERS["sdxl"]}

    output = start("sdxl", flags("sdxl", **run), **job).succeed().output
    start(
        "sdxl", flags("sdxl", "resumed", resume_from_checkpoint=tmp_path / "out" / "checkpoint-2", **run), **job
    ).succeed()
    alone = train("sdxl", "alone", **run | {"train_batch_size": 4, "max_grad_norm": 0.01})

    assert "gradient_accumulation_steps of 2 overrides" in output
    assert "Precision  bf16" in output
    assert_identical(tmp_path / "out", tmp_path / "resumed")
    assert all((tensor != tensor.bfloat16()).any() for tensor in trained_weights(tmp_path / "out").values())
    assert metrics(tmp_path / "out") == pytest.approx(metrics(alone), rel=0.03)
    moments = [
        torch.load(folder / "checkpoint-2" / "optimizer.bin", "cpu")["state"] for folder in (tmp_path / "out", alone)
    ]
    lengths = [torch.nn.utils.get_total_norm([state["exp_avg"] for state in saved.values()]) for saved in moments]
    assert lengths[0].item() == pytest.approx(lengths[1].item(), rel=0.05)


@pytest.mark.cuda
def test_deepspeed_in_fp16_resumes_with_its_loss_scale(start, flags, tmp_path, monkeypatch):
    run, job = (
        {"max_train_steps": 12, "checkpointing_steps": 6, "mixed_precision": "fp16"},
        {"environment": deepspeed("cuda")},
    )
    monkeypatch.setenv("ACCELERATE_USE_CPU", "false")

    start("lora", flags(**run), **job).succeed()
    start(
        "lora", flags(name="resumed", resume_from_checkpoint=tmp_path / "out" / "checkpoint-6", **run), **job
    ).succeed()

    assert all(tensor.any() for tensor in trained_weights(tmp_path / "out").values())
    assert_alike(tmp_path / "out", tmp_path / "resumed")


@pytest.mark.slow
def test_two_ranks_can_share_one_device(device, start, flags, train, tmp_path):
    job = start("lora", flags(train_batch_size=1, adam_epsilon=1e-5), ranks=2, share_device=True).succeed()

    assert "2 x " in job.output
    assert_alike(tmp_path / "out", train(name="alone", adam_epsilon=1e-5))


@pytest.mark.slow
def test_a_checkpoint_of_two_ranks_resumes_on_one(device, flags, train, tmp_path):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("torchrun needs two GPUs")
    run = {"max_train_steps": 5, "checkpointing_steps": 2, "lr_scheduler": "cosine", "lr_warmup_steps": 1}
    tolerance = 2e-5 if device == "cpu" else 2e-3  # the launched half keeps cuDNN's TF32
    done = run_command([*torchrun(), script_path("lora"), *flags(train_batch_size=1, **run)])
    two = tmp_path / "out"

    one = train(
        name="one",
        train_batch_size=1,
        gradient_accumulation_steps=2,
        resume_from_checkpoint=two / "checkpoint-2",
        **run,
    )

    assert "devices 2" in done.stdout
    assert_alike(two, one, tolerance)
    assert metrics(one) == pytest.approx({step: metrics(two)[step] for step in (3, 4, 5)}, rel=5 * tolerance)


@pytest.mark.slow
def test_two_machines_with_caches_of_their_own_match_one_process(flags, train, tmp_path):
    run = {"max_train_steps": 4, "checkpointing_steps": 2, "caption_column": "text", **SAMPLES}
    launcher = [*torchrun(processes=1), "--nnodes=2"]

    def machine(number):
        arguments = flags("sd3", train_batch_size=1, cache_dir=tmp_path / f"cache-{number}", **run)
        return run_command([*launcher, f"--node_rank={number}", script_path("sd3"), *arguments]).stdout

    with ThreadPoolExecutor(2) as machines:
        first, _ = machines.map(machine, range(2))

    assert "devices 2" in first
    assert_alike(tmp_path / "out", train("sd3", "alone", **run))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"deepspeed_zero_stage": 1}, {"deepspeed_offload_optimizer_device": "cpu"}], ids=["ZeRO-1", "offload"]
)
def test_other_deepspeed_set_ups_resume_and_match_one_process(device, start, flags, train, tmp_path, settings):
    run = {"max_train_steps": 4, "checkpointing_steps": 2, "max_grad_norm": 0.01, "gradient_accumulation_steps": 2}
    job = {"ranks": 2, "environment": deepspeed(device, **settings)}
    resume = {"name": "resumed", "resume_from_checkpoint": tmp_path / "out" / "checkpoint-2"}

    start("lora", flags(train_batch_size=1, **run), **job).succeed()
    start("lora", flags(train_batch_size=1, **resume, **run), **job).succeed()

    assert_alike(tmp_path / "out", tmp_path / "resumed", 0 if "deepspeed_zero_stage" in settings else 1e-6)
    assert_alike(tmp_path / "out", train(name="alone", **run))


def let_each_picture_take_a_minute():
    paint, painted = Family.generate_with, []
    Family.generate_with = lambda *arguments: (painted.append(1), paint(*arguments))[1]
    time_limit.time = SimpleNamespace(monotonic=lambda: 60.0 * len(painted))


def test_time_that_runs_out_on_the_painting_rank_ends_all_cleanly(start, flags, tmp_path):
    run = SAMPLES | {"num_validation_images": 4, "max_train_minutes": 2.9, "max_train_steps": 9}

    start("lora", flags(train_batch_size=1, **run), ranks=2, prelude=let_each_picture_take_a_minute).succeed()

    assert checkpoint_names(tmp_path / "out") == {"checkpoint-2"}
    assert_identical(tmp_path / "out", tmp_path / "out" / "checkpoint-2")


def poison_the_second_rank():
    encode = CachedVAE.encode
    if os.environ["RANK"] == "1":
        CachedVAE.encode = lambda codec, batch: encode(codec, batch) * torch.nan


@pytest.mark.parametrize("backend", ["ddp", pytest.param("deepspeed", marks=pytest.mark.slow)])
def test_a_nan_on_one_rank_ends_all_with_the_cause(start, flags, backend):
    environment = deepspeed() if backend == "deepspeed" else {}
    job = start("lora", flags(train_batch_size=1), ranks=2, prelude=poison_the_second_rank, environment=environment)

    assert job.exit_codes() == [3, 3], job.output
    assert job.output.count("the input of unet.conv_in") == 2


def check_no_image_at_the_start():
    image_report.MAX_IMAGES_CHECKED_AT_START = 0


def test_a_bad_file_on_one_rank_ends_all_with_its_name(start, flags, tmp_path):
    folder = write_pictures(tmp_path / "data", count=4)
    (folder / "picture-2.png").write_bytes(b"no picture")

    job = start("lora", flags(train_data_dir=folder, train_batch_size=1), ranks=2, prelude=check_no_image_at_the_start)

    assert job.exit_codes() == [2, 2]
    assert job.output.count("error: picture-2.png") == 2


def fail_to_export():
    PretrainedPipeline.copy_to = lambda *arguments, **named: Path("/no/such/folder").stat()


def test_a_failed_export_on_the_first_rank_still_saves_the_last_step(start, flags, tmp_path):
    job = start("full", flags("full", train_batch_size=1), ranks=2, prelude=fail_to_export)

    assert job.exit_codes() == [2, 2]
    assert checkpoint_names(tmp_path / "out") == {"checkpoint-2"}


def test_a_signal_to_one_rank_saves_and_ends_all(start, flags, tmp_path):
    job = start("lora", flags(train_batch_size=1, max_train_steps=100_000), ranks=2)
    wait_for_step(job, tmp_path / "out", 2)

    job.signal(signal.SIGTERM, rank=1)

    assert job.exit_codes() == [143, 143]
    assert checkpoint_names(tmp_path / "out") == {f"checkpoint-{max(metrics(tmp_path / 'out'))}"}


def make_validation_outlast_the_time_limit():
    paint = Family.generate_with
    Family.generate_with = lambda *arguments: (time.sleep(8), paint(*arguments))[1]
    update = torch.optim.AdamW.step

    def shorten_the_limit(*arguments):
        torch.distributed.group.WORLD.set_timeout(datetime.timedelta(seconds=5))
        return update(*arguments)

    torch.optim.AdamW.step = shorten_the_limit


@pytest.mark.slow
def test_a_long_validation_does_not_trip_the_collective_time_limit(start, flags, tmp_path):
    arguments = flags(train_batch_size=1, max_train_steps=3, **SAMPLES)

    start("lora", arguments, ranks=2, prelude=make_validation_outlast_the_time_limit).succeed()

    assert (tmp_path / "out" / "samples" / "step-000002.png").exists()


def make_one_download_outlast_the_time_limit():
    load = PretrainedPipeline.load

    def slowly(pipeline, role, *arguments, **named):
        if role == pipeline.denoiser:
            torch.distributed.group.WORLD.set_timeout(datetime.timedelta(seconds=5))
            time.sleep(8 * torch.distributed.get_rank())
        return load(pipeline, role, *arguments, **named)

    PretrainedPipeline.load = slowly


@pytest.mark.slow
def test_a_rank_that_loads_slowly_does_not_trip_the_collective_time_limit(start, flags, tmp_path):
    start("lora", flags(train_batch_size=1), ranks=2, prelude=make_one_download_outlast_the_time_limit).succeed()

    assert list(metrics(tmp_path / "out")) == [1, 2]


@pytest.mark.slow
def test_class_images_are_shared_among_the_ranks(start, flags, train, tmp_path):
    prior = {"with_prior_preservation": True, "class_prompt": "a thing", "num_class_images": 3, "sample_batch_size": 1}
    start("sd3", flags("sd3", class_data_dir=tmp_path / "two", **prior), ranks=2).succeed()
    train("sd3", "alone", class_data_dir=tmp_path / "one", **prior)

    two, one = ({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("two", "one"))
    assert len(two) == 3
    assert two == one


def test_megatron_is_refused_by_name(train, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_MEGATRON_LM", "true")

    with pytest.raises(InputError, match="Megatron-LM is not supported"):
        train("full")


@pytest.mark.slow
def test_zero_3_is_refused_by_name(start, flags):
    job = start("full", flags("full"), environment=deepspeed(deepspeed_zero_stage=3))

    assert job.exit_codes() == [2]
    assert "ZeRO-3 is not supported" in job.output
