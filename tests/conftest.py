import gc
import inspect
import math
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "false"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from threads, and tests run side by side

import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")
from tests.support.training import (  # noqa: E402
    DREAMBOOTH_TRAINERS,
    EDITING_TRAINERS,
    FLOW_TRAINERS,
    ROOT,
    as_flags,
    make_cuda_reproducible,
    run_command,
    train_in_process,
)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
collect_ignore = ["upstream"]  # it needs a checkout of diffusers, and runs only when it is named


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail the CUDA cases without a GPU, rather than skip")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "start" in getattr(item, "fixturenames", ()):  # real processes have to import the libraries again
            item.add_marker(pytest.mark.slow)
        if quick := item.get_closest_marker("slow_except"):
            words = item.callspec.id.split("-")
            if not any(name in words for name in quick.args):
                item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        if item.config.getoption("--require-gpu"):
            pytest.fail("this test needs a CUDA device, and torch sees none", pytrace=False)
        pytest.skip("needs a GPU")


def pytest_collection_finish():
    gc.set_threshold(100_000)  # building a model makes many objects, and hardly any garbage


@pytest.fixture(scope="module", autouse=True)
def little_to_collect():
    """Each run collects garbage when it drops a model, and need not search the libraries for it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def caches(tmp_path_factory):
    return tmp_path_factory.mktemp("caches")


@pytest.fixture(autouse=True)
def isolated_run(monkeypatch, caches):
    """Give each test its own cache and a new Accelerator, on the CPU unless it asks for `device`."""
    from accelerate.state import AcceleratorState, GradientState

    from steadytrain.core.data import source_key

    # For the cache's keys, the tests are a library and each script in this process is a program that has just begun,
    # without the modules that earlier tests imported.
    monkeypatch.setattr(source_key, "INSTALL_FOLDERS", {*source_key.INSTALL_FOLDERS, "tests"})
    monkeypatch.setattr(source_key, "_scripts", lambda options: [Path(inspect.getfile(type(options)))])
    monkeypatch.setattr(source_key, "GENERATED_MODULES", {*source_key.GENERATED_MODULES, *sys.modules})
    monkeypatch.setattr(source_key, "_start_time", lambda: math.inf)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setenv("HF_ASSETS_CACHE", tempfile.mkdtemp(dir=caches))
    monkeypatch.setattr(os, "fsync", os.fstat)  # no test cuts the power, so none need wait for the disk
    yield
    torch.use_deterministic_algorithms(False)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture
def only_loopback(monkeypatch):
    look_up = socket.getaddrinfo

    def checked(host, *arguments, **settings):
        if host not in ("127.0.0.1", "localhost"):
            pytest.fail(f"{host} would have been contacted")
        return look_up(host, *arguments, **settings)

    monkeypatch.setattr(socket, "getaddrinfo", checked)


@pytest.fixture(autouse=True)
def no_network(request):
    """Only slow tests download, and what they download is Whisper."""
    if not request.node.get_closest_marker("slow"):
        request.getfixturevalue("only_loopback")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch, isolated_run):
    monkeypatch.setenv("ACCELERATE_USE_CPU", str(request.param == "cpu").lower())
    if request.param == "cuda":
        make_cuda_reproducible()
    return request.param


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Folders of tiny base models, by trainer. Each is built when it is first asked for."""
    from tests.support import flow_models, image_models

    root = tmp_path_factory.mktemp("models")
    shared = {"lora": "sd", "full": "sd", "controlnet": "sd", "sdxl_dreambooth": "sdxl"}
    shared["flux2_klein_img2img"] = "flux2_klein"

    class Models(dict):
        def __missing__(self, trainer):
            name = shared.get(trainer, trainer)
            if not (root / name).exists():
                build = getattr(flow_models, f"{name}_pipeline", None) or getattr(image_models, f"{name}_pipeline")
                with torch.random.fork_rng(devices=[]):
                    torch.manual_seed(0)
                    build().save_pretrained(root / name)
            return root / name

    return Models()


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    from tests.support.image_models import write_pictures

    return write_pictures(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="session")
def unseen_pictures(tmp_path_factory):
    from tests.support.image_models import write_pictures

    return write_pictures(tmp_path_factory.mktemp("unseen"), seed=100)


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    from tests.support.image_models import write_pairs

    return write_pairs(tmp_path_factory.mktemp("pairs"))


@pytest.fixture
def flags(models, pictures, pairs, tmp_path):
    """Build a short image run's command line. It writes to `tmp_path / name`."""

    def build(trainer="lora", name="out", **changes):
        data = {"train_data_dir": pairs if trainer == "controlnet" else pictures}
        if trainer in DREAMBOOTH_TRAINERS:
            data = {"instance_data_dir": pictures, "instance_prompt": "a sks thing", "caption_files": False}
        if trainer in EDITING_TRAINERS:
            data = {"instance_data_dir": pairs, "cond_image_column": "conditioning_image"}
        if trainer in (*FLOW_TRAINERS, *EDITING_TRAINERS):
            data["max_sequence_length"] = 64
        settings = {
            "pretrained_model_name_or_path": models[trainer],
            "output_dir": tmp_path / name,
            "resolution": 16,
            "train_batch_size": 2,
            "max_train_steps": 2,
            "learning_rate": 1e-3,
            "seed": 1,
            "report_to": "none",
            "dataloader_num_workers": 0,  # a fork takes longer than a tiny run, and hides calls from the test
        }
        return as_flags(data | settings | changes)

    return build


@pytest.fixture
def train(flags, tmp_path):
    """Do that run in this process, and return its output folder."""

    def run(trainer="lora", name="out", **changes):
        train_in_process(trainer, flags(trainer, name, **changes))
        return tmp_path / name

    return run


@pytest.fixture
def start(tmp_path):
    """Start a script in real processes. Whatever is still running when the test ends is killed."""
    from tests.support.processes import Job

    jobs = []

    def start_job(trainer, arguments, **settings):
        jobs.append(Job(trainer, arguments, tmp_path / f"job-{len(jobs)}.log", **settings))
        return jobs[-1]

    yield start_job
    for job in jobs:
        job.kill()


@pytest.fixture
def hub(monkeypatch, tmp_path, only_loopback):
    """Point this process and its children at a stand-in for the Hub."""
    import huggingface_hub

    from tests.support.hub import LocalHub

    server = LocalHub()
    for name, value in {"HF_ENDPOINT": server.url, "HF_HOME": tmp_path / "hf", "NO_PROXY": "127.0.0.1"}.items():
        monkeypatch.setenv(name, str(value))
    constants = huggingface_hub.constants
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    for module in ("constants", "file_download"):  # older releases read a copy in the second
        monkeypatch.setattr(f"huggingface_hub.{module}.HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    monkeypatch.setattr("datasets.config.HF_ENDPOINT", server.url)
    monkeypatch.setattr("datasets.config.USE_PARQUET_EXPORT", False)  # which would ask a second host
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """What committing the working tree would publish. A build in the checkout could pick up stale files."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run_command(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT).stdout
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message=Everything"]):
        run_command([*git, *command], cwd=folder)
    return folder


@pytest.fixture(scope="session")
def wheel(repository, tmp_path_factory):
    """Built by way of the source archive, which is therefore checked too."""
    folder = tmp_path_factory.mktemp("dist")
    run_command([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository], cwd=folder)
    (built,) = folder.glob("*.whl")
    return built
