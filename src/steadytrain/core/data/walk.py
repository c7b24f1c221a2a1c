"""The files in a data folder, and the split that each belongs to."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from steadytrain.core.errors import InputError
from steadytrain.core.files import real_path

_SYSTEM_FOLDERS = {"@eadir", "@recycle", "#recycle", "$recycle.bin", "system volume information", "lost+found"}
_THUMBNAIL_FOLDERS = {"thumbs", "thumbnails", "_thumbs", "_thumbnails"}
RUN_RECORDS = {"options.json", "metrics.jsonl"}  # they mark an output folder
_GENERATED_FOLDERS = {"samples", "earlier-runs"}
# The words by which the `datasets` library recognises a split's folder.
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_POSSIBLE_CLASSES = {"valid", "val", "dev", "test", "testing"}  # the other words name no person or subject
_MOST_WAYS_TO_A_FOLDER = 100


class AbsentSplitError(InputError):
    """The data has no such split."""


def file_suffix(name: str) -> str:
    """Like `Path.suffix` in lower case, at a speed that suits millions of names."""
    dot = name.rfind(".")
    return name[dot:].lower() if dot > name.rfind("/") else ""


def folder_prefix(name: str) -> str:
    """Give 'a/b/' for 'a/b/c.png', and '' for 'c.png'."""
    return name[: name.rfind("/") + 1]


def folded_stem(name: str) -> str:
    """Give 'c' for 'a/b/C.png'."""
    return fold_name(name[name.rfind("/") + 1 :]).rpartition(".")[0]


def fold_name(name: str) -> str:
    """Ignore letter case and the form of accents, as Windows and macOS do."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def walk_folder(
    root: Path, suffixes: Collection[str], without: Collection[Path] = ()
) -> Iterator[tuple[str, list[str]]]:
    """Give each folder's prefix ('' or 'a/b/') and its visible files, without touching the files themselves.

    Thumbnail folders beside files with these suffixes are passed over, as are a run's generated samples and the
    folders in `without`. Links are followed, except one to a folder in which it lies.
    """
    unwanted = set(map(real_path, without)) - {real_path(root)}
    pending: list[tuple[str, tuple[Path, ...]]] = [("", ())]
    ways: Counter[Path] = Counter()
    while pending:
        prefix, ancestors = pending.pop()
        real = real_path(root / prefix)
        if real in unwanted or (real in ancestors and ancestors[-1].is_relative_to(real)):
            continue
        ways[real] += 1
        if any(ancestor.is_relative_to(real) for ancestor in ancestors) or ways[real] > _MOST_WAYS_TO_A_FOLDER:
            raise InputError(
                f"The folders in {root} link to each other: {prefix} leads back to {real}, so files would count many "
                "times. Remove such links."
            )
        files, folders = [], []
        try:
            with os.scandir(real) as entries:
                for entry in entries:
                    if (name := entry.name).startswith((".", "~$")) or name.lower() in _SYSTEM_FOLDERS:
                        continue
                    if entry.is_file(follow_symlinks=False):
                        files.append(name)
                    elif os.path.isdir(entry):  # noqa: PTH112
                        folders.append(name)
                    elif entry.is_symlink():  # a dangling or looping one too, so that it is reported
                        files.append(name)
        except OSError as error:
            raise InputError(f"The folder {root / prefix} cannot be listed: {error.strerror}.") from error
        yield prefix, files
        for folder in sorted(folders, reverse=True):
            thumbnails = folder.lower() in _THUMBNAIL_FOLDERS and any(file_suffix(name) in suffixes for name in files)
            generated = folder in _GENERATED_FOLDERS and RUN_RECORDS.issubset(files)
            if not thumbnails and not generated and not folder.startswith("__"):
                pending.append((f"{prefix}{folder}/", (*ancestors, real)))


def usual_split_name(word: str) -> str:
    """Give 'validation' for 'dev' and so on, and any other word as it is."""
    return _SPLIT_WORDS.get(word.lower(), word)


def splits_named(name: str, separators: str = r"[-._ 0-9/]") -> set[str]:
    return {_SPLIT_WORDS[word] for word in re.split(separators, name.lower()) if word in _SPLIT_WORDS}


def splits_of_folders(prefixes: Collection[str]) -> dict[str, set[str]]:
    """`train2017` is a split when `val2017` exists; `10_train station` among other subjects is not."""
    named = {prefix: splits_named(prefix) for prefix in prefixes}
    found = set().union(*named.values())
    return named if "train" in found and len(found) > 1 else {prefix: splits_named(prefix, "/") for prefix in prefixes}


def folders_like_classes(named: Mapping[str, set[str]]) -> set[str]:
    """Find among `splits_of_folders` a `test` beside `cat` and `dog`, which only a train split shows to be held out."""
    if any("train" in splits for splits in named.values()):
        return set()
    beside_classes = {
        prefix[: part.start()] for prefix in named if not named[prefix] for part in re.finditer("[^/]+", prefix)
    }
    return {
        prefix
        for prefix in named
        for part in re.finditer("[^/]+", prefix)
        if part[0].lower() in _POSSIBLE_CLASSES and prefix[: part.start()] in beside_classes
    }


def folders_in_split(named: Mapping[str, set[str]], split: str, root: Path) -> set[str]:
    """Choose among `splits_of_folders` those that make up a split. Without split folders, all is for training."""
    prefixes = named.keys()
    wanted = _SPLIT_WORDS.get(split.lower())
    chosen = {prefix for prefix in prefixes if wanted in named[prefix] or (not wanted and split in prefix.split("/"))}
    if not chosen and wanted == "train":
        chosen = {prefix for prefix in prefixes if not named[prefix]} or set(prefixes)
    if not chosen and prefixes:
        raise AbsentSplitError(f"{root} has no folder for the split '{split}', and no table such as {split}.csv.")
    return chosen
