"""The part of an image that the model sees: resized to cover a target size, perhaps mirrored, then cropped."""

import random
from typing import NamedTuple

from PIL import Image

Size = tuple[int, int]  # width, height


class View(NamedTuple):
    """`left` and `top` are measured in the resized and mirrored image, which is what SDXL is told."""

    original: Size
    target: Size
    left: int
    top: int
    flipped: bool

    def render(self, image: Image.Image, interpolation: str) -> Image.Image:
        """Resize only the cropped part, so that a long thin image costs no more than any other."""
        cover = covering_size(self.original, self.target)
        left = cover[0] - self.target[0] - self.left if self.flipped else self.left
        corners = (left, self.top, left + self.target[0], self.top + self.target[1])
        x0, y0, x1, y1 = (edge * image.size[n % 2] / cover[n % 2] for n, edge in enumerate(corners))
        method = Image.Resampling[interpolation.removesuffix("_exact").upper()]  # Pillow's nearest is the exact one
        seen = image.resize(self.target, method, box=(x0, y0, x1, y1))
        return seen.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.flipped else seen


def covering_size(original: Size, target: Size) -> Size:
    """Return the smallest size of the original's shape that covers the target."""
    (width, height), (target_width, target_height) = original, target
    if width * target_height >= height * target_width:
        return width * target_height // height, target_height
    return target_width, height * target_width // width


def choose_view(original: Size, target: Size, rng: random.Random | None, flipped: bool) -> View:
    return View(original, target, *crop_corner(original, target, rng), flipped)


def crop_corner(original: Size, target: Size, rng: random.Random | None) -> tuple[int, int]:
    """Place the crop at random, or without `rng` in the middle."""
    left, top = (rng.randint(0, slack) if rng else round(slack / 2) for slack in crop_slack(original, target))
    return left, top


def crop_slack(original: Size, target: Size) -> Size:
    """Return how far the crop can move, across and down."""
    cover = covering_size(original, target)
    return cover[0] - target[0], cover[1] - target[1]
