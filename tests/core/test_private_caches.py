"""Copies of the user's photos, captions and recordings are for the user alone."""

import os
import stat

import datasets
import pytest

from steadytrain.core.data.cache import cache_root
from steadytrain.core.data.library import open_dataset_split
from steadytrain.core.options.shared import CacheOptions
from tests.support.speech import GOLDEN, train_parler, write_clips


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    assert os.umask(before) == 0o022


def readable_by_others(folder):
    """List the files with any content to which another user could find the way."""
    found = []
    for path in folder.iterdir() if folder.stat().st_mode & stat.S_IXOTH else ():
        if path.is_dir():
            found += readable_by_others(path)
        elif path.stat().st_mode & stat.S_IROTH and path.stat().st_size:
            found.append(path)
    return found


def open_to_all(folder):
    for path in folder.rglob("*"):
        path.chmod(0o755)


def write_table(folder):
    datasets.Dataset.from_dict({"text": ["a secret"]}).to_parquet(folder / "rows.parquet")
    return folder


def test_an_image_run_closes_its_cache_and_an_earlier_one_but_not_the_users_folder(train, tmp_path):
    (earlier := tmp_path / "cache/steadytrain/speech").mkdir(parents=True)
    (earlier / "train.arrow").write_text("a secret")

    output = train(cache_dir=tmp_path / "cache", aspect_buckets=True, max_train_steps=1)

    assert list(tmp_path.glob("cache/steadytrain/encoded/*/*"))
    assert readable_by_others(tmp_path / "cache") == []
    assert stat.S_IMODE((tmp_path / "cache").stat().st_mode) == 0o755
    assert readable_by_others(output)


def test_a_copied_package_in_the_caches_place_stays_open(tmp_path):
    (tmp_path / "steadytrain/encoded").mkdir(parents=True)
    for name in ("__init__.py", "encoded/entry"):
        (tmp_path / "steadytrain" / name).write_text("text")

    root = cache_root(CacheOptions(cache_dir=str(tmp_path)))

    assert readable_by_others(root) == [root / "__init__.py"]


def test_speech_is_private_in_the_users_folders_too(tmp_path):
    (store := tmp_path / "store").mkdir()
    places = {"model_name_or_path": GOLDEN / "v1", "output_dir": tmp_path / "out"}
    places |= {"save_to_disk": store, "temporary_save_to_disk": store}

    train_parler(**places, train_dataset_name=write_clips(tmp_path / "clips", count=1), preprocessing_only=True)

    assert sorted(path.suffix for path in store.iterdir()) == ["", ".arrow"]
    assert readable_by_others(store) == []
    assert stat.S_IMODE(store.stat().st_mode) == 0o755


def test_the_rows_of_local_data_sets_are_private(tmp_path):
    for name in ("earlier", "present"):
        open_to_all(cache := tmp_path / "cache")
        open_dataset_split(str(write_table(tmp_path / name)), "--dataset_name", cache_dir=str(cache))

        assert list(cache.rglob("*.arrow"))
        assert readable_by_others(cache) == []


def test_a_data_set_on_the_hub_is_as_private_here_as_there(hub, tmp_path):
    hub.host("me/rows", write_table(tmp_path / "set"))
    open_dataset_split("me/rows", "--dataset_name", cache_dir=str(tmp_path / "hf/rows"))
    assert {".arrow", ".parquet"} <= {path.suffix for path in readable_by_others(tmp_path / "hf")}

    hub.private.add("me/rows")
    open_dataset_split("me/rows", "--dataset_name", cache_dir=str(tmp_path / "hf/rows"))
    assert [path for path in readable_by_others(tmp_path / "hf") if b"a secret" in path.read_bytes()] == []
