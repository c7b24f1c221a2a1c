"""Tests on diffusers' own scripts, which `make test-upstream UPSTREAM=folder` runs."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.check.conftest import check  # noqa: F401
from tests.support.training import ROOT


@pytest.fixture(scope="session")
def examples():
    folder = ROOT / Path(os.environ.get("UPSTREAM", "-")).expanduser()
    for candidate in (folder / "examples", folder):
        if (candidate / "dreambooth").is_dir() and not candidate.samefile(ROOT / "examples"):
            return candidate
    pytest.exit("Name a checkout of diffusers: make test-upstream UPSTREAM=folder", returncode=2)


@pytest.fixture(scope="session")
def release(examples):
    """The scripts' release. They run on the installed diffusers, since old ones do not import beside our libraries."""
    script = (examples / "text_to_image/train_text_to_image.py").read_text(encoding="utf-8")
    return re.search(r'check_min_version\("(\d+\.\d+\.\d+)', script)[1]


@pytest.fixture(scope="session")
def bare_pictures(pictures, tmp_path_factory):
    """Upstream's DreamBooth scripts take every file for a picture."""
    return shutil.copytree(pictures, tmp_path_factory.mktemp("bare") / "all", ignore=shutil.ignore_patterns("*.jsonl"))


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr("diffusers.utils.check_min_version", lambda version: None)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
