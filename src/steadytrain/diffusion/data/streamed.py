"""Captioned images that are read while the run goes on: `--streaming`."""

import itertools
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from steadytrain.core.console import first_few, warn
from steadytrain.core.data.fingerprints import digest_rows, fingerprint_rows
from steadytrain.core.data.library import dataset_home, linked_file
from steadytrain.core.data.sampler import read_batch
from steadytrain.core.data.shards import NamedRow, Shards, ShuffledShards
from steadytrain.core.data.streams import Stream, item_of
from steadytrain.core.data.tables import Column, cell_texts
from steadytrain.core.errors import InputError, without_token
from steadytrain.core.files import sampled_checksum
from steadytrain.core.randomness import Draw
from steadytrain.diffusion.data.batch import ImageBatch
from steadytrain.diffusion.data.columns import ExtraColumns, PairedImage
from steadytrain.diffusion.data.crops import Size
from steadytrain.diffusion.data.dataset import MOST_BAD_IMAGES_IN_A_ROW, TrainingImages
from steadytrain.diffusion.data.decode import IMAGE_SUFFIXES, BadImageError, verify_image
from steadytrain.diffusion.data.sources import CaptionOrigin, ImageSet
from steadytrain.diffusion.options import TextToImageOptions

SAMPLES_CHECKED_AT_START = 32


class StreamedRows(ImageSet):
    """A few rows in memory. The files of a sample in a tar, and the keys of its .json file, count as its columns."""

    def __init__(self, rows: Sequence[NamedRow], stream: "StreamedImages") -> None:
        self._rows, self._options, self._shards, self.extra = rows, stream.options, stream.shards, stream.extra
        self.description = f"the start of {self._options.dataset_name}"

    def __len__(self) -> int:
        return len(self._rows)

    def name(self, index: int) -> str:
        return self._rows[index][0]

    def captions(self, index: int) -> tuple[str, ...]:
        options = self._options
        captions = self._texts(index, options.caption_column or "text", "--caption_column")
        if not captions and options.hint_column is None and not options.caption_prefix:
            raise BadImageError(f"{self.name(index)}: its caption is empty")
        return captions or ("",)

    def caption_origin(self, index: int) -> CaptionOrigin:
        return "file" if self._shards.are_tars else "table"

    def read(self, index: int) -> bytes:
        return self._file(index, self._options.image_column, "--image_column")

    def _paired_image(self, index: int, column: str) -> PairedImage:
        return PairedImage(self.name(index), self._file(index, column, self.extra.images[column]))

    def _texts(self, index: int, column: str, flag: str | None = None) -> tuple[str, ...]:
        try:
            title, cell = self._cell(index, Column(column, flag))
            if (labels := getattr(self._shards.features.get(title), "names", None)) and isinstance(cell, int):
                cell = labels[cell] if cell >= 0 else None
            return cell_texts(cell.decode(self._options.text_encoding or "utf-8-sig") if type(cell) is bytes else cell)
        except ValueError as error:
            raise BadImageError(f"{self.name(index)}: in its '{column}', {error}") from error

    def _file(self, index: int, column: str, flag: str | None) -> bytes:
        from datasets import DownloadConfig
        from datasets.utils.file_utils import xopen

        options = self._options
        try:
            title, cell = self._cell(index, Column(column, flag))
            if isinstance(cell := cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell, bytes):
                return cell
            if not isinstance(cell, str):
                raise ValueError("there is no image")
            if "://" in cell and not hasattr(self._shards.features.get(title), "decode"):
                raise ValueError("an address, which is not fetched; download the image, and give its path")
            path = linked_file(cell, dataset_home(options.dataset_name or "", options.train_data_dir))
            with xopen(path, "rb", download_config=DownloadConfig(token=options.hub_token)) as file:
                return file.read()
        except (OSError, ValueError) as error:
            cause = without_token(error, options.hub_token)
            raise BadImageError(f"{self.name(index)}: in its '{column}', {cause}") from error

    def _cell(self, index: int, column: Column) -> tuple[str, Any]:
        name, row = self._rows[index]
        if self._shards.are_tars:
            row = _sample_as_row(row)
            if column.find(list(row), name) is None and isinstance(described := json.loads(row.get("json", "0")), dict):
                row = described | row
        if (place := column.find(titles := list(row), name)) is None:
            remedy = f" ({column.flag} chooses one)" if column.flag else ""
            raise BadImageError(f"{name}: it has no '{column.name}', only {first_few(titles, 20)}{remedy}")
        return titles[place], row[titles[place]]


def _sample_as_row(sample: dict[str, Any]) -> dict[str, Any]:
    """Let `NAME.jpg` also be the 'image', `NAME.txt` the 'text', and `NAME.hint.png` the 'hint'."""
    files, columns = {ending: data for ending, data in sample.items() if not ending.startswith("__")}, {}
    for ending, data in files.items():
        stem, _, suffix = ending.rpartition(".")
        if f".{suffix.lower()}" in IMAGE_SUFFIXES or suffix.lower() == "txt":
            columns[stem or ("text" if suffix.lower() == "txt" else "image")] = data
    return columns | files


class StreamedImages(Stream):
    def __init__(self, options: TextToImageOptions, seed: int, sizes: Sequence[Size], extra: ExtraColumns) -> None:
        self.options, self.sizes, self.extra, self._bad_in_a_row = options, sizes, extra, 0
        name, access = options.dataset_name or "", {"token": options.hub_token, "cache_dir": options.cache_dir}
        self.shards = shards = Shards(
            name, "--dataset_name", options.dataset_config_name, options.train_data_dir, **access
        )
        super().__init__(ShuffledShards(shards, seed, options.shuffle_buffer, self._is_kept))
        self.description = f"a stream of {len(shards.names):,} shards from {name} at {sizes[0][0]}x{sizes[0][1]}"
        rows = (row for index in range(len(shards.names)) for row in shards.rows(index))
        self.images = StreamedRows(list(itertools.islice(rows, SAMPLES_CHECKED_AT_START)), self)  # the first few
        if not self.images:
            raise InputError(f"--dataset_name: the train split of {name} has no rows.")

    def name(self, index: int) -> str:
        return item_of(index)[0]

    def batch(self, draws: Sequence[Draw]) -> ImageBatch:
        rows = StreamedRows([item_of(draw.sample) for draw in draws], self)
        numbered = [draw._replace(sample=place) for place, draw in enumerate(draws)]
        return read_batch(TrainingImages(rows, self.options, self.sizes), numbered)

    def fingerprint(self) -> dict[str, str]:
        return fingerprint_rows(1, {"the shards": lambda _: (self.shards.names, self._shard_digests)})

    def row_digests(self) -> str:
        return self._shard_digests

    @cached_property
    def _shard_digests(self) -> str:
        """A shard on the Hub is not fetched for this. It is known by its name, and by how the data set begins."""
        names, files = self.shards.names, self.shards.local_files
        start = "" if files else self.images.row_digests()
        return digest_rows(
            len(names), names.__getitem__, lambda at: _checksum(files[at]) if files else (names[at], start)
        )

    def _is_kept(self, row: NamedRow) -> bool:
        """A bad sample is found by the worker that decodes it. One that is to be skipped must be found before."""
        if not self.options.skip_bad_samples:
            return True
        try:
            (rows := StreamedRows([row], self)).captions(0)
            for cell in (PairedImage(rows.name(0), rows.read(0)), *rows.columns(0).values()):
                if isinstance(cell, PairedImage):
                    verify_image(cell.data, cell.name)
        except BadImageError as error:
            self._bad_in_a_row += 1
            if self._bad_in_a_row == MOST_BAD_IMAGES_IN_A_ROW:
                raise InputError(f"{self._bad_in_a_row} samples in a row are bad. The last is {error}.") from error
            warn(f"Skipping {error}")
            return False
        self._bad_in_a_row = 0
        return True


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return sampled_checksum(file)
