"""Aspect buckets: a few sizes of about the same area, so that images keep their shape and still share batches."""

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from steadytrain.core.console import say, with_progress
from steadytrain.core.data.cache import TensorCache, cache_key
from steadytrain.core.errors import InputError
from steadytrain.core.files import real_path
from steadytrain.diffusion.data.crops import Size
from steadytrain.diffusion.data.decode import BadImageError
from steadytrain.diffusion.data.sources import ImageSet
from steadytrain.diffusion.options import ImageOptions

SIZE_STORE_BYTES = 2e9  # at 16 bytes an image
MOST_SIZES_KEPT = 5_000_000  # of one set's earlier files and other selections


def training_sizes(options: ImageOptions, multiple: int, most_tokens_a_side: int | None) -> list[Size]:
    """List the sizes to train at, for a model that makes one token of `multiple` by `multiple` pixels."""
    for width, height in options.bucket_list:
        if width % multiple or height % multiple or not 0 < width * height <= 16384**2:
            raise InputError(f"A bucket of {height},{width} does not suit this model. Use multiples of {multiple}.")
    if options.bucket_list:
        return options.bucket_list
    longest_side = multiple * (most_tokens_a_side or options.resolution)
    resolution = options.resolution // multiple * multiple
    if not multiple <= resolution <= longest_side:
        limit = f"at least {multiple}" if resolution < multiple else f"at most {longest_side}"
        raise InputError(f"--resolution must be {limit} for this model, not {options.resolution}.")
    if resolution != options.resolution:
        say(f"--resolution {options.resolution} is rounded down to {resolution}, a multiple of {multiple}.")
    return bucket_sizes(resolution, multiple, longest_side) if options.aspect_buckets else [(resolution, resolution)]


def bucket_sizes(resolution: int, multiple: int, longest_side: int) -> list[Size]:
    """List the sizes from 4:1 to 1:4 with at most the square's area. Sides move by 64 pixels, or less if small."""
    stride = max(1, min(64, resolution // 8) // multiple) * multiple
    sizes = {(resolution, resolution)}
    for long_side in range((resolution // stride + 1) * stride, min(2 * resolution, longest_side) + 1, stride):
        if short_side := resolution**2 // long_side // stride * stride:
            sizes |= {(long_side, short_side), (short_side, long_side)}
    return sorted(sizes)


def assign_buckets(images: ImageSet, sizes: Sequence[Size], cache: Path | None = None, program: str = "") -> np.ndarray:
    """Give each image the index of the size that is closest to its shape. Only the files' headers are read."""
    indices = np.arange(len(images))
    measured = _remembered_sizes(images, cache / "image-sizes", program) if cache else _measure(images, indices)
    distinct, places = np.unique(measured, return_inverse=True)
    shapes = np.array([math.log(width / height) for width, height in sizes])
    ratios = (math.log((size >> 32) / (size & 0xFFFFFFFF)) if size else 0.0 for size in distinct.tolist())
    return np.array([np.abs(shapes - ratio).argmin() for ratio in ratios], dtype=np.int16)[places]


def _measure(images: ImageSet, indices: np.ndarray) -> np.ndarray:
    """Give each width and height as one number, and 0 for a bad image, which is reported when its turn comes."""
    sizes = np.zeros(len(indices), dtype=np.int64)
    for place, index in enumerate(with_progress(map(int, indices), "Measuring images", len(indices))):
        try:
            width, height = images.size(index)
        except BadImageError:
            continue
        sizes[place] = width << 32 | height
    return sizes


def _remembered_sizes(images: ImageSet, folder: Path, program: str) -> np.ndarray:
    """Measure only the images that are new or changed. Ranks take turns, so the later ones find all of them."""
    if not len(images) or images.stamp(0) is None:
        return _measure(images, np.arange(len(images)))
    stamps = (int((images.stamp(index) or "")[:15], 16) for index in range(len(images)))
    keys = np.fromiter(with_progress(stamps, "Looking for changed images", len(images)), np.int64, len(images))
    store, entry = TensorCache(folder, SIZE_STORE_BYTES), cache_key(real_path(Path(images.description)), program)
    with contextlib.ExitStack() as turn:
        with contextlib.suppress(OSError, NotImplementedError):  # without locks, work is only done twice
            folder.mkdir(parents=True, exist_ok=True)
            turn.enter_context(FileLock(folder / f"{entry}.lock"))
        known = stored[0].numpy() if (stored := store.get(entry)) else np.zeros((2, 1), dtype=np.int64)
        nearest = np.searchsorted(known[0], keys).clip(max=known.shape[1] - 1)
        sizes = np.where(known[0, nearest] == keys, known[1, nearest], 0)
        unknown = np.flatnonzero(sizes == 0)
        sizes[unknown] = _measure(images, unknown)
        if len(new := unknown[sizes[unknown] > 0]):
            is_bloated = known.shape[1] > max(MOST_SIZES_KEPT, 2 * len(keys))
            known = np.stack([keys, sizes]) if is_bloated else np.hstack([known, np.stack([keys[new], sizes[new]])])
            store.put(entry, [torch.from_numpy(known[:, known[0].argsort()])])
    return sizes


def group_by_bucket(order: np.ndarray, buckets: np.ndarray, step_size: int, rng: np.random.Generator) -> np.ndarray:
    """Make steps of one bucket each. Where a bucket runs out the next fills the step, so no image is left over."""
    ranking = rng.permutation(int(buckets.max()) + 1)
    order = order[np.argsort(ranking[buckets[order]], kind="stable")]
    whole = len(order) // step_size * step_size
    return np.concatenate([rng.permutation(order[:whole].reshape(-1, step_size)).ravel(), order[whole:]])
