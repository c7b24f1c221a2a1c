"""Rows of text from CSV, TSV, JSON and parquet files. Nothing is converted: `007` and `NA` stay text."""

import csv
import json
import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from steadytrain.core.console import first_few
from steadytrain.core.data.ljspeech import REMARK_OPENINGS, has_ljspeech_layout, ljspeech_rows
from steadytrain.core.errors import InputError
from steadytrain.core.text import MAX_TEXT_CHARACTERS, read_lines, tidy_text

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
ROWS_AT_ONCE = 512
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 100
_FILE_NAME = re.compile(r".+\.[A-Za-z]\w{1,3}")

_RawRows = Iterator[tuple[int, list[Any]]]
_Lines = Callable[[], Iterator[str]]  # each call starts at the top of the file


@dataclass(frozen=True)
class Column:
    """A column to read. Letter case, spaces, hyphens and underscores in its name do not matter."""

    name: str
    flag: str | None = None  # the option that chooses it, for messages
    required: bool = True
    other_names: tuple[str, ...] = ()
    names_files: bool = False  # so that a folder looks its cells up as it does the first column's

    def find(self, header: Sequence[str], source: object) -> int | None:
        """Give the column's position in a header, if it is there."""
        for name in (self.name, *self.other_names):
            alike = [at for at, title in enumerate(header) if _plain_title(title) == _plain_title(name)]
            matches = [at for at in alike if header[at] == name] or alike
            if len(matches) > 1:
                raise InputError(f"{source} has {len(matches)} columns named '{name}'. Rename all but one.")
            if matches:
                return matches[0]
        return None

    def absent(self, header: Iterable[str], source: object) -> InputError:
        """Build the error for a header that lacks this column."""
        titles = first_few([repr(title[:40]) for title in header if title], shown=20) or "none"
        remedy = f"Choose one with {self.flag}." if self.flag else f"Name one of them '{self.name}'."
        return InputError(f"{source} has no column '{self.name}'. Its columns are: {titles}. {remedy}")


def read_table_columns(
    path: Path, columns: Sequence[Column], encoding: str | None = None
) -> Iterator[tuple[Sequence[int], list[list[tuple[str, ...]]]]]:
    """Stream some rows at a time, as their line numbers and each column's cells, which is faster than row by row.

    The header is the line that names the first column. LJSpeech's `id|text` lines have no header, and fill the
    first two columns.
    """
    rows = _raw_rows(path, columns, encoding)
    while held := list(islice(rows, ROWS_AT_ONCE)):
        numbers, values = zip(*held, strict=True)
        yield numbers, [_column_texts(path, numbers, column) for column in zip(*values, strict=True)]


def read_every_text(path: Path, first: Column, encoding: str | None = None) -> Iterator[str]:
    """Stream the texts in all columns of a table that has the column `first`."""
    for _, values in _raw_rows(path, [first], encoding, whole=True):
        for value in values:
            yield from (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str))


def read_json_text(path: Path, column: Column, encoding: str | None = None) -> tuple[str, ...] | None:
    """Read the texts under one key of a file that holds one object. Gives None if there is no such key."""
    _, row = next(_json_list(path, partial(read_lines, path, encoding)), (0, None))
    if not isinstance(row, dict) or (at := column.find(list(row), path)) is None:
        return None
    return _column_texts(path, [1], [list(row.values())[at]])[0]


def _raw_rows(path: Path, columns: Sequence[Column], encoding: str | None, whole: bool = False) -> _RawRows:
    """Give each row's number, and its values in these columns, or with `whole` in all."""
    lines, suffix = partial(read_lines, path, encoding), path.suffix.lower()
    if suffix == ".parquet":
        return _parquet_rows(path, columns, whole)
    if suffix in (".json", ".jsonl"):
        return _json_rows(path, columns, (_json_list if suffix == ".json" else _json_lines)(path, lines), whole)
    return _delimited_rows(path, columns, lines, whole)


def _column_texts(path: Path, numbers: Sequence[int], values: Sequence[Any]) -> list[tuple[str, ...]]:
    cells: list[tuple[str, ...]] = []
    try:
        cells.extend(map(cell_texts, values))
    except ValueError as error:
        raise InputError(f"{place_in_table(path, numbers[len(cells)])}: {error}") from error
    return cells


def place_in_table(path: Path, line: int) -> str:
    """Name a row in the way that a person would look for it."""
    return f"{path}, {'row' if path.suffix.lower() in ('.parquet', '.json') else 'line'} {line}"


def cell_texts(value: Any) -> tuple[str, ...]:
    """Give the texts in one cell, leaving out empty ones. Raises ValueError for what is not text."""
    if isinstance(value, str):
        if len(value) > MAX_TEXT_CHARACTERS:
            raise ValueError(f"a text has more than the limit of {MAX_TEXT_CHARACTERS:,} characters. Shorten it.")
        text = value.strip() if value.isascii() and value.isprintable() else tidy_text(value)
        return (text,) if text else ()
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas writes NaN for an empty cell
        return ()
    if isinstance(value, list) and not any(isinstance(item, list) for item in value):
        return tuple(text for item in value for text in cell_texts(item))
    if isinstance(value, bytes):
        return cell_texts(value.decode())
    if isinstance(value, dict | list):
        raise ValueError(f"expected a text or a list of texts, but found {repr(value)[:60]}.")
    return (json.dumps(value) if isinstance(value, bool) else str(value),)


@lru_cache(maxsize=1024)
def _plain_title(title: str) -> str:
    return re.sub(r"[\s_\-\u200b]", "", tidy_text(title)).casefold()


def _column_positions(header: Sequence[str], columns: Sequence[Column], source: object) -> list[int | None]:
    positions = [column.find(header, source) for column in columns]
    for column, position in zip(columns, positions, strict=True):
        if position is None and column.required:
            raise column.absent(header, source)
    return positions


def _parquet_rows(path: Path, columns: Sequence[Column], whole: bool) -> _RawRows:
    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file)
            header = table.schema_arrow.names
            positions = range(len(header)) if whole else _column_positions(header, columns, path)
            names = [None if at is None else header[at] for at in positions]
            batches = table.iter_batches(4096, columns=sorted({name for name in names if name is not None}))
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield number, [row.get(name) for name in names]
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read as parquet: {error} Write or download it again.") from error


def _json_lines(path: Path, lines: _Lines) -> Iterator[tuple[int, Any]]:
    decode = _json_decoder().raw_decode
    for number, line in enumerate(lines(), 1):
        # Brackets and trailing commas are left over from a JSON list that was written one object a line.
        line = line.strip().removesuffix(",")
        if line[:1] != "{" and (line in ("", "[", "]") or line.startswith(REMARK_OPENINGS)):
            continue
        try:
            row, end = decode(line)
            if end < len(line):
                raise json.JSONDecodeError("Extra data", line, end)
        except (json.JSONDecodeError, RecursionError) as error:
            raise _invalid_json(
                path, number, error, "Unless the file is named .json, each line must be one whole object"
            ) from error
        yield number, row


def _json_list(path: Path, lines: _Lines) -> Iterator[tuple[int, Any]]:
    try:
        rows = _json_decoder().decode("".join(lines()) or "[]")
    except (json.JSONDecodeError, RecursionError) as error:
        if getattr(error, "msg", "") == "Extra data":  # pandas and `datasets` write JSON Lines under this ending
            return _json_lines(path, lines)
        raise _invalid_json(path, getattr(error, "lineno", 1), error, "It must be a list of objects") from error
    return enumerate(rows if isinstance(rows, list) else [rows], 1)


def _json_decoder() -> json.JSONDecoder:
    return json.JSONDecoder(parse_int=str, parse_float=str, strict=False)


def _invalid_json(path: Path, line: int, error: Exception, rule: str) -> InputError:
    cause = f"{error.msg} at character {error.colno}" if isinstance(error, json.JSONDecodeError) else "too deep"
    return InputError(
        f"{path}, line {line}: not valid JSON ({cause}). {rule}, with straight double quotes, and with / or "
        "\\\\ in paths."
    )


def _json_rows(path: Path, columns: Sequence[Column], rows: Iterable[tuple[int, Any]], whole: bool) -> _RawRows:
    all_keys: dict[str, None] = {}
    keys: list[str] = []
    wanted: list[str | None] = [None] * len(columns)
    for number, row in rows:
        if not isinstance(row, dict):
            raise InputError(f"{place_in_table(path, number)}: a row must be one object, {{...}}, not {row!r:.40}.")
        if list(row) != keys:
            keys, place = list(row), f"{place_in_table(path, number)},"
            all_keys.update(dict.fromkeys(keys))
            wanted = [None if (at := column.find(keys, place)) is None else keys[at] for column in columns]
            if row and wanted[0] is None:
                example = json.dumps({column.name: "..." for column in columns[:2]})
                raise InputError(f"{columns[0].absent(keys, place)} Each row is an object such as {example}.")
        yield number, list(row.values() if whole else map(row.get, wanted))
    # Writers may leave out a key whose value is empty, so only the whole file can tell that a column is absent.
    for column in columns:
        if all_keys and column.required and all(column.find([key], path) is None for key in all_keys):
            raise column.absent(all_keys, path)


def _delimited_rows(path: Path, columns: Sequence[Column], lines: _Lines, whole: bool) -> _RawRows:
    opening = list(islice(lines(), _HEADER_SEARCH_LINES))
    filled = [line for line in opening if line.strip()]
    if found := _find_header(opening, columns, path):
        header_line, delimiter, header = found
        positions = _column_positions(header, columns, path)
        for number, cells in _rows_under_header(path, lines, header_line, delimiter, header, positions[0] or 0):
            yield (
                number,
                cells if whole else [cells[at] if at is not None and at < len(cells) else None for at in positions],
            )
    elif has_ljspeech_layout(filled):
        if lacking := [column.name for column in columns[2:] if column.required]:
            raise InputError(f"{path} has LJSpeech's layout, which has no column '{lacking[0]}'. Add a header line.")
        for number, name, text in ljspeech_rows(path, lines(), filled):
            yield number, [name, text, *[None] * len(columns)][: len(columns)]
    elif filled:
        titles = max((_split_line(filled[0], delimiter) for delimiter in _DELIMITERS), key=len)
        raise InputError(f"{columns[0].absent(titles, path)} If that is a row of data, add a header line above it.")


def _split_line(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []


def _find_header(lines: Sequence[str], columns: Sequence[Column], path: Path) -> tuple[int, str, list[str]] | None:
    """Take the first line that names the most columns, so that a title above the header is passed over."""
    best, most = None, (0, 0)
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            header = _split_line(line, delimiter)
            if columns[0].find(header, path) is not None:
                named = sum(column.find(header, path) is not None for column in columns)
                if (score := (named, min(len(header), 2))) > most:
                    best, most = (number, delimiter, header), score
    return best


def _rows_under_header(
    path: Path, lines: _Lines, header_line: int, delimiter: str, header: list[str], name_at: int
) -> _RawRows:
    width = max(at for at, title in enumerate(header) if title) + 1
    records = partial(_split_records, path, lines, header_line, delimiter, name_at)
    quoted = True
    if delimiter not in ",;":  # spreadsheets quote cells between tabs and bars, but most scripts do not
        try:
            deque(records(quoted), maxlen=0)
        except InputError:
            quoted = False
    for number, cells in records(quoted):
        cells = list(map(str.strip, cells))
        if cells == header or (cells and cells[0].startswith(REMARK_OPENINGS) and not any(cells[1:])):
            continue
        if len(cells) > width and any(cells[width:]):
            raise InputError(
                f"{path}, line {number}: the row has {len(cells)} cells, but the header has {width}. "
                f'Put "double quotes" around any text that contains {delimiter!r}.'
            )
        yield number, cells


def _split_records(
    path: Path, lines: _Lines, header_line: int, delimiter: str, name_at: int, quoted: bool
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        (line.rstrip(" \n") + "\n" for line in islice(lines(), header_line, None)),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    number = header_line + 1
    try:
        for cells in reader:
            if header_line + reader.line_num > number and _swallows_rows(cells, delimiter, name_at):
                raise csv.Error
            yield number, cells
            number = header_line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            cause = f"a cell has more than the limit of {MAX_TEXT_CHARACTERS:,} characters, or a quote is never closed."
        else:
            cause = 'a quoted cell does not end where it should. Close the quote, and write any quote inside it as "".'
        raise InputError(f"{path}, line {number}: {cause}") from error


def _swallows_rows(cells: Sequence[str], delimiter: str, name_at: int) -> bool:
    """Tell a text of several lines from rows that lie between two stray quotes, and so each name a file."""
    lines = [line.split(delimiter) for line in delimiter.join(cells).split("\n") if delimiter in line]
    if name_at < len(cells) and _FILE_NAME.fullmatch(cells[name_at].strip()):
        at = name_at if 2 * name_at < len(cells) else name_at - len(cells)  # the text may hold delimiters
        lines = [line for line in lines if any(_FILE_NAME.fullmatch(cell.strip()) for cell in line[at:][:1])]
    elif delimiter in ",;":  # bare ids tell nothing, and these marks are common in text
        lines = [line for line in lines if any(re.fullmatch(r"\S*\d\S*", cell) for cell in line[name_at:][:1])]
    return len(lines) > 1
