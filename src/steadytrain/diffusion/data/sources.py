"""Captioned images behind one interface, of which `folders` and `hf_dataset` have the forms."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy

from steadytrain.core.data.fingerprints import digest_rows, fingerprint_rows
from steadytrain.core.files import sampled_checksum
from steadytrain.diffusion.data.columns import ExtraColumns, PairedImage, require_same_shape
from steadytrain.diffusion.data.decode import BadImageError, image_size
from steadytrain.diffusion.kohya.folder_names import FolderNames

MOST_IMAGES_FINGERPRINTED = 1000
CaptionOrigin = Literal["table", "file", "folder name"]


@dataclass(frozen=True)
class ImageSurvey:
    """What is known about a set without opening any of its files."""

    missing: Sequence[int] = ()
    empty_captions: Sequence[int] = ()
    left_out: dict[str, list[str]] = field(default_factory=dict)  # names by reason
    overlooked: dict[str, list[str]] = field(default_factory=dict)  # left out too, though they look meant for training
    unread: dict[str, list[str]] = field(default_factory=dict)  # tables, columns and caption files, by reason
    default_caption: str = ""  # what stands in for empty captions
    notices: Sequence[str] = ()
    mask_files: Mapping[str, str] = field(default_factory=dict)  # by the `mask_stem` of their images
    folder_names: FolderNames | None = None  # if any has a count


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
            if not self.extra.sources or column != self.extra.sources.column:
                require_same_shape(name, self.size(index), column, row[column])
        return row

    def paired_size(self, index: int, column: str) -> tuple[int, int]:
        """Give the `size` of the row's image in one of the `extra` columns."""
        name, data = self._paired_image(index, column)
        return image_size(data, name)

    def repeats(self, index: int) -> int:
        """Tell how often an epoch shows the image."""
        return 1

    def mask_file(self, index: int) -> PairedImage | None:
        """Give the mask that lies beside the image, if any. Raises BadImageError if it does not fit."""
        return None

    def _texts(self, index: int, column: str) -> tuple[str, ...]:
        raise NotImplementedError

    def _paired_image(self, index: int, column: str) -> PairedImage:
        raise NotImplementedError

    def identity(self, index: int) -> str:
        """Give a key that all rows and copies of one image share, whatever else is in the set."""
        return sampled_checksum(io.BytesIO(self.read(index)))

    def fingerprint(self, masked: bool = False) -> dict[str, str]:
        stride = -(-len(self) // MOST_IMAGES_FINGERPRINTED)
        columns: dict[str, Callable[[int], object]] = {
            "the file names": self.name,
            "the captions": self.captions,
            "the images": lambda index: index % stride == 0 and self.identity(index),
        }
        if self.extra.values or self.extra.images:
            columns["the other columns"] = lambda index: index % stride == 0 and self._columns_key(index)
        if masked:
            columns["the masks"] = lambda index: index % stride == 0 and self._mask_key(index)
        return fingerprint_rows(len(self), {title: unless_bad(read) for title, read in columns.items()})

    def row_digests(self) -> str:
        def content(index: int) -> object:
            return self.identity(index), self.captions(index), self._columns_key(index)

        return digest_rows(len(self), self.name, unless_bad(content))

    def _mask_key(self, index: int) -> str | None:
        return sampled_checksum(io.BytesIO(mask.data)) if (mask := self.mask_file(index)) else None

    def _columns_key(self, index: int) -> list[object]:
        cells = self.columns(index).values()
        return [sampled_checksum(io.BytesIO(cell.data)) if isinstance(cell, PairedImage) else cell for cell in cells]

    def lacks_caption(self, index: int) -> bool:
        """Tell whether the image should have a caption of its own, and has none."""
        return not any(self.captions(index))

    def caption_origin(self, index: int) -> CaptionOrigin:
        return "table"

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


def _from_the_whole(method: str) -> Callable[..., Any]:
    return lambda self, index, *more: getattr(self._whole, method)(int(self._indices[index]), *more)


class _SelectedImages(ImageSet):
    name = _from_the_whole("name")
    captions = _from_the_whole("captions")
    read = _from_the_whole("read")
    size = _from_the_whole("size")
    identity = _from_the_whole("identity")
    columns = _from_the_whole("columns")
    paired_size = _from_the_whole("paired_size")
    repeats = _from_the_whole("repeats")
    mask_file = _from_the_whole("mask_file")
    lacks_caption = _from_the_whole("lacks_caption")
    caption_origin = _from_the_whole("caption_origin")
    stamp = _from_the_whole("stamp")

    def __init__(self, whole: ImageSet, indices: numpy.ndarray) -> None:
        self.description, self.extra = whole.description, whole.extra
        self._whole, self._indices = whole, indices

    def __len__(self) -> int:
        return len(self._indices)

    def survey(self) -> ImageSurvey:
        def among_selected(indices: Sequence[int]) -> list[int]:
            return numpy.flatnonzero(numpy.isin(self._indices, indices)).tolist()

        whole = self._whole.survey()
        return replace(
            whole, missing=among_selected(whole.missing), empty_captions=among_selected(whole.empty_captions)
        )
