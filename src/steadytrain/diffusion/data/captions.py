"""From an image's own caption to the text that the model reads."""

import random
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from steadytrain.core.console import first_few
from steadytrain.core.errors import InputError
from steadytrain.diffusion.data.decode import BadImageError
from steadytrain.diffusion.data.sources import ImageSet
from steadytrain.diffusion.options import ImageOptions

_TRIGGER_PLACE = re.compile(r"\[trigger(?:[_ ]?word)?\]", re.IGNORECASE)
# Captioners that decode their special tokens leave these, and T5 would read `</s>` as the end of the text.
_SPECIAL_TOKENS = re.compile(r" *(?:(?:</?s>|<(?:pad|unk|bos|eos|end_of_\w+)>|\[(?:CLS|SEP|PAD)\]|<\|\w+\|>) *)+")
_SENTENCE_ENDS = (".", "!", "?", '"', "\u201d", "\u3002")


class CaptionLimit(NamedTuple):
    """How much of a caption a model reads."""

    tokens: int
    remedy: str  # what would let it read more, if anything
    count_tokens: Callable[[list[str]], list[int]]


def captions_to_draw_from(images: ImageSet, index: int, options: ImageOptions) -> list[str]:
    """Give at least one caption, without what only belongs to the way in which it was saved."""
    captions = _cleaned(images, index, options)
    if captions == [options.subject_prompt]:
        return captions
    if options.caption_lines == "tags":
        captions = [", ".join(filter(None, (line.strip(", ") for line in _lines(text)))) for text in captions]
    elif options.caption_lines == "captions":
        captions = [line for text in captions for line in _lines(text)]
    if options.reads_caption_files and images.caption_origin(index) != "folder name":
        captions = [_with_subject(text, (options.subject_prompt or "").strip()) for text in captions]
    return captions


def finished_caption(caption: str, options: ImageOptions, rng: random.Random | None = None) -> str:
    """Add the trigger word and the prefix. With `rng`, shuffle the tags if that is asked for."""
    prefix, trigger = (options.caption_prefix or "").strip(), _trigger_of(options)
    has_place = options.data_rules > 1 and trigger and _TRIGGER_PLACE.search(caption)
    if has_place and trigger == prefix.rstrip(", "):
        prefix = ""
    if rng and options.shuffle_caption:
        kept = options.keep_tokens - prefix.count(",")  # the prefix's parts count too, as in kohya's scripts
        if options.reads_caption_files and (subject := options.subject_prompt) and caption.startswith(subject):
            kept = max(kept, len(_tags(subject)))
        tags, kept = _tags(caption), max(0, kept)
        caption = ", ".join(tags[:kept] + rng.sample(tags[kept:], len(tags[kept:])))
    if has_place:
        caption = _TRIGGER_PLACE.sub(lambda _: trigger, caption)
    if not prefix:
        return caption
    return f"{prefix} {caption}" if caption else prefix.rstrip(", ")


def require_clear_captions(images: ImageSet, indices: Collection[int], options: ImageOptions) -> None:
    """Stop if these images' captions need a flag that says what they mean."""
    with_place, with_lines, empty, files = [], [], [], 0
    for index in indices:
        with suppress(BadImageError):  # it is reported when its turn comes
            text = "\n".join(captions := _cleaned(images, index, options))
            with_place += [images.name(index)] if _TRIGGER_PLACE.search(text) else []
            empty += [] if text else [images.name(index)]
            if images.caption_origin(index) == "file" or options.shuffle_caption:
                files += 1
                with_lines += [images.name(index)] if any(map(_is_list, captions)) else []
    if with_place and not _trigger_of(options):
        raise InputError(
            f"Captions in {images.description} have the placeholder [trigger] ({first_few(with_place, 3)}). Give the "
            "word that it stands for with --caption_prefix."
        )
    needs_captions = options.subject_prompt is None and options.hint_column is None and options.caption_dropout < 1
    if needs_captions and 2 * len(empty) > len(indices) and not (options.caption_prefix or options.skip_bad_samples):
        raise InputError(
            f"Most captions in {images.description} are empty ({first_few(empty, 3)}). Write them, give all a text "
            "with --caption_prefix, or pass --skip_bad_samples to train on them as they are."
        )
    if options.caption_lines is None and 2 * len(with_lines) > files:
        raise InputError(
            f"Most captions in {images.description} have several lines (those of {first_few(with_lines, 3)}). "
            "Say what the lines are: --caption_lines tags joins them with commas, --caption_lines captions draws one "
            "of them each time, and --caption_lines one keeps them as one text."
        )


def _cleaned(images: ImageSet, index: int, options: ImageOptions) -> list[str]:
    captions = list(images.captions(index))
    if options.data_rules == 1 or captions == [options.subject_prompt]:
        return captions
    cleaned = (_SPECIAL_TOKENS.sub(" ", text).strip() if "<" in text else text for text in captions)
    return list(filter(None, cleaned)) or [options.subject_prompt or ""]


def _trigger_of(options: ImageOptions) -> str:
    words = ((word or "").strip().rstrip(", ") for word in (options.subject_prompt, options.caption_prefix))
    return next((word for word in words if word and not _TRIGGER_PLACE.search(word)), "")


def _with_subject(caption: str, subject: str) -> str:
    is_named = re.search(rf"(?<![A-Za-z0-9]){re.escape(subject.rstrip(',. '))}(?![A-Za-z0-9])", caption, re.IGNORECASE)
    return caption if is_named or not subject or _TRIGGER_PLACE.search(caption) else f"{subject.rstrip(',')}, {caption}"


def _tags(caption: str) -> list[str]:
    return [tag.strip() for tag in caption.split(",") if tag.strip()]


def _lines(caption: str) -> list[str]:
    """Paragraphs, which have blank lines between them and are longer than tags, stay together."""
    lines = [line.strip() for line in caption.split("\n") if line.strip()]
    is_prose = "\n\n" in caption and any(len(line.split()) > 3 or line.endswith(_SENTENCE_ENDS) for line in lines)
    return [caption] if is_prose or not lines else lines


def _is_list(caption: str) -> bool:
    """Tell several lines from prose that an editor has wrapped, whose sentences run on into the next line."""
    breaks = list(pairwise(_lines(caption)))
    runs_on = any(
        not line.endswith(_SENTENCE_ENDS) and line.count(" ") > 3 and rest[0].islower() for line, rest in breaks
    )
    return bool(breaks) and not (runs_on and caption.endswith(_SENTENCE_ENDS))
