"""Captioned images behind one interface, and its form for a folder. `hf_dataset` has that for a data set."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

import numpy

from steadytrain.core.console import first_few
from steadytrain.core.data.fingerprints import fingerprint_rows
from steadytrain.core.data.listing import NO_TEXTS_WANTED, unread_lines
from steadytrain.core.data.media_folder import MediaFolder, open_media_folder
from steadytrain.core.data.tables import Column
from steadytrain.core.data.walk import file_suffix
from steadytrain.core.errors import InputError
from steadytrain.core.files import existing_folder, sampled_checksum, stamp_of_files
from steadytrain.core.text import CodePage
from steadytrain.diffusion.data.columns import ExtraColumns, PairedImage, require_same_shape
from steadytrain.diffusion.data.decode import (
    IMAGE_SUFFIXES,
    MAX_IMAGE_BYTES,
    BadImageError,
    image_size,
    image_size_in_file,
)

MOST_IMAGES_FINGERPRINTED = 1000
MOST_FILES_KNOWN_BY_CONTENT = 50_000  # opening more would hold up each start
_UNREAD_IMAGE_SUFFIXES = {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".jxl", ".exr", ".svg"}
CAPTION_ADVICE = "to train on captions, add --caption_column with their column's name, or with `text` for .txt files"


@dataclass(frozen=True)
class ImageSurvey:
    """What is known about a set without opening any of its files."""

    missing: Sequence[int] = ()
    empty_captions: Sequence[int] = ()
    left_out: dict[str, list[str]] = field(default_factory=dict)  # names by reason
    unread: dict[str, list[str]] = field(default_factory=dict)  # tables, columns and caption files, by reason
    default_caption: str = ""  # what stands in for empty captions
    code_page: CodePage = field(default_factory=CodePage)


class ImageSet(ABC):
    """Images and their captions in a fixed order. It holds no open file, so it can be sent to loader workers."""

    description: str
    extra = ExtraColumns()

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

    def columns(self, index: int) -> dict[str, Any]:
        """Give the row's `extra` columns, with images as `PairedImage`. Raises BadImageError if one does not fit."""
        if not (self.extra.values or self.extra.images):
            return {}
        name = self.name(index)
        row = {column: self.extra.value(column, self._texts(index, column), name) for column in self.extra.values}
        for column in self.extra.images:
            row[column] = self._paired_image(index, column)
            require_same_shape(name, self.size(index), column, row[column])
        return row

    def _texts(self, index: int, column: str) -> tuple[str, ...]:
        raise NotImplementedError

    def _paired_image(self, index: int, column: str) -> PairedImage:
        raise NotImplementedError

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
        if self.extra.values or self.extra.images:
            columns["the other columns"] = lambda index: index % stride == 0 and self._columns_key(index)
        return fingerprint_rows(len(self), {title: unless_bad(read) for title, read in columns.items()})

    def _columns_key(self, index: int) -> list[object]:
        cells = self.columns(index).values()
        return [sampled_checksum(io.BytesIO(cell.data)) if isinstance(cell, PairedImage) else cell for cell in cells]

    def lacks_caption(self, index: int) -> bool:
        """Tell whether the image should have a caption of its own, and has none."""
        return not any(self.captions(index))

    def stamp(self, index: int) -> str | None:
        """Give a hex digest that changes whenever the image may have, without reading it; None if there is none."""
        return None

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
        self.description, self.extra = whole.description, whole.extra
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

    def columns(self, index: int) -> dict[str, Any]:
        return self._whole.columns(int(self._indices[index]))

    def lacks_caption(self, index: int) -> bool:
        return self._whole.lacks_caption(int(self._indices[index]))

    def stamp(self, index: int) -> str | None:
        return self._whole.stamp(int(self._indices[index]))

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
        self._start = os.path.join(folder.root, "")  # noqa: PTH118 - for millions of files, strings are faster

    def __len__(self) -> int:
        return len(self._folder)

    def name(self, index: int) -> str:
        return self._folder.name(index)

    def captions(self, index: int) -> tuple[str, ...]:
        return (self._captioned and self._own_captions(index)) or (self._default_caption,)

    def lacks_caption(self, index: int) -> bool:
        return not self._own_captions(index) if self._captioned else not self._default_caption

    def stamp(self, index: int) -> str:
        return stamp_of_files([self._start + self.name(index)], "")

    def _own_captions(self, index: int) -> tuple[str, ...]:
        try:
            return self._folder.texts(index)
        except InputError as error:
            raise BadImageError(f"{self.name(index)}: {error}") from error

    def _texts(self, index: int, column: str) -> tuple[str, ...]:
        return self._folder.texts(index, self._captioned + [*self.extra.values, *self.extra.images].index(column))

    def _paired_image(self, index: int, column: str) -> PairedImage:
        if len(names := self._texts(index, column)) != 1:
            raise BadImageError(f"{self.name(index)}: its '{column}' must name one file, and names {len(names)}")
        try:
            with self._opened_file(names[0]) as file:
                return PairedImage(names[0], file.read())
        except BadImageError as error:
            raise BadImageError(f"{self.name(index)}: its '{column}', {error}") from error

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
            "folders and tables outside the train split": folder.other_splits,
        }
        empty = folder.with_empty_cell().tolist() if self._captioned else []
        return ImageSurvey(
            folder.missing.tolist(), empty, left_out, folder.unread, self._default_caption, folder.code_page
        )

    def _opened(self, index: int) -> AbstractContextManager[BinaryIO]:
        return self._opened_file(self.name(index))

    @contextmanager
    def _opened_file(self, name: str) -> Iterator[BinaryIO]:
        try:
            with open(os.path.join(self._start, name), "rb") as file:  # noqa: PTH118, PTH123
                if os.fstat(file.fileno()).st_size > MAX_IMAGE_BYTES:
                    raise BadImageError(f"{name}: larger than the limit of {MAX_IMAGE_BYTES:,} bytes")
                yield file
        except (OSError, ValueError) as error:
            raise BadImageError(f"{name}: {getattr(error, 'strerror', error)}") from error


def open_image_folder(
    path: str,
    *,
    flag: str,
    image_column: str = "image",
    caption_column: str | None = "text",
    default_caption: str | None = None,
    text_encoding: str | None = None,
    caption_advice: str = CAPTION_ADVICE,
    extra: ExtraColumns = ImageSet.extra,
) -> ImageSet:
    """List a folder's images, with captions from metadata tables or text files. No image is opened.

    With `caption_column=None` every image gets `default_caption`; otherwise that stands in for empty captions and
    absent caption files. `caption_advice` is what the report says of captions that are then not read.
    """
    # `datasets` calls the column `file_name` "image", and the column `x_file_name` "x".
    names = ("file_name", "image_file_name") if image_column == "image" else (image_column, f"{image_column}_file_name")
    captions = [] if caption_column is None else [Column(caption_column, "--caption_column")]
    folder = open_media_folder(
        existing_folder(path, flag),
        suffixes=IMAGE_SUFFIXES,
        file_column=Column(names[0], "--image_column", other_names=(names[1], image_column)),
        text_columns=captions + extra.table_columns(),
        keep_without_text=default_caption is not None,
        text_encoding=text_encoding,
    )
    if NO_TEXTS_WANTED in folder.unread:
        folder.unread[f"{NO_TEXTS_WANTED} ({caption_advice})"] = folder.unread.pop(NO_TEXTS_WANTED)
    for place, column in enumerate(extra.table_columns(), len(captions)):
        if len(folder.with_empty_cell(place)) == len(folder) and (len(folder) or folder.without_text):
            titles = ", ".join(repr(title) for title in (names[0], *(item.name for item in captions), column.name))
            raise InputError(
                f"{flag}: no image in {path} has a '{column.name}'. Give each a row in a metadata.csv or "
                f"metadata.jsonl with the columns {titles}."
            )
    if len(folder):
        images = _FolderImages(folder, path, caption_column is not None, default_caption)
        images.extra = extra
        return images
    if folder.without_text:
        unread = {**folder.unread, "folders and tables outside the train split": folder.other_splits}
        raise InputError(
            f"{flag}: no image in {path} has a caption ({first_few(folder.without_text, 3)}). Put a .txt file of the "
            f"same name beside each, or give each a row in a metadata.csv or metadata.jsonl with the columns "
            f"'{names[0]}' and '{caption_column}'.{unread_lines(unread)}"
        )
    found = f" It holds {first_few(folder.other_files)}." if folder.other_files else ""
    raise InputError(
        f"{flag}: there are no images in {path} or below it.{found} Unpack any archives; "
        "parquet and Arrow data sets go in --dataset_name."
    )
