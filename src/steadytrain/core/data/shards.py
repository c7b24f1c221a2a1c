"""The rows of a data set's shards, read through `datasets` as they are needed and shuffled by the seed."""

import itertools
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from steadytrain.core.data.library import declares_data_files, is_saved_dataset, loading_errors, locate_dataset
from steadytrain.core.errors import InputError, without_token
from steadytrain.core.randomness import derive_seed

SHARDS_AT_ONCE = 4
TAR_END = 1024  # zeros
NamedRow = tuple[str, dict[str, Any]]


class Shards:
    """The train split of a data set on the Hub or on disk. Nothing in a row is decoded."""

    def __init__(self, name: str, flag: str, config: str | None, data_dir: str | None, **access: Any) -> None:
        """`access` is the `token` and the `cache_dir`."""
        place, self._title, self._token = locate_dataset(name, flag), f"{flag} {name}", access["token"]
        source = place.resolve() if isinstance(place, Path) else place
        if is_saved_dataset(str(source)):
            raise InputError(f"--streaming: {name} was written by save_to_disk, and is read in place. Drop the flag.")
        with loading_errors(name, flag, self._token):
            builder, self.are_tars = _builder_of(source, config, data_dir, access)
            self._dataset = builder.as_streaming_dataset("train")
        self.features, self._dataset.info.features = self._dataset.features or {}, None
        files, count = builder.config.data_files["train"], self._dataset.num_shards
        is_file_each = len(files) == count
        self.local_files = list(map(Path, files)) if is_file_each and isinstance(source, Path) else []
        # Without the folder or the commit, so that a run can resume after either has changed.
        names = [re.sub(r"^hf://[^@]+@\w+/", "", file.removeprefix(f"{source}/")) for file in files]
        self.names = names if is_file_each else [f"shard {index}" for index in range(count)]

    def rows(self, index: int) -> Iterator[NamedRow]:
        try:
            if self.local_files and self.local_files[index].suffix == ".tar":
                _require_whole_tar(self.local_files[index])
            for number, row in enumerate(self._dataset.shard(len(self.names), index)):
                yield f"{row['__key__'] if self.are_tars else f'row {number}'} in {self.names[index]}", row
        except Exception as error:  # the library passes on the errors of every format and transport beneath it
            raise InputError(
                f"{self._title}: cannot read {self.names[index]}: {without_token(error, self._token)}\n"
                "Check the connection, or repair or remove that file, and resume."
            ) from error


def _builder_of(source: Path | str, config: str | None, data_dir: str | None, access: Any) -> tuple[Any, bool]:
    """Return the library's reader, and whether it reads tars."""
    import datasets
    from datasets.data_files import DataFilesDict, DataFilesList
    from datasets.packaged_modules.webdataset.webdataset import WebDataset

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would report even local files' format to a server
    if isinstance(source, Path) and not declares_data_files(source) and any(source.rglob("*.tar")):
        # It would prefer the tables that img2dataset leaves beside its shards.
        builder = datasets.load_dataset_builder("webdataset", data_dir=str(source / (data_dir or "")), **access)
    else:
        builder = datasets.load_dataset_builder(str(source), config, data_dir=data_dir, **access)
    if "train" not in (splits := builder.config.data_files):
        raise ValueError(f"it has no split 'train', only: {', '.join(map(str, splits))}.")
    if not isinstance(builder, WebDataset):
        builder.config.decode_num_threads = 0
        return builder, False
    # Its decoders fail a whole shard for one bad sample, and its guess at the columns refuses JPEGs among PNGs.
    undecoded = type("WebDataset", (WebDataset,), {"DECODERS": {}, "__module__": WebDataset.__module__})
    tars = DataFilesList([file for file in splits["train"] if ".tar" in Path(file).suffixes], [])
    key_alone = datasets.Features(__key__=datasets.Value("string"))
    return undecoded(data_files=DataFilesDict(train=tars), features=key_alone, **access), True


def _require_whole_tar(path: Path) -> None:
    """`tarfile` takes a file that is cut between two members for a whole one."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - TAR_END))
        if file.read() != bytes(TAR_END):
            raise ValueError("it is cut short.")


class ShuffledShards:
    """Reads a few shards in turns through a shuffle buffer, which it empties before it opens the next few.

    The state is those shards and a count. A resume reads them again up to that count, and so refills the buffer.
    """

    def __init__(self, shards: Shards, seed: int, buffer_size: int, keep: Callable[[NamedRow], bool]) -> None:
        self._shards, self._seed, self._buffer_size, self._keep = shards, seed, buffer_size, keep
        self._indices = {name: index for index, name in enumerate(shards.names)}
        self._epoch, self._group, self._taken = 0, list[str](), 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        return {"shards": self._group, "taken": self._taken}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._group, self._taken = state["shards"], state["taken"]

    def __iter__(self) -> Iterator[NamedRow]:
        def place(name: str) -> int:  # by name, so that the others keep their order when shards are added or removed
            return derive_seed(self._seed, "shards", self._epoch, name)

        last = place(self._group[-1]) if self._group else -1
        later = sorted((name for name in self._indices if place(name) > last), key=place)
        yield from self._rest_of_group()
        for first in range(0, len(later), SHARDS_AT_ONCE):
            self._group, self._taken = later[first : first + SHARDS_AT_ONCE], 0
            yield from self._rest_of_group()

    def _rest_of_group(self) -> Iterator[NamedRow]:
        readers = [self._shards.rows(self._indices[name]) for name in self._group if name in self._indices]
        in_turns = (row for rows in itertools.zip_longest(*readers) for row in rows if row)
        rng = random.Random(derive_seed(self._seed, "buffer", self._epoch, *self._group))
        for row in itertools.islice(_shuffled(in_turns, self._buffer_size, rng), self._taken, None):
            self._taken += 1
            if self._keep(row):
                yield row


def _shuffled(rows: Iterable[NamedRow], size: int, rng: random.Random) -> Iterator[NamedRow]:
    buffer: list[NamedRow] = []
    for row in rows:
        buffer.append(row)
        if len(buffer) == size:
            yield buffer.pop(rng.randrange(size))
    rng.shuffle(buffer)
    yield from buffer
