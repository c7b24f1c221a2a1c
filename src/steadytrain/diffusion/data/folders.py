"""Captioned images in a folder."""

import functools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy

from steadytrain.core.console import first_few
from steadytrain.core.data.listing import METADATA_NAMES, TextSources
from steadytrain.core.data.media_folder import MediaFolder, open_media_folder, prefixes_inside
from steadytrain.core.data.tables import Column, read_every_text, read_table_columns
from steadytrain.core.data.tally import Tally
from steadytrain.core.data.walk import file_suffix, folded_stem, folder_prefix
from steadytrain.core.errors import InputError
from steadytrain.core.files import existing_folder, sampled_checksum, stamp_of_files
from steadytrain.core.text import EncodingError
from steadytrain.diffusion.data.columns import ExtraColumns, PairedImage, require_same_shape
from steadytrain.diffusion.data.decode import IMAGE_SUFFIXES, MAX_IMAGE_BYTES, BadImageError, image_size_in_file
from steadytrain.diffusion.data.masks import MASK_ENDING, mask_files, mask_stem
from steadytrain.diffusion.data.pairs import find_namesake
from steadytrain.diffusion.data.side_images import ANY_SIDE_IMAGE, CLASS_IMAGES, find_side_images
from steadytrain.diffusion.data.sources import CaptionOrigin, ImageSet, ImageSurvey
from steadytrain.diffusion.kohya.folder_names import CountedFolder, FolderNames

if TYPE_CHECKING:  # a spawned worker reads a set without importing torch
    from steadytrain.diffusion.options import ImageOptions

MOST_FILES_KNOWN_BY_CONTENT = 50_000  # opening more would hold up each start
_UNREAD_IMAGE_SUFFIXES = {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".jxl", ".exr", ".svg"}
_UNREAD_FORMAT = "in a format that is not read (convert them to PNG or JPEG)"
USUAL_CAPTIONS = Column(
    "text", "--caption_column, or pass --caption_files false", other_names=("caption", "prompt", "txt")
)
_CONTROLNET_TITLES = {"file_name": "target", "text": "prompt", "conditioning_image": "source"}  # of its tutorial
_PHRASE = re.compile(r"[^\W\d] [^\W\d]+ [^\W\d]")


class _FolderImages(ImageSet):
    def __init__(
        self,
        folder: MediaFolder,
        path: str,
        captioned: bool,
        survey: ImageSurvey,
        names: FolderNames,
        extra: ExtraColumns,
    ) -> None:
        """`survey` still lacks the empty captions."""
        self.description, self.extra = path, extra
        self._folder, self._captioned, self._survey = folder, captioned, survey
        self._start = os.path.join(folder.root, "")  # noqa: PTH118 - for millions of files, strings are faster
        self._counts = {prefix: names.applied(prefix) for prefix in folder.prefixes}

    def __len__(self) -> int:
        return len(self._folder)

    def name(self, index: int) -> str:
        return self._folder.name(index)

    def captions(self, index: int) -> tuple[str, ...]:
        return self._own_captions(index) or (self._folder_caption(index) or self._survey.default_caption,)

    def lacks_caption(self, index: int) -> bool:
        is_missing = not self._own_captions(index) if self._captioned else not self._survey.default_caption
        return is_missing and not self._folder_caption(index)

    def caption_origin(self, index: int) -> CaptionOrigin:
        if self._folder_caption(index) and not self._own_captions(index):
            return "folder name"
        return "file" if self._folder.text_file(index) else "table"

    def repeats(self, index: int) -> int:
        return counted.repeats if (counted := self._counted_folder(index)) else 1

    def mask_file(self, index: int) -> PairedImage | None:
        if not (name := self._survey.mask_files.get(mask_stem(self.name(index)))):
            return None
        mask = PairedImage(name, self._read_file(name))
        require_same_shape(self.name(index), self.size(index), "mask", mask)
        return mask

    def _counted_folder(self, index: int) -> CountedFolder | None:
        return self._counts.get(folder_prefix(self.name(index)))

    def _folder_caption(self, index: int) -> str:
        return counted.caption if (counted := self._counted_folder(index)) else ""

    def stamp(self, index: int) -> str:
        return stamp_of_files([self._start + self.name(index)], "")

    def _own_captions(self, index: int) -> tuple[str, ...]:
        try:
            return self._folder.texts(index) if self._captioned else ()
        except InputError as error:
            raise BadImageError(f"{self.name(index)}: {error}") from error

    def _texts(self, index: int, column: str) -> tuple[str, ...]:
        return self._folder.texts(index, self._captioned + [*self.extra.values, *self.extra.images].index(column))

    def _paired_image(self, index: int, column: str) -> PairedImage:
        with self._paired_file(index, column) as (name, file):
            return PairedImage(name, file.read())

    def paired_size(self, index: int, column: str) -> tuple[int, int]:
        with self._paired_file(index, column) as (name, file):
            return image_size_in_file(file, name)

    @contextmanager
    def _paired_file(self, index: int, column: str) -> Iterator[tuple[str, BinaryIO]]:
        if self.extra.sources and (folder := self.extra.sources.folders.get(self.description)):
            names: Sequence[str] = [find_namesake(self.name(index), folder)]
        elif len(names := self._texts(index, column)) != 1:
            raise BadImageError(f"{self.name(index)}: its '{column}' must name one file, and names {len(names)}")
        try:
            with self._opened(names[0]) as file:
                yield names[0], file
        except BadImageError as error:
            raise BadImageError(f"{self.name(index)}: its '{column}', {error}") from error

    def read(self, index: int) -> bytes:
        return self._read_file(self.name(index))

    def size(self, index: int) -> tuple[int, int]:
        with self._opened(name := self.name(index)) as file:
            return image_size_in_file(file, name)

    def identity(self, index: int) -> str:
        if len(self) > MOST_FILES_KNOWN_BY_CONTENT:
            return self.name(index)
        with self._opened(self.name(index)) as file:
            return sampled_checksum(file)

    def survey(self) -> ImageSurvey:
        empty = self._folder.with_empty_cell().tolist() if self._captioned else []
        if any(self._counts.values()):
            empty = [index for index in empty if not self._folder_caption(index)]
        return replace(self._survey, empty_captions=empty)

    def _read_file(self, name: str) -> bytes:
        with self._opened(name) as file:
            return file.read()

    @contextmanager
    def _opened(self, name: str) -> Iterator[BinaryIO]:
        try:
            with open(os.path.join(self._start, name), "rb") as file:  # noqa: PTH118, PTH123
                if os.fstat(file.fileno()).st_size > MAX_IMAGE_BYTES:
                    raise BadImageError(f"{name}: larger than the limit of {MAX_IMAGE_BYTES:,} bytes")
                yield file
        except (OSError, ValueError) as error:
            raise BadImageError(f"{name}: {getattr(error, 'strerror', error)}") from error


def open_image_folder(
    path: str,
    flag: str,
    options: "ImageOptions",
    extra: ExtraColumns = ImageSet.extra,
    without: Sequence[Path] = (),
    class_prompt: str | None = None,
) -> ImageSet:
    """List a folder's images with their captions, and open none. Class images all get their `class_prompt`.

    `without` has the folders and files for which the run has other uses.
    """
    is_class = class_prompt is not None
    root = existing_folder(path, flag)
    without = [*without, *map(Path, extra.sources.folders.values() if extra.sources else ())]
    default_caption = class_prompt if is_class else options.subject_prompt
    folder_names = FolderNames(root, bool(options.folder_repeats) and not is_class)
    is_search = options.reads_caption_files and not (is_class or extra.table_columns())
    files, captions, sources = _file_column(options.image_column), [], TextSources()
    if options.data_rules > 1:
        tutorials = dict.fromkeys(["prompt.json", "prompt.jsonl"], _CONTROLNET_TITLES)
        sources = TextSources(json_files=True, further_tables=tutorials)
    if options.reads_caption_files and extra.table_columns():  # so the table is read, with or without captions
        captions = [replace(USUAL_CAPTIONS, required=default_caption is None)]
    elif is_search:
        captions = [USUAL_CAPTIONS]
        sources = replace(sources, accepts_table=lambda table: _holds_captions(table, files, options.data_encoding))
    elif options.caption_column and not is_class:
        captions = [Column(options.caption_column, "--caption_column")]

    def has_a_caption_anyway(prefix: str) -> bool:
        counted = folder_names.applied(prefix)
        return default_caption is not None or bool(counted and counted.caption)

    list_folder = functools.partial(
        open_media_folder,
        root,
        suffixes=IMAGE_SUFFIXES,
        file_column=files,
        text_columns=captions + extra.table_columns(),
        keep_without_text=has_a_caption_anyway,
        text_encoding=options.data_encoding,
        companions=(MASK_ENDING,),
        sources=sources,
    )
    folder = list_folder()
    left_out = {} if is_class else folder_names.left_out(folder.prefixes)
    if unwanted := [root / prefix for prefixes in left_out.values() for prefix in prefixes]:
        folder = list_folder(without=unwanted)
    left_out["folders and tables outside the train split"] = folder.other_splits
    notices = [] if is_class else folder_names.notices(folder.prefixes)
    remarks = Tally(folder.unread | left_out).lines("not read, ", 5) + "".join(f"\n  {line}" for line in notices)
    _require_samples(folder, path, flag, [files, *captions], extra, remarks)

    foreign = prefixes_inside(root, without)
    dropped = [index for index in range(len(folder)) if folder.name(index).startswith(foreign)] if foreign else []
    if len(dropped) == len(folder):
        raise InputError(f"All images in {root} lie in {first_few(foreign)}, which the run uses for other purposes.")
    overlooked = folder.overlooked | {_UNREAD_FORMAT: _in_unread_formats(folder)}
    unused = [name for name in chain(*overlooked.values()) if not f"{name}/".startswith(foreign)]
    kinds = _side_images(folder, bool(captions), set(dropped), unused, is_class) if options.data_rules > 1 else {}
    dropped += [index for index in range(len(folder)) if folder.name(index) in kinds] if kinds else []
    for name, kind in sorted(kinds.items()):
        left_out.setdefault(kind, []).append(name)
    meant = set(unused) - kinds.keys()
    survey = ImageSurvey(
        missing=folder.missing.tolist(),
        left_out=left_out,
        overlooked={cause: [name for name in names if name in meant] for cause, names in overlooked.items()},
        unread=folder.unread,
        default_caption=default_caption or "",
        notices=notices,
        mask_files=mask_files(folder.other_files),
        folder_names=folder_names if folder_names.has_counts(folder.prefixes) else None,
    )
    if is_search and len(folder.with_empty_cell()) == len(folder):
        _refuse_unpaired_captions(folder, foreign)
        captions = []
    images = _FolderImages(folder, path, bool(captions), survey, folder_names, extra)
    return images.select(numpy.delete(numpy.arange(len(folder)), dropped)) if dropped else images


def _file_column(title: str) -> Column:
    """`datasets` calls the column `file_name` "image", and the column `x_file_name` "x"."""
    name = "file_name" if title == "image" else title
    return Column(name, "--image_column", other_names=(f"{title}_file_name", title))


def _require_samples(
    folder: MediaFolder, path: str, flag: str, columns: Sequence[Column], extra: ExtraColumns, remarks: str
) -> None:
    def row_with(*further: Column) -> str:
        titles = ", ".join(repr(column.name) for column in (*columns, *further))
        return f"a row in a metadata.csv or metadata.jsonl with the columns {titles}"

    if not len(folder) and not folder.without_text:
        found = f" It holds {first_few(folder.other_files)}." if folder.other_files else ""
        raise InputError(
            f"{flag}: there are no images in {path} or below it.{found} Unpack any archives; "
            "parquet and Arrow data sets go in --dataset_name."
        )
    for place, column in enumerate(extra.table_columns(), len(columns) - 1):
        if len(folder.with_empty_cell(place)) == len(folder):
            raise InputError(f"{flag}: no image in {path} has a '{column.name}'. Give each {row_with(column)}.")
    if not len(folder):
        raise InputError(
            f"{flag}: no image in {path} has a caption ({first_few(folder.without_text, 3)}). Put a .txt file of the "
            f"same name beside each, or give each {row_with()}.{remarks}"
        )


def _holds_captions(table: Path, files: Column, encoding: str | None) -> bool:
    """No flag has named this table, so one that is about something else must not stop the run."""
    try:
        columns = [replace(files, other_names=(*files.other_names, "target")), USUAL_CAPTIONS]
        return any(any(captions) for _, (_, captions) in read_table_columns(table, columns, encoding))
    except InputError as error:
        if table.name.lower() not in METADATA_NAMES:
            return isinstance(error, EncodingError)
    with suppress(InputError):  # a damaged one is reported when it is read
        texts = islice(read_every_text(table, files, encoding), 1000)
        return any(_PHRASE.search(text) and file_suffix(text) not in IMAGE_SUFFIXES for text in texts)
    return True


def _refuse_unpaired_captions(folder: MediaFolder, foreign: tuple[str, ...]) -> None:
    unread = [name for name in chain(*folder.unread.values()) if not name.startswith(foreign)]
    stems = {folded_stem(folder.name(index)) for index in range(len(folder))} if unread else set()

    def is_captions(name: str) -> bool:
        if folded_stem(name) in stems:
            return file_suffix(name) != ".json"
        return bool(re.search("caption|^meta_(cap|clean|lat)", folded_stem(name)))  # the latter are kohya's tables

    if found := list(filter(is_captions, unread)):
        raise InputError(
            f"No image in {folder.root} has a caption, but these look like captions: {first_few(found, 3)}. Put each "
            "beside its image, save a table as metadata.csv with the columns 'file_name' and 'text', or pass "
            "--caption_files false to train on --instance_prompt alone."
        )


def _in_unread_formats(folder: MediaFolder) -> list[str]:
    """Give those of the split, unless they have been converted, as a camera's raw file beside its JPEG has."""
    found = [name for name in folder.other_files if file_suffix(name) in _UNREAD_IMAGE_SUFFIXES]
    converted = {folded_stem(folder.name(index)) for index in range(len(folder))} if found else set()
    elsewhere = set(folder.other_splits)
    return [name for name in found if folded_stem(name) not in converted and folder_prefix(name) not in elsewhere]


def _side_images(
    folder: MediaFolder, captioned: bool, dropped: Collection[int], left_out: Sequence[str], is_class: bool
) -> dict[str, str]:
    """Give by name the kind of each side image, among the samples and among the files left out."""
    rows = [index for index in folder.matching(ANY_SIDE_IMAGE) if index not in dropped]
    bare = set(folder.with_empty_cell().tolist() if captioned and rows else rows)
    kinds = find_side_images(
        [folder.name(index) for index in rows if index in bare],
        [folder.name(index) for index in rows if index not in bare],
        left_out,
        lambda: chain(map(folder.name, range(len(folder))), left_out),
        folder.other_files,
    )
    kinds = {name: kind for name, kind in kinds.items() if not (is_class and kind == CLASS_IMAGES)}
    # If there are no others, these are what the user means.
    return kinds if sum(folder.name(index) in kinds for index in rows) + len(dropped) < len(folder) else {}
