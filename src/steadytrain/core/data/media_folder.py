"""A folder of images or sound files, each paired with its texts from a metadata table or a .txt file."""

import os
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy
import pyarrow
import pyarrow.compute

from steadytrain.core.console import first_few
from steadytrain.core.data.tables import TABLE_SUFFIXES, Column, place_in_table, read_table
from steadytrain.core.data.text import read_text_file
from steadytrain.core.data.walk import FileFinder, file_suffix, fold_name, folders_in_split, walk_folder
from steadytrain.core.errors import InputError

TEXT_FILE_SUFFIXES = (".txt", ".caption")
METADATA_NAMES = tuple(f"metadata{suffix}" for suffix in TABLE_SUFFIXES)


@dataclass(frozen=True)
class MediaFolder:
    """The samples of a folder. A file that has several rows is several samples.

    Names and texts are packed in Arrow arrays, which loader workers share and which pickle quickly.
    """

    root: Path
    missing: numpy.ndarray  # the samples whose row names a file that is not there
    without_text: list[str]  # files left out, as they have neither a row nor a text file
    other_splits: list[str]  # folders left out, as they are not part of the split
    outside_split: int  # how many files those folders hold
    other_files: list[str]  # every visible file that is no sample, table or text
    _names: pyarrow.Array
    _text_files: pyarrow.Array
    _cells: tuple[pyarrow.Array, ...]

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
            text = read_text_file(self.root / os.fsdecode(text_file))
            return (text,) if text else ()
        return tuple(self._cells[column][index].as_py())

    def with_empty_cell(self, column: int = 0) -> numpy.ndarray:
        """Give the samples that are known to have no text, without opening a text file."""
        empty = pyarrow.compute.list_value_length(self._cells[column]).to_numpy() == 0
        return numpy.flatnonzero(empty & (column > 0 or numpy.asarray(self._text_files.is_null())))


class _PairedFile(NamedTuple):
    name: str
    cells: tuple[tuple[str, ...], ...]
    text_file: str | None = None
    exists: bool = True


def open_media_folder(
    root: Path,
    *,
    suffixes: Collection[str],
    file_column: Column,
    text_columns: Sequence[Column],
    split: str = "train",
    keep_without_text: bool = False,
    in_row_order: bool = False,
    without: Collection[Path] = (),
) -> MediaFolder:
    """List the files with these lower-case suffixes, at any depth, and pair them with their texts.

    A metadata table decides which files in and below its folder are samples. Elsewhere a text file beside a file
    fills the first text column, and a file without one is kept only with `keep_without_text`. With no `text_columns`,
    tables and text files are not read and every file is a sample. Nothing in the subfolders `without` is one.

    Samples are sorted by name. With `in_row_order`, those from tables come first and keep the order of their rows.
    """
    media: dict[str, list[str]] = {}
    others: dict[str, list[str]] = {}
    for prefix, files in walk_folder(root, suffixes, without):
        if names := [prefix + name for name in files if file_suffix(name) in suffixes]:
            media[prefix] = names
        others[prefix] = [name for name in files if file_suffix(name) not in suffixes]
    chosen = folders_in_split(media, split, root)
    other_splits = sorted(media.keys() - chosen)

    tables = _metadata_tables(root, others, chosen, other_splits) if text_columns else {}
    rows = _files_with_rows(root, tables, media, set(other_splits), [file_column, *text_columns])
    unwanted = prefixes_inside(root, without)
    samples = [sample for sample in rows if not sample.name.startswith(unwanted)]
    listed = {sample.name for sample in samples}
    unsorted = len(samples) if in_row_order else 0
    without_text: list[str] = []
    no_cells = ((),) * len(text_columns)
    for prefix in chosen:
        if any(prefix.startswith(table_prefix) for table_prefix in tables):
            without_text += (name for name in media[prefix] if name not in listed)
            continue
        for name, text_file in _files_with_text_files(prefix, media[prefix], others[prefix] if text_columns else []):
            if name in listed:
                continue
            if text_file or keep_without_text or not text_columns:
                samples.append(_PairedFile(name, no_cells, text_file))
            else:
                without_text.append(name)
    samples[unsorted:] = sorted(
        samples[unsorted:], key=lambda sample: (unicodedata.normalize("NFC", sample.name), sample.name, sample.cells)
    )

    texts_type = pyarrow.large_list(pyarrow.large_string())
    return MediaFolder(
        root=root.absolute(),
        missing=numpy.flatnonzero([not sample.exists for sample in samples]),
        without_text=sorted(without_text),
        other_splits=[prefix or "./" for prefix in other_splits],
        outside_split=sum(len(media[prefix]) for prefix in other_splits),
        other_files=sorted(
            prefix + name
            for prefix, names in others.items()
            for name in names
            if file_suffix(name) not in TEXT_FILE_SUFFIXES and name.lower() not in METADATA_NAMES
        ),
        _names=_packed_names([sample.name for sample in samples]),
        _text_files=_packed_names([sample.text_file for sample in samples]),
        _cells=tuple(
            pyarrow.array([sample.cells[column] for sample in samples], texts_type)
            for column in range(len(text_columns))
        ),
    )


def prefixes_inside(root: Path, folders: Collection[Path]) -> tuple[str, ...]:
    """Spell those of the folders that lie below the root as the beginnings of their files' names."""
    root, resolved = root.resolve(), (folder.resolve() for folder in folders)
    return tuple(f"{folder.relative_to(root).as_posix()}/" for folder in resolved if root in folder.parents)


def _packed_names(names: Sequence[str | None]) -> pyarrow.Array:
    """Keep names as bytes, because a file's name need not be valid Unicode."""
    return pyarrow.array((name and os.fsencode(name) for name in names), pyarrow.large_binary(), size=len(names))


def _metadata_tables(
    root: Path, files: dict[str, list[str]], chosen: Collection[str], other_splits: Collection[str]
) -> dict[str, Path]:
    tables = {}
    for prefix, names in files.items():
        found = sorted(name for name in names if name.lower() in METADATA_NAMES)
        if not found:
            continue
        in_other_split = any(folder.startswith(prefix) for folder in other_splits)
        if in_other_split and not any(folder.startswith(prefix) for folder in chosen):
            continue
        if len(found) > 1:
            raise InputError(f"{root / prefix} has several tables: {first_few(found)}. Keep the one that is right.")
        tables[prefix] = root / prefix / found[0]
    return tables


def _files_with_rows(
    root: Path, tables: dict[str, Path], media: dict[str, list[str]], other_splits: set[str], columns: Sequence[Column]
) -> Iterator[_PairedFile]:
    if not tables:
        return
    finder = FileFinder(root, {name for names in media.values() for name in names}, media)
    for prefix, table in tables.items():
        for line, cells in read_table(table, columns):
            if len(cells[0]) != 1:
                raise InputError(
                    f"{place_in_table(table, line)}: a row needs one name in the column '{columns[0].name}', "
                    f"but this has {len(cells[0]) or 'none'}."
                )
            try:
                name, exists = finder.find(cells[0][0], prefix)
            except LookupError as error:
                raise InputError(f"{place_in_table(table, line)}: {error}") from error
            if name[: name.rfind("/") + 1] not in other_splits:
                yield _PairedFile(name, cells[1:], exists=exists)


def _files_with_text_files(
    prefix: str, names: Sequence[str], others: Sequence[str]
) -> Iterator[tuple[str, str | None]]:
    """Pair `a.png` with `a.png.txt`, `a.txt` or `a.caption`; with the exact spelling if there are several."""
    exact: dict[str, str] = {}
    folded: dict[str, str] = {}
    for suffix in TEXT_FILE_SUFFIXES:
        for other in sorted(other for other in others if file_suffix(other) == suffix):
            text_file = prefix + other
            stem = text_file[: -len(suffix)]
            exact.setdefault(stem, text_file)
            folded.setdefault(fold_name(stem), text_file)
    for name in names:
        stem = name.rpartition(".")[0]
        yield name, exact.get(name) or exact.get(stem) or folded.get(fold_name(name)) or folded.get(fold_name(stem))
