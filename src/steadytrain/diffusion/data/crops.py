"""The part of an image that the model sees: resized to cover a target size, perhaps mirrored, then cropped."""

import math
import random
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


def choose_view(original: Size, target: Size, rng: random.Random | None, flipped: bool) -> View:
    """Place the crop at random, or without `rng` in the middle."""
    left, top = (rng.randint(0, slack) if rng else round(slack / 2) for slack in crop_slack(original, target))
    return View(original, target, left, top, flipped)


def crop_slack(original: Size, target: Size) -> Size:
    """Return how far the crop can move, across and down."""
    cover = covering_size(original, target)
    return cover[0] - target[0], cover[1] - target[1]
