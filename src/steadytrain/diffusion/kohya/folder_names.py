"""What the names of folders mean in kohya's layout: `10_name` counts ten times, and `reg` holds class images."""

import operator
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from steadytrain.core.console import first_few
from steadytrain.core.errors import InputError
from steadytrain.core.files import real_path

MOST_FOLDERS_LISTED = 20
_COUNTED_FOLDER = re.compile(r"([0-9]{1,6})_(.*)")
_REGULARISATION_FOLDER = re.compile(r"(?i)(regs?|regulari[sz]ation)([-_ ]?(images|imgs?|data))?")


class CountedFolder(NamedTuple):
    path: str  # as the report shows it
    repeats: int
    caption: str


class FolderNames:
    """Folders are known by their prefixes inside the root, '' or 'a/b/'. Counts act only with `folder_repeats`."""

    def __init__(self, root: Path, folder_repeats: bool) -> None:
        self._root_name, self.folder_repeats = real_path(root).name, folder_repeats

    def applied(self, prefix: str) -> CountedFolder | None:
        return self._counted(prefix) if self.folder_repeats else None

    def left_out(self, prefixes: Collection[str]) -> dict[str, list[str]]:
        """Name the folders that must not train, by reason."""
        unwanted = {prefix: found.path for prefix in prefixes if (found := self.applied(prefix)) and not found.repeats}
        if unwanted and len(unwanted) == len(prefixes):
            raise InputError("--folder_repeats: every folder's name begins with 0_, so nothing is left to train on.")
        others = [_regularisation_folder(prefix) for prefix in prefixes if prefix not in unwanted]
        return {
            "folders that count 0 times": sorted(set(unwanted.values()) - {f"../{self._root_name}/"}),
            "folders of regularisation images, which DreamBooth takes as --class_data_dir": (
                [] if all(others) else sorted(set(filter(None, others)))
            ),
        }

    def has_counts(self, prefixes: Collection[str]) -> bool:
        return any(map(self._counted, prefixes))

    def require_choice(self, images: Mapping[str, int], sets_the_length: Callable[[int], bool]) -> None:
        """Stop if the counts of folders with this many images would change the run: by differing, or by its length.

        `sets_the_length` tells whether an epoch of so many samples would.
        """
        counted = list(map(self._counted, images))
        labels = _labels(set(filter(None, counted)))
        counted = [None if found in labels else found for found in counted]
        counts = [found.repeats if found else 1 for found in counted]
        samples = sum(map(operator.mul, counts, images.values()))
        if len(set(counts)) > 1 or (counts[0] != 1 and sets_the_length(samples)):
            paths = first_few(sorted({found.path for found in counted if found}))
            raise InputError(
                f"The names of {paths} begin with numbers, which in kohya's layout say how often an epoch shows each "
                "image. Pass --folder_repeats to read them so, or --folder_repeats false to count each image once."
            )

    def notices(self, prefixes: Collection[str]) -> list[str]:
        """Say what becomes of the folders that are used."""
        lines = []
        if any(_regularisation_folder(f"{self._root_name}/{prefix}") for prefix in prefixes):
            lines.append("trained on as ordinary images, though the folder is named as for regularisation images")
        counted = sorted(set(filter(None, map(self._counted, prefixes))))
        if counted and not self.folder_repeats:
            lines.append(
                f"each image counts once, in {counted[0].path} too; --folder_repeats reads such a name as a count "
                "and a caption"
            )
        elif counted:
            for path, repeats, caption in counted[:MOST_FOLDERS_LISTED]:
                named = f", with {caption!r} where no caption is read" if caption else ""
                lines.append(f"{path} counts {repeats:,} time{'s' * (repeats > 1)} an epoch{named}")
            if len(counted) > MOST_FOLDERS_LISTED:
                lines.append(f"and {len(counted) - MOST_FOLDERS_LISTED:,} more folders with counts")
        return lines

    def _counted(self, prefix: str) -> CountedFolder | None:
        """The outermost such folder decides, as in `10_cat/2023_holiday/`, and for want of one the root."""
        parts = prefix.split("/")
        folders = [(part, "/".join(parts[: place + 1])) for place, part in enumerate(parts)]
        for name, path in [*folders, (self._root_name, f"../{self._root_name}")]:
            if match := _COUNTED_FOLDER.fullmatch(name):
                caption = os.fsencode(match[2]).decode(errors="replace")  # a name need not be valid Unicode
                return CountedFolder(f"{path}/", int(match[1]), unicodedata.normalize("NFC", caption).strip())
        return None


def _labels(folders: set[CountedFolder]) -> set[CountedFolder]:
    """`2023_holiday` has a year, and `01_cats` and `02_dogs` have serial numbers, which no one would mean as counts."""
    years = {folder for folder in folders if folder.repeats >= 1900}
    numbers = {folder.repeats for folder in folders - years}
    is_padded = any(re.search(r"(^|/)0\d+_[^/]*/$", folder.path) for folder in folders)
    return folders if is_padded and len(numbers) == max(numbers, default=0) - min(numbers, default=0) + 1 else years


def _regularisation_folder(prefix: str) -> str | None:
    parts = prefix.split("/")
    places = (place for place, part in enumerate(parts) if _REGULARISATION_FOLDER.fullmatch(part))
    return next(("/".join(parts[: place + 1]) + "/" for place in places), None)
