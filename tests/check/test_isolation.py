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
    assert (hub.uploads, hub.tokens) == ({}, set())  # it notes a token, if only an empty one, for every POST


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
