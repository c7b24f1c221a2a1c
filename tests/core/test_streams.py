"""Streams: shards on disk and on the Hub, and iterables of a script's own."""

import io
import itertools
import json
import shutil
import tarfile

import datasets
import pytest
import torch
from PIL import Image

from steadytrain.api import InputError, parse_options
from steadytrain.core.data.sampler import Position
from steadytrain.core.data.shards import Shards
from steadytrain.core.data.streams import Stream, item_of, plan_steps
from steadytrain.core.loop.loader import load_steps
from steadytrain.core.randomness import derive_seed
from steadytrain.diffusion.data.columns import ExtraColumns
from steadytrain.diffusion.data.streamed import StreamedImages
from tests.support.training import assert_alike, assert_identical, checkpoint_names, script_module


def picture(number, kind="JPEG"):
    Image.new("RGB", (20, 16), (number % 256, 90, 200)).save(encoded := io.BytesIO(), kind)
    return encoded.getvalue()


def write_shards(folder, shards=range(6), each=7, change=lambda number, files: files):
    """Write tars as img2dataset does, with its side files. Every third image is a PNG."""
    folder.mkdir(exist_ok=True)
    for shard in shards:
        with tarfile.open(folder / f"{shard:05d}.tar", "w") as archive:
            for number in range(shard * each, (shard + 1) * each):
                files = {"jpg": picture(number)} if number % 3 else {"png": picture(number, "PNG")}
                files |= {"txt": f"picture {number}".encode(), "json": json.dumps({"score": number or None}).encode()}
                for ending, data in change(number, files).items():
                    (member := tarfile.TarInfo(f"{number:04d}.{ending}")).size = len(data)
                    archive.addfile(member, io.BytesIO(data))
        (folder / f"{shard:05d}_stats.json").write_text("{}")
        (folder / f"{shard:05d}.parquet").write_text("only the addresses")
    return folder


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"))


@pytest.fixture
def streaming(shards, tmp_path):
    return {"train_data_dir": None, "dataset_name": shards, "streaming": True, "cache_dir": tmp_path / "cache"}


@pytest.fixture
def open_stream(flags, streaming):
    def opened(extra=None, seed=0, **changes):
        options = parse_options(script_module("lora").Options, flags(**streaming | {"shuffle_buffer": 5} | changes))
        return StreamedImages(options, seed, [(16, 16)], extra or ExtraColumns())

    return opened


def read(stream, count, start=None):
    """Give the captions of the next samples, and the position after each."""
    steps = list(itertools.islice(stream.steps_from(start or Position(), 0, 1), count))
    return [stream.batch(draws).captions[0] for draws, _ in steps], [end for _, end in steps]


ALL = sorted(f"picture {number}" for number in range(42))


def test_each_pass_shows_every_sample_once_in_an_order_of_the_seed(open_stream):
    captions, _ = read(open_stream(), 84)

    assert sorted(captions[:42]) == sorted(captions[42:]) == ALL
    assert captions[:42] != captions[42:]
    assert captions[:10] == read(open_stream(), 10)[0] != read(open_stream(seed=1), 10)[0]


def test_a_resume_goes_on_with_the_next_sample_and_opens_only_the_shards_at_hand(open_stream, monkeypatch):
    captions, ends = read(open_stream(), 50)
    resumed, opened, rows = open_stream(), [], Shards.rows
    monkeypatch.setattr(Shards, "rows", lambda shards, index: opened.append(index) or rows(shards, index))

    for done in (1, 26, 28, 41, 42, 35):  # also while a buffer drains, and at the ends of a group and of a pass
        opened.clear()
        assert read(resumed, 4, ends[done - 1]) == (captions[done : done + 4], ends[done : done + 4])
    assert len(opened) == 2


def test_no_more_than_the_buffer_is_read_ahead(open_stream, monkeypatch):
    stream, taken, rows = open_stream(), [], Shards.rows
    monkeypatch.setattr(Shards, "rows", lambda shards, index: (taken.append(row) or row for row in rows(shards, index)))

    read(stream, 10)

    assert len(taken) <= 10 + 5 + 3


def test_added_shards_and_a_move_leave_the_next_samples_as_they_were(open_stream, shards, tmp_path):
    captions, ends = read(open_stream(), 28)
    grown = open_stream(dataset_name=write_shards(shutil.copytree(shards, tmp_path / "grown"), range(6, 8)))

    assert read(grown, 8, ends[19])[0] == captions[20:]


def test_further_columns_come_from_a_samples_files(open_stream, tmp_path):
    folder = write_shards(tmp_path / "pairs", [1], change=lambda number, files: files | {"hint.png": picture(7, "PNG")})
    stream = open_stream(ExtraColumns({"score": int}, {"hint": None}), dataset_name=folder, caption_column="score")

    batch = stream.batch(next(stream.steps_from(Position(), 0, 7))[0])

    assert batch.columns["score"].tolist() == [int(name[:4]) for name in batch.names] == list(map(int, batch.captions))
    assert batch.columns["hint"][:, 0].unique().tolist() == [7]


@pytest.mark.parametrize("form", ["tar", "parquet", "images"])
def test_a_data_set_on_the_hub_is_not_downloaded(open_stream, hub, tmp_path, form):
    (folder := tmp_path / "set").mkdir()
    rows = {"image": [{"bytes": picture(number), "path": None} for number in range(4)], "text": ALL[:4]}
    if form == "tar":
        write_shards(folder, [0, 1], 2, lambda number, files: files | {"txt": ALL[number].encode()})
        for path in (*folder.glob("*.json"), *folder.glob("*.parquet")):
            path.unlink()
    elif form == "parquet":
        table = datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())
        for part in range(2):
            table.shard(2, part).to_parquet(folder / f"train-{part}.parquet")
    else:
        for number in range(4):
            (folder / f"{number}.jpg").write_bytes(picture(number))
        listed = (json.dumps({"file_name": f"{number}.jpg", "text": ALL[number]}) for number in range(4))
        (folder / "metadata.jsonl").write_text("\n".join(listed))
    hub.host(f"someone/{form}", folder)

    captions, ends = read(open_stream(dataset_name=f"someone/{form}"), 4)

    assert sorted(captions) == ALL[:4]
    assert read(open_stream(dataset_name=f"someone/{form}"), 3, ends[0])[0] == captions[1:]
    stored = [path for place in ("hf", "cache") for path in (tmp_path / place).rglob("*")]
    assert not [path for path in stored if path.suffix in (".tar", ".parquet", ".arrow", ".jpg")]


FAULTS = {
    "it has no 'text', only .*--caption_column": {"jpg": picture(0)},
    "its caption is empty": {"jpg": picture(0), "txt": b" \n"},
    "can't decode": {"jpg": picture(0), "txt": b"caf\xe9"},
    "it has no 'image'": {"txt": b"a text"},
    "": {"jpg": picture(0)[:-20], "txt": b"a text"},
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_sample_stops_the_run_unless_it_may_be_skipped(open_stream, tmp_path, cause):
    folder = write_shards(tmp_path / "bad", [0], change=lambda number, files: FAULTS[cause] if number == 4 else files)

    with pytest.raises(InputError, match=rf"0004 in 00000\.tar.*{cause}.*--skip_bad_samples"):
        read(open_stream(dataset_name=folder), 7)
    captions, _ = read(open_stream(dataset_name=folder, skip_bad_samples=True), 6)
    assert sorted(captions) == [f"picture {number}" for number in (0, 1, 2, 3, 5, 6)]


def test_a_cut_shard_is_named(open_stream, shards, tmp_path):
    path = shutil.copytree(shards, tmp_path / "cut") / "00005.tar"
    path.write_bytes(path.read_bytes()[:4000])

    with pytest.raises(InputError, match=r"cannot read 00005\.tar"):
        read(open_stream(dataset_name=path.parent, skip_bad_samples=True), 42)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"max_train_steps": None}, "no length.*--max_train_steps"),
        ({"aspect_buckets": True}, "sizes of all images"),
        ({"eval_fraction": 0.1}, "whole set.*--eval_data_dir"),
        ({"eval_data_dir": "."}, "no epochs.*--eval_steps"),
        ({"dataset_name": None, "train_data_dir": "."}, "reads --dataset_name"),
        ({"caption_column": "caption"}, "no 'caption', only .*score"),
    ],
)
def test_what_a_stream_cannot_do_is_refused_with_the_reason(train, streaming, changes, reason):
    with pytest.raises(InputError, match=reason):
        train(**streaming | changes, dry_run=True)


def test_a_dry_run_shows_streamed_pairs(train, streaming, tmp_path, capsys):
    folder = write_shards(tmp_path / "pairs", [0], 2, lambda _, files: files | {"conditioning_image.png": picture(7)})

    output = train("controlnet", **streaming | {"dataset_name": folder}, dry_run=True, eval_steps=1)

    assert (output / "samples/contact-sheet.png").exists()
    assert "a stream of 1 shards" in capsys.readouterr().out


def test_a_streamed_run_resumes_exactly_and_only_on_its_data(device, train, streaming, tmp_path):
    whole = train(name="whole", **streaming, checkpointing_steps=1, random_flip=True)

    again = {"cache_dir": streaming["cache_dir"], "train_data_dir": None, "max_train_steps": 2}
    resumed = train(**again, resume_from_checkpoint=whole / "checkpoint-1", dataloader_num_workers=1)

    assert_identical(whole, resumed)
    other = write_shards(tmp_path / "other", change=lambda number, files: files | {"txt": b"another text"})
    with pytest.raises(InputError, match="other data"):
        train(name="whole", **streaming | {"dataset_name": other}, max_train_steps=4, resume_from_checkpoint="latest")


@pytest.mark.slow
def test_ranks_share_out_the_samples_and_stop_together_at_a_cut_shard(train, flags, start, streaming, tmp_path):
    folder = write_shards(tmp_path / "cut", range(9), each=4)
    (folder / "00008.tar").write_bytes(b"")
    seed = next(
        seed for seed in range(99) if max(range(9), key=lambda at: derive_seed(seed, "shards", 0, f"{at:05d}.tar")) == 8
    )
    settings = streaming | {"dataset_name": folder, "seed": seed, "adam_epsilon": 1e-5, "checkpointing_steps": 2}

    job = start("lora", flags(name="two", **settings, train_batch_size=5, max_train_steps=9), ranks=2)
    one = train(**settings, train_batch_size=10)

    assert job.exit_codes() == [2, 2], job.output
    assert checkpoint_names(tmp_path / "two") == {"checkpoint-2", "checkpoint-3"}
    assert_alike(one, tmp_path / "two/checkpoint-2")


def test_the_steps_that_were_read_ahead_come_before_a_streams_error():
    def steps():
        yield [], Position(0, 1)
        raise InputError("no connection")

    loader = load_steps(Stream(numbers()), steps(), workers=1, pin_memory=False)

    assert next(loader).end.offset == 1
    with pytest.raises(InputError, match="no connection"):
        next(loader)


def numbers(count=10):
    return datasets.Dataset.from_dict({"number": list(range(count))}).to_iterable_dataset(num_shards=2)


def test_an_iterable_data_set_begins_again_when_it_ends_and_resumes():
    def steps(start):
        found = list(itertools.islice(plan_steps(numbers(), 0, 4).steps_from(start), 6))
        return [item_of(draw.sample)["number"] for draws, _ in found for draw in draws], [end for _, end in found]

    items, ends = steps(Position())

    assert sorted(items[:20]) == sorted(2 * list(range(10)))
    for done in (1, 3, 5):
        assert steps(ends[done - 1])[0][:4] == items[4 * done : 4 * done + 4]


def test_a_stream_that_could_not_resume_exactly_is_refused():
    assert Stream(numbers()).row_digests() != Stream(numbers().skip(1)).row_digests()
    with pytest.raises(InputError, match="shuffle buffer"):
        Stream(numbers(100).shuffle(seed=0, buffer_size=20).map(dict))
    forgetful = numbers()
    forgetful.load_state_dict = lambda state: None
    with pytest.raises(InputError, match="does not go on with the item that was next"):
        Stream(forgetful).row_digests()
    with pytest.raises(InputError, match="nothing to train on"):
        Stream(numbers().filter(lambda row: False)).row_digests()
    with pytest.raises(InputError, match="state_dict"):
        plan_steps(iter(torch.ones(3)), 0, 1)
