"""Columns of an image table beyond the image and its caption: values, and further images of the same scene."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from steadytrain.core.data.tables import Column
from steadytrain.diffusion.data.crops import Size
from steadytrain.diffusion.data.decode import BadImageError, image_size


class PairedImage(NamedTuple):
    name: str
    data: bytes


class EditSources(NamedTuple):
    """The images that a model is to edit. Unlike other paired images, they are encoded, and may have any shape."""

    column: str  # one of `ExtraColumns.images`
    multiple: int  # of which the model wants each side
    folders: Mapping[str, str]  # by the folder of their targets, whose names they have. Empty: a table names them.


@dataclass(frozen=True)
class ExtraColumns:
    """`values` gives each column's type, or any function of its text. `images` may name a flag for each column."""

    values: Mapping[str, Callable[[str], Any]] = field(default_factory=dict)
    images: Mapping[str, str | None] = field(default_factory=dict)
    sources: EditSources | None = None

    def table_columns(self) -> list[Column]:
        named = {} if self.sources and self.sources.folders else self.images
        images = [Column(name, flag, True, (f"{name}_file_name",), names_files=True) for name, flag in named.items()]
        return [*map(Column, self.values), *images]

    def value(self, column: str, texts: Sequence[str], row: str) -> Any:
        """Convert a cell. One with several items becomes a list."""
        kind = self.values[column]
        if not texts and kind is not str:
            raise BadImageError(f"{row}: its '{column}' is empty")
        try:
            items = [bool(json.loads(text.lower())) if kind is bool else kind(text) for text in texts or [""]]
        except ValueError as error:
            raise BadImageError(f"{row}: in its '{column}', {error}") from error
        return items if len(items) > 1 else items[0]


def have_same_shape(one: Size, other: Size) -> bool:
    """Tell whether one is the other resized, to within a pixel."""
    (width, height), (large_width, large_height) = sorted([one, other])
    return min(abs(large_height * width / large_width - height), abs(large_width * height / large_height - width)) < 1


def require_same_shape(row: str, size: Size, column: str, paired: PairedImage) -> None:
    """The two may differ in size, as they are resized alike, but no crop fits both if they differ in shape."""
    try:
        other = image_size(paired.data, paired.name)
    except BadImageError as error:
        raise BadImageError(f"{row}: its '{column}', {error}") from error
    if not have_same_shape(size, other):
        raise BadImageError(
            f"{row}: it is {size[0]}x{size[1]}, and its '{column}' {paired.name} is {other[0]}x{other[1]}, "
            "so they do not show the same frame"
        )
