"""Aspect buckets: a few sizes of about the same area, so that images keep their shape and still share batches."""

import math
from collections.abc import Sequence

import numpy as np

from steadytrain.core.console import with_progress
from steadytrain.diffusion.data.crops import Size
from steadytrain.diffusion.data.decode import BadImageError
from steadytrain.diffusion.data.sources import ImageSet


def bucket_sizes(resolution: int, multiple: int, longest_side: int) -> list[Size]:
    """List the sizes from 4:1 to 1:4 with at most the square's area. Sides move by 64 pixels, or less if small."""
    stride = max(1, min(64, resolution // 8) // multiple) * multiple
    sizes = {(resolution, resolution)}
    for long_side in range((resolution // stride + 1) * stride, min(2 * resolution, longest_side) + 1, stride):
        if short_side := resolution**2 // long_side // stride * stride:
            sizes |= {(long_side, short_side), (short_side, long_side)}
    return sorted(sizes)


def assign_buckets(images: ImageSet, sizes: Sequence[Size]) -> np.ndarray:
    """Give each image the index of the size that is closest to its shape. Only the files' headers are read."""
    shapes = [math.log(width / height) for width, height in sizes]
    buckets = np.empty(len(images), dtype=np.int16)
    for index in with_progress(range(len(images)), "Measuring images"):
        try:
            width, height = images.size(index)
        except BadImageError:
            width = height = 1  # it is reported when its turn comes
        distances = [abs(shape - math.log(width / height)) for shape in shapes]
        buckets[index] = distances.index(min(distances))
    return buckets


def group_by_bucket(order: np.ndarray, buckets: np.ndarray, step_size: int, rng: np.random.Generator) -> np.ndarray:
    """Make steps of one bucket each. Where a bucket runs out the next fills the step, so no image is left over."""
    ranking = rng.permutation(int(buckets.max()) + 1)
    order = order[np.argsort(ranking[buckets[order]], kind="stable")]
    whole = len(order) // step_size * step_size
    return np.concatenate([rng.permutation(order[:whole].reshape(-1, step_size)).ravel(), order[whole:]])
