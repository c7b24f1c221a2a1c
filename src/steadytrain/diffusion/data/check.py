"""The one report on the training images, made before any model loads."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy

from steadytrain.core.console import first_few, say, with_progress
from steadytrain.core.data.tally import NAMES_KEPT_PER_REASON, Tally
from steadytrain.core.data.walk import folded_stem, folder_prefix
from steadytrain.core.errors import InputError
from steadytrain.diffusion.data.captions import (
    CaptionLimit,
    captions_to_draw_from,
    finished_caption,
    require_clear_captions,
)
from steadytrain.diffusion.data.columns import PairedImage
from steadytrain.diffusion.data.decode import BadImageError, ImageFacts, decode_hint, has_alpha, verify_image
from steadytrain.diffusion.data.masks import MASK_ENDING, mask_extremes, mask_stem
from steadytrain.diffusion.data.sources import ImageSet, ImageSurvey
from steadytrain.diffusion.options import ImageOptions

MAX_IMAGES_CHECKED_AT_START = 10_000
IMAGES_CHECKED_OF_A_LARGER_SET = 100  # for the faults that a whole set has
_UNSCALED = "nearly black, as 10- to 14-bit data in a 16-bit file is; scale it to the full range, or to 8 bits"


class _Inspected(NamedTuple):
    image: ImageFacts
    paired: list[ImageFacts]
    lacks_caption: bool
    mask_range: tuple[int, int] | None  # its darkest and lightest value


def check_images(
    images: ImageSet, options: ImageOptions, limit: CaptionLimit | None = None, needs_a_mask: bool = False
) -> ImageSet:
    """Print what is wrong with a set, and give the images that can be used.

    Of a set above MAX_IMAGES_CHECKED_AT_START few files are opened, so reading from it may still raise BadImageError.
    """
    survey, is_strict = images.survey(), options.data_rules > 1
    present = numpy.delete(numpy.arange(len(images)), list(survey.missing))
    is_large = len(images) > MAX_IMAGES_CHECKED_AT_START
    stride = max(1, len(present) // IMAGES_CHECKED_OF_A_LARGER_SET) if is_large else 1
    found, broken = _inspect_images(images, present[::stride].tolist(), options)
    inspected, unscaled = list(found), _unscaled(images, found) if is_strict else {}
    if is_large:
        if 2 * len(unscaled) > len(found):
            raise InputError(f"Most images in {images.description} are like {next(iter(unscaled.values()))}.")
        found, broken = {}, {}
    elif is_strict:
        broken |= unscaled | (_masks_of_others(images, found) if survey.default_caption else {})
    found = {index: facts for index, facts in found.items() if index not in broken}
    bad = sorted({*survey.missing, *broken})

    report = f"Images in {images.description}: {len(images) - len(bad):,} usable"
    if broken:
        report += f"\n  broken ({len(broken):,}):"
        report += "".join(f"\n    {cause}" for cause in list(broken.values())[:NAMES_KEPT_PER_REASON])
        if len(broken) > NAMES_KEPT_PER_REASON:
            report += f"\n    and {len(broken) - NAMES_KEPT_PER_REASON:,} more"
    uncaptioned = [index for index, facts in found.items() if facts.lacks_caption]
    if is_large:
        uncaptioned = sorted(set(survey.empty_captions) - set(survey.missing))
    report += _doubts(images, survey, uncaptioned, found, options, limit).lines()
    report += Tally(survey.overlooked | survey.left_out).lines("left out, ")
    report += Tally(survey.unread | _unread_masks(images, survey.mask_files, options.masked_loss)).lines(
        "not read, ", 5
    )
    report += "".join(f"\n  {notice}" for notice in survey.notices)
    if is_large:
        report += f"\n  with more than {MAX_IMAGES_CHECKED_AT_START:,} images, each file is checked when it is read"
        report += f"\n  long captions are not counted, but are {_cut_at(limit)}" if limit else ""
    say(report)

    if needs_a_mask and (ranges := {facts.mask_range for facts in found.values()}) in ({(255, 255)}, {(0, 0)}):
        fault = "has a mask" if (255, 255) in ranges else "has a mask that is not all black"
        raise InputError(
            f"--masked_loss: no image in {images.description} {fault}. Save them with an alpha channel, put a "
            f"NAME{MASK_ENDING} beside each, or drop the flag."
        )
    if bad:
        _require_leave_to_skip(images, bad, broken, options.skip_bad_samples)
    if is_strict and (overlooked := Tally(survey.overlooked)) and not options.skip_bad_samples:
        raise InputError(
            f"{len(overlooked):,} of the images in {images.description} would be left out:{overlooked.lines(shown=5)}\n"
            "Mend that, move them away, or pass --skip_bad_samples to train without them."
        )
    if is_strict:
        require_clear_captions(images, inspected, options)
    return images.select(numpy.delete(numpy.arange(len(images)), bad)) if bad else images


def _require_leave_to_skip(images: ImageSet, bad: Sequence[int], broken: Mapping[int, str], skip: bool) -> None:
    summary = f"{len(bad):,} of {len(images):,} images in {images.description} are broken or missing"
    summary += f": {first_few([images.name(index) for index in bad])}."
    example = f"\n  {next(iter(broken.values()))}" if broken else ""
    if len(bad) == len(images):
        raise InputError(
            f"{summary} --skip_bad_samples would leave nothing to train on; repair the files or the paths.{example}"
        )
    if not skip:
        raise InputError(f"{summary} Repair or remove them, or pass --skip_bad_samples to train without them.{example}")


def _doubts(
    images: ImageSet,
    survey: ImageSurvey,
    uncaptioned: Iterable[int],
    found: Mapping[int, _Inspected],
    options: ImageOptions,
    limit: CaptionLimit | None,
) -> Tally:
    without_caption = "empty captions, trained on as they are"
    if survey.default_caption:
        without_caption = f"without a caption, trained on with {survey.default_caption!r}"
    masks = {index: facts.mask_range for index, facts in found.items() if facts.mask_range}
    doubts = {
        "missing, though the metadata lists them": survey.missing,
        without_caption: uncaptioned,
        "nearly black": [index for index, facts in found.items() if facts.image.is_dark],
        "without a mask, so that all of the image counts": [index for index, (low, _) in masks.items() if low == 255],
        "with a black mask, so that nothing is learned": [index for index, (_, high) in masks.items() if not high],
    }
    if limit:
        doubts[f"captions {_cut_at(limit)}"] = _with_cut_captions(images, found, options, limit)
    tally = Tally({doubt: map(images.name, indices) for doubt, indices in doubts.items()})
    sizes = {index: facts.image.size for index, facts in found.items()}
    sides = {
        index: math.sqrt(math.prod(size)) if options.aspect_buckets else min(size) for index, size in sizes.items()
    }
    for index in sorted((index for index in sides if sides[index] < options.resolution), key=sides.__getitem__):
        doubt = f"enlarged, as they are smaller than --resolution {options.resolution}"
        tally.add(doubt, images.name(index), "{}x{}".format(*sizes[index]))
    return tally


def _cut_at(limit: CaptionLimit) -> str:
    return f"cut at {limit.tokens} tokens" + (f" ({limit.remedy})" if limit.remedy else "")


def _with_cut_captions(
    images: ImageSet, indices: Iterable[int], options: ImageOptions, limit: CaptionLimit
) -> list[int]:
    captions = {
        index: [finished_caption(text, options) for text in captions_to_draw_from(images, index, options)]
        for index in indices
    }
    texts = list({text for choices in captions.values() for text in choices})
    counts = dict(zip(texts, limit.count_tokens(texts) if texts else [], strict=True))
    return [index for index, choices in captions.items() if any(counts[text] > limit.tokens for text in choices)]


def _unread_masks(images: ImageSet, masks: Mapping[str, str], masked: bool) -> dict[str, list[str]]:
    if not masked:
        return {"masks, which --masked_loss applies": list(masks.values())}
    stems = {mask_stem(images.name(index)) for index in range(len(images))} if masks else set()
    return {"masks without a training image of their name": [name for stem, name in masks.items() if stem not in stems]}


def _unscaled(images: ImageSet, found: Mapping[int, _Inspected]) -> dict[int, str]:
    """One dark picture among a column's 16-bit ones is a night scene. If most are dark, the scale is wrong."""
    causes: dict[int, str] = {}
    for place, owner in enumerate(["", *(f"its '{column}' is " for column in images.extra.images)]):
        column = {index: [facts.image, *facts.paired][place] for index, facts in found.items()}
        deep = [index for index, facts in column.items() if facts.has_16_bits]
        if 2 * len(dark := [index for index in deep if column[index].is_dark]) > len(deep):
            causes |= {index: f"{images.name(index)}: {owner}{_UNSCALED}" for index in dark}
    return causes


def _masks_of_others(images: ImageSet, found: Mapping[int, _Inspected]) -> dict[int, str]:
    """Find, whatever it is called, a folder of black and white images that have the names and sizes of photos."""
    twins = {index: (folded_stem(images.name(index)), facts.image.size) for index, facts in found.items()}
    photos = {twins[index] for index, facts in found.items() if not facts.image.is_black_and_white}
    folders = defaultdict(list)
    for index in found:
        folders[folder_prefix(images.name(index))].append(index)

    def is_mask(index: int) -> bool:
        is_twin = found[index].image.is_black_and_white and twins[index] in photos
        return is_twin and images.caption_origin(index) != "file"

    masks = (index for indices in folders.values() if all(map(is_mask, indices)) for index in indices)
    return {index: f"{images.name(index)}: it looks like the mask of a photo of its name" for index in masks}


def _inspect_images(
    images: ImageSet, indices: Sequence[int], options: ImageOptions
) -> tuple[dict[int, _Inspected], dict[int, str]]:
    """Give what was found in the sound images, and the cause for each broken one."""
    pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))  # decoders release the interpreter's lock
    try:
        results = pool.map(partial(_inspect_image, images, options), indices)
        outcomes = dict(zip(indices, with_progress(results, "Checking images", len(indices)), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the rest
    broken = {index: outcome for index, outcome in outcomes.items() if isinstance(outcome, str)}
    return {index: outcome for index, outcome in outcomes.items() if not isinstance(outcome, str)}, broken


def _inspect_image(images: ImageSet, options: ImageOptions, index: int) -> _Inspected | str:
    try:
        facts, paired = verify_image(data := images.read(index), name := images.name(index)), []
        for column, cell in images.columns(index).items():
            if isinstance(cell, PairedImage):
                paired.append(verify_image(cell.data, title := f"{name}: its '{column}', {cell.name}"))
                if column == options.hint_column and has_alpha(cell.data, title):
                    decode_hint(cell.data, title)
        extremes = mask_extremes(PairedImage(name, data), images.mask_file(index)) if options.masked_loss else None
        return _Inspected(facts, paired, images.lacks_caption(index), extremes)
    except BadImageError as error:
        return str(error)
