"""What a data folder holds: its images or sound files, the tables and text files that describe them, and its splits."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from operator import not_
from pathlib import Path
from typing import NamedTuple

from steadytrain.core.console import first_few
from steadytrain.core.data.tables import TABLE_SUFFIXES
from steadytrain.core.data.walk import (
    RUN_RECORDS,
    file_suffix,
    fold_name,
    folders_in_split,
    folders_like_classes,
    splits_named,
    splits_of_folders,
    usual_split_name,
    walk_folder,
)
from steadytrain.core.errors import InputError

TEXT_FILE_SUFFIXES = (".txt", ".caption")
METADATA_NAMES = tuple(f"metadata{suffix}" for suffix in TABLE_SUFFIXES)
_ALL_TABLE_SUFFIXES = (*TABLE_SUFFIXES, ".json", ".xlsx", ".xls", ".ods", ".numbers", ".ndjson", ".list")


@dataclass(frozen=True)
class TextSources:
    """Where the texts of a folder's files may come from."""

    suffixes: Sequence[str] = TEXT_FILE_SUFFIXES  # of a text file beside each, the preferred one first
    json_files: bool = False  # an object beside each, with the first text column among its keys
    accepts_table: Callable[[Path], bool] = lambda table: True
    # Tables with a name and columns of their own: for each, the titles that it has in place of those asked for.
    further_tables: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # Tells, from the root and a name in it, a table that has no table's ending.
    is_list: Callable[[Path, str], bool] = lambda root, name: False
    name_tag: re.Pattern[str] | None = None  # what a text file's name may have beyond its file's, such as a language


USUAL_TEXTS, NO_TEXTS = TextSources(), TextSources((), accepts_table=lambda table: False)


class FolderTable(NamedTuple):
    prefix: str
    name: str
    place: str  # the folder that it stands for when splits are chosen: `train/` for `train.csv`
    is_of_split: bool = False  # then its rows count wherever their files lie


def has_table_of_file_names(folder: Path) -> bool:
    """Tell a split's folder whose files lie elsewhere, which `datasets` cannot follow, from a data set of texts."""
    for table in (folder / name for name in METADATA_NAMES if file_suffix(name) != ".parquet"):
        with suppress(OSError), table.open("rb") as file:
            return b"file_name" in file.read(4096)
    return False


def _split_of_table(name: str, split: str) -> str | None:
    """Give the word for the split in a name such as `train.json`, `metadata_test.jsonl` or `my-train-set.csv`."""
    word = re.sub(r"(?i)^metadata[-_.]|[-_.]metadata$", "", name.rpartition(".")[0])
    if word == split or splits_named(word, "/"):
        return word
    named = splits_named(word)
    return named.pop() if len(named) == 1 and file_suffix(name) != ".json" else None  # `train_config.json` is no table


def _with_ancestors(prefixes: Iterable[str]) -> set[str]:
    return {prefix[: slash.end()] for prefix in prefixes for slash in re.finditer("^|/", prefix)}


class FolderListing:
    """Folders are known by their prefixes, '' or 'a/b/'. `chosen` has those of the split, and `tables` its tables."""

    def __init__(
        self,
        root: Path,
        suffixes: Collection[str],
        split: str,
        without: Collection[Path],
        sources: TextSources,
        companions: tuple[str, ...] = (),
    ) -> None:
        self.companions = companions  # endings of files that only accompany a sample
        self.root, self.split, self.sources = root, split, sources
        self.media: dict[str, list[str]] = {}  # names from the root
        self.others: dict[str, list[str]] = {}  # names inside the folder
        for prefix, files in walk_folder(root, suffixes, without):
            lowered = map(str.lower, files)
            is_media = [name[name.rfind(".") :] in suffixes and not name.endswith(companions) for name in lowered]
            self.others[prefix] = list(compress(files, map(not_, is_media)))
            if any(is_media):
                self.media[prefix] = [prefix + name for name in compress(files, is_media)]
        self.tables: list[FolderTable] = []
        self.other_tables: list[str] = []  # of other splits, unless they lie in such a split's own folder
        self.passed_over: list[FolderTable] = []  # all those of other splits
        self.strays: set[str] = set()  # folders that are outside the train split, and yet in no other
        self.like_classes: set[str] = set()  # folders that are taken for a held-out split, and may be none
        self.chosen = self._choose_split(self._find_tables())
        self._table_prefixes = {table.prefix for table in self.tables}

    def is_under_table(self, prefix: str) -> bool:
        return not self._table_prefixes.isdisjoint(_with_ancestors([prefix]))

    def text_files(self, prefix: str, names: Sequence[str], suffixes: Sequence[str]) -> dict[str, str]:
        """Pair `a.png` with `a.png.txt`, `a.txt` or `a.caption`; with the exact spelling if there are several."""
        exact: dict[str, str] = {}
        folded: dict[str, str] = {}
        for suffix in suffixes:
            for other in sorted(other for other in self.others[prefix] if file_suffix(other) == suffix):
                text_file = prefix + other
                stem = text_file[: -len(suffix)]
                exact.setdefault(stem, text_file)
                folded.setdefault(fold_name(stem), text_file)
        if tag := self.sources.name_tag:
            taken = {fold_name(name).rpartition(".")[0] for name in names}
            for stem, text_file in list(folded.items()):
                if stem not in taken:
                    folded.setdefault(fold_name(tag.sub("", text_file)).rpartition(".")[0], text_file)
        pairs = {}
        for name in names if exact else ():
            stem = name.rpartition(".")[0]
            found = exact.get(name) or exact.get(stem) or folded.get(fold_name(name)) or folded.get(fold_name(stem))
            if found:
                pairs[name] = found
        return pairs

    def unread(self, read_text_files: Collection[str]) -> dict[str, list[str]]:
        """Name the split's tables and text files that play no part, by cause and remedy."""
        read = {table.prefix + table.name for table in self.tables + self.passed_over}
        runs = tuple(prefix for prefix, names in self.others.items() if "options.json" in names)
        unread = defaultdict(list)
        for prefix, names in self.others.items():
            in_other_split = prefix in self.media and prefix not in self.chosen and prefix not in self._table_prefixes
            if in_other_split or (prefix.startswith(runs) and prefix not in self.media):
                continue
            text_cause = "text files without a file of their name, or second to another (rename or remove them)"
            if self.is_under_table(prefix):
                text_cause = "text files, as a table has the last word (move them into it, or remove the table)"
            for name in names:
                if (file := prefix + name) in read_text_files or file in read or name in RUN_RECORDS:
                    continue
                if (suffix := file_suffix(name)) in self.sources.suffixes:
                    unread[text_cause].append(file)
                elif suffix not in (*TEXT_FILE_SUFFIXES, *_ALL_TABLE_SUFFIXES):
                    continue
                elif not self.sources.suffixes:
                    unread["tables and text files, as no texts are wanted from here"].append(file)
                elif self._is_table(prefix, name):
                    unread["tables without texts, or second to other texts (remove those to use these)"].append(file)
                else:
                    unread["tables under other names (save as metadata.csv or metadata.jsonl to use one)"].append(file)
        return {cause: sorted(files) for cause, files in unread.items()}

    def _is_table(self, prefix: str, name: str) -> bool:
        if name.lower() in (*METADATA_NAMES, "metadata.json", *self.sources.further_tables):
            return True
        is_of_split = file_suffix(name) in (*TABLE_SUFFIXES, ".json") and _split_of_table(name, self.split)
        return bool(is_of_split) or self.sources.is_list(self.root, prefix + name)

    def _find_tables(self) -> list[FolderTable]:
        """Names such as `metadata.json` and `train.csv` have other uses too, so they count only for want of others."""
        tables, candidates = [], []
        for prefix, names in self.others.items():
            named = [name for name in names if self._is_table(prefix, name)]
            named = sorted(name for name in named if self.sources.accepts_table(self.root / prefix / name))
            tables += [FolderTable(prefix, name, prefix) for name in named if name.lower() in METADATA_NAMES]
            words = {name: word for name in named if (word := _split_of_table(name, self.split))}
            of_splits = [FolderTable(prefix, name, f"{prefix}{word}/") for name, word in words.items()]
            whole = [
                FolderTable(prefix, name, prefix)
                for name in named
                if name not in words and name.lower() not in METADATA_NAMES
            ]
            candidates += of_splits if "train" in map(usual_split_name, words.values()) else whole or of_splits
        if not candidates:
            return tables
        with_table = {table.prefix for table in tables}
        with_text_files = (
            prefix for prefix, names in self.media.items() if self.text_files(prefix, names, self.sources.suffixes)
        )
        described = _with_ancestors([*with_table, *with_text_files])
        undescribed = _with_ancestors(self.media) - described
        return tables + [
            table
            for table in candidates
            if not described or (table.prefix in undescribed and with_table.isdisjoint(_with_ancestors([table.prefix])))
        ]

    def _choose_split(self, tables: Sequence[FolderTable]) -> set[str]:
        """A table that is named after a split, or lies alone in a folder that is, makes one as that folder would."""
        above_media = _with_ancestors(self.media)
        words = {table: splits_named(table.place) | ({self.split} & set(table.place.split("/"))) for table in tables}
        places = self.media.keys() | {t.place for t in tables if words[t] and t.place not in above_media}
        named = splits_of_folders(places)
        chosen = folders_in_split(named, self.split, self.root)
        self.like_classes = folders_like_classes(named) & self.media.keys()
        if usual_split_name(self.split) == "train":
            self.strays = {prefix for prefix in self.media.keys() - chosen if not named[prefix]}
        above_chosen, above_any = _with_ancestors(chosen), _with_ancestors(places)
        rivals = defaultdict(list)
        for table in tables:
            is_named = usual_split_name(self.split) in words[table] and table.place not in above_media
            if table.place in above_chosen or table.place not in above_any or is_named:
                self.tables.append(table._replace(is_of_split=bool(words[table]) and table.place in above_chosen))
                rivals[table.prefix].append(table.name)
            else:
                self.passed_over.append(table)
                if table.place not in above_media:
                    self.other_tables.append(table.prefix + table.name)
        for prefix, names in rivals.items():
            if len({re.sub(r"\d+-of-", "", name) for name in names}) > 1:  # shards are parts of one table
                raise InputError(
                    f"{self.root / prefix} has several tables: {first_few(names)}. Keep the one that is right."
                )
        return chosen
