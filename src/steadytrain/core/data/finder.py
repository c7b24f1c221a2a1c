"""The file that a table's row means."""

import os
import posixpath
import re
import sys
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from steadytrain.core.console import first_few
from steadytrain.core.data.walk import fold_name, folded_stem
from steadytrain.core.files import real_path


class FileFinder:
    """Finds the file that a table names, though the table was written on another system or in another place."""

    def __init__(self, root: Path, names: Collection[str], prefixes: Collection[str]) -> None:
        self._root = root
        self._names = names
        self._prefixes = prefixes  # of the folders that hold files
        real = real_path(root)
        self._root_spellings = (f"{root.absolute().as_posix()}/", f"{real.as_posix()}/", f"../{real.name}/")

    def find(self, written: str, prefix: str) -> tuple[str, bool]:
        """Give the name, relative to the root, for a row of the table in folder `prefix`, and whether it exists.

        Raises LookupError if several files fit.
        """
        if (name := prefix + written) in self._names:
            return name, True
        if sys.getfilesystemencoding() == "ascii":  # a bare container's locale; names on disk are UTF-8 all the same
            written = os.fsdecode(written.encode())
        written = posixpath.normpath(written.replace("\\", "/"))
        name = posixpath.normpath(posixpath.join(prefix, written))
        for start in self._root_spellings:  # one file has one name, or it could stray into another split
            name = name.removeprefix(start) if name.startswith(("/", "../")) or name[1:3] == ":/" else name
        if name in self._names or os.path.isfile(self._root / name):  # noqa: PTH113 - Path raises on a long name
            return name, True

        last = fold_name(posixpath.basename(written))
        alike = [file for stem in {last, last.rpartition(".")[0]} for file in self._by_stem.get(stem, "").split("\0")]
        alike = list(filter(None, alike))
        matches = [file for file in alike if fold_name(name) in self._spellings(file)]
        if not matches:
            matches = [file for file in alike if file.startswith(prefix) and self._is_moved(written, file, prefix)]
        if len(matches) > 1:
            raise LookupError(f"'{written}' could mean {first_few(sorted(matches))}. Write the exact path.")
        if not matches and "/" in written and prefix not in self._prefixes and written in self._names:
            return written, True  # a table in a folder of its own may give paths from the root
        if not matches and os.path.isfile(written):  # noqa: PTH113 - `datasets` reads paths from the working folder
            whole = Path(written).absolute().as_posix()
            matches = [whole.removeprefix(start) for start in self._root_spellings if whole.startswith(start)]
        return (matches[0], True) if matches else (name, False)

    def _is_moved(self, written: str, file: str, prefix: str) -> bool:
        written, spellings = "/" + fold_name(written), self._spellings(file.removeprefix(prefix))
        if re.match(r"//|/[a-z]:/", written) or written.startswith(
            f"/{fold_name(real_path(self._root / prefix).name)}/"
        ):
            return any(written.endswith("/" + spelling) for spelling in spellings)
        # LJSpeech leaves out `wavs/`. A table with files beside it means those, and never a namesake further down.
        return prefix not in self._prefixes and any(("/" + spelling).endswith(written) for spelling in spellings)

    @staticmethod
    def _spellings(file: str) -> tuple[str, str]:
        folded = fold_name(file)
        return folded, folded.rpartition(".")[0]

    @cached_property
    def _by_stem(self) -> dict[str, str]:
        """Namesakes are joined by zero bytes, as a list for each of millions of files would fill the memory."""
        files: dict[str, str] = {}
        namesakes: dict[str, list[str]] = {}
        for name in self._names:
            stem = folded_stem(name)
            if files.setdefault(stem, name) is not name:
                namesakes.setdefault(stem, [files[stem]]).append(name)
        files.update((stem, "\0".join(names)) for stem, names in namesakes.items())
        return files
