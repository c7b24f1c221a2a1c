"""Text files as lines of text, with whichever line ends an editor or a spreadsheet saved them."""

import codecs
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from steadytrain.core.errors import InputError
from steadytrain.core.files import is_lfs_pointer

MAX_TEXT_CHARACTERS = 100_000
MAX_LINE_CHARACTERS = 10_000_000  # a line may carry other columns, such as an embedding

_NOT_TEXT_SIGNATURES = {
    b"PK\x03\x04": "an Excel workbook or another zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel or Word document",
    b"{\\rtf": "rich text",
}
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_SAVE_AS_UTF8 = 'Save the file as UTF-8 (in Excel, "CSV UTF-8")'
_NAME_THE_ENCODING = (
    f"{_SAVE_AS_UTF8}, or name its encoding, as in --text_encoding cp1252 for Excel in Western Europe and the Americas"
)


class EncodingError(InputError):
    """A file is neither Unicode nor in the encoding that was named."""


def require_text_encoding(name: str | None) -> None:
    """Check the value of `--text_encoding`."""
    try:
        io.TextIOWrapper(io.BytesIO(), "utf-8" if name is None else name)
    except (LookupError, ValueError):
        raise InputError(f"--text_encoding takes a name such as cp1252, shift_jis or gbk, not {name!r}.") from None


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Stream a file's lines, each ending in a plain newline unless it is the last.

    `encoding` is that of files that are not Unicode. Nothing in such a file tells it, so it is never guessed.
    """
    require_text_encoding(encoding)
    try:
        with path.open("rb") as opened:
            file: BinaryIO = opened if opened.seekable() else io.BytesIO(opened.read())
            _refuse_other_content(start := file.read(64), path)
            form: str = json.detect_encoding(start)
            if encoding and form == "utf-8" and not _is_utf_8(file, encoding):
                form = encoding
            file.seek(0)
            is_proven = False
            with io.TextIOWrapper(file, form, "surrogateescape") as text:
                for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
                    if len(line) > MAX_LINE_CHARACTERS or "\0" in line or not line.isascii():
                        _check_line(line, path, number, form, is_proven)
                        is_proven = True
                    # Joined files have marks in the middle, and `copy a+b` ends its output with Ctrl-Z.
                    yield line.lstrip("\ufeff").removesuffix("\x1a")
    except UnicodeError as error:
        raise InputError(f"{path} is damaged or cut short: {error}. {_SAVE_AS_UTF8}.") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error


def read_text_file(path: Path, encoding: str | None = None) -> str:
    """Read a whole file as one caption or transcript."""
    text = ""
    for line in read_lines(path, encoding):
        text += line
        if len(text) > MAX_TEXT_CHARACTERS:
            raise InputError(f"{path} has more than the limit of {MAX_TEXT_CHARACTERS:,} characters. Shorten it.")
    return tidy_text(text)


def tidy_text(text: str) -> str:
    """Remove the differences that come from how a text was saved: spacing, line ends, the form of accents."""
    if not text.isascii():
        # Scraped captions are often cut in the middle of an emoji, and tokenizers crash on the half that is left.
        text = unicodedata.normalize("NFC", re.sub("[\ud800-\udfff]", "\ufffd", text))
        text = text.replace("\xa0", " ").strip("\ufeff\u200b")
    if not text.isprintable():
        text = "\n".join(line.rstrip() for line in text.replace("\0", "").splitlines())
    return text.strip()


def _is_utf_8(file: BinaryIO, named: str) -> bool:
    """One folder may hold both kinds of file, and cp1252 would read UTF-8 without complaint, as more characters.

    A few letters of GBK can be as many of UTF-8 by chance. Then the name decides.
    """
    length = _decoded_length(file, "utf-8")
    return length is not None and length != _decoded_length(file, named)


def _decoded_length(file: BinaryIO, encoding: str) -> int | None:
    file.seek(0)
    try:
        return sum(map(len, codecs.iterdecode(iter(partial(file.read, 1 << 16), b""), encoding)))
    except UnicodeError:
        return None


def _refuse_other_content(start: bytes, path: Path) -> None:
    if is_lfs_pointer(start):
        raise InputError(f"{path} is only Git LFS's pointer to the file. Run `git lfs pull` in its repository.")
    for signature, kind in _NOT_TEXT_SIGNATURES.items():
        if start.startswith(signature):
            raise InputError(f"{path} is {kind}, not plain text. {_SAVE_AS_UTF8}.")


def _check_line(line: str, path: Path, number: int, encoding: str, is_proven: bool) -> None:
    """`is_proven` if earlier lines have shown the encoding to be right, so that naming another would garble them."""
    if len(line) > MAX_LINE_CHARACTERS:
        raise InputError(
            f"{path}, line {number}: the line has more than the limit of {MAX_LINE_CHARACTERS:,} characters. Write one "
            "row a line."
        )
    if "\0" in line or _UNDECODED_BYTE.search(line):
        remedy = "Earlier lines are, so retype this one, or check --text_encoding" if is_proven else _NAME_THE_ENCODING
        raise EncodingError(f"{path}, line {number}: this is not text in {encoding.upper()}. {remedy}.")
