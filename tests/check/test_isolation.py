"""The script sees its own changes, while the user's files and accounts see none."""

import multiprocessing
import os
import random
import shutil
import stat
from pathlib import Path

import pytest

from steadytrain.isolation.landlock import landlock_version
from steadytrain.isolation.overlay import Overlay
from steadytrain.isolation.patching import ImportHooks
from steadytrain.isolation.redirect import redirect_files
from tests.support.files import snapshot

ONE_STEP = """
model = two_layers()
optimizer = torch.optim.SGD(model.parameters())
loss_of(model).backward(); update(optimizer)
"""


@pytest.fixture
def results(tmp_path):
    """An earlier run's output folder."""
    for name in ("checkpoint-1/model.pt", "checkpoint-2/model.pt", "log.txt", "model.safetensors"):
        (tmp_path / "out" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "out" / name).write_text(name)
    (tmp_path / "out" / "latest").symlink_to(tmp_path / "out" / "checkpoint-2")
    return tmp_path / "out"


def test_a_script_saves_prunes_and_reads_back_without_touching_the_users_files(check_text, results):
    before = snapshot(results)
    script = """
from pathlib import Path
import shutil, tarfile, datasets, numpy, PIL.Image, safetensors.torch
from torch.utils.tensorboard import SummaryWriter
shutil.rmtree("out/checkpoint-1")
torch.save(model.state_dict(), "out/latest/model.pt")
os.rename("out/checkpoint-2", "out/checkpoint-3")
model.load_state_dict(torch.load("out/checkpoint-3/model.pt", weights_only=True))
assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-3"]

os.chdir("out")
with open("log.txt", "a") as log: log.write(" and more")
assert Path("log.txt").read_text() == "log.txt and more"
safetensors.torch.save_model(model, "model.safetensors")
safetensors.torch.load_model(model, "model.safetensors")
numpy.save("values.npy", numpy.ones(3))
assert numpy.load("values.npy", mmap_mode="r+").sum() == 3
PIL.Image.new("RGB", (2, 2)).save("sample.png")
with tarfile.open("all.tar", "w") as archive: archive.add("sample.png")
with SummaryWriter("logs") as board: board.add_scalar("loss", 1)
datasets.Dataset.from_dict({"n": [1]}).save_to_disk("data")
assert datasets.load_from_disk("data").map(lambda row: {"n": 2})[0] == {"n": 2}

def write(batch): Path("log.txt").write_text("from a worker")
list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=write))
assert Path("log.txt").read_text() == "from a worker"
"""
    assert check_text(ONE_STEP + script).error is None
    assert snapshot(results) == before


@pytest.mark.skipif(not landlock_version(), reason="needs Landlock")
def test_a_program_that_the_script_starts_cannot_prune_either(check_text, results, capfd):
    before = snapshot(results)
    assert check_text(ONE_STEP + "os.system('LC_ALL=C rm -r out/checkpoint-1; echo > out/log.txt')").error is None
    assert "Permission denied" in capfd.readouterr().err
    assert snapshot(results) == before


def test_downloads_work_and_nothing_is_uploaded(check_text, hub, results):
    hub.host("someone/base", results / "checkpoint-1")
    script = """
import urllib.request, httpx, huggingface_hub, requests
assert open(huggingface_hub.hf_hub_download("someone/base", "model.pt")).read() == "checkpoint-1/model.pt"
repository = huggingface_hub.create_repo("mine", token="made-up").repo_id
huggingface_hub.upload_folder(repo_id=repository, folder_path="out", token="made-up")
url = os.environ["HF_ENDPOINT"] + "/results"
for library in (requests, httpx): library.post(url, json={"loss": 1}).raise_for_status()
urllib.request.urlopen(url, b"loss").read()
"""
    assert check_text(ONE_STEP + script).error is None
    assert (results.parent / "hf/hub/models--someone--base").is_dir()
    assert (hub.uploads, hub.tokens) == ({}, set())  # it notes a token, if only an empty one, for every POST


UPLOADS = {
    "async httpx": "asyncio.run(httpx.AsyncClient().post(url, content=b'loss')).raise_for_status()",
    "curl": "subprocess.run(['curl', '--data', 'loss', url])",
    "curl in a shell": "os.system(f'TOKEN=secret curl --data loss {url}')",
    "curl in the script's place": "os.execvp('curl', ['curl', '--data', 'loss', url])",
}


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("route", UPLOADS)
def test_uploads_by_other_routes_are_held_back_too_and_that_is_said(check_text, hub, capfd, route):
    script = f"""
import asyncio, subprocess, httpx
url = os.environ["HF_ENDPOINT"] + "/results"
{UPLOADS[route]}
assert subprocess.check_output(["echo", "it runs"]) == b"it runs\\n"
"""
    assert check_text(ONE_STEP + script).error is None or "execvp" in script
    assert hub.tokens == set()
    assert ("curl runs without a network" if "curl" in route else "POST requests are held") in capfd.readouterr().err


def test_a_program_is_not_started_where_it_cannot_be_kept_offline(check_text, monkeypatch, capfd):
    monkeypatch.setattr("steadytrain.isolation.programs.SOCKET_CALLS", {})
    assert "PermissionError" in check_text("os.system('echo started')").error
    assert "echo is not started" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("HF_HUB_CACHE", ".."),
        ("HF_HUB_CACHE", ""),
        ("HF_HUB_CACHE", "out"),
        ("HF_DATASETS_CACHE", "."),
        ("HF_HOME", ""),
    ],
)
def test_a_cache_variable_opens_none_of_the_users_folders(check, write_script, tmp_path, monkeypatch, variable, value):
    script = write_script(ONE_STEP + "os.remove('out/log.txt'); os.remove('datasets/log.txt'); open('new', 'w')")
    for folder in (tmp_path / "project/out", tmp_path / "project/datasets"):
        folder.mkdir(parents=True)
        (folder / "log.txt").write_text("kept")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv(variable, value)
    before = snapshot(tmp_path / "project")
    assert check(script).error is None
    assert snapshot(tmp_path / "project") == before


@pytest.mark.slow
def test_trackers_are_off(check_text, tmp_path):
    script = """
import wandb
from accelerate.tracking import GeneralTracker
class Mine(GeneralTracker):
    name, requires_logging_directory, tracker = "mine", False, None
    def log(self, *args, **kwargs): sys.exit("it was logged")
accelerator = Accelerator(log_with=["wandb", Mine()])
accelerator.init_trackers("project", init_kwargs={"wandb": {"mode": "offline"}})
accelerator.log({"loss": 1})
assert wandb.run.disabled
"""
    assert check_text(ONE_STEP + script).error is None
    assert not (tmp_path / "wandb").exists()


def change_files_at_random(folder, seed, scratch=None):
    """Return what a script would see after each of many file operations."""
    if scratch:
        redirect_files(Overlay(str(scratch), []), ImportHooks())
    os.chdir(folder)
    operations = [
        lambda one, other: one.mkdir(),
        lambda one, other: one.write_text(str(other)),
        lambda one, other: os.truncate(one, 1),
        lambda one, other: one.unlink(),
        lambda one, other: one.rmdir(),
        lambda one, other: shutil.rmtree(one),
        lambda one, other: one.replace(other),
        lambda one, other: shutil.copy2(one, other),
        lambda one, other: one.symlink_to(other.name),
    ]
    chance, seen = random.Random(seed), []
    for _ in range(60):
        folders = [Path(), *sorted(path for path in Path().rglob("*") if stat.S_ISDIR(path.lstat().st_mode))]
        paths = [chance.choice(folders) / chance.choice("abc") for _ in range(2)]
        number = chance.randrange(len(operations))
        try:
            operations[number](*paths)
            has_failed = False
        except OSError:
            has_failed = True
        seen.append((number, paths, has_failed, {name: entry[0] for name, entry in snapshot(Path()).items()}))
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_the_overlay_behaves_as_the_file_system_does(tmp_path, seed):
    for name in ("a/a/a", "a/a/b", "a/b", "b/c", "c"):
        (tmp_path / "user" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "user" / name).write_text(name)
    shutil.copytree(tmp_path / "user", tmp_path / "twin")
    (tmp_path / "scratch").mkdir()
    before = snapshot(tmp_path / "user")

    with multiprocessing.get_context("fork").Pool(1) as pool:
        expected = pool.apply(change_files_at_random, (tmp_path / "twin", seed))
        seen = pool.apply(change_files_at_random, (tmp_path / "user", seed, tmp_path / "scratch"))

    assert seen == expected
    assert snapshot(tmp_path / "user") == before != snapshot(tmp_path / "twin")
