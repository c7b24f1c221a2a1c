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

from steadytrain.core.console import warn
from steadytrain.core.errors import InputError
from steadytrain.core.files import is_lfs_pointer

MAX_TEXT_CHARACTERS = 100_000
MAX_LINE_CHARACTERS = 10_000_000  # a line may carry other columns, such as an embedding
USUAL_CODE_PAGE = "cp1252"

_NOT_TEXT_SIGNATURES = {
    b"PK\x03\x04": "an Excel workbook or another zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel or Word document",
    b"{\\rtf": "rich text",
}
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_SAVE_AS_UTF8 = 'Save the file as UTF-8 (in Excel, "CSV UTF-8")'


class CodePage:
    """The encoding of the files that are not Unicode, and a record of those files for the report.

    Nothing in such a file says which encoding it has, so a person is shown how one line came out.
    """

    def __init__(self, name: str | None = None, *, until_report: bool = False) -> None:
        self.name, self.is_named = name or USUAL_CODE_PAGE, name is not None
        self._until_report = until_report  # otherwise the first file gets a warning
        self._examples: dict[bool, dict[Path, str]] = {False: {}, True: {}}  # by whether the file is Unicode
        try:
            io.TextIOWrapper(io.BytesIO(), self.name)
        except (LookupError, ValueError):
            raise InputError(f"--text_encoding takes a name such as cp1251, shift_jis or gbk, not {name!r}.") from None

    def note(self, path: Path, number: int, line: str, is_unicode: bool) -> None:
        if self._until_report or not self._examples[is_unicode]:
            # No more than one quoted value is shown, as its neighbour in a config file may be a token.
            shown = re.search(r'[^"]{0,60}[^\0-\x7f][^"]{0,60}', line)
            self._examples[is_unicode][path] = f"{path}, line {number}: {(shown[0] if shown else line).strip()!r}"
            if not self._until_report:
                warn(f"Text that is {self._summary(is_unicode)}")

    def report(self) -> list[str]:
        """Give the lines about the files read so far, if the encoding of any is in doubt."""
        self._until_report = False
        return [self._summary(is_unicode) for is_unicode, examples in self._examples.items() if examples]

    def _summary(self, is_unicode: bool) -> str:
        examples = self._examples[is_unicode]
        found = f"({len(examples):,} {'file' if len(examples) == 1 else 'files'}): {examples[min(examples)]}"
        if is_unicode:  # as a few letters of Chinese or Korean can be by chance
            return (
                f"valid UTF-8, and read as that and not as {self.name} {found}. If that looks wrong, convert the file."
            )
        return f"not Unicode, read as {self.name} {found}. If that looks wrong, name the encoding with --text_encoding."


def read_lines(path: Path, code_page: CodePage | None = None) -> Iterator[str]:
    """Stream a file's lines, each ending in a plain newline unless it is the last."""
    code_page = code_page or CodePage()
    try:
        with path.open("rb") as opened:
            file: BinaryIO = opened if opened.seekable() else io.BytesIO(opened.read())
            _refuse_other_content(file.read(64), path)
            unicode = _unicode_form(file)
            file.seek(0)
            is_in_doubt = not unicode or (unicode == "utf-8" and code_page.is_named)
            with io.TextIOWrapper(file, unicode or code_page.name, None if unicode else "surrogateescape") as text:
                for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
                    if len(line) > MAX_LINE_CHARACTERS or "\0" in line or not (unicode or line.isascii()):
                        if fault := _fault_in_line(line, code_page):
                            raise InputError(f"{path}, line {number}: {fault}.")
                        if not code_page.is_named:
                            _refuse_mixed_encodings(line.encode(code_page.name), number, file, path)
                    if is_in_doubt and not line.isascii():
                        code_page.note(path, number, line, bool(unicode))
                        is_in_doubt = False
                    # Joined files have marks in the middle, and `copy a+b` ends its output with Ctrl-Z.
                    yield line.lstrip("\ufeff").removesuffix("\x1a")
    except UnicodeError as error:
        raise InputError(f"{path} is damaged or cut short: {error}. {_SAVE_AS_UTF8}.") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error


def read_text_file(path: Path, code_page: CodePage | None = None) -> str:
    """Read a whole file as one caption or transcript."""
    text = ""
    for line in read_lines(path, code_page):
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


def _unicode_form(file: BinaryIO) -> str | None:
    """Name the file's form of Unicode, if it has one. Statistical detectors take a short UTF-8 `20°` for `20Â°`."""
    file.seek(0)
    form = json.detect_encoding(file.read(4))
    file.seek(0)
    try:
        for _ in codecs.iterdecode(iter(partial(file.read, 1 << 16), b""), form):
            pass
    except UnicodeError:
        if form != "utf-8":  # its first bytes have promised Unicode
            raise
        return None
    return form


def _refuse_other_content(start: bytes, path: Path) -> None:
    if is_lfs_pointer(start):
        raise InputError(f"{path} is only Git LFS's pointer to the file. Run `git lfs pull` in its repository.")
    for signature, kind in _NOT_TEXT_SIGNATURES.items():
        if start.startswith(signature):
            raise InputError(f"{path} is {kind}, not plain text. {_SAVE_AS_UTF8}.")


def _fault_in_line(line: str, code_page: CodePage) -> str | None:
    if len(line) > MAX_LINE_CHARACTERS:
        return f"the line has more than the limit of {MAX_LINE_CHARACTERS:,} characters. Write one row a line"
    remedy = f"{_SAVE_AS_UTF8}, or name its encoding with --text_encoding"
    if "\0" in line:
        return f"there is a zero byte, so this is not text, or not text in one encoding. {remedy}"
    if _UNDECODED_BYTE.search(line):
        return f"the file is neither Unicode nor {code_page.name}. {remedy}"
    return None


def _refuse_mixed_encodings(line: bytes, number: int, file: BinaryIO, path: Path) -> None:
    """One stray byte in a UTF-8 file must not garble all its other lines."""
    if not _UNDECODED_BYTE.search(line.decode(errors="surrogateescape")):
        file.seek(0)
        lines = enumerate(codecs.iterdecode(file, "utf-8", "surrogateescape"), 1)
        stray = next((place for place, text in lines if _UNDECODED_BYTE.search(text)), number)
        raise InputError(
            f"{path}, line {stray}: this line is not UTF-8, though line {number} is. {_SAVE_AS_UTF8}, or name its "
            "encoding with --text_encoding."
        )
