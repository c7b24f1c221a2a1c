"""A folder of images or sound files, each paired with its texts from a metadata table or a .txt file."""

import gc
import os
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, compress, filterfalse, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import pyarrow
import pyarrow.compute

from steadytrain.core.data.listing import METADATA_NAMES, TEXT_FILE_SUFFIXES, FolderListing
from steadytrain.core.data.tables import ROWS_AT_ONCE, Column, place_in_table, read_table_columns
from steadytrain.core.data.walk import FileFinder, file_suffix
from steadytrain.core.errors import InputError
from steadytrain.core.files import real_path
from steadytrain.core.text import read_text_file


class _PairedFiles(NamedTuple):
    names: Sequence[str]
    exists: Sequence[bool]
    text_files: Sequence[str | None]
    cells: Sequence[Sequence[tuple[str, ...]]]  # by text column


@dataclass(frozen=True)
class MediaFolder:
    """The samples of a folder. A file that has several rows is several samples.

    Names and texts are packed in Arrow arrays, which loader workers share and which pickle quickly.
    """

    root: Path
    missing: numpy.ndarray  # the samples whose row names a file that is not there
    without_text: list[str]  # files left out, as they have neither a row nor a text file
    other_splits: list[str]  # folders and tables left out, as they are not part of the split
    outside_split: int  # how many files those folders hold
    other_files: list[str]  # every visible file that is no sample, table or text
    _names: pyarrow.Array
    _text_files: pyarrow.Array
    _cells: tuple[pyarrow.Array, ...]
    _rows: numpy.ndarray | None = None  # where each sample is in `_cells`, which are too large to be sorted
    unread: dict[str, list[str]] = field(default_factory=dict)  # tables and text files, by cause and remedy
    encoding: str | None = None
    prefixes: Sequence[str] = ()  # of the split's folders that hold such files: '' or 'a/b/'

    def __len__(self) -> int:
        return len(self._names)

    def name(self, index: int) -> str:
        """Give the file's path inside the folder, with forward slashes."""
        return os.fsdecode(self._names[index].as_py())

    def path(self, index: int) -> Path:
        """Give the path to open."""
        return self.root / self.name(index)

    def texts(self, index: int, column: int = 0) -> tuple[str, ...]:
        """Give the texts in one of the `text_columns`; none if the cell is empty. A text file is read only now."""
        if column == 0 and (text_file := self._text_files[index].as_py()):
            text = read_text_file(self.root / os.fsdecode(text_file), self.encoding)
            return (text,) if text else ()
        return tuple(self._cells[column][index if self._rows is None else int(self._rows[index])].as_py())

    def with_empty_cell(self, column: int = 0) -> numpy.ndarray:
        """Give the samples that are known to have no text, without opening a text file."""
        empty = pyarrow.compute.list_value_length(self._cells[column]).to_numpy() == 0
        empty = empty if self._rows is None else empty[self._rows]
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
) -> MediaFolder:
    """List the files with these lower-case suffixes, at any depth, and pair them with their texts.

    A metadata table decides which files in and below its folder are samples. Elsewhere a text file beside a file
    fills the first text column, and a file without one is kept only with `keep_without_text`, which may be a function
    of its folder's prefix. With no `text_columns`, tables and text files are not read and every file is a sample.
    Nothing in the subfolders `without` is one, nor is a file with one of the lower-case endings in `companions`.

    Samples are sorted by name. With `in_row_order`, those from tables come first and keep the order of their rows.
    """
    listing = FolderListing(root, suffixes, split, without, bool(text_columns), companions)
    pairing = _Pairing(listing, [file_column, *text_columns], text_encoding)
    packed = _PackedSamples(len(text_columns))
    packed.add(pairing.files_with_rows(prefixes_inside(root, without)))
    unsorted = packed.count if in_row_order else 0
    keeps = keep_without_text if callable(keep_without_text) else lambda _: keep_without_text
    packed.add(pairing.files_without_rows(lambda prefix: keeps(prefix) or not text_columns))
    prefixes = sorted(listing.media.keys() - pairing.other_splits)
    unread = listing.unread(pairing.text_files)
    for names_as_objects in (pairing.has_row, pairing.text_files, listing.media):
        names_as_objects.clear()  # to make room for sorting

    order = packed.order(unsorted)
    return MediaFolder(
        root=root.absolute(),
        missing=numpy.flatnonzero(~packed.column("exists").to_numpy()[order]),
        without_text=sorted(pairing.without_text),
        other_splits=sorted(pairing.other_splits) + listing.other_tables,
        outside_split=pairing.outside_split,
        other_files=sorted(
            prefix + name
            for prefix, names in listing.others.items()
            for name in names
            if file_suffix(name) not in TEXT_FILE_SUFFIXES and name.lower() not in METADATA_NAMES
        ),
        _names=packed.column("name").take(order).combine_chunks(),
        _text_files=packed.column("text file").take(order).combine_chunks(),
        _cells=tuple(map(packed.column, range(len(text_columns)))),
        _rows=order,
        unread=unread,
        encoding=pairing.encoding,
        prefixes=prefixes,
    )


def prefixes_inside(root: Path, folders: Collection[Path]) -> tuple[str, ...]:
    """Spell those of the folders that lie below the root as the beginnings of their files' names."""
    root, resolved = real_path(root), map(real_path, folders)
    return tuple(f"{folder.relative_to(root).as_posix()}/" for folder in resolved if root in folder.parents)


class _Pairing:
    """Gives the samples, and keeps account of the files that are none."""

    def __init__(self, listing: FolderListing, columns: Sequence[Column], encoding: str | None) -> None:
        self.listing, self.columns, self.encoding = listing, columns, encoding
        self.has_row = dict.fromkeys(chain(*listing.media.values()), False) if listing.tables else {}
        self.text_files: set[str] = set()
        self.without_text: list[str] = []
        self.other_splits: list[str] = []
        self.outside_split = 0

    def files_with_rows(self, unwanted: tuple[str, ...]) -> Iterator[_PairedFiles]:
        has_row = self.has_row
        finder = FileFinder(self.listing.root, has_row, self.listing.media)
        for table in self.listing.tables:
            path, prefix = self.listing.root / table.prefix / table.name, table.prefix
            elsewhere = () if table.is_of_split else self.listing.media.keys() - self.listing.chosen
            for lines, (written, *cells) in read_table_columns(path, self.columns, self.encoding):
                names = [prefix + cell[0] if len(cell) == 1 else "" for cell in written]
                exists = list(map(has_row.__contains__, names))
                for at in (at for at, is_exact in enumerate(exists) if not is_exact):
                    try:
                        if written[at] or any(column[at] for column in cells):
                            name, exists[at] = finder.find(self._only_name(written[at]), prefix)
                            names[at] = "" if name.lower().endswith(self.listing.companions) else name
                    except LookupError as error:
                        raise InputError(f"{place_in_table(path, lines[at])}: {error}") from error
                for at in (at for at, column in enumerate(self.columns[1:]) if column.names_files):
                    rows = zip(cells[at], written, names, strict=True)
                    cells[at] = [self._second_files(finder, prefix, *row) for row in rows]
                if unwanted or elsewhere or "" in names:
                    folders = (name[: name.rfind("/") + 1] for name in names)
                    kept = [
                        name and not name.startswith(unwanted) and folder not in elsewhere
                        for name, folder in zip(names, folders, strict=True)
                    ]
                    names, exists = list(compress(names, kept)), list(compress(exists, kept))
                    cells = [list(compress(column, kept)) for column in cells]
                has_row.update(dict.fromkeys(filter(has_row.__contains__, names), True))
                yield _PairedFiles(names, exists, [None] * len(names), cells)

    def files_without_rows(self, keep_without_text: Callable[[str], bool]) -> Iterator[_PairedFiles]:
        pairs = self._files_with_text_files(keep_without_text)
        while held := list(islice(pairs, ROWS_AT_ONCE)):
            names, text_files = zip(*held, strict=True)
            yield _PairedFiles(names, [True] * len(held), text_files, [[()] * len(held)] * (len(self.columns) - 1))

    def _second_files(
        self, finder: FileFinder, prefix: str, cell: Sequence[str], own_cell: Sequence[str], own: str
    ) -> tuple[str, ...]:
        """Give a row's further files their names in the folder. A guess must not lead back to the row's own file."""
        names = []
        for written in cell:
            try:
                name, _ = finder.find(written, prefix)
            except LookupError:
                name = own
            names.append(name if name != own or cell == own_cell else prefix + written)
            if name in self.has_row:
                self.has_row[name] = True
        return tuple(names)

    def _only_name(self, cell: tuple[str, ...]) -> str:
        if len(cell) != 1:
            column = self.columns[0].name
            raise LookupError(f"a row needs one name in the column '{column}', but this has {len(cell) or 'none'}.")
        return cell[0]

    def _files_with_text_files(self, keep_without_text: Callable[[str], bool]) -> Iterator[tuple[str, str | None]]:
        listing = self.listing
        for prefix, all_names in listing.media.items():
            names = list(filterfalse(self.has_row.get, all_names))
            if prefix not in listing.chosen and (len(names) == len(all_names) or listing.other_tables):
                self.outside_split += len(names)
                self.other_splits += [prefix or "./"] * (len(names) == len(all_names))
            elif prefix not in listing.chosen or listing.is_under_table(prefix):
                self.without_text += names
            else:
                text_files = listing.text_files(prefix, names) if listing.reads_texts else {}
                self.text_files.update(text_files.values())
                keeps_all = keep_without_text(prefix)
                for name in names:
                    if name in text_files or keeps_all:
                        yield name, text_files.get(name)
                    else:
                        self.without_text.append(name)


class _PackedSamples:
    """Millions of samples as Python objects would take gigabytes, so they go into Arrow arrays as they come."""

    def __init__(self, text_columns: int) -> None:
        self.count, self._texts = 0, range(text_columns)
        names = dict.fromkeys(["name", "text file", "composed", "spelled"], pyarrow.large_binary())
        texts = dict.fromkeys(self._texts, pyarrow.large_list(pyarrow.large_string()))
        self._types: dict[Any, pyarrow.DataType] = {"exists": pyarrow.bool_(), **names, **texts}
        self._chunks: dict[str | int, list[pyarrow.Array]] = {key: [] for key in self._types}

    def add(self, samples: Iterable[_PairedFiles]) -> None:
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
