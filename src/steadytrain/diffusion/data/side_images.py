"""Images that other tools leave among the photos, and that are not for training."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Literal, NamedTuple

from steadytrain.core.data.walk import file_suffix, folded_stem, folder_prefix

CLASS_IMAGES = "generated class images"
_MAP = r"(?:mask|matte|annotation|depth|canny|openpose|normalmap|seg|segmentation|control|conditioning|hint)s?"
_ADDED_TO_A_PHOTOS_NAME = re.compile(rf"^mask[-_]|(?:\.(?:jpe?g|png|webp))?(?:[-_.](?:{_MAP}|alpha))?$")
_DECORATION = r"(?:cover|preview|thumb|thumbnail|logo|banner|teaser|icon|folder|grid|overview|contact.sheet)s?"
_MODEL_SUFFIXES = (".safetensors", ".ckpt", ".pt")


class SideImages(NamedTuple):
    kind: str
    pattern: str  # for a name from the root, in any letter case, and in what Python's and Arrow's syntax share
    # A name that photos have too counts only if the image has no caption of its own, and with this evidence.
    evidence: Literal["photos of their names", "models beside them", "left out anyway", "nothing more"] | None = None


SIDE_IMAGES = (
    SideImages("ai-toolkit's control images", r"(?:^|/)_controls/"),
    SideImages("OneTrainer's conditioning images and masks", r"-(?:cond|mask)label\.\w+$"),
    SideImages("kohya's samples", r"_(?:\d{14}_e?\d{6}_\d\d|e?\d{6}_\d\d_\d{14})(?:_\d+)?\.png$"),
    SideImages("ai-toolkit's samples", r"(?:^|/)\d{13}__\d{9}_\d+\.\w+$"),
    SideImages("OneTrainer's samples", r"-training-sample-\d[^/]*$"),
    SideImages("wandb's copies of samples", r"(?:^|/)wandb/.*/media/images/"),
    SideImages(CLASS_IMAGES, r"(?:^|/)class-\d{5,}\.png$|class[^/]*/\d+-[0-9a-f]{40}\.jpg$", "nothing more"),
    SideImages("another trainer's samples", r"(?:^|/)samples?/|[^/]*\.preview\.\w+$", "models beside them"),
    SideImages("masks and hints", rf"(?:^|/)(?:[^/ ]*[-_])?{_MAP}(?:[-_][^/ ]*)?/", "photos of their names"),
    SideImages("masks and hints", rf"[-_.](?:{_MAP}|alpha)\.\w+$|(?:^|/)mask[-_][^/]*$", "photos of their names"),
    SideImages(
        "illustrations", rf"(?:^|/)(?:{_DECORATION}[-_ ]?\d*\.\w+$|(?:assets|docs|figures)/)", "left out anyway"
    ),
)
ANY_SIDE_IMAGE = "(?i)" + "|".join(side.pattern for side in SIDE_IMAGES)


def find_side_images(
    uncaptioned: Collection[str],
    captioned: Collection[str],
    left_out: Collection[str],
    all_names: Callable[[], Iterable[str]],
    other_files: Iterable[str],
) -> dict[str, str]:
    """Give the kind of each side image among these samples, and among the files that are `left_out` already."""
    with_models = {
        folder_prefix(name).removesuffix("save/") for name in other_files if file_suffix(name) in _MODEL_SUFFIXES
    }
    kinds: dict[str, str] = {}
    for kind, pattern, evidence in SIDE_IMAGES:
        search = re.compile(pattern, re.IGNORECASE).search
        names = (
            left_out if evidence == "left out anyway" else [*left_out, *uncaptioned, *(() if evidence else captioned)]
        )
        found = {name: match for name in names if (match := search(name))}
        if evidence == "models beside them":
            found = {
                name: match for name, match in found.items() if folder_prefix(name[: match.start() + 1]) in with_models
            }
        elif evidence == "photos of their names" and found:
            photos = {folded_stem(name) for name in all_names() if not search(name)}
            found = {name: found[name] for name in _mostly_with_namesakes(found, photos)}
        kinds = dict.fromkeys(found, kind) | kinds
    return kinds


def _mostly_with_namesakes(names: Iterable[str], photos: Collection[str]) -> Iterable[str]:
    """Judge each folder as a whole, as a mask may have outlived its photo."""
    by_folder = defaultdict(list)
    for name in names:
        by_folder[folder_prefix(name)].append(name)
    for group in by_folder.values():
        stems = (_ADDED_TO_A_PHOTOS_NAME.sub("", folded_stem(name)) for name in group)
        if 2 * sum(stem in photos for stem in stems) >= len(group):
            yield from group
