"""A run asks the Hub as little as it can, shows what it downloads, and outlasts an outage."""

import re
import shutil
import sys

import datasets
import pytest
from huggingface_hub import constants, snapshot_download
from huggingface_hub.utils import enable_progress_bars

from steadytrain.core.data.library import open_dataset_split
from steadytrain.core.errors import InputError
from steadytrain.core.models.pretrained import ModelSource
from steadytrain.parler import ParlerTTS
from tests.support.files import imported_modules
from tests.support.hub import SILENCE
from tests.support.speech import tiny_parler
from tests.support.training import FLOW_TRAINERS, ROOT, assert_identical, run_command, script_path

ON_THE_HUB = {"pretrained_model_name_or_path": "me/base"}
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
    monkeypatch.setattr("steadytrain.core.downloads.RETRY_PAUSES", (0, 0))
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    monkeypatch.setattr("steadytrain.core.downloads.LONGEST_HUB_WAIT", 1)
    monkeypatch.setattr("steadytrain.core.downloads.HUB_PATIENCE_WITH_CACHE", 0.9)


def test_downloads_show_their_progress_and_a_cached_run_asks_once(train, hub, capsys):
    enable_progress_bars()
    first = train(**ON_THE_HUB)
    printed = capsys.readouterr()
    assert "Downloading me/base" in printed.out
    assert "model.safetensors: 100%" in printed.err
    hub.requests.clear()

    assert_identical(first, train(name="again", **ON_THE_HUB))
    assert len(hub.requests) == 1
    assert "Downloading" not in capsys.readouterr().out


def test_a_cached_run_outlasts_any_fault_of_the_hub(train, hub, capsys):
    first = train(**ON_THE_HUB)
    for fault in (429, 404, SILENCE):
        hub.fail(fault)
        assert_identical(first, train(name=str(fault), **ON_THE_HUB))
        assert capsys.readouterr().err.count("the cached copy is used") == 1


@pytest.mark.parametrize("where", ["/api/", "tokenizer_config.json"])
def test_a_busy_hub_is_asked_again(hub, where):
    hub.fail(429, times=1, where=where)
    folder = ModelSource("me/base").provide(["tokenizer/*"], needs_all=False)
    assert (folder / "tokenizer/tokenizer_config.json").is_file()


@pytest.mark.parametrize("fault", [503, SILENCE])
def test_an_outage_is_named_as_the_cause(train, hub, fault, monkeypatch):
    monkeypatch.setattr("steadytrain.core.downloads.HUB_PATIENCE", 0.9)
    hub.fail(fault)
    with pytest.raises(InputError, match=r"me/base is not a folder.*busy or out of reach"):
        train(**ON_THE_HUB)


def test_an_outage_is_not_taken_for_a_missing_vocabulary(train, hub):
    ModelSource("me/base").provide(["*config.json", "*.safetensors"])
    hub.fail(429)
    with pytest.raises(InputError, match=r"tokenizer/\S+ of me/base is not cached.*busy"):
        train(**ON_THE_HUB)


def test_the_cache_is_shared_with_other_tools(train, hub, tmp_path):
    ours = ModelSource("me/base", cache_dir=tmp_path / "ours").provide(["*"])
    assert snapshot_download("me/base", cache_dir=tmp_path / "ours", local_files_only=True) == str(ours)

    theirs = snapshot_download("me/base")
    hub.fail(500)
    assert_identical(train(**ON_THE_HUB), train(name="local"))
    shutil.rmtree(f"{theirs}/unet")
    with pytest.raises(InputError, match=r"The cached copy of me/base has no unet/config\.json"):
        train(**ON_THE_HUB)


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
    for fault, times in ((429, 1), (429, None), (SILENCE, None)):
        hub.fail(fault, times)
        assert open_dataset_split("me/set", "--dataset_name", cache_dir=str(tmp_path / "cache"))["text"] == ["a", "b"]


def test_a_silent_hub_does_not_hold_up_the_start_of_a_run_that_uploads(train, hub, capsys):
    hub.fail(SILENCE, times=1)
    train(push_to_hub=True)
    assert "cannot be reached now" in capsys.readouterr().err
    assert "me/out" in hub.uploads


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


@pytest.mark.parametrize("trainer", FLOW_TRAINERS)
def test_only_a_models_components_are_downloaded_with_its_chat_template(train, hub, models, tmp_path, trainer):
    published = shutil.copytree(models[trainer], tmp_path / "published")
    for name in ("flux1-dev.safetensors", "ae.safetensors", "grid.jpg", "transformer/model.onnx"):
        (published / name).write_bytes(b"of no use to a run")
    hub.host("me/flow", published)

    output = train(trainer, pretrained_model_name_or_path="me/flow")

    assert_identical(output, train(trainer, "folder"))
    assert not [request for request in hub.requests if re.search(r"flux1-dev|/ae\.|grid|onnx", str(request))]
