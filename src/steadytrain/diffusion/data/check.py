"""The one report on the training images, made before any model loads."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy

from steadytrain.core.console import first_few, say, with_progress
from steadytrain.core.errors import InputError
from steadytrain.diffusion.data.captions import CaptionLimit, with_caption_prefix
from steadytrain.diffusion.data.columns import PairedImage
from steadytrain.diffusion.data.decode import BadImageError, ImageFacts, verify_image
from steadytrain.diffusion.data.masks import MASK_ENDING, mask_extremes, mask_stem
from steadytrain.diffusion.data.sources import ImageSet
from steadytrain.diffusion.options import ImageOptions

MAX_IMAGES_CHECKED_AT_START = 10_000
_NAMES_IN_REPORT = 20


class _Findings(NamedTuple):
    broken: dict[int, str]  # with the cause
    uncaptioned: list[int]
    sizes: dict[int, tuple[int, int]]
    dark: list[int]
    mask_ranges: dict[int, tuple[int, int]]  # the darkest and the lightest of each mask


def check_images(
    images: ImageSet,
    *,
    skip_bad: bool,
    resolution: int = 0,
    by_area: bool = False,
    masked: bool = False,
    needs_a_mask: bool = False,
    limit: CaptionLimit | None = None,
) -> ImageSet:
    """Print what is wrong with a set, and give the images that can be used.

    Images are too small if their short side is below `resolution`, or with `by_area` their area below its square's.
    Of a set above MAX_IMAGES_CHECKED_AT_START no file is opened, so reading from it may still raise BadImageError.
    """
    survey = images.survey()
    missing = set(survey.missing)
    checked = len(images) <= MAX_IMAGES_CHECKED_AT_START
    if checked:
        found = _inspect_images(images, [index for index in range(len(images)) if index not in missing], masked)
    else:
        found = _Findings({}, [index for index in survey.empty_captions if index not in missing], {}, [], {})
    broken = found.broken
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
    sides = {index: math.sqrt(math.prod(size)) if by_area else min(size) for index, size in found.sizes.items()}
    small = sorted((index for index, side in sides.items() if side < resolution), key=sides.__getitem__)
    uncaptioned = "empty captions, trained on as they are"
    if survey.default_caption:
        uncaptioned = f"without a caption, trained on with {survey.default_caption!r}"
    unmasked = [index for index, (darkest, _) in found.mask_ranges.items() if darkest == 255]
    doubts = {
        uncaptioned: found.uncaptioned,
        f"enlarged, as they are smaller than --resolution {resolution}": small,
        "nearly black (10- to 14-bit data in a 16-bit file must be scaled to the full range)": found.dark,
        "without a mask, so that all of the image counts": unmasked,
        "with a black mask, so that nothing is learned": [i for i, (_, top) in found.mask_ranges.items() if not top],
    }
    if limit:
        cut = f"cut at {limit.tokens} tokens" + (f" ({limit.remedy})" if limit.remedy else "")
        doubts[f"captions {cut}"] = _with_cut_captions(images, list(found.sizes), limit)
    for doubt, indices in doubts.items():
        if indices:
            sizes = found.sizes if indices is small else None
            lines.append(f"  {doubt} ({len(indices):,}): {_image_names(images, indices, sizes=sizes)}")
    for reason, names in survey.left_out.items():
        if names:
            lines.append(f"  left out, {reason} ({len(names):,}): {first_few(names, _NAMES_IN_REPORT)}")
    for reason, names in (survey.unread | _unread_masks(images, survey.mask_files, masked)).items():
        lines.append(f"  not read, {reason} ({len(names):,}): {first_few(names)}")
    lines += [f"  {notice}" for notice in survey.notices]
    if not checked:
        lines.append(f"  with more than {MAX_IMAGES_CHECKED_AT_START:,} images, each file is checked when it is read")
        lines += [f"  long captions are not counted, but are {cut}"] if limit else []
    encoding = sys.stdout.encoding or "utf-8"  # which may be unable to spell a file's name
    say("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))

    if needs_a_mask and unmasked and len(unmasked) == len(found.mask_ranges):
        raise InputError(
            f"--masked_loss: no image in {images.description} has a mask. Save them with an alpha channel, put a "
            f"NAME{MASK_ENDING} beside each, or drop the flag."
        )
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


def check_training_images(
    images: ImageSet, options: ImageOptions, limit: CaptionLimit | None = None, needs_a_mask: bool = False
) -> ImageSet:
    """Check a set as the flags ask."""
    with_prefix = limit and limit._replace(
        count_tokens=lambda texts: limit.count_tokens([with_caption_prefix(text, options) for text in texts])
    )
    return check_images(
        images,
        skip_bad=options.skip_bad_samples,
        resolution=options.resolution,
        by_area=options.aspect_buckets,
        masked=options.masked_loss,
        needs_a_mask=needs_a_mask,
        limit=with_prefix,
    )


def _with_cut_captions(images: ImageSet, indices: Sequence[int], limit: CaptionLimit) -> list[int]:
    texts = list({text for index in indices for text in images.captions(index)})
    counts = dict(zip(texts, limit.count_tokens(texts) if texts else [], strict=True))
    return [index for index in indices if any(counts.get(text, 0) > limit.tokens for text in images.captions(index))]


def _unread_masks(images: ImageSet, masks: Mapping[str, str], masked: bool) -> dict[str, list[str]]:
    if masks and not masked:
        return {"masks, which --masked_loss applies": list(masks.values())}
    stems = {mask_stem(images.name(index)) for index in range(len(images))} if masks else set()
    orphans = [name for stem, name in masks.items() if stem not in stems]
    return {"masks without a training image of their name": orphans} if orphans else {}


def _inspect_images(images: ImageSet, indices: Sequence[int], masked: bool) -> _Findings:
    found = _Findings({}, [], {}, [], {})
    pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))  # decoders release the interpreter's lock
    try:
        results = with_progress(
            pool.map(partial(_inspect_image, images, masked), indices), "Checking images", len(indices)
        )
        for index, result in zip(indices, results, strict=True):
            if isinstance(result, str):
                found.broken[index] = result
                continue
            facts, is_captioned, mask_range = result
            if mask_range:
                found.mask_ranges[index] = mask_range
            found.sizes[index] = facts.size
            if facts.is_dark:
                found.dark.append(index)
            if not is_captioned:
                found.uncaptioned.append(index)
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the rest
    return found


def _inspect_image(images: ImageSet, masked: bool, index: int) -> tuple[ImageFacts, bool, tuple[int, int] | None] | str:
    try:
        facts = verify_image(data := images.read(index), name := images.name(index))
        for column, cell in images.columns(index).items():
            if isinstance(cell, PairedImage):
                verify_image(cell.data, f"{name}: its '{column}', {cell.name}")
        extremes = mask_extremes(PairedImage(name, data), images.mask_file(index)) if masked else None
        return facts, not images.lacks_caption(index), extremes
    except BadImageError as error:
        return str(error)


def _image_names(
    images: ImageSet,
    indices: Sequence[int],
    shown: int = _NAMES_IN_REPORT,
    sizes: Mapping[int, tuple[int, int]] | None = None,
) -> str:
    names = [images.name(index) + (" ({}x{})".format(*sizes[index]) if sizes else "") for index in indices[:shown]]
    return first_few(names + [""] * (len(indices) - len(names)), shown)
