"""Captioned images in a `datasets` data set."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy
import pyarrow
import pyarrow.compute

from steadytrain.core.data.library import (
    dataset_home,
    declares_data_files,
    is_text_type,
    linked_file,
    open_dataset_split,
)
from steadytrain.core.data.listing import has_table_of_file_names
from steadytrain.core.data.tables import Column, cell_texts
from steadytrain.core.data.walk import file_suffix, folder_prefix, walk_folder
from steadytrain.core.errors import InputError
from steadytrain.core.files import existing_folder, stamp_of_files
from steadytrain.diffusion.data.columns import ExtraColumns, PairedImage
from steadytrain.diffusion.data.decode import IMAGE_SUFFIXES, BadImageError, image_size, image_size_in_file
from steadytrain.diffusion.data.folders import USUAL_CAPTIONS
from steadytrain.diffusion.data.side_images import ANY_SIDE_IMAGE, find_side_images
from steadytrain.diffusion.data.sources import ImageSet, ImageSurvey

if TYPE_CHECKING:  # a spawned worker reads a set without importing torch
    from steadytrain.diffusion.options import ImageOptions

_PACKED_DATA_SUFFIXES = {".parquet", ".arrow", ".tar"}


class _DatasetImages(ImageSet):
    """Reads single cells of the memory-mapped table, so that asking for a caption never loads an image."""

    def __init__(
        self,
        dataset: Any,
        description: str,
        home: Path | None,
        image_column: str,
        caption_column: str | None = None,
        survey: ImageSurvey = ImageSurvey(),  # noqa: B008 - it is frozen
        extra: ExtraColumns = ImageSet.extra,
    ) -> None:
        """`survey` still lacks the empty captions."""
        self.description, self.extra = description, extra
        self._table, self._home, self._survey = dataset.data, home, survey
        self._image_column, self._caption_column = image_column, caption_column
        files = [file["filename"] for file in dataset.cache_files]
        self._table_stamp = stamp_of_files(files, image_column if files else f"{image_column} {dataset._fingerprint}")
        self._class_names = getattr(dataset.features.get(caption_column), "names", None)
        self._extra_fields = {
            column.name: _column_title(dataset, column, description) for column in extra.table_columns()
        }
        self._paired = {
            column: _DatasetImages(dataset, description, home, self._extra_fields[column]) for column in extra.images
        }

    def _texts(self, index: int, column: str) -> tuple[str, ...]:
        try:
            return cell_texts(self._cell(index, self._extra_fields[column]).as_py())
        except ValueError as error:
            raise BadImageError(f"{self.name(index)}: in its '{column}', {error}") from error

    def _paired_image(self, index: int, column: str) -> PairedImage:
        try:
            return PairedImage(self._paired[column].name(index), self._paired[column].read(index))
        except BadImageError as error:
            raise BadImageError(f"{self.name(index)}: its '{column}', {error}") from error

    def __len__(self) -> int:
        return self._table.num_rows

    def name(self, index: int) -> str:
        path = self._image_field(index, "path")
        return f"row {index} ({Path(path.partition('::')[0]).name})" if path else f"row {index}"

    def captions(self, index: int) -> tuple[str, ...]:
        return self._own_captions(index) or (self._survey.default_caption,)

    def lacks_caption(self, index: int) -> bool:
        return not self._own_captions(index) if self._caption_column else not self._survey.default_caption

    def stamp(self, index: int) -> str:
        cell = self._cell(index, self._image_column)
        is_inside = cell.is_valid and cell.type.num_fields and "bytes" in cell and cell["bytes"].is_valid
        path = None if is_inside else self._image_field(index, "path")
        return stamp_of_files([linked_file(path, self._home)] if path else [], f"{self._table_stamp} {index}")

    def survey(self) -> ImageSurvey:
        empty = _empty_cells(self._table.column(self._caption_column)) if self._caption_column else []
        return replace(self._survey, empty_captions=empty)

    def _own_captions(self, index: int) -> tuple[str, ...]:
        value = self._cell(index, self._caption_column).as_py() if self._caption_column else None
        if self._class_names and value is not None:
            value = self._class_names[value] if value >= 0 else None
        try:
            return cell_texts(value)
        except ValueError as error:
            raise BadImageError(f"{self.name(index)}: in the column '{self._caption_column}', {error}") from error

    def read(self, index: int) -> bytes:
        if (data := self._image_field(index, "bytes")) is not None:
            return data
        with self._opened(index) as file:
            return file.read()

    def size(self, index: int) -> tuple[int, int]:
        if (data := self._image_field(index, "bytes")) is not None:
            return image_size(data, self.name(index))
        with self._opened(index) as file:
            return image_size_in_file(file, self.name(index))

    def _cell(self, index: int, column: str) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(index)
        return self._table.fast_slice(index, 1).column(column)[0]

    def _image_field(self, index: int, key: str) -> Any:
        cell = self._cell(index, self._image_column)
        if not cell.is_valid:
            return None
        if cell.type.num_fields:
            return cell[key].as_py() if key in cell else None
        return cell.as_py() if key == ("path" if is_text_type(cell.type) else "bytes") else None

    @contextmanager
    def _opened(self, index: int) -> Iterator[BinaryIO]:
        # Unlike `open`, it also reads files inside archives and on the hub.
        from datasets.utils.file_utils import xopen

        if not (path := self._image_field(index, "path")):
            raise BadImageError(f"{self.name(index)}: the row has no image")
        try:
            if is_text_type(self._table.schema.field(self._image_column).type) and "://" in path:
                raise ValueError("an address, which is not fetched; download the image, and give its path")
            with xopen(linked_file(path, self._home), "rb") as file:
                yield file
        except (OSError, ValueError) as error:
            raise BadImageError(f"{self.name(index)}: {error}") from error


def open_image_dataset(
    name: str, data_dir: str | None, options: "ImageOptions", extra: ExtraColumns = ImageSet.extra
) -> ImageSet:
    """Open the train split of a data set on the hub or on disk."""
    dataset = open_dataset_split(
        name,
        "--dataset_name",
        config=options.dataset_config_name,
        data_dir=data_dir,
        cache_dir=options.cache_dir,
        token=options.hub_token,
        text_encoding=options.text_encoding,
    )
    if not len(dataset):
        raise InputError(f"--dataset_name: the train split of {name} has no rows.")
    images = _column_title(dataset, Column(options.image_column, "--image_column", names_files=True), name)
    texts, captions = _text_columns_of(dataset.data.schema, images), None
    if options.caption_column:
        captions = _column_title(dataset, Column(options.caption_column, "--caption_column"), name)
    elif options.reads_caption_files and (usual := USUAL_CAPTIONS.find(texts, name)) is not None:
        captions = texts[usual]
    side_rows, left_out = _side_images(dataset.data, images, captions) if options.data_rules > 1 else ([], {})
    survey = ImageSurvey(
        left_out=left_out,
        overlooked={"without a row in the table (add them to it)": _without_rows(dataset, images)},
        unread={} if captions else {"columns of text (name one with --caption_column)": texts},
        default_caption=options.subject_prompt or "",
    )
    rows = _DatasetImages(dataset, name, dataset_home(name, data_dir), images, captions, survey, extra)
    return rows.select(numpy.delete(numpy.arange(len(rows)), side_rows)) if side_rows else rows


def plain_image_folder(name: str, data_dir: str | None) -> str | None:
    """Give the folder, if a data set is only that, and so needs no `datasets`."""
    if name == "imagefolder" and data_dir:
        return data_dir
    root = Path(os.path.expanduser(name))  # noqa: PTH111 - Path raises for an unknown user
    if not name or not os.path.isdir(root) or declares_data_files(root):  # noqa: PTH112
        return None
    folder = existing_folder(str(root / data_dir), "--train_data_dir") if data_dir else root
    has_images = False
    for _, files in walk_folder(folder, IMAGE_SUFFIXES):
        suffixes = {file_suffix(file) for file in files if file.lower() != "metadata.parquet"}
        if suffixes & _PACKED_DATA_SUFFIXES:
            return None
        has_images |= bool(suffixes & IMAGE_SUFFIXES)
    return str(folder) if has_images or has_table_of_file_names(folder) else None


def _column_title(dataset: Any, column: Column, name: str) -> str:
    """Give the column as the data set spells it, if it holds what it should."""
    schema = dataset.data.schema
    if (position := column.find(schema.names, f"The data set {name}")) is None:
        raise column.absent(schema.names, f"The data set {name}")
    found = schema.field(position)
    holds = f"{column.flag or '--dataset_name'}: the column '{found.name}' of {name} holds {found.type}"
    if column.names_files and not _holds_images(dataset, found):
        usable = ", ".join(repr(field.name) for field in schema if _holds_images(dataset, field)) or "none"
        raise InputError(f"{holds}, not images or their paths. Columns with images: {usable}.")
    if not column.names_files and pyarrow.types.is_struct(getattr(found.type, "value_type", found.type)):
        raise InputError(f"{holds}, not text. Its columns are: {', '.join(map(repr, schema.names))}.")
    return found.name


def _without_rows(dataset: Any, image_column: str) -> list[str]:
    """Of an image folder with a table, `datasets` passes over in silence the images that the table omits."""
    from datasets.utils.file_utils import xbasename, xdirname, xisdir, xlistdir

    rows, has_table = dataset.data.table.flatten(), set(dataset.column_names) - {"image", "label"}
    if not (dataset.info.builder_name == "imagefolder" and has_table and f"{image_column}.path" in rows.column_names):
        return []
    folders = {xdirname(path) for path in rows[f"{image_column}.path"].to_pylist() if path}
    on_disk = (folder for folder in folders if Path(folder.rpartition("::")[2]).is_absolute())  # or in an archive there
    files = (name for folder in on_disk if xisdir(folder) for name in xlistdir(folder))
    cells = (cell for column in rows.columns if is_text_type(column.type) for cell in column.to_pylist())
    named = {xbasename(cell) for cell in cells if cell}
    images = (name for name in files if file_suffix(name) in IMAGE_SUFFIXES and not name.startswith("."))
    return sorted(name for name in images if name not in named and not re.search(ANY_SIDE_IMAGE, name))


def _side_images(table: Any, image_column: str, caption_column: str | None) -> tuple[list[int], dict[str, list[str]]]:
    """Give the rows that hold side images, and their names by kind."""
    paths = table.column(image_column)
    if pyarrow.types.is_struct(paths.type) and "path" in paths.type.names:
        paths = pyarrow.compute.struct_field(paths, "path")
    if not is_text_type(paths.type):
        return [], {}
    # An archive counts as a folder: `zip://a.png::/set/masks.zip` becomes `/set/masks/a.png`.
    paths = pyarrow.compute.replace_substring_regex(paths.fill_null(""), r"^\w+://(.*?)::(.*)\.\w+$", r"\2/\1")
    paths = pyarrow.compute.replace_substring(paths, "\\", "/")
    # The folders above the data, such as the cache's, tell nothing.
    first, last = pyarrow.compute.min_max(paths).as_py().values()
    root = folder_prefix(os.path.commonprefix([first, last]))  # noqa: RUF071 - it is then cut to whole folders
    names = pyarrow.compute.utf8_slice_codeunits(paths, len(root))
    is_suspect = pyarrow.compute.match_substring_regex(names, ANY_SIDE_IMAGE).combine_chunks()
    suspects = {row: names[row].as_py() for row in pyarrow.compute.indices_nonzero(is_suspect).to_pylist()}
    bare = set(_empty_cells(table.column(caption_column)) if caption_column and suspects else suspects)
    kinds = find_side_images(
        [name for row, name in suspects.items() if row in bare],
        [name for row, name in suspects.items() if row not in bare],
        (),
        names.to_pylist,
        (),
    )
    rows = [row for row, name in suspects.items() if name in kinds]
    left_out: dict[str, list[str]] = {}
    for row in rows:
        left_out.setdefault(kinds[suspects[row]], []).append(suspects[row])
    return (rows, left_out) if len(rows) < len(names) else ([], {})  # with no others, these are what the user means


def _holds_images(dataset: Any, column: pyarrow.Field) -> bool:
    kind = column.type
    if pyarrow.types.is_struct(kind):
        return bool({"bytes", "path"} & {part.name for part in kind})
    if is_text_type(kind):
        paths = [path for path in dataset.data.column(column.name)[:100].to_pylist() if path and "://" not in path]
        return any(file_suffix(path) in IMAGE_SUFFIXES for path in paths) or any(map(os.path.isfile, paths))
    return pyarrow.types.is_binary(kind) or pyarrow.types.is_large_binary(kind)


def _text_columns_of(schema: pyarrow.Schema, image_column: str) -> list[str]:
    kinds = {column.name: getattr(column.type, "value_type", column.type) for column in schema}
    return [name for name, kind in kinds.items() if name != image_column and is_text_type(kind)]


def _empty_cells(column: pyarrow.ChunkedArray) -> list[int]:
    """Give the rows that hold nothing, no text or an empty list."""
    is_empty = column.is_null()
    if is_text_type(column.type) or hasattr(column.type, "value_field"):
        measure = pyarrow.compute.binary_length if is_text_type(column.type) else pyarrow.compute.list_value_length
        is_empty = pyarrow.compute.equal(measure(column), 0).fill_null(True)
    return pyarrow.compute.indices_nonzero(is_empty).to_pylist()
