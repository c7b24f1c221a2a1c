"""The forecast of memory, on tiny models that have lost their weights."""

import multiprocessing
import os
import re
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from torch._subclasses import FakeTensorMode
from torch.nn import functional

from steadytrain.core.data.cache import cache_root
from steadytrain.core.engine.ddp import Engine
from steadytrain.core.errors import InputError
from steadytrain.core.options.parser import parse_options
from steadytrain.diffusion.forecast import report
from steadytrain.diffusion.forecast.fake_gpu import FakeGpu
from steadytrain.diffusion.forecast.gpu_kernels import register_fake_gpu
from steadytrain.diffusion.forecast.process import REHEARSAL_MARK, rehearsals
from steadytrain.diffusion.forecast.report import with_memory_forecast
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline
from tests.support.training import ROOT, SCRIPTS, assert_identical, run_command, script_module
from tests.support.watching import count_calls

pytestmark = pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="needs a newer torch")
OTHER_TRAINERS = [name for name in SCRIPTS if name not in ("parler", "flux")]


@pytest.fixture(scope="module", autouse=True)
def tracker_imported():
    """Once, rather than in each fork."""
    pytest.importorskip("torch.distributed._tools.mem_tracker")


@pytest.fixture
def options(flags, models, tmp_path):
    def parse(trainer="lora", weights=False, **changes):
        if not weights and not (bare := tmp_path / f"configs-{trainer}").exists():
            shutil.copytree(models[trainer], bare, ignore=shutil.ignore_patterns("*.safetensors"))
        model = {} if weights else {"pretrained_model_name_or_path": bare}
        return parse_options(script_module(trainer).Options, flags(trainer, **model | changes))

    return parse


@pytest.fixture
def forecast(options):
    def make(trainer="lora", **changes):
        with rehearsals(script_module(trainer).main, options(trainer, **changes)) as forecaster:
            return forecaster.given()

    return make


@pytest.fixture
def card(monkeypatch):
    """Give the check a card of this size, with nothing but tensors on it. The run itself stays on the CPU."""
    monkeypatch.setattr(report, "room_on", lambda size: size)
    return lambda size: monkeypatch.setattr(report, "gpu_memory", lambda _: size)


def test_a_dry_run_forecasts_without_weights_and_leaves_only_its_sheet(options, tmp_path, capsys):
    with_memory_forecast(script_module("flux").main)(options("flux", dry_run=True))

    printed = capsys.readouterr().out
    assert re.search(r"^Memory +[0-9.]+ MB forecast on a GPU.*frozen weights.*optimizer.*activations", printed, re.M)
    assert re.findall(r"^ +(\d+) GB +fits as it is$", printed, re.M) == ["8", "12", "16", "24", "48"]
    assert printed.count("Steps ") == 1
    assert [path.name for path in (tmp_path / "out").rglob("*.*") if path.name[0] != "."] == ["contact-sheet.png"]


@pytest.mark.parametrize("trainer", ["flux", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_TRAINERS)])
def test_each_trainer_is_rehearsed_from_its_encoders_to_its_samples(forecast, train, pairs, trainer, capsys):
    hint = {"validation_image": next(pairs.rglob("*.png"))} if trainer == "controlnet" else {}

    found = forecast(trainer, mixed_precision="fp16", validation_prompt="a thing", **hint)

    train(trainer, max_train_steps=1)
    count = int(re.search(r"Trainable +([0-9,]+)", capsys.readouterr().out)[1].replace(",", ""))
    assert found.step.trained == 4 * count
    assert 8 * count <= found.step.optimizer < 8.5 * count
    assert min(found.step) > 0
    assert all(found.peaks[stage] for stage in ("text encoding", "VAE encoding", "a step", "sample images"))


def test_a_run_that_cannot_fit_is_refused_before_it_loads_with_flags_that_do_fit(options, forecast, card, monkeypatch):
    large = {"resolution": 64, "train_batch_size": 4}
    card(size := forecast(**large).unavoidable // 3)
    loads = count_calls(monkeypatch, PretrainedPipeline, "weight_files")

    with pytest.raises(InputError, match=r"needs about .* With --mixed_precision bf16 --train_b.*no_memory") as refusal:
        with_memory_forecast(script_module("lora").main)(options(weights=True, **large))

    assert loads == []
    advised = {name: value or True for name, value in re.findall(r"--(\w+) ?(bf16|\d*)", str(refusal.value))[:-1]}
    assert int(advised["train_batch_size"]) * int(advised["gradient_accumulation_steps"]) == 4
    assert forecast(**large | advised).peak <= size


@pytest.mark.slow
def test_a_doubtful_forecast_only_warns_and_holds_a_run_up_once(
    options, forecast, card, train, tmp_path, monkeypatch, capsys
):
    card(int(forecast().unavoidable / 1.1))
    main = with_memory_forecast(script_module("lora").main)

    main(options(weights=True))
    checks = count_calls(monkeypatch, report, "rehearsals")
    main(options(weights=True, name="again", seed=2))

    assert capsys.readouterr().err.count("may not fit") == 1
    assert checks == []
    assert_identical(tmp_path / "out", train(name="unchecked"))


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: os._exit(1), "process ended"),
        (lambda: time.sleep(60), "too long"),
    ],
)
def test_a_run_starts_whatever_becomes_of_its_forecast(options, card, monkeypatch, capsys, mishap, cause):
    card(1)
    monkeypatch.setattr(report, "SECONDS_BEFORE_A_RUN", 0.1 if cause == "too long" else 60)
    runs = []

    with_memory_forecast(lambda given: mishap() if REHEARSAL_MARK in os.environ else runs.append(given))(options())

    assert len(runs) == 1
    assert re.search(f"starts without a forecast: .*{cause}", capsys.readouterr().out)
    assert not [child for child in multiprocessing.active_children() if child.daemon]


@pytest.mark.parametrize("reason", [{"no_memory_check": True}, {"compile": True}, "FSDP", "DEEPSPEED"])
def test_no_check_is_made_when_it_is_refused_or_would_not_hold(options, card, monkeypatch, reason):
    card(1)
    checks, runs = count_calls(monkeypatch, report, "rehearsals"), []
    if isinstance(reason, str):
        monkeypatch.setenv(f"ACCELERATE_USE_{reason}", "true")

    with_memory_forecast(runs.append)(options(**{} if isinstance(reason, str) else reason))

    assert (len(runs), checks) == (1, [])


def test_running_out_of_memory_names_flags_that_take_less(options, card, monkeypatch):
    card(2**40)
    backward = Engine.backward

    def run_out(*args, **kwargs):
        if REHEARSAL_MARK not in os.environ:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return backward(*args, **kwargs)

    monkeypatch.setattr(Engine, "backward", run_out)
    with pytest.raises(InputError, match=r"during the forward and backward pass. With --mixed_precision bf16.* to fit"):
        with_memory_forecast(script_module("lora").main)(options(weights=True, no_memory_check=True, resolution=32))


@pytest.mark.slow
def test_encoders_that_must_stay_count_toward_the_step(forecast, models):
    text_encoder = sum(
        tensor.nbytes for tensor in load_file(models["lora"] / "text_encoder/model.safetensors").values()
    )
    cached = forecast(center_crop=True).step.frozen

    assert forecast(center_crop=True, cache_limit_gb=1e-6).step.frozen >= cached + text_encoder
    assert forecast(center_crop=True, no_cache=True).peak > forecast(center_crop=True).peak


@pytest.mark.slow
def test_class_images_are_forecast_and_not_written(forecast, tmp_path):
    prior = {"with_prior_preservation": True, "class_prompt": "a thing", "class_data_dir": tmp_path / "class"}

    found = forecast("sd3", **prior)

    assert found.peaks["class images"]
    assert found.step.activations > 1.5 * forecast("sd3").step.activations
    assert not (tmp_path / "class").exists()


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"optimizer": "prodigy"}, {"optimizer": "adafactor"}, {"quantize_base": "nf4"}])
def test_other_optimizers_and_a_quantized_base_are_rehearsed(forecast, changes):
    found, usual = forecast("sd3", **changes).step, forecast("sd3").step

    assert (found.frozen < usual.frozen) if "quantize_base" in changes else (0 < found.optimizer != usual.optimizer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "switches", "values"),
    [
        ("full", ["use_ema", "offload_ema", "dream_training", "deterministic"], {"snr_gamma": 5}),
        ("sdxl", ["use_dora", "train_text_encoder", "aspect_buckets", "keep_best"], {"eval_fraction": 0.3}),
        ("qwen_image", ["gradient_checkpointing", "shuffle_caption"], {"lora_dropout": 0.1, "max_train_steps": 1}),
    ],
)
def test_rarer_flags_are_rehearsed(forecast, trainer, switches, values):
    assert min(forecast(trainer, **dict.fromkeys(switches, True), **values).step) > 0


def test_bad_input_is_left_to_the_run_and_checked_again_once_mended(options, card, tmp_path, capsys):
    card(1)
    with pytest.raises(InputError, match="--train_data_dir"):
        with_memory_forecast(script_module("lora").main)(options(train_data_dir=tmp_path / "absent"))

    assert "without a forecast" not in capsys.readouterr().out
    assert not list(cache_root(options()).glob("memory-checks/*"))


@pytest.mark.slow
def test_a_machine_with_a_gpu_gets_the_same_forecast_from_a_new_process(forecast, monkeypatch):
    forked = forecast()
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)

    assert forecast() == forked


def autocast_dtypes(device):
    half, single = (torch.ones(1, 2, 4, 4, dtype=dtype, device=device) for dtype in (torch.bfloat16, torch.float32))
    with torch.autocast(device.type, torch.bfloat16):
        results = [
            *(
                functional.linear(single, single.new_ones(4, 4)),
                functional.conv2d(single, single),
                single @ single,
                functional.silu(half),
            ),
            *(
                functional.layer_norm(half, [4]),
                functional.group_norm(half, 1),
                functional.rms_norm(half, [4]),
                half.softmax(-1),
                half**2,
            ),
            *(
                functional.interpolate(half, scale_factor=2.0),
                half.rsqrt(),
                half.sum(),
                half.mean(),
                functional.mse_loss(half, half),
            ),
        ]
    return [result.dtype for result in results]


def autocast_dtypes_here_and_on_cuda():
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.cuda.is_bf16_supported = lambda: True
    with FakeTensorMode():
        on_cuda = autocast_dtypes(torch.device("cuda", 0))
    register_fake_gpu()
    with FakeGpu() as gpu:
        return autocast_dtypes(gpu.device), on_cuda


@pytest.mark.skipif(torch.cuda.is_available() or not torch.version.cuda, reason="needs CUDA's build, and may fork")
def test_the_fake_device_casts_as_cuda_does():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        ours, cudas = process.submit(autocast_dtypes_here_and_on_cuda).result()

    assert ours == cudas
    assert set(ours[:4]) == {torch.bfloat16} != set(ours)


@pytest.mark.slow
def test_the_forecast_is_near_a_real_run(tmp_path):
    flags = ["--workloads=flux", "--size=toy", "--resolution=128", "--cases=float32", f"--work_dir={tmp_path}"]

    printed = run_command([sys.executable, ROOT / "scripts" / "memory_accuracy.py", *flags]).stdout

    assert abs(float(re.search(r"flux, float32 .*?([+-][0-9.]+)%", printed)[1])) < 15


def test_a_model_on_the_hub_is_forecast_without_its_weights(forecast, hub, models):
    hub.host("me/base", models["full"])

    assert forecast("full", pretrained_model_name_or_path="me/base").peak
    assert any(path.endswith("unet/config.json") for path in hub.requests)
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


def test_stored_buffers_take_the_precision_of_the_weights(forecast, models):
    stored = load_file(models["sd3"] / "transformer/diffusion_pytorch_model.safetensors")

    frozen = forecast("sd3", mixed_precision="bf16", center_crop=True).step.frozen

    assert 0 <= frozen - 2 * sum(tensor.numel() for tensor in stored.values()) < stored["pos_embed.pos_embed"].numel()
