import itertools
import json
import os
import signal
import sys

import pytest

from steadytrain.core.checkpoints.folder import OutputFolder
from steadytrain.core.checkpoints.format import open_checkpoint
from steadytrain.core.checkpoints.manifest import DamagedCheckpointError, Manifest
from steadytrain.core.errors import InputError


def write(folder):
    (folder / "unet").mkdir()
    for name in ("unet/weights", "optimizer.bin"):
        (folder / name).write_bytes(b"content" * 100)


def add(folder, step):
    return folder.add_checkpoint(write, Manifest(step, 0, 0, 1, 9, 0, 0, [], {}, []))


def survives_a_kill_before_file_operation(folder, number):
    """Save and prune in a child that is killed at that moment. Returns whether it got through."""
    if (child := os.fork()) == 0:
        events = itertools.count()

        def kill_when_due(event, arguments):
            if event.startswith(("open", "os.", "shutil.")) and event != "os.kill" and next(events) == number:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(kill_when_due)
            add(folder, 2)
            folder.prune(1, protected=[])
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_only_whole_checkpoints_and_at_least_one(tmp_path):
    states = set()
    for number in itertools.count():
        folder = OutputFolder(tmp_path / str(number))
        with folder.locked():
            add(folder, 1)
        finished = survives_a_kill_before_file_operation(folder, number)

        with folder.locked():
            states.add(tuple(open_checkpoint(path).step for path in sorted(folder.path.glob("*checkpoint*"))))
            add(folder, 3)
        if finished:
            break

    assert number > 15
    assert states == {(1,), (1, 2), (2,)}


@pytest.mark.parametrize("name", ["unet/weights", "optimizer.bin", "steadytrain.json"])
@pytest.mark.parametrize("damage", ["delete", "cut", "zero"])
def test_any_damage_is_noticed(tmp_path, name, damage):
    path = add(OutputFolder(tmp_path), 1) / name
    content = path.read_bytes()
    path.unlink()
    if damage != "delete":
        path.write_bytes(content[:50] if damage == "cut" else bytes(len(content)))

    with pytest.raises(DamagedCheckpointError, match=name):
        open_checkpoint(tmp_path / "checkpoint-1")


def test_a_newer_format_is_refused_rather_than_passed_over(tmp_path):
    manifest = add(OutputFolder(tmp_path), 1) / "steadytrain.json"
    manifest.write_text(json.dumps({"format_version": 2}))

    with pytest.raises(InputError, match="format version 2"):
        OutputFolder(tmp_path).latest()


def test_pruning_goes_by_number_and_does_not_follow_links(tmp_path):
    (tmp_path / "out").mkdir()
    folder, elsewhere = OutputFolder(tmp_path / "out"), add(OutputFolder(tmp_path), 1)
    (folder.path / "checkpoint-1").symlink_to(elsewhere)
    for step in (9, 10):
        add(folder, step)

    folder.prune(1, protected=[])

    assert [path.name for path in folder.path.iterdir()] == ["checkpoint-10"]
    assert open_checkpoint(elsewhere).step == 1


def test_a_file_of_the_users_is_kept_when_a_new_kind_of_result_takes_its_name(tmp_path):
    folder, manifest = OutputFolder(tmp_path), Manifest(1, 0, 0, 1, 1, 0, 0, [], {}, [])
    folder.add_result(write, manifest)
    (tmp_path / "config.json").write_text("mine")

    folder.archive_superseded(-1, 1, tmp_path / "metrics.jsonl")
    folder.add_result(lambda place: (place / "config.json").write_text("the model's"), manifest)

    assert (tmp_path / "earlier-runs/1/config.json").read_text() == "mine"


def test_a_manifest_cannot_name_a_file_outside_its_folder(tmp_path):
    listing = add(OutputFolder(tmp_path), 1) / "steadytrain.json"
    listing.write_text(listing.read_text().replace('"optimizer.bin"', '"../checkpoint-1/optimizer.bin"'))

    with pytest.raises(DamagedCheckpointError):
        open_checkpoint(listing.parent)
