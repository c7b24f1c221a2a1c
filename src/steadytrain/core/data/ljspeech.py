"""LJSpeech's table: `name|text|normalized text`, with no header, and with quotes that are part of the text.

Its relatives are `name|speaker|text` and `name|speaker|language|text`.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path

from steadytrain.core.console import say
from steadytrain.core.errors import InputError

REMARK_OPENINGS = ("# ", "// ", "```")  # comments, and the fence around a table copied from a chat
_LANGUAGE = re.compile(r"(?i)(all_)?([a-z]{2}([-_][a-z]{2,4})?|yue|auto)")
_TEXT_TITLE = re.compile(r"(?i)((normali[sz]ed|raw)[ _]?)?(text|transcript(ion)?|sentence)")
_NAME_THE_CELLS = "Add a header line that names the cells, such as `file_name|text|speaker|description`."


def has_ljspeech_layout(opening: Sequence[str]) -> bool:
    return 2 * sum(bool(re.match(r"[^|\t;,]+\|", line)) for line in opening) > len(opening)


def ljspeech_rows(path: Path, lines: Iterable[str], opening: Sequence[str]) -> Iterator[tuple[int, str, str]]:
    """Give each row's line number, name and text. `opening` holds the first lines that are not blank."""
    rows = [cells for cells in map(_ljspeech_cells, opening) if any(cells[1:])]
    if rows and re.fullmatch(r"[^\d./]+", rows[0][0]) and any(map(_TEXT_TITLE.fullmatch, rows[0][1:])):
        raise InputError(f"{path} has the header {'|'.join(rows[0])[:80]}. Name its column of files 'file_name'.")
    has_language = 2 * sum(map(_has_language, rows)) > len(rows)
    text_is_third = has_language or _text_is_third_cell(path, opening)
    in_title = True
    for number, line in enumerate(lines, 1):
        name, *texts = _ljspeech_cells(line)
        in_title = in_title and not any(texts) and (not texts or name in ("", "sep=") or " " in name)
        if in_title or (not any(texts) and (not name or name.startswith(REMARK_OPENINGS))):
            continue
        if has_language:
            if not _has_language([name, *texts]):
                raise InputError(f"{path}, line {number}: expected `name|speaker|language|text`. Mend it.")
            texts = texts[1:3]
        if not texts or any(texts[2:]):
            remedy = f'{_NAME_THE_CELLS} Put "double quotes" around a text that contains |.' if texts else "Mend it."
            raise InputError(
                f"{path}, line {number}: expected `name|text` or `name|text|normalized text`, but the line has "
                f"{f'{len(texts) + 1} cells' if texts else 'no |'}. {remedy}"
            )
        yield number, name, texts[1] if has_language or (len(texts) > 1 and texts[1] and text_is_third) else texts[0]


def _has_language(cells: Sequence[str]) -> bool:
    """Three further cells hold phonemes and their tones."""
    return len(cells) in (4, 7) and bool(_LANGUAGE.fullmatch(cells[2]))


def _ljspeech_cells(line: str) -> list[str]:
    """Quotes are part of the text, unless they are plainly a CSV writer's: around a bar or the name, or doubled."""
    cells = [cell.strip() for cell in line.split("|")]
    if '"' not in line:
        return cells
    with suppress(csv.Error):
        quoted = next(csv.reader([line.strip()], delimiter="|", skipinitialspace=True, strict=True))
        if len(quoted) < len(cells):
            return [cell.strip() for cell in quoted]
    return [
        cell[1:-1].replace('""', '"')
        if re.fullmatch(r'"(?:[^"]|"")*"', cell) and ('""' in cell or line.startswith('"'))
        else cell
        for cell in cells
    ]


def _text_is_third_cell(path: Path, opening: Sequence[str]) -> bool:
    """LJSpeech's third cell is the second with its numbers spelled out. In other sets it is something else."""
    pairs = [cells[1:3] for cells in map(_ljspeech_cells, opening) if any(cells[2:3]) and not any(cells[3:])]
    if 2 * sum(_spells_out(*pair) for pair in pairs) > len(pairs) or not pairs:
        return True
    seconds, thirds = ({pair[place] for pair in pairs} for place in (0, 1))
    word_then_phrase = not any(" " in cell for cell in seconds) and 2 * sum(" " in c for c in thirds) > len(thirds)
    speaker_first = word_then_phrase and len(seconds) < len(thirds)
    if not speaker_first and (word_then_phrase or 2 * len(seconds) <= len(thirds)):
        example = "|".join(pairs[0])[:80]
        raise InputError(
            f"{path}: the text could be the second cell or the third, as in {example!r}. {_NAME_THE_CELLS}"
        )
    layout = "name|speaker|text" if speaker_first else "name|text|unused"
    say(f"{path} is read as `{layout}`. A header line such as `file_name|text|description` names the cells.")
    return speaker_first


def _spells_out(written: str, spelled: str) -> bool:
    """Half of the words remain, or in a script without spaces most of the letters."""
    first, second = (re.findall(r"[^\W\d_]+", text[:200].casefold()) for text in (written, spelled))
    letters = SequenceMatcher(None, "".join(first), "".join(second), autojunk=False)
    return 2 * sum(word in second for word in first) >= len(first) or letters.ratio() >= 0.6
