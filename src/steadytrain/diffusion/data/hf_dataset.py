"""Captioned images in a `datasets` data set."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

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
from steadytrain.core.data.walk import file_suffix, walk_folder
from steadytrain.core.errors import InputError
from steadytrain.core.files import existing_folder, stamp_of_files
from steadytrain.diffusion.data.columns import ExtraColumns, PairedImage
from steadytrain.diffusion.data.decode import IMAGE_SUFFIXES, BadImageError, image_size, image_size_in_file
from steadytrain.diffusion.data.folders import USUAL_CAPTIONS
from steadytrain.diffusion.data.sources import ImageSet, ImageSurvey

_PACKED_DATA_SUFFIXES = {".parquet", ".arrow", ".tar"}


class _DatasetImages(ImageSet):
    """Reads single cells of the memory-mapped table, so that asking for a caption never loads an image."""

    def __init__(
        self,
        dataset: Any,
        description: str,
        image_column: str,
        caption_column: str | None,
        default_caption: str | None,
        home: Path | None,
    ) -> None:
        self.description = description
        self._table = dataset.data
        files = [file["filename"] for file in dataset.cache_files]
        self._table_stamp = stamp_of_files(files, image_column if files else f"{image_column} {dataset._fingerprint}")
        self._home = home
        self._text_columns = _text_columns_of(dataset.data.schema, image_column)
        self._image_column = image_column
        self._caption_column = caption_column
        self._class_names = getattr(dataset.features.get(caption_column), "names", None)
        self._default_caption = default_caption or ""
        self._extra_fields: dict[str, str] = {}
        self._paired: dict[str, _DatasetImages] = {}

    def read_too(self, dataset: Any, extra: ExtraColumns) -> None:
        self.extra = extra
        for column in extra.table_columns():
            found = _dataset_field(self._table.schema, column, self.description)
            self._extra_fields[column.name] = found.name
            if column.names_files and not _holds_images(dataset, found):
                raise InputError(f"The column '{found.name}' of {self.description} holds {found.type}, not images.")
            if column.names_files:
                self._paired[column.name] = _DatasetImages(
                    dataset, self.description, found.name, None, None, self._home
                )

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
        return self._own_captions(index) or (self._default_caption,)

    def lacks_caption(self, index: int) -> bool:
        return not self._own_captions(index) if self._caption_column else not self._default_caption

    def stamp(self, index: int) -> str:
        cell = self._cell(index, self._image_column)
        is_inside = cell.is_valid and cell.type.num_fields and "bytes" in cell and cell["bytes"].is_valid
        path = None if is_inside else self._image_field(index, "path")
        return stamp_of_files([linked_file(path, self._home)] if path else [], f"{self._table_stamp} {index}")

    def survey(self) -> ImageSurvey:
        if self._caption_column is None:
            return ImageSurvey(unread={"columns of text (name one with --caption_column)": self._text_columns})
        empty = _empty_cells(self._table.column(self._caption_column))
        return ImageSurvey(empty_captions=empty, default_caption=self._default_caption)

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
    name: str,
    *,
    config_name: str | None,
    data_dir: str | None,
    image_column: str,
    caption_column: str | None,
    caption_files: bool = False,
    default_caption: str | None = None,
    cache_dir: str | None,
    token: str | None,
    text_encoding: str | None = None,
    extra: ExtraColumns = ImageSet.extra,
) -> ImageSet:
    """Open the train split of a data set on the hub or on disk. Captions are treated as in `open_image_folder`."""
    dataset, image_column, caption_column = load_image_dataset(
        name, config_name, data_dir, image_column, caption_column, cache_dir, token, text_encoding
    )
    texts = _text_columns_of(dataset.data.schema, image_column)
    if caption_files and (usual := USUAL_CAPTIONS.find(texts, name)) is not None:
        caption_column = texts[usual]
    images = _DatasetImages(dataset, name, image_column, caption_column, default_caption, dataset_home(name, data_dir))
    images.read_too(dataset, extra)
    return images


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


def load_image_dataset(
    name: str,
    config_name: str | None,
    data_dir: str | None,
    image_column: str,
    caption_column: str | None,
    cache_dir: str | None,
    token: str | None,
    text_encoding: str | None = None,
) -> tuple[Any, str, str | None]:
    """Give the train split, and the two columns as it spells them."""
    dataset = open_dataset_split(
        name,
        "--dataset_name",
        config=config_name,
        data_dir=data_dir,
        cache_dir=cache_dir,
        token=token,
        text_encoding=text_encoding,
    )
    if not len(dataset):
        raise InputError(f"--dataset_name: the train split of {name} has no rows.")

    schema = dataset.data.schema
    images = _dataset_field(schema, Column(image_column, "--image_column"), name)
    if not _holds_images(dataset, images):
        usable = ", ".join(repr(field.name) for field in schema if _holds_images(dataset, field)) or "none"
        raise InputError(
            f"--image_column: the column '{images.name}' of {name} holds {images.type}, not images or their paths. "
            f"Columns with images: {usable}."
        )
    if caption_column is None:
        return dataset, images.name, None
    captions = _dataset_field(schema, Column(caption_column, "--caption_column"), name)
    if pyarrow.types.is_struct(getattr(captions.type, "value_type", captions.type)):
        raise InputError(
            f"--caption_column: the column '{captions.name}' of {name} holds {captions.type}, not text. "
            f"Its columns are: {', '.join(map(repr, schema.names))}."
        )
    return dataset, images.name, captions.name


def _dataset_field(schema: pyarrow.Schema, column: Column, name: str) -> pyarrow.Field:
    if (position := column.find(schema.names, f"The data set {name}")) is None:
        raise column.absent(schema.names, f"The data set {name}")
    return schema.field(position)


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
