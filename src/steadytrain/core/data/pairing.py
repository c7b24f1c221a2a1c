"""Pair a folder's files with rows of tables and with text files, and keep account of those that have neither."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, compress, filterfalse, islice
from pathlib import PureWindowsPath
from typing import NamedTuple

from steadytrain.core.data.finder import FileFinder
from steadytrain.core.data.listing import FolderListing, FolderTable
from steadytrain.core.data.tables import (
    ROWS_AT_ONCE,
    Column,
    place_in_table,
    read_every_text,
    read_json_text,
    read_table_columns,
)
from steadytrain.core.data.walk import fold_name, folded_stem, folder_prefix, splits_named
from steadytrain.core.errors import InputError
from steadytrain.core.text import EncodingError

JSON_FILES_TRIED = 10  # in each folder, to tell files with texts from those with a camera's or a scraper's records
LIKE_A_CLASS = "in a folder named like a held-out split, though no train split is named (rename it, if it is none)"


class PairedFiles(NamedTuple):
    names: Sequence[str]
    exists: Sequence[bool]
    text_files: Sequence[str | None]
    cells: Sequence[Sequence[tuple[str, ...]]]  # by text column


class Pairing:
    """The first column names the file. Go through `files_with_rows`, then `files_without_rows`, before the rest."""

    def __init__(self, listing: FolderListing, columns: Sequence[Column], encoding: str | None) -> None:
        self.listing, self.columns, self.encoding = listing, columns, encoding
        self.has_row = dict.fromkeys(chain(*listing.media.values()), False) if listing.tables else {}
        self.text_files: set[str] = set()
        self.without_text: list[str] = []
        self.other_splits: list[str] = []
        self.outside_split = 0
        self._strays: list[str] = []
        self._strays_with_rows: set[str] = set()
        self._in_classes: list[str] = []
        self._other_json: set[str] = set()
        self._finder = FileFinder(listing.root, self.has_row, listing.media)

    def files_with_rows(self, unwanted: tuple[str, ...]) -> Iterator[PairedFiles]:
        """`unwanted` are the beginnings of names that are no samples."""
        for table in self.listing.tables:
            path = self.listing.root / table.prefix / table.name
            elsewhere = set() if table.is_of_split else self.listing.media.keys() - self.listing.chosen
            strays = elsewhere & (self.listing.strays | self.listing.like_classes)
            for lines, cells in read_table_columns(path, self._columns_of(table), self.encoding):
                names, exists, _, texts = self._find_files(table, lines, cells[0], cells[1:])
                if unwanted or elsewhere or "" in names:
                    self._strays_with_rows.update(name for name in names if folder_prefix(name) in strays)
                    kept = [
                        name and not name.startswith(unwanted) and folder_prefix(name) not in elsewhere
                        for name in names
                    ]
                    names, exists = list(compress(names, kept)), list(compress(exists, kept))
                    texts = [list(compress(column, kept)) for column in texts]
                self.has_row.update(dict.fromkeys(filter(self.has_row.__contains__, names), True))
                yield PairedFiles(names, exists, [None] * len(names), texts)

    def files_without_rows(self, keep_without_text: Callable[[str], bool]) -> Iterator[PairedFiles]:
        pairs = self._files_with_text_files(keep_without_text)
        while held := list(islice(pairs, ROWS_AT_ONCE)):
            names, text_files = zip(*held, strict=True)
            yield PairedFiles(names, [True] * len(held), text_files, [[()] * len(held)] * (len(self.columns) - 1))

    def unread(self) -> dict[str, list[str]]:
        """Name the split's tables and text files that play no part, by cause and remedy."""
        unread = self.listing.unread(self.text_files | self._other_json)
        if self._other_json:
            column = self.columns[1]
            cause = f".json files, as other texts come first or there is no key '{column.name}' (see {column.flag})"
            unread[cause] = sorted(self._other_json)
        return unread

    def overlooked(self) -> dict[str, list[str]]:
        """Name the files that are left out though nothing says that they have another use, by cause and remedy."""
        named = self._named_in_any_cell(self.without_text + self._strays) - self._strays_with_rows
        overlooked: dict[str, list[str]] = {}
        for name in sorted(set(self.without_text + self._strays) - named):
            if self.listing.is_under_table(prefix := folder_prefix(name)) and name not in self._strays_with_rows:
                cause = "without a row in the table (add them to it)"
            elif prefix in self.listing.strays:
                cause = "outside the folder or table that is named as the train split (rename that, if it is no split)"
            else:
                cause = "without a text file or a row in a table"
            overlooked.setdefault(cause, []).append(name)
        return overlooked | ({LIKE_A_CLASS: sorted(self._in_classes)} if self._in_classes else {})

    def _columns_of(self, table: FolderTable) -> list[Column]:
        titles = self.listing.sources.further_tables.get(table.name.lower(), {})
        return [
            replace(column, other_names=(*column.other_names, titles[column.name])) if column.name in titles else column
            for column in self.columns
        ]

    def _find_files(
        self,
        table: FolderTable,
        lines: Sequence[int],
        written: list[tuple[str, ...]],
        texts: list[list[tuple[str, ...]]],
    ) -> PairedFiles:
        """Give the rows' files their names in the folder. A blank row, or one for a companion, gets the name ''."""
        names = [table.prefix + cell[0] if len(cell) == 1 else "" for cell in written]
        exists = list(map(self.has_row.__contains__, names))
        for at in (at for at, is_exact in enumerate(exists) if not is_exact):
            try:
                if written[at] or any(column[at] for column in texts):
                    name, exists[at] = self._finder.find(self._only_name(written[at]), table.prefix)
                    if not exists[at] and table.name.lower().endswith(".list"):  # its writers go by the last name too
                        name, exists[at] = self._finder.find(PureWindowsPath(written[at][0]).name, "")
                    names[at] = "" if name.lower().endswith(self.listing.companions) else name
            except LookupError as error:
                path = self.listing.root / table.prefix / table.name
                raise InputError(f"{place_in_table(path, lines[at])}: {error}") from error
        for at in (at for at, column in enumerate(self.columns[1:]) if column.names_files):
            texts[at] = [self._second_files(table.prefix, *row) for row in zip(texts[at], written, names, strict=True)]
        return PairedFiles(names, exists, (), texts)

    def _second_files(self, prefix: str, cell: Sequence[str], own_cell: Sequence[str], own: str) -> tuple[str, ...]:
        """Give a row's further files their names in the folder. A guess must not lead back to the row's own file."""
        names = []
        for written in cell:
            try:
                name, _ = self._finder.find(written, prefix)
            except LookupError:
                name = own
            names.append(name if name != own or cell == own_cell else prefix + written)
            if name in self.has_row:
                self.has_row[name] = True
        return tuple(names)

    def _only_name(self, cell: tuple[str, ...]) -> str:
        if len(cell) != 1:
            column = self.columns[0].name
            raise LookupError(f"a row needs one name in the column '{column}', but this has {len(cell) or 'none'}.")
        return cell[0]

    def _files_with_text_files(self, keep_without_text: Callable[[str], bool]) -> Iterator[tuple[str, str | None]]:
        listing = self.listing
        for prefix, all_names in listing.media.items():
            names = list(filterfalse(self.has_row.get, all_names))
            if prefix not in listing.chosen and (len(names) == len(all_names) or listing.other_tables):
                self.outside_split += len(names)
                self.other_splits += [prefix or "./"] * (len(names) == len(all_names))
                self._strays += names if prefix in listing.strays else []
                if prefix in listing.like_classes:  # a table that omits the folder shows that it is held out
                    has_table = listing.is_under_table(prefix)
                    self._in_classes += [name for name in names if not has_table or name in self._strays_with_rows]
            elif prefix not in listing.chosen or listing.is_under_table(prefix):
                self.without_text += names
            else:
                text_files, keeps_all = self._text_files(prefix, names), keep_without_text(prefix)
                self.text_files.update(text_files.values())
                for name in names:
                    if name in text_files or keeps_all:
                        yield name, text_files.get(name)
                    else:
                        self.without_text.append(name)

    def _text_files(self, prefix: str, names: Sequence[str]) -> dict[str, str]:
        """A plain file stands for the column `text`, so any other column is looked for in .json files first."""
        listing = self.listing
        plain = listing.text_files(prefix, names, listing.sources.suffixes)
        objects = listing.text_files(prefix, names, [".json"]) if listing.sources.json_files else {}
        if any(map(self._has_text_column, islice(objects.values(), JSON_FILES_TRIED))):
            plain = objects | plain if self.columns[1].name == "text" else plain | objects
        self._other_json.update(set(objects.values()) - set(plain.values()))
        return plain

    def _has_text_column(self, json_file: str) -> bool:
        try:
            return read_json_text(self.listing.root / json_file, self.columns[1], self.encoding) is not None
        except InputError as error:  # a damaged file tells nothing, and is reported when it is read
            return isinstance(error, EncodingError)

    def _named_in_any_cell(self, names: Sequence[str]) -> set[str]:
        """Find the files that another split's table, or a column that the run does not read, accounts for."""
        stems, named = set(map(folded_stem, names)), set()
        finder = FileFinder(self.listing.root, self.has_row or set(names), self.listing.media)
        of_splits = [table for table in self.listing.passed_over if splits_named(table.place)]
        for table in self.listing.tables + of_splits if names else ():
            path = self.listing.root / table.prefix / table.name
            with suppress(InputError):  # another split's table need not be sound
                for text in read_every_text(path, self._columns_of(table)[0], self.encoding):
                    if folded_stem(text.replace("\\", "/")) in stems or fold_name(text.rpartition("/")[2]) in stems:
                        with suppress(LookupError):
                            named.add(finder.find(text, table.prefix)[0])
        return named
