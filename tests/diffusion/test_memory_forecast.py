"""The forecast of memory, on tiny models that have lost their weights."""

import importlib
import multiprocessing
import os
import re
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from torch._subclasses import FakeTensorMode
from torch.nn import functional

from steadytrain.core.options.parser import parse_options
from steadytrain.diffusion.dry_run import with_memory_forecast
from steadytrain.diffusion.forecast.fake_gpu import FakeGpu
from steadytrain.diffusion.forecast.gpu_kernels import register_fake_gpu
from steadytrain.diffusion.forecast.process import simulations
from steadytrain.diffusion.forecast.savers import SaverSearch
from steadytrain.diffusion.forecast.simulation import STEP_STAGE, Forecast, StepMemory
from tests.core.edits.conftest import patched
from tests.diffusion.test_single_file import Release
from tests.support.files import snapshot
from tests.support.image_models import sd_pipeline
from tests.support.training import EDITING_TRAINERS, ROOT, SCRIPTS, run_command, script_module, script_path

pytestmark = pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="needs a newer torch")
FRACTION = "gradient_checkpointing_fraction"
OTHER_TRAINERS = [name for name in SCRIPTS if name not in ("parler", "flux")]


@pytest.fixture(scope="module", autouse=True)
def tracker_imported():
    """Once, rather than in each fork."""
    pytest.importorskip("torch.distributed._tools.mem_tracker")


@pytest.fixture
def options(flags, models, tmp_path):
    def parse(trainer="lora", **changes):
        if not (bare := tmp_path / f"configs-{trainer}").exists():
            shutil.copytree(models[trainer], bare, ignore=shutil.ignore_patterns("*.safetensors"))
        model = {"pretrained_model_name_or_path": bare}
        return parse_options(script_module(trainer).Options, flags(trainer, **model | changes))

    return parse


@pytest.fixture
def forecast(options):
    def make(trainer="lora", **changes):
        with simulations(script_module(trainer).main, options(trainer, **changes)) as forecaster:
            return forecaster.given()

    return make


def test_a_dry_run_forecasts_without_weights_and_leaves_only_its_sheet(options, tmp_path, capsys):
    with_memory_forecast(script_module("flux").main)(options("flux", dry_run=True))

    printed = capsys.readouterr().out
    assert re.search(r"^Memory +[0-9.]+ MB forecast on a GPU.*frozen weights.*optimizer.*activations", printed, re.M)
    assert re.findall(r"^ +(\d+) GB +fits as it is$", printed, re.M) == ["8", "12", "16", "24", "48"]
    assert printed.count("Steps ") == 1
    assert [path.name for path in (tmp_path / "out").rglob("*.*") if path.name[0] != "."] == ["contact-sheet.png"]


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["flux", *OTHER_TRAINERS])
def test_each_trainer_is_simulated_from_its_encoders_to_its_samples(forecast, train, pairs, trainer, capsys):
    hint = {"validation_image": next(pairs.rglob("*.png"))} if trainer in ("controlnet", *EDITING_TRAINERS) else {}

    found = forecast(trainer, mixed_precision="fp16", validation_prompt="a thing", **hint)

    train(trainer, max_train_steps=1)
    count = int(re.search(r"Trainable +([0-9,]+)", capsys.readouterr().out)[1].replace(",", ""))
    assert found.step.trained == 4 * count
    assert 8 * count <= found.step.optimizer < 8.5 * count
    assert min(found.step) > 0
    assert all(found.peaks[stage] for stage in ("text encoding", "VAE encoding", "a step", "sample images"))


@pytest.mark.slow
def test_the_advised_flags_fit_and_keep_the_size_of_the_step(options, forecast):
    large = {"resolution": 64, "train_batch_size": 4}
    with simulations(script_module("lora").main, options(**large)) as forecaster:
        room = forecaster.given().peak // 2
        advice = forecaster.least_costly(room)

    assert advice.flags["mixed_precision"] == "bf16"
    assert advice.flags["train_batch_size"] * advice.flags["gradient_accumulation_steps"] == 4
    assert forecast(**large | advice.flags).peak == advice.peak <= room


@pytest.mark.slow
def test_a_card_that_emulates_bf16_is_forecast_with_its_scores_and_advised_fp16(options, monkeypatch):
    monkeypatch.setattr("steadytrain.diffusion.forecast.process.best_half_precision", lambda: "fp16")
    with simulations(script_module("flux").main, options("flux", resolution=64, mixed_precision="bf16")) as forecaster:
        emulated = forecaster.given().peak
        advice = forecaster.least_costly(0.8 * emulated)

    assert advice.flags == {"mixed_precision": "fp16"}


@pytest.mark.parametrize(
    ("given", "room", "advised"),
    [
        ({}, 50, {}),
        ({}, 37, {FRACTION: "0.5"}),
        ({}, 22, {"offload_modulation": True, FRACTION: "0.95"}),
        ({"gradient_checkpointing": True}, 50, {FRACTION: "0"}),
        ({FRACTION: 0.1}, 37, {FRACTION: "0.5"}),
        ({FRACTION: "auto"}, 37, {}),
    ],
)
def test_the_advice_recomputes_no_more_than_it_must(options, given, room, advised):
    def simulated(run):
        fraction = {None: run.gradient_checkpointing, "auto": 1}.get(value := vars(run)[FRACTION], value)
        step = StepMemory(24 - 6 * run.offload_modulation, 0, 0, 23 - 20.5 * float(fraction))
        return Forecast({STEP_STAGE: sum(step)}, step, 1, "bf16")

    search = SaverSearch(options("flux", mixed_precision="bf16", train_batch_size=1, **given), simulated, "bf16")

    assert search.least_costly(room).flags == advised


def test_a_run_that_trains_calls_main_once_and_imports_no_forecast(options, monkeypatch):
    monkeypatch.setitem(sys.modules, "steadytrain.diffusion.forecast.report", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "false")
    runs = []

    with_memory_forecast(runs.append)(options(no_memory_check=True))

    assert len(runs) == 1


def divide_by_zero(given):
    """Beside a GPU the forecast's process is spawned, and a lambda could not be sent to it."""
    return given.dry_run or 1 / 0


def end_the_process(given):
    return given.dry_run or os._exit(1)


@pytest.mark.parametrize(("main", "cause"), [(divide_by_zero, "ZeroDivision"), (end_the_process, "process ended")])
def test_a_forecast_that_fails_says_why(options, capsys, main, cause):
    with_memory_forecast(main)(options(dry_run=True))

    assert re.search(f"cannot be forecast: .*{cause}", capsys.readouterr().err)
    assert not [child for child in multiprocessing.active_children() if child.daemon]


WRITES = """
 model.attach(adapters)
+if not Path("embedding.pt").exists():
+    save(model.encode_text(["a dog"])["prompt_embeds"].cpu(), "embedding.pt")
+kept = torch.load("embedding.pt")
+save_file({"kept": kept}, HERE / "embedding.safetensors")
+np.save(HERE / "embedding.npy", kept.numpy())
+Path("new/folder").mkdir(parents=True, exist_ok=True)
+print("a step", file=LOG, flush=True)
+with open(HERE / "notes.txt", "w") as notes:
+    notes.write("lost")
+Path("old.txt").unlink(missing_ok=True)
"""
WRITING_TOP_LEVEL = """
from pathlib import Path
import numpy as np
from safetensors.torch import save_file
from torch import save
HERE = Path(__file__).parent
LOG = open(HERE / "log.txt", "a")
print("imported", file=LOG, flush=True)
"""


@pytest.mark.parametrize("has_gpu", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["forked", "spawned"])
def test_nothing_that_a_script_writes_is_kept(options, forecast, tmp_path, monkeypatch, has_gpu):
    unedited, project = forecast(), tmp_path / "project"
    project.mkdir()
    (project / "writing.py").write_text(WRITING_TOP_LEVEL + patched(script_path("lora").read_text(), WRITES))
    for name in ("notes.txt", "old.txt"):
        (project / name).write_text("mine")
    monkeypatch.chdir(project)
    monkeypatch.syspath_prepend(project)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: has_gpu)
    script = importlib.import_module("writing")
    before = snapshot(tmp_path)

    with script.LOG, simulations(script.main, options()) as forecaster:
        found = forecaster.given()

    del sys.modules["writing"]
    assert snapshot(tmp_path) == before
    assert found.step.trained == unedited.step.trained


def test_a_single_file_is_not_unpacked_into_the_cache_from_the_fake_device(forecast, tmp_path, monkeypatch):
    release = Release(tmp_path, sd_pipeline())
    release.cache.mkdir()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(release.cache))  # where downloads do stay
    name, largest = max(release.tensors.items(), key=lambda item: item[1].numel())
    release.write(**{name: largest.half()})  # casting it back gives blank pages there
    base = {"pretrained_model_name_or_path": release.file, "single_file_config": release.config}

    assert forecast(**base, cache_dir=release.cache).peak
    assert not list(release.cache.iterdir())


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
@pytest.mark.parametrize(
    "changes",
    [{"optimizer": "prodigy"}, {"optimizer": "adafactor"}, {"quantize_base": "nf4"}, {"quantize_base": "int8"}],
)
def test_other_optimizers_and_a_quantized_base_are_simulated(forecast, changes):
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
def test_rarer_flags_are_simulated(forecast, trainer, switches, values):
    assert min(forecast(trainer, **dict.fromkeys(switches, True), **values).step) > 0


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


@pytest.mark.slow
def test_a_pass_of_sd_in_fp16_takes_few_operators():
    printed = run_command([sys.executable, ROOT / "scripts" / "count_operators.py", "--rows", "SD 1.5 LoRA"]).stdout

    assert 2000 < int(re.search(r"SD 1.5 LoRA: (\d+) operators", printed)[1]) <= 2500


@pytest.mark.slow
def test_a_model_on_the_hub_is_forecast_without_its_weights(options, hub, models, tmp_path, capsys):
    hub.host("me/base", models["full"])
    base = {"pretrained_model_name_or_path": "me/base", "cache_dir": tmp_path / "cache"}

    with_memory_forecast(script_module("full").main)(options("full", **base, dry_run=True))

    assert "forecast on a GPU" in capsys.readouterr().out
    assert any(path.endswith("unet/config.json") for path in hub.requests)
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


def test_stored_buffers_take_the_precision_of_the_weights(forecast, models):
    stored = load_file(models["sd3"] / "transformer/diffusion_pytorch_model.safetensors")

    frozen = forecast("sd3", mixed_precision="bf16", center_crop=True).step.frozen

    assert 0 <= frozen - 2 * sum(tensor.numel() for tensor in stored.values()) < stored["pos_embed.pos_embed"].numel()
