"""The one report on the training images, made before any model loads."""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy

from steadytrain.core.console import first_few, say, with_progress
from steadytrain.core.errors import InputError
from steadytrain.diffusion.data.decode import BadImageError, verify_image
from steadytrain.diffusion.data.sources import ImageSet

MAX_IMAGES_CHECKED_AT_START = 10_000
_NAMES_IN_REPORT = 20


def check_images(images: ImageSet, *, skip_bad: bool) -> ImageSet:
    """Print what is wrong with a set, and give the images that can be used.

    Of a set above MAX_IMAGES_CHECKED_AT_START no file is opened, so reading from it may still raise BadImageError.
    """
    survey = images.survey()
    missing = set(survey.missing)
    checked = len(images) <= MAX_IMAGES_CHECKED_AT_START
    if checked:
        broken, empty = _inspect_images(images, [index for index in range(len(images)) if index not in missing])
    else:
        broken, empty = {}, [index for index in survey.empty_captions if index not in missing]
    bad = sorted(missing | broken.keys())

    lines = [f"Images in {images.description}: {len(images) - len(bad):,} usable"]
    if broken:
        lines.append(f"  broken ({len(broken):,}):")
        lines += [f"    {cause}" for cause in list(broken.values())[:_NAMES_IN_REPORT]]
        if len(broken) > _NAMES_IN_REPORT:
            lines.append(f"    and {len(broken) - _NAMES_IN_REPORT:,} more")
    if missing:
        lines.append(
            f"  missing, though the metadata lists them ({len(missing):,}): {_image_names(images, survey.missing)}"
        )
    if empty:
        lines.append(f"  empty captions, trained on as they are ({len(empty):,}): {_image_names(images, empty)}")
    for reason, names in survey.left_out.items():
        if names:
            lines.append(f"  left out, {reason} ({len(names):,}): {first_few(names, _NAMES_IN_REPORT)}")
    if not checked:
        lines.append(f"  with more than {MAX_IMAGES_CHECKED_AT_START:,} images, each file is checked when it is read")
    encoding = sys.stdout.encoding or "utf-8"  # which may be unable to spell a file's name
    say("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))

    if not bad:
        return images
    summary = f"{len(bad):,} of {len(images):,} images in {images.description} are broken or missing"
    summary += f": {_image_names(images, bad, shown=5)}."
    if len(bad) == len(images):
        raise InputError(
            f"{summary} --skip_bad_samples would leave nothing to train on; repair the files or the paths."
        )
    if not skip_bad:
        raise InputError(f"{summary} Repair or remove them, or pass --skip_bad_samples to train without them.")
    return images.select(numpy.delete(numpy.arange(len(images)), bad))


def _inspect_images(images: ImageSet, indices: Sequence[int]) -> tuple[dict[int, str], list[int]]:
    """Give the cause for each broken image, and the images with an empty caption."""
    broken, empty = {}, []
    pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))  # decoders release the interpreter's lock
    try:
        results = pool.map(partial(_inspect_image, images), indices)
        for index, (cause, captioned) in zip(
            indices, with_progress(results, "Checking images", len(indices)), strict=True
        ):
            if cause:
                broken[index] = cause
            elif not captioned:
                empty.append(index)
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the rest
    return broken, empty


def _inspect_image(images: ImageSet, index: int) -> tuple[str | None, bool]:
    try:
        verify_image(images.read(index), images.name(index))
        return None, any(images.captions(index))
    except BadImageError as error:
        return str(error), False


def _image_names(images: ImageSet, indices: Sequence[int], shown: int = _NAMES_IN_REPORT) -> str:
    names = [images.name(index) for index in indices[:shown]]
    return first_few(names + [""] * (len(indices) - len(names)), shown)
