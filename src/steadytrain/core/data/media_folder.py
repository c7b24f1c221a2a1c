"""A folder of images or sound files, each paired with its texts from a metadata table or a .txt file."""

import gc
import os
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import pyarrow
import pyarrow.compute

from steadytrain.core.data.listing import (
    METADATA_NAMES,
    NO_TEXTS,
    TEXT_FILE_SUFFIXES,
    USUAL_TEXTS,
    FolderListing,
    TextSources,
)
from steadytrain.core.data.pairing import PairedFiles, Pairing
from steadytrain.core.data.tables import Column, read_json_text
from steadytrain.core.data.walk import file_suffix
from steadytrain.core.files import real_path
from steadytrain.core.text import read_text_file


@dataclass(frozen=True)
class MediaFolder:
    """The samples of a folder. A file that has several rows is several samples.

    Names and texts are packed in Arrow arrays, which loader workers share and which pickle quickly.
    """

    root: Path
    missing: numpy.ndarray  # the samples whose row names a file that is not there
    without_text: list[str]  # files left out, as they have neither a row nor a text file
    overlooked: dict[str, list[str]]  # by reason, the files left out that are in no other split, column or table
    other_splits: list[str]  # folders and tables left out, as they are not part of the split
    outside_split: int  # how many files those folders hold
    may_be_classes: bool  # whether a folder that is named like a held-out split may be one class among others
    other_files: list[str]  # every visible file that is no sample, table or text
    unread: dict[str, list[str]]  # tables and text files, by cause and remedy
    encoding: str | None
    prefixes: Sequence[str]  # of the split's folders that hold such files: '' or 'a/b/'
    _columns: Sequence[Column]
    _names: pyarrow.Array
    _text_files: pyarrow.Array
    _cells: tuple[pyarrow.Array, ...]
    _rows: numpy.ndarray  # where each sample is in `_cells`, which are too large to be sorted

    def __len__(self) -> int:
        return len(self._names)

    def name(self, index: int) -> str:
        """Give the file's path inside the folder, with forward slashes."""
        return os.fsdecode(self._names[index].as_py())

    def matching(self, pattern: str) -> list[int]:
        """Give the samples in whose names a regular expression is found."""
        found = pyarrow.compute.match_substring_regex(self._names, pattern)
        return pyarrow.compute.indices_nonzero(found).to_pylist()

    def path(self, index: int) -> Path:
        """Give the path to open."""
        return self.root / self.name(index)

    def text_file(self, index: int) -> Path | None:
        """Give the file beside this one that holds its text."""
        return self.root / os.fsdecode(name) if (name := self._text_files[index].as_py()) else None

    def texts(self, index: int, column: int = 0) -> tuple[str, ...]:
        """Give the texts in one of the `text_columns`; none if the cell is empty. A text file is read only now."""
        if column == 0 and (path := self.text_file(index)):
            if path.suffix.lower() == ".json":
                return read_json_text(path, self._columns[0], self.encoding) or ()
            return (text,) if (text := read_text_file(path, self.encoding)) else ()
        return tuple(self._cells[column][int(self._rows[index])].as_py())

    def with_empty_cell(self, column: int = 0) -> numpy.ndarray:
        """Give the samples that are known to have no text, without opening a text file."""
        empty = pyarrow.compute.list_value_length(self._cells[column]).to_numpy()[self._rows] == 0
        return numpy.flatnonzero(empty & (column > 0 or numpy.asarray(self._text_files.is_null())))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Python's search for cycles would go through all the names again and again, for a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def open_media_folder(
    root: Path,
    *,
    suffixes: Collection[str],
    file_column: Column,
    text_columns: Sequence[Column],
    split: str = "train",
    keep_without_text: bool | Callable[[str], bool] = False,
    in_row_order: bool = False,
    without: Collection[Path] = (),
    text_encoding: str | None = None,
    companions: tuple[str, ...] = (),
    sources: TextSources = USUAL_TEXTS,
) -> MediaFolder:
    """List the files with these lower-case suffixes, at any depth, and pair them with their texts.

    A metadata table decides which files in and below its folder are samples. Elsewhere a text file beside a file
    fills the first text column, and a file without one is kept only with `keep_without_text`, which may be a function
    of its folder's prefix. With no `text_columns`, tables and text files are not read and every file is a sample.
    Nothing in the subfolders `without` is one, nor is a file with one of the lower-case endings in `companions`.

    Samples are sorted by name. With `in_row_order`, those from tables come first and keep the order of their rows.
    """
    listing = FolderListing(root, suffixes, split, without, sources if text_columns else NO_TEXTS, companions)
    pairing = Pairing(listing, [file_column, *text_columns], text_encoding)
    packed = _PackedSamples(len(text_columns))
    packed.add(pairing.files_with_rows(prefixes_inside(root, without)))
    unsorted = packed.count if in_row_order else 0
    keeps = keep_without_text if callable(keep_without_text) else lambda _: keep_without_text
    packed.add(pairing.files_without_rows(lambda prefix: keeps(prefix) or not text_columns))
    prefixes = sorted(listing.media.keys() - pairing.other_splits)
    unread, overlooked = pairing.unread(), pairing.overlooked()
    for names_as_objects in (pairing.has_row, pairing.text_files, listing.media):
        names_as_objects.clear()  # to make room for sorting

    order = packed.order(unsorted)
    return MediaFolder(
        root=root.absolute(),
        missing=numpy.flatnonzero(~packed.column("exists").to_numpy()[order]),
        without_text=sorted(pairing.without_text),
        overlooked=overlooked,
        other_splits=sorted(pairing.other_splits) + listing.other_tables,
        outside_split=pairing.outside_split,
        may_be_classes=bool(listing.like_classes),
        other_files=sorted(
            prefix + name
            for prefix, names in listing.others.items()
            for name in names
            if file_suffix(name) not in (*TEXT_FILE_SUFFIXES, *sources.suffixes) and name.lower() not in METADATA_NAMES
        ),
        _columns=text_columns,
        _names=packed.column("name").take(order).combine_chunks(),
        _text_files=packed.column("text file").take(order).combine_chunks(),
        _cells=tuple(map(packed.column, range(len(text_columns)))),
        _rows=order,
        unread=unread,
        encoding=text_encoding,
        prefixes=prefixes,
    )


def prefixes_inside(root: Path, folders: Collection[Path]) -> tuple[str, ...]:
    """Spell those of the folders that lie below the root as the beginnings of their files' names."""
    root, resolved = real_path(root), map(real_path, folders)
    return tuple(f"{folder.relative_to(root).as_posix()}/" for folder in resolved if root in folder.parents)


class _PackedSamples:
    """Millions of samples as Python objects would take gigabytes, so they go into Arrow arrays as they come."""

    def __init__(self, text_columns: int) -> None:
        self.count, self._texts = 0, range(text_columns)
        names = dict.fromkeys(["name", "text file", "composed", "spelled"], pyarrow.large_binary())
        texts = dict.fromkeys(self._texts, pyarrow.large_list(pyarrow.large_string()))
        self._types: dict[Any, pyarrow.DataType] = {"exists": pyarrow.bool_(), **names, **texts}
        self._chunks: dict[str | int, list[pyarrow.Array]] = {key: [] for key in self._types}

    def add(self, samples: Iterable[PairedFiles]) -> None:
        for names, exists, text_files, cells in samples:
            self.count += len(names)
            self._append("exists", exists)
            self._append("text file", [name and os.fsencode(name) for name in text_files])
            for column in self._texts:
                self._append(column, cells[column])
            if "".join(names).isascii():
                self._append("name", names)
                for key in ("composed", "spelled"):
                    self._chunks[key].append(self._chunks["name"][-1])
            else:  # a file's name need not be valid Unicode
                self._append("name", list(map(os.fsencode, names)))
                composed = [unicodedata.normalize("NFC", name) for name in names]
                for key, spellings in (("composed", composed), ("spelled", names)):
                    self._append(key, [name.encode(errors="surrogatepass") for name in spellings])

    def column(self, key: str | int) -> pyarrow.ChunkedArray:
        return pyarrow.chunked_array(self._chunks[key], self._types[key])

    def order(self, unsorted: int) -> numpy.ndarray:
        """Sort all but the first samples by name, whichever form its accents have, and a file's rows by text."""
        keys = [self.column("composed")[unsorted:].combine_chunks()]
        order = pyarrow.compute.sort_indices(keys[0])
        ranked = keys[0].take(order)
        if pyarrow.compute.any(pyarrow.compute.equal(ranked[1:], ranked[:-1])).as_py():
            zero = pyarrow.scalar("\0", pyarrow.large_string())
            keys.append(self.column("spelled")[unsorted:])
            keys += [pyarrow.compute.binary_join(self.column(column)[unsorted:], zero) for column in self._texts]
            table = pyarrow.table({str(place): key for place, key in enumerate(keys)})
            order = pyarrow.compute.sort_indices(table, [(name, "ascending") for name in table.column_names])
        return numpy.concatenate([numpy.arange(unsorted), order.to_numpy().astype(numpy.int64) + unsorted])

    def _append(self, key: str | int, values: Sequence[Any]) -> None:
        # Arrow's own allocator keeps the room that an array had while it grew, which doubles the memory.
        self._chunks[key].append(pyarrow.array(values, self._types[key], memory_pool=pyarrow.system_memory_pool()))
