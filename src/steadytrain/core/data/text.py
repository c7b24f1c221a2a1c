"""Text in whichever encoding and with whichever line ends an editor or a spreadsheet saved it."""

import codecs
import io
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

# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT_SIGNATURES = {
    b"PK\x03\x04": "an Excel workbook or another zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel or Word document",
    b"{\\rtf": "rich text",
}
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_UTF8_LETTER = re.compile("[\x80-\u024f\u2000-\u206f\U0001f000-\U0001ffff]")
# Almost any bytes are valid cp1252. What gives other code pages away is text that no Western language has: a run of
# accented letters (Cyrillic, Greek, Chinese), florins (Japanese), or a capital such as Ž inside a word (Mac Roman).
_NOT_WESTERN = re.compile("[\xa1-\xff]{4}(?<!\xa0{4})|ƒ.ƒ|\u201a.\u201a.\u201a|[a-z][ŽŠŸˆÕ]")
_SAVE_AS_UTF8 = 'Save the file as UTF-8 (in Excel, "CSV UTF-8").'


def read_lines(path: Path) -> Iterator[str]:
    """Stream a file's lines, each ending in a plain newline unless it is the last."""
    try:
        with path.open("rb") as file:
            encoding = _guess_encoding(file, path)
            file.seek(0)
            errors = "surrogateescape" if encoding in ("utf-8", "cp1252") else "strict"
            with io.TextIOWrapper(file, encoding, errors) as text:
                for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
                    if fault := _fault_in_line(line, encoding):
                        raise InputError(f"{path}, line {number}: {fault}")
                    # Joined files have marks in the middle, and `copy a+b` ends its output with Ctrl-Z.
                    yield line.lstrip("\ufeff").removesuffix("\x1a")
    except UnicodeError as error:
        raise InputError(f"{path} is damaged or cut short: {error}. {_SAVE_AS_UTF8}") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def read_text_file(path: Path) -> str:
    """Read a whole file as one caption or transcript."""
    text = ""
    for line in read_lines(path):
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


def _guess_encoding(file: BinaryIO, path: Path) -> str:
    start = file.read(4096)
    if is_lfs_pointer(start):
        raise InputError(f"{path} is only Git LFS's pointer to the file. Run `git lfs pull` in its repository.")
    for signature, kind in _NOT_TEXT_SIGNATURES.items():
        if start.startswith(signature):
            raise InputError(f"{path} is {kind}, not plain text. {_SAVE_AS_UTF8}")
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    even_zeros, odd_zeros = start[::2].count(0), start[1::2].count(0)
    if abs(even_zeros - odd_zeros) > len(start) / 8:
        return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"

    # The first stretch that is not ASCII decides. A later line that disagrees is reported with its number.
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    chunk = start + file.read(1 << 16)
    while chunk.isascii() and chunk and b"\0" not in chunk:
        chunk = file.read(1 << 16)
    text = decoder.decode(chunk + file.read(4))
    if not file.read(1):
        text += decoder.decode(b"", final=True)
    return "cp1252" if _UNDECODED_BYTE.search(text) and not _UTF8_LETTER.search(text) else "utf-8"


def _fault_in_line(line: str, encoding: str) -> str | None:
    if len(line) > MAX_LINE_CHARACTERS:
        return f"the line has more than the limit of {MAX_LINE_CHARACTERS:,} characters. Write one row a line."
    if "\0" in line:
        return f"there is a zero byte, so this is not text, or not text in one encoding. {_SAVE_AS_UTF8}"
    if line.isascii():
        return None
    if encoding == "utf-8" and _UNDECODED_BYTE.search(line):
        return f"this line is not UTF-8, though other text in the file looks like it. {_SAVE_AS_UTF8}"
    if encoding == "cp1252" and (_UNDECODED_BYTE.search(line) or _NOT_WESTERN.search(line)):
        return f"the text is neither Unicode nor Western European (cp1252). {_SAVE_AS_UTF8}"
    if encoding == "cp1252" and _UTF8_LETTER.search(line.encode("cp1252").decode("utf-8", "ignore")):
        return f"this line is UTF-8, though earlier ones are not. {_SAVE_AS_UTF8}"
    return None
