"""A run asks the Hub as little as it can, shows what it downloads, and outlasts an outage."""

import re
import shutil
import sys
from pathlib import Path

import datasets
import pytest
from huggingface_hub import hf_hub_download, snapshot_download

from steadytrain.api import Runtime
from steadytrain.api.images import SD
from steadytrain.core.data.library import open_dataset_split
from steadytrain.core.errors import InputError
from steadytrain.core.models.pretrained import ModelSource
from steadytrain.parler import ParlerTTS
from tests.support.files import imported_modules
from tests.support.hub import SILENCE
from tests.support.speech import tiny_parler
from tests.support.training import ROOT, assert_identical, run_command, script_path

# Runs a script as `python` would, and ends it at the first look-up of a host.
WITHOUT_A_NETWORK = """
import os, runpy, sys
def refuse(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        print("contacted", arguments, flush=True)
        os._exit(9)
sys.addaudithook(refuse)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(autouse=True)
def hosted(hub, models, monkeypatch):
    hub.host("me/base", models["lora"])
    for module in ("downloads", "uploads"):
        monkeypatch.setattr(f"steadytrain.core.{module}.HUB_TIMEOUT", 1)


def read_base(name="me/base", **options):
    """Read what a run reads of a base model."""
    pipeline = SD.from_pretrained(name, Runtime.local(device="cpu"), **options).pipeline
    weights = [path.read_bytes() for role in ("text_encoder", "vae", "unet") for path in pipeline.weight_files(role)]
    return pipeline.tokenizer("tokenizer")("a cat", padding="max_length"), weights


def test_a_download_is_announced_and_a_cached_run_asks_once(hub, models, capsys):
    first = read_base()
    assert capsys.readouterr().out.count("Downloading me/base") == 1
    hub.requests.clear()

    assert first == read_base() == read_base(models["lora"])
    assert len(hub.requests) == 1
    assert "Downloading" not in capsys.readouterr().out


def test_a_cached_run_outlasts_any_fault_of_the_hub(hub, capsys):
    first = read_base()
    for fault in (429, 404, SILENCE):
        hub.fail(fault)
        assert read_base() == first
        assert capsys.readouterr().err.count("the cached copy is used") == 1


@pytest.mark.parametrize(
    ("fault", "cause"), [(503, "busy or out of reach"), (SILENCE, "busy or out of reach"), (401, "hf auth login")]
)
def test_the_cause_of_a_failed_download_is_named(hub, fault, cause):
    hub.fail(fault)
    with pytest.raises(InputError, match=f"me/base is not a folder.*{cause}"):
        read_base()


def test_a_file_that_the_hub_refuses_is_named(hub):
    hub.fail(403, where="unet/diffusion")
    with pytest.raises(InputError, match=r"unet/diffusion\S+ of me/base is not cached.*gated"):
        read_base()


def test_an_outage_is_not_taken_for_a_missing_vocabulary(hub):
    ModelSource("me/base").provide(["*config.json", "*.safetensors"])
    hub.fail(429)  # older clients keep no listing, and so know only that the file is not there
    with pytest.raises(InputError, match=r"me/base is not cached.*busy|holds no vocabulary"):
        read_base()


def test_the_cache_is_shared_with_other_tools(hub, models, tmp_path):
    ours = ModelSource("me/base", cache_dir=tmp_path / "ours").provide(["*"])
    assert snapshot_download("me/base", cache_dir=tmp_path / "ours", local_files_only=True) == str(ours)

    for name in hub.revisions["me/base", "main"]:  # file by file, which leaves the client no listing
        index = hf_hub_download("me/base", name)
    hub.fail(500)
    assert read_base() == read_base(models["lora"])
    shutil.rmtree(next(folder for folder in Path(index).parents if folder.parent.name == "snapshots") / "unet")
    with pytest.raises(InputError, match=r"The cached copy of me/base has no unet/config\.json"):
        read_base()


def test_a_speech_model_is_fetched_likewise(hub, tmp_path):
    hub.host("me/speech", tiny_parler(tmp_path / "model"))
    ParlerTTS.from_pretrained("me/speech")
    hub.requests.clear()
    ParlerTTS.from_pretrained("me/speech")
    assert len(hub.requests) == 1

    hub.fail(429)
    assert ParlerTTS.from_pretrained("me/speech").assets.tokenizers.both()


def test_a_data_set_outlasts_an_outage_too(hub, tmp_path):
    datasets.Dataset.from_dict({"text": ["a", "b"]}).to_parquet(tmp_path / "set" / "train.parquet")
    hub.host("me/set", tmp_path / "set")
    for fault in (None, 429, SILENCE):
        hub.fail(fault)
        assert open_dataset_split("me/set", "--dataset_name", cache_dir=str(tmp_path / "cache"))["text"] == ["a", "b"]


def test_a_silent_hub_does_not_hold_up_the_start_of_a_run_that_uploads(train, hub, capsys):
    hub.fail(SILENCE, times=1)
    train(push_to_hub=True)
    assert "cannot be reached now" in capsys.readouterr().err
    assert "me/out" in hub.uploads


@pytest.mark.slow
def test_a_local_run_contacts_nobody(flags, pictures, tmp_path, monkeypatch):
    for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_UPDATE_DOWNLOAD_COUNTS"):
        monkeypatch.delenv(name)
    rows = {"image": [{"bytes": (pictures / "picture-0.png").read_bytes(), "path": None}], "text": ["a picture"]}
    datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image()).to_parquet(tmp_path / "set/train.parquet")
    script = script_path("full")
    arguments = flags("full", train_data_dir=None, dataset_name=tmp_path / "set", use_8bit_adam=True)

    assert "gemm_4bit" not in run_command([sys.executable, "-c", WITHOUT_A_NETWORK, script, *arguments]).stdout


def test_no_script_imports_diffusers_ahead_of_the_guard():
    scripts = ROOT.glob("examples/*/*.py")
    imported = {name for path in scripts for name in imported_modules(path)}
    assert not {module for module in imported if module.startswith(("diffusers", "peft", "bitsandbytes"))}


def test_only_a_models_components_are_downloaded_with_its_chat_template(train, hub, models, tmp_path):
    published = shutil.copytree(models["z_image"], tmp_path / "published")
    for name in ("flux1-dev.safetensors", "ae.safetensors", "grid.jpg", "transformer/model.onnx"):
        (published / name).write_bytes(b"of no use to a run")
    hub.host("me/flow", published)

    output = train("z_image", pretrained_model_name_or_path="me/flow")

    assert_identical(output, train("z_image", "folder"))
    assert not [request for request in hub.requests if re.search(r"flux1-dev|/ae\.|grid|onnx", str(request))]
