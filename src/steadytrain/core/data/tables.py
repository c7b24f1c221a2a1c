"""Rows of text from CSV, TSV, JSON Lines and parquet files. Nothing is converted: `007` and `NA` stay text."""

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet

from steadytrain.core.console import first_few, say
from steadytrain.core.data.text import MAX_TEXT_CHARACTERS, read_lines, tidy_text
from steadytrain.core.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 100
_REMARK_OPENINGS = ("# ", "// ", "```")  # comments, and the fence around a table copied from a chat

_RawRows = Iterator[tuple[int, list[Any]]]


@dataclass(frozen=True)
class Column:
    """A column to read. Letter case, spaces, hyphens and underscores in its name do not matter."""

    name: str
    flag: str | None = None  # the option that chooses it, for messages
    required: bool = True
    other_names: tuple[str, ...] = ()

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


class TableRow(NamedTuple):
    """For each column asked for, its texts: none for an empty cell, several for a list."""

    line: int  # in parquet, the row's number
    cells: tuple[tuple[str, ...], ...]


def read_table(path: Path, columns: Sequence[Column]) -> Iterator[TableRow]:
    """Stream the rows that are not blank.

    The header is the line that names the first column. LJSpeech's `id|text` lines have no header, and fill the
    first two columns.
    """
    reader = {".jsonl": _json_rows, ".parquet": _parquet_rows}.get(path.suffix.lower(), _delimited_rows)
    for line, values in reader(path, columns):
        try:
            cells = tuple(map(cell_texts, values))
        except ValueError as error:
            raise InputError(f"{place_in_table(path, line)}: {error}") from error
        if any(cells):
            yield TableRow(line, cells)


def place_in_table(path: Path, line: int) -> str:
    """Name a row in the way that a person would look for it."""
    return f"{path}, {'row' if path.suffix.lower() == '.parquet' else 'line'} {line}"


def cell_texts(value: Any) -> tuple[str, ...]:
    """Give the texts in one cell, leaving out empty ones. Raises ValueError for what is not text."""
    if isinstance(value, str):
        if len(value) > MAX_TEXT_CHARACTERS:
            raise ValueError(f"a text has more than the limit of {MAX_TEXT_CHARACTERS:,} characters. Shorten it.")
        text = tidy_text(value)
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


def _parquet_rows(path: Path, columns: Sequence[Column]) -> _RawRows:
    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file)
            header = table.schema_arrow.names
            names = [None if at is None else header[at] for at in _column_positions(header, columns, path)]
            batches = table.iter_batches(4096, columns=sorted({name for name in names if name is not None}))
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield number, [row.get(name) for name in names]
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read as parquet: {error} Write or download it again.") from error


def _json_rows(path: Path, columns: Sequence[Column]) -> _RawRows:
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
    all_keys: dict[str, None] = {}
    keys: list[str] = []
    positions: list[int | None] = [None] * len(columns)
    for number, line in enumerate(read_lines(path), 1):
        # Brackets and trailing commas are left over from a JSON list that was written one object a line.
        if (line := line.strip().removesuffix(",")) in ("", "[", "]") or line.startswith(_REMARK_OPENINGS):
            continue
        try:
            row = decoder.decode(line)
        except (json.JSONDecodeError, RecursionError) as error:
            cause = f"{error.msg} at character {error.colno}" if isinstance(error, json.JSONDecodeError) else "too deep"
            raise InputError(
                f"{path}, line {number}: not valid JSON ({cause}). Each line must be one whole object, with "
                "straight double quotes, and with / or \\\\ in paths."
            ) from error
        if not isinstance(row, dict):
            raise InputError(f"{path}, line {number}: each line must be one object, {{...}}, but this is {line[:40]}")
        if list(row) != keys:
            keys = list(row)
            all_keys.update(dict.fromkeys(keys))
            positions = [column.find(keys, f"{path}, line {number},") for column in columns]
        values = [None if at is None else row[keys[at]] for at in positions]
        if row and positions[0] is None:
            raise columns[0].absent(keys, f"{path}, line {number},")
        yield number, values
    # Writers may leave out a key whose value is empty, so only the whole file can tell that a column is absent.
    for column in columns:
        if all_keys and column.required and all(column.find([key], path) is None for key in all_keys):
            raise column.absent(all_keys, path)


def _delimited_rows(path: Path, columns: Sequence[Column]) -> _RawRows:
    opening = list(islice(read_lines(path), _HEADER_SEARCH_LINES))
    filled = [line for line in opening if line.strip()]
    if found := _find_header(opening, columns, path):
        yield from _rows_under_header(path, columns, *found)
    elif filled and 2 * sum(bool(re.match(r"[^|\t;,]+\|", line)) for line in filled) > len(filled):
        yield from _ljspeech_rows(path, columns, filled)
    elif filled:
        titles = max((_split_line(filled[0], delimiter) for delimiter in _DELIMITERS), key=len)
        error = columns[0].absent(titles, path)
        raise InputError(f"{error} If that is a row of data, add a header line above it.")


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
    path: Path, columns: Sequence[Column], header_line: int, delimiter: str, header: list[str]
) -> _RawRows:
    positions = _column_positions(header, columns, path)
    width = max(at for at, title in enumerate(header) if title) + 1
    # Spreadsheets quote cells between tabs and bars, but most scripts that write such files do not.
    quoted = delimiter in ",;" or _has_sound_quotes(path, header_line, delimiter)
    for number, cells in _split_records(path, header_line, delimiter, quoted):
        cells = [cell.strip() for cell in cells]
        if cells == header or (cells and cells[0].startswith(_REMARK_OPENINGS) and not any(cells[1:])):
            continue
        if any(cells[width:]):
            raise InputError(
                f"{path}, line {number}: the row has {len(cells)} cells, but the header has {width}. "
                f'Put "double quotes" around any text that contains {delimiter!r}.'
            )
        yield number, [cells[at] if at is not None and at < len(cells) else None for at in positions]


def _split_records(path: Path, header_line: int, delimiter: str, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        (line.rstrip(" \n") + "\n" for line in islice(read_lines(path), header_line, None)),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    number = header_line + 1
    try:
        for cells in reader:
            yield number, cells
            number = header_line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            cause = f"a cell has more than the limit of {MAX_TEXT_CHARACTERS:,} characters, or a quote is never closed."
        else:
            cause = 'a quoted cell does not end where it should. Close the quote, and write any quote inside it as "".'
        raise InputError(f"{path}, line {number}: {cause}") from error


def _has_sound_quotes(path: Path, header_line: int, delimiter: str) -> bool:
    try:
        for _ in _split_records(path, header_line, delimiter, quoted=True):
            pass
    except InputError:
        return False
    return True


def _ljspeech_rows(path: Path, columns: Sequence[Column], opening: Sequence[str]) -> _RawRows:
    for column in columns[2:]:
        if column.required:
            raise InputError(f"{path} has LJSpeech's layout, which has no column '{column.name}'. Add a header line.")
    text_is_third = _text_is_third_cell(path, opening)
    in_title = True
    for number, line in enumerate(read_lines(path), 1):
        name, *texts = _ljspeech_cells(line)
        in_title = in_title and not any(texts) and (not texts or name in ("", "sep=") or " " in name)
        if in_title or (not any(texts) and (not name or name.startswith(_REMARK_OPENINGS))):
            continue
        if not texts or any(texts[2:]):
            raise InputError(f"{path}, line {number}: expected `name|text` or `name|text|normalized text`.")
        text = texts[1] if len(texts) > 1 and texts[1] and text_is_third else texts[0]
        yield number, [name, text, *[None] * len(columns)][: len(columns)]


def _text_is_third_cell(path: Path, opening: Sequence[str]) -> bool:
    """LJSpeech's third cell is the second with its numbers spelled out. In other sets it is something else."""
    pairs = [cells[1:3] for line in opening if len(cells := _ljspeech_cells(line)) >= 3 and cells[2]]
    if 2 * sum(_spells_out(*pair) for pair in pairs) > len(pairs) or not pairs:
        return True
    seconds, thirds = ({pair[place] for pair in pairs} for place in (0, 1))
    word_then_phrase = not any(" " in cell for cell in seconds) and 2 * sum(" " in c for c in thirds) > len(thirds)
    speaker_first = word_then_phrase and len(seconds) < len(thirds)
    if not speaker_first and (word_then_phrase or 2 * len(seconds) <= len(thirds)):
        raise InputError(
            f"{path}: the text could be the second cell or the third, as in {'|'.join(pairs[0])[:80]!r}. Add a header "
            "line such as `file_name|text|speaker`."
        )
    layout = "name|speaker|text" if speaker_first else "name|text|unused"
    say(f"{path} is read as `{layout}`. A header line such as `file_name|text|description` names the cells.")
    return speaker_first


def _spells_out(written: str, spelled: str) -> bool:
    """Half of the words remain, or in a script without spaces most of the letters."""
    first, second = (re.findall(r"[^\W\d_]+", text[:200].casefold()) for text in (written, spelled))
    letters = SequenceMatcher(None, "".join(first), "".join(second), autojunk=False)
    return 2 * sum(word in second for word in first) >= len(first) or letters.ratio() >= 0.6


def _ljspeech_cells(line: str) -> list[str]:
    """Quotes are part of the text, unless they are plainly a CSV writer's: around the name, or doubled inside."""
    cells = [cell.strip() for cell in line.split("|")]
    return [
        cell[1:-1].replace('""', '"')
        if re.fullmatch(r'"(?:[^"]|"")*"', cell) and ('""' in cell or line.startswith('"'))
        else cell
        for cell in cells
    ]
