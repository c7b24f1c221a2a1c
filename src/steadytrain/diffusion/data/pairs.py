"""Edit pairs: which file is a target's source, and what the model sees of it."""

import math
from pathlib import Path

import numpy as np

from steadytrain.core.console import first_few, with_progress
from steadytrain.core.errors import InputError
from steadytrain.diffusion.data.columns import EditSources, have_same_shape
from steadytrain.diffusion.data.crops import Size, View
from steadytrain.diffusion.data.decode import IMAGE_SUFFIXES, BadImageError
from steadytrain.diffusion.data.sources import ImageSet

PairShape = tuple[int, ...]  # the target's width and height, then the source's


def find_namesake(name: str, folder: str) -> str:
    """Give the path of the image in `folder` that has this name, or else this name with another suffix."""
    if (path := Path(folder, name)).is_file():
        return str(path)
    others = (path.with_suffix(spelled) for suffix in sorted(IMAGE_SUFFIXES) for spelled in (suffix, suffix.upper()))
    found = list({str(other).lower(): str(other) for other in others if other.is_file()}.values())
    if len(found) != 1:
        raise BadImageError(
            f"{name}: " + (f"its source may be {first_few(found)}" if found else f"no source in {folder}")
        )
    return found[0]


def whole_view(original: Size, area: int, multiple: int, flipped: bool = False) -> View:
    """Show all of an image at about this area. Rounding its sides stretches it a little."""
    scale = math.sqrt(area / math.prod(original))
    width, height = (max(1, round(side * scale / multiple)) * multiple for side in original)
    return View((width, height), (width, height), 0, 0, flipped)


def source_view(target: View, source: Size, multiple: int) -> View:
    """A source of its target's shape shows the same frame, and gets the same crop. Any other is seen whole."""
    if have_same_shape(target.original, source):
        return target
    return whole_view(source, math.prod(target.target), multiple, target.flipped)


def assign_pair_shapes(
    images: ImageSet, sources: EditSources, sizes: list[Size], buckets: np.ndarray, skips_bad: bool
) -> tuple[list[PairShape], np.ndarray, np.ndarray]:
    """Split the targets' buckets by their sources' sizes. Also tell which sources are seen whole."""
    shapes: dict[PairShape, int] = {}
    places, whole = np.zeros(len(images), dtype=np.int32), np.zeros(len(images), dtype=bool)
    for index in with_progress(range(len(images)), "Measuring pairs"):
        size = source_size = sizes[buckets[index]]
        try:
            target = View(images.size(index), size, 0, 0, False)
            view = source_view(target, images.paired_size(index, sources.column), sources.multiple)
            source_size, whole[index] = view.target, view is not target
        except BadImageError as error:  # of a set too large to have been checked
            if not skips_bad:
                raise InputError(f"{error}. Repair or remove it, or pass --skip_bad_samples.") from error
        places[index] = shapes.setdefault((*size, *source_size), len(shapes))
    return list(shapes), places, whole
