import os

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from threads, and tests run side by side

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail the CUDA cases without a GPU, rather than skip")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        if item.config.getoption("--require-gpu"):
            pytest.fail("this test needs a CUDA device, and torch sees none", pytrace=False)
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def isolated_run(monkeypatch, tmp_path_factory):
    """Give each test its own cache and a new Accelerator, on the CPU unless it asks for `device`."""
    from accelerate.state import AcceleratorState, GradientState

    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path_factory.mktemp("assets")))
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch, isolated_run):
    monkeypatch.setenv("ACCELERATE_USE_CPU", str(request.param == "cpu").lower())
    return request.param
