"""Captioned images in a folder."""

import functools
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import BinaryIO

from steadytrain.core.console import first_few
from steadytrain.core.data.listing import NO_TEXTS_WANTED
from steadytrain.core.data.media_folder import MediaFolder, open_media_folder
from steadytrain.core.data.tables import Column
from steadytrain.core.data.tally import Tally
from steadytrain.core.data.walk import file_suffix
from steadytrain.core.errors import InputError
from steadytrain.core.files import existing_folder, sampled_checksum, stamp_of_files
from steadytrain.diffusion.data.columns import ExtraColumns, PairedImage, require_same_shape
from steadytrain.diffusion.data.decode import (
    IMAGE_SUFFIXES,
    MAX_IMAGE_BYTES,
    BadImageError,
    image_size_in_file,
)
from steadytrain.diffusion.data.masks import MASK_ENDING, mask_files, mask_stem
from steadytrain.diffusion.data.sources import ImageSet, ImageSurvey
from steadytrain.diffusion.kohya.folder_names import CountedFolder, FolderNames

MOST_FILES_KNOWN_BY_CONTENT = 50_000  # opening more would hold up each start
_UNREAD_IMAGE_SUFFIXES = {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".jxl", ".exr", ".svg"}
CAPTION_ADVICE = "to train on captions, add --caption_column with their column's name, or with `text` for .txt files"


class _FolderImages(ImageSet):
    def __init__(self, folder: MediaFolder, description: str, captioned: bool, default_caption: str | None) -> None:
        self.description = description
        self._folder = folder
        self._captioned = captioned
        self._default_caption = default_caption or ""
        self._start = os.path.join(folder.root, "")  # noqa: PTH118 - for millions of files, strings are faster
        self._masks = mask_files(folder.other_files)
        self._counts: dict[str, CountedFolder | None] = {}
        self._notices: list[str] = []
        self._left_out: dict[str, list[str]] = {}

    def follow(self, names: FolderNames, left_out: dict[str, list[str]]) -> None:
        """Take counts and captions from the folders' names."""
        self._counts = {prefix: names.applied(prefix) for prefix in self._folder.prefixes}
        self._notices, self._left_out = names.notices(self._folder.prefixes), left_out

    def __len__(self) -> int:
        return len(self._folder)

    def name(self, index: int) -> str:
        return self._folder.name(index)

    def captions(self, index: int) -> tuple[str, ...]:
        return (self._captioned and self._own_captions(index)) or (
            self._folder_caption(index) or self._default_caption,
        )

    def lacks_caption(self, index: int) -> bool:
        is_missing = not self._own_captions(index) if self._captioned else not self._default_caption
        return is_missing and not self._folder_caption(index)

    def repeats(self, index: int) -> int:
        return counted.repeats if (counted := self._counted_folder(index)) else 1

    def mask_file(self, index: int) -> PairedImage | None:
        if not (name := self._masks.get(mask_stem(self.name(index)))):
            return None
        with self._opened_file(name) as file:
            mask = PairedImage(name, file.read())
        require_same_shape(self.name(index), self.size(index), "mask", mask)
        return mask

    def _counted_folder(self, index: int) -> CountedFolder | None:
        name = self.name(index)
        return self._counts.get(name[: name.rfind("/") + 1])

    def _folder_caption(self, index: int) -> str:
        return counted.caption if (counted := self._counted_folder(index)) else ""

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
            **self._left_out,
        }
        empty = folder.with_empty_cell().tolist() if self._captioned else []
        if any(self._counts.values()):
            empty = [index for index in empty if not self._folder_caption(index)]
        facts = (folder.unread, self._default_caption, self._notices, self._masks)
        return ImageSurvey(folder.missing.tolist(), empty, left_out, *facts)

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
    folder_repeats: bool | None = None,
) -> ImageSet:
    """List a folder's images, with captions from metadata tables or text files. No image is opened.

    With `caption_column=None` every image gets `default_caption`; otherwise that stands in for empty captions and
    absent caption files. `caption_advice` is what the report says of captions that are then not read.
    With `folder_repeats=None` the names of folders mean nothing; otherwise they are read as `FolderNames` says.
    """
    # `datasets` calls the column `file_name` "image", and the column `x_file_name` "x".
    names = ("file_name", "image_file_name") if image_column == "image" else (image_column, f"{image_column}_file_name")
    captions = [] if caption_column is None else [Column(caption_column, "--caption_column")]
    root = existing_folder(path, flag)
    folder_names = FolderNames(root, bool(folder_repeats))

    def has_a_caption_anyway(prefix: str) -> bool:
        counted = folder_names.applied(prefix)
        return default_caption is not None or bool(counted and counted.caption)

    list_folder = functools.partial(
        open_media_folder,
        root,
        suffixes=IMAGE_SUFFIXES,
        file_column=Column(names[0], "--image_column", other_names=(names[1], image_column)),
        text_columns=captions + extra.table_columns(),
        keep_without_text=has_a_caption_anyway,
        text_encoding=text_encoding,
        companions=(MASK_ENDING,),
    )
    folder = list_folder()
    left_out = {} if folder_repeats is None else folder_names.left_out(folder.prefixes)
    if unwanted := [root / prefix for prefixes in left_out.values() for prefix in prefixes]:
        folder = list_folder(without=unwanted)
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
        if folder_repeats is not None:
            images.follow(folder_names, left_out)
        return images
    if folder.without_text:
        unread = {**folder.unread, "folders and tables outside the train split": folder.other_splits, **left_out}
        notices = "".join(f"\n  {line}" for line in folder_names.notices(folder.prefixes))
        raise InputError(
            f"{flag}: no image in {path} has a caption ({first_few(folder.without_text, 3)}). Put a .txt file of the "
            f"same name beside each, or give each a row in a metadata.csv or metadata.jsonl with the columns "
            f"'{names[0]}' and '{caption_column}'.{Tally(unread).lines('not read, ', 5)}{notices}"
        )
    found = f" It holds {first_few(folder.other_files)}." if folder.other_files else ""
    raise InputError(
        f"{flag}: there are no images in {path} or below it.{found} Unpack any archives; "
        "parquet and Arrow data sets go in --dataset_name."
    )
