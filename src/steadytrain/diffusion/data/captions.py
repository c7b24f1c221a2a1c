"""From an image's own caption to the text that the model reads."""

import random
from collections.abc import Callable
from typing import NamedTuple

from steadytrain.diffusion.options import ImageOptions


class CaptionLimit(NamedTuple):
    """How much of a caption a model reads."""

    tokens: int
    remedy: str  # what would let it read more, if anything
    count_tokens: Callable[[list[str]], list[int]]


def with_caption_prefix(caption: str, options: ImageOptions) -> str:
    if not (prefix := (options.caption_prefix or "").strip()):
        return caption
    return f"{prefix} {caption}" if caption else prefix.rstrip(", ")


def shuffled_tags(caption: str, options: ImageOptions, rng: random.Random) -> str:
    """Shuffle the parts between commas. Those of the prefix are among the `keep_tokens`, as in kohya's scripts."""
    tags = [tag.strip() for tag in caption.split(",") if tag.strip()]
    kept = max(0, options.keep_tokens - (options.caption_prefix or "").count(","))
    return ", ".join(tags[:kept] + rng.sample(tags[kept:], len(tags[kept:])))
