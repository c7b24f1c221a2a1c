"""The part of an image that the model sees: resized to cover a target size, perhaps mirrored, then cropped."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image

Size = tuple[int, int]  # width, height
MOST_CROPS_IN_A_COVER = 8


class View(NamedTuple):
    """`left` and `top` are measured in the resized and mirrored image, which is what SDXL is told."""

    original: Size
    target: Size
    left: int
    top: int
    flipped: bool

    @property
    def cover(self) -> Size:
        return covering_size(self.original, self.target)

    @property
    def is_resized_whole(self) -> bool:
        """Of a long thin image only the cropped part is, so that it costs no more than any other."""
        return math.prod(self.cover) <= MOST_CROPS_IN_A_COVER * math.prod(self.target)

    def render(self, image: Image.Image, interpolation: str) -> Image.Image:
        """Take the view of the original, or of the result of `resize`, which gives the very same pixels."""
        left = self.cover[0] - self.target[0] - self.left if self.flipped else self.left
        corners = (left, self.top, left + self.target[0], self.top + self.target[1])
        if self.is_resized_whole:
            seen = self.resize(image, interpolation).crop(corners)
        else:
            x0, y0, x1, y1 = (edge * image.size[n % 2] / self.cover[n % 2] for n, edge in enumerate(corners))
            seen = image.resize(self.target, _resampling(interpolation), box=(x0, y0, x1, y1))
        return seen.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.flipped else seen

    def resize(self, image: Image.Image, interpolation: str) -> Image.Image:
        """Do the part of the work that all crops and flips share."""
        return image.resize(self.cover, _resampling(interpolation))


def _resampling(interpolation: str) -> Image.Resampling:
    return Image.Resampling[interpolation.removesuffix("_exact").upper()]  # Pillow's nearest is the exact one


def covering_size(original: Size, target: Size) -> Size:
    """Return the smallest size of the original's shape that covers the target."""
    (width, height), (target_width, target_height) = original, target
    if width * target_height >= height * target_width:
        return width * target_height // height, target_height
    return target_width, height * target_width // width


def choose_view(original: Size, target: Size, rng: random.Random | None, flipped: bool, places: int = 0) -> View:
    """Place the crop at one of `crop_offsets`, or without `rng` in the middle."""
    if rng:
        left, top = map(rng.choice, crop_offsets(original, target, places))
    else:
        left, top = (round(slack / 2) for slack in _slack(original, target))
    return View(original, target, left, top, flipped)


def crop_offsets(original: Size, target: Size, places: int) -> list[Sequence[int]]:
    """List where a crop may begin, across and down: at `places` places from end to end, or with 0 anywhere."""
    offsets: list[Sequence[int]] = []
    for slack, side in zip(_slack(original, target), target, strict=True):
        gaps = max(places - 1, math.ceil(slack / side))  # a panorama gets more, so that all of it is seen
        is_spaced = places and gaps < slack
        offsets.append([round(gap * slack / gaps) for gap in range(gaps + 1)] if is_spaced else range(slack + 1))
    return offsets


def _slack(original: Size, target: Size) -> Size:
    """Return how far the crop can move, across and down."""
    cover = covering_size(original, target)
    return cover[0] - target[0], cover[1] - target[1]
