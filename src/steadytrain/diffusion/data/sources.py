"""Captioned images behind one interface, whether they lie in a folder or in a `datasets` data set."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy

from steadytrain.core.console import first_few
from steadytrain.core.data.fingerprints import fingerprint_rows
from steadytrain.core.data.library import declares_data_files
from steadytrain.core.data.media_folder import MediaFolder, open_media_folder
from steadytrain.core.data.tables import TABLE_SUFFIXES, Column, cell_texts
from steadytrain.core.data.walk import file_suffix, walk_folder
from steadytrain.core.errors import InputError
from steadytrain.core.files import existing_folder, sampled_checksum
from steadytrain.diffusion.data.decode import (
    IMAGE_SUFFIXES,
    MAX_IMAGE_BYTES,
    BadImageError,
    image_size,
    image_size_in_file,
)
from steadytrain.diffusion.data.hf_dataset import load_image_dataset

MOST_IMAGES_FINGERPRINTED = 1000
MOST_FILES_KNOWN_BY_CONTENT = 50_000  # opening more would hold up each start
_UNREAD_IMAGE_SUFFIXES = {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".jxl", ".exr", ".svg"}
_PACKED_DATA_SUFFIXES = {".parquet", ".arrow", ".tar"}


@dataclass(frozen=True)
class ImageSurvey:
    """What is known about a set without opening any of its files."""

    missing: Sequence[int] = ()
    empty_captions: Sequence[int] = ()
    left_out: dict[str, list[str]] = field(default_factory=dict)  # names by reason


class ImageSet(ABC):
    """Images and their captions in a fixed order. It holds no open file, so it can be sent to loader workers."""

    description: str

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """Give the name by which a person would find the image."""

    @abstractmethod
    def captions(self, index: int) -> tuple[str, ...]:
        """Give at least one caption, which may be ''. Raises BadImageError if they cannot be read."""

    @abstractmethod
    def read(self, index: int) -> bytes:
        """Give the encoded file. Raises BadImageError if it is gone."""

    def size(self, index: int) -> tuple[int, int]:
        """Give the upright width and height, without decoding the image."""
        return image_size(self.read(index), self.name(index))

    def identity(self, index: int) -> str:
        """Give a key that all rows and copies of one image share, whatever else is in the set."""
        return sampled_checksum(io.BytesIO(self.read(index)))

    def fingerprint(self) -> dict[str, str]:
        stride = -(-len(self) // MOST_IMAGES_FINGERPRINTED)
        columns: dict[str, Callable[[int], object]] = {
            "the file names": self.name,
            "the captions": self.captions,
            "the images": lambda index: index % stride == 0 and self.identity(index),
        }
        return fingerprint_rows(len(self), {title: unless_bad(read) for title, read in columns.items()})

    def survey(self) -> ImageSurvey:
        """Tell what listing the images has already shown."""
        return ImageSurvey()

    def select(self, indices: Sequence[int] | numpy.ndarray) -> "ImageSet":
        """Give a view of these images, in this order."""
        return _SelectedImages(self, numpy.array(indices, dtype=numpy.int64))


def unless_bad(read: Callable[[int], object]) -> Callable[[int], object]:
    """Give None for a bad row, which is reported when its turn to be trained on comes."""

    def attempt(index: int) -> object:
        try:
            return read(index)
        except BadImageError:
            return None

    return attempt


class _SelectedImages(ImageSet):
    def __init__(self, whole: ImageSet, indices: numpy.ndarray) -> None:
        self.description = whole.description
        self._whole = whole
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def name(self, index: int) -> str:
        return self._whole.name(int(self._indices[index]))

    def captions(self, index: int) -> tuple[str, ...]:
        return self._whole.captions(int(self._indices[index]))

    def read(self, index: int) -> bytes:
        return self._whole.read(int(self._indices[index]))

    def size(self, index: int) -> tuple[int, int]:
        return self._whole.size(int(self._indices[index]))

    def identity(self, index: int) -> str:
        return self._whole.identity(int(self._indices[index]))

    def survey(self) -> ImageSurvey:
        def among_selected(indices: Sequence[int]) -> list[int]:
            return numpy.flatnonzero(numpy.isin(self._indices, indices)).tolist()

        whole = self._whole.survey()
        return replace(
            whole, missing=among_selected(whole.missing), empty_captions=among_selected(whole.empty_captions)
        )


class _FolderImages(ImageSet):
    def __init__(self, folder: MediaFolder, description: str, captioned: bool, default_caption: str | None) -> None:
        self.description = description
        self._folder = folder
        self._captioned = captioned
        self._default_caption = default_caption or ""

    def __len__(self) -> int:
        return len(self._folder)

    def name(self, index: int) -> str:
        return self._folder.name(index)

    def captions(self, index: int) -> tuple[str, ...]:
        try:
            return (self._captioned and self._folder.texts(index)) or (self._default_caption,)
        except InputError as error:
            raise BadImageError(f"{self.name(index)}: {error}") from error

    def read(self, index: int) -> bytes:
        with self._opened(index) as file:
            return file.read()

    def size(self, index: int) -> tuple[int, int]:
        with self._opened(index) as file:
            return image_size_in_file(file, self.name(index))

    def identity(self, index: int) -> str:
        if len(self) > MOST_FILES_KNOWN_BY_CONTENT:
            return self.name(index)
        with self._opened(index) as file:
            return sampled_checksum(file)

    def survey(self) -> ImageSurvey:
        folder = self._folder
        unread = [name for name in folder.other_files if file_suffix(name) in _UNREAD_IMAGE_SUFFIXES]
        left_out = {
            "images without a metadata row or caption file": folder.without_text,
            "images in a format that is not read (convert them to PNG or JPEG)": unread,
            "folders outside the train split": folder.other_splits,
        }
        empty = folder.with_empty_cell().tolist() if self._captioned and not self._default_caption else []
        return ImageSurvey(folder.missing.tolist(), empty, left_out)

    @contextmanager
    def _opened(self, index: int) -> Iterator[BinaryIO]:
        try:
            with self._folder.path(index).open("rb") as file:
                if os.fstat(file.fileno()).st_size > MAX_IMAGE_BYTES:
                    raise BadImageError(f"{self.name(index)}: larger than the limit of {MAX_IMAGE_BYTES:,} bytes")
                yield file
        except (OSError, ValueError) as error:
            raise BadImageError(f"{self.name(index)}: {getattr(error, 'strerror', error)}") from error


class _DatasetImages(ImageSet):
    """Reads single cells of the memory-mapped table, so that asking for a caption never loads an image."""

    def __init__(
        self, dataset: Any, description: str, image_column: str, caption_column: str | None, default_caption: str | None
    ) -> None:
        self.description = description
        self._table = dataset.data
        self._image_column = image_column
        self._caption_column = caption_column
        self._class_names = getattr(dataset.features.get(caption_column), "names", None)
        self._default_caption = default_caption or ""

    def __len__(self) -> int:
        return self._table.num_rows

    def name(self, index: int) -> str:
        path = self._image_field(index, "path")
        return f"row {index} ({Path(path.partition('::')[0]).name})" if path else f"row {index}"

    def captions(self, index: int) -> tuple[str, ...]:
        value = self._cell(index, self._caption_column).as_py() if self._caption_column else None
        if self._class_names and value is not None:
            value = self._class_names[value] if value >= 0 else None
        try:
            return cell_texts(value) or (self._default_caption,)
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
        return cell.as_py() if key == "bytes" else None

    @contextmanager
    def _opened(self, index: int) -> Iterator[BinaryIO]:
        # Unlike `open`, it also reads files inside archives and on the hub.
        from datasets.utils.file_utils import xopen

        if not (path := self._image_field(index, "path")):
            raise BadImageError(f"{self.name(index)}: the row has no image")
        try:
            with xopen(path, "rb") as file:
                yield file
        except (OSError, ValueError) as error:
            raise BadImageError(f"{self.name(index)}: {error}") from error


def open_image_folder(
    path: str,
    *,
    flag: str,
    image_column: str = "image",
    caption_column: str | None = "text",
    default_caption: str | None = None,
) -> ImageSet:
    """List a folder's images, with captions from metadata tables or text files. No image is opened.

    With `caption_column=None` every image gets `default_caption`; otherwise that stands in for empty captions and
    absent caption files.
    """
    # `datasets` calls the column `file_name` "image", and the column `x_file_name` "x".
    names = ("file_name", "image_file_name") if image_column == "image" else (image_column, f"{image_column}_file_name")
    folder = open_media_folder(
        existing_folder(path, flag),
        suffixes=IMAGE_SUFFIXES,
        file_column=Column(names[0], "--image_column", other_names=(names[1], image_column)),
        text_columns=[] if caption_column is None else [Column(caption_column, "--caption_column")],
        keep_without_text=default_caption is not None,
    )
    if len(folder):
        return _FolderImages(folder, path, caption_column is not None, default_caption)
    if folder.without_text:
        tables = [name for name in folder.other_files if file_suffix(name) in (*TABLE_SUFFIXES, ".json", ".xlsx")]
        unread = f" Tables under other names are not read: {first_few(tables)}." if tables else ""
        raise InputError(
            f"{flag}: no image in {path} has a caption ({first_few(folder.without_text, 3)}). Put a .txt file of the "
            f"same name beside each, or give each a row in a metadata.csv or metadata.jsonl with the columns "
            f"'{names[0]}' and '{caption_column}'.{unread}"
        )
    found = f" It holds {first_few(folder.other_files)}." if folder.other_files else ""
    raise InputError(
        f"{flag}: there are no images in {path} or below it.{found} Unpack any archives; "
        "parquet and Arrow data sets go in --dataset_name."
    )


def open_image_dataset(
    name: str,
    *,
    config_name: str | None,
    data_dir: str | None,
    image_column: str,
    caption_column: str | None,
    default_caption: str | None = None,
    cache_dir: str | None,
    token: str | None,
) -> ImageSet:
    """Open the train split of a data set on the hub or on disk. Captions are treated as in `open_image_folder`."""
    if config_name in (None, "default") and (folder := _plain_image_folder(name, data_dir)):
        return open_image_folder(
            folder,
            flag="--dataset_name",
            image_column=image_column,
            caption_column=caption_column,
            default_caption=default_caption,
        )
    dataset, image_column, caption_column = load_image_dataset(
        name, config_name, data_dir, image_column, caption_column, cache_dir, token
    )
    return _DatasetImages(dataset, name, image_column, caption_column, default_caption)


def _plain_image_folder(name: str, data_dir: str | None) -> str | None:
    if name == "imagefolder" and data_dir:
        return data_dir
    root = Path(os.path.expanduser(name))  # noqa: PTH111 - Path raises for an unknown user
    if not name or not os.path.isdir(root) or declares_data_files(root):  # noqa: PTH112
        return None
    folder = existing_folder(str(root / data_dir), "--train_data_dir") if data_dir else root
    suffixes = {
        file_suffix(file)
        for _, files in walk_folder(folder, IMAGE_SUFFIXES)
        for file in files
        if file.lower() != "metadata.parquet"
    }
    return str(folder) if suffixes & IMAGE_SUFFIXES and not suffixes & _PACKED_DATA_SUFFIXES else None
