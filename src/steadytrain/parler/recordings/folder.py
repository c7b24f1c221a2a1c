"""The folder that `prepare-speech` fills: the clips, their table, and a journal from which a killed run continues."""

import contextlib
import json
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from steadytrain.core.data.cache import cache_key
from steadytrain.core.errors import InputError
from steadytrain.core.files import file_checksum, file_lock, write_atomically
from steadytrain.core.text import read_lines
from steadytrain.parler.data.audio import Recording

CLIP_TABLE, CLIP_JOURNAL = "metadata.jsonl", ".journal.jsonl"


class ClipFolder:
    """`notes` holds what is known of each recording and clip, by name. The journal lists every change to it."""

    def __init__(self, path: Path) -> None:
        self.path, self.table, self._journal = path, path / CLIP_TABLE, path / CLIP_JOURNAL
        self.notes: dict[str, dict[str, Any]] = {}

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not self._journal.exists() and any(not file.name.startswith(".") for file in self.path.iterdir()):
                raise InputError(f"{self.path} holds files that prepare-speech did not write. Name a new folder.")
            with file_lock(self.path / ".lock", timeout=2):
                self._read_journal()
                yield
        except TimeoutError:
            raise InputError(f"Another run is writing to {self.path}. Stop it, or name another folder.") from None
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Once that is mended, the same command continues."
            ) from error

    def note(self, name: str, **facts: Any) -> None:
        with self._journal.open("a", encoding="utf-8") as file:
            file.write(json.dumps([name, facts]) + "\n")
        self.notes.setdefault(name, {}).update(facts)

    def write_clip(self, name: str, clip: Recording) -> None:
        (self.path / name).parent.mkdir(exist_ok=True)
        write_atomically(self.path / name, clip.as_wav())

    def rows_by_clip(self) -> dict[str, list[dict[str, Any]]]:
        rows: dict[str, list[dict[str, Any]]] = {}
        for _, row in self._table_lines():
            rows.setdefault(row["file_name"], []).append(row)
        return rows

    def digest(self, rows: Iterable[dict[str, Any]]) -> str:
        """It changes with any edit of these rows or of their clips."""
        clips = ((json.dumps(row, sort_keys=True), self.path / row["file_name"]) for row in rows)
        return cache_key([(row, clip.exists() and file_checksum(clip)) for row, clip in clips])

    def update_table(self, rows: Sequence[dict[str, Any]], without: Collection[str]) -> None:
        """Add rows, and take out those of some clips. All other lines stay as they are: they may have been edited."""
        lines = [line for line, row in self._table_lines() if row["file_name"] not in without]
        lines += [json.dumps(row, ensure_ascii=False) for row in rows]
        write_atomically(self.table, "".join(f"{line}\n" for line in lines).encode(errors="replace"))

    def _table_lines(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for number, line in enumerate(read_lines(self.table) if self.table.exists() else (), 1):
            if line.strip():
                try:
                    row = json.loads(line)
                except (ValueError, RecursionError):
                    row = None
                if not isinstance(row, dict) or not isinstance(row.get("file_name"), str):
                    raise InputError(
                        f"{self.table}, line {number}: this is no JSON object with a file_name. Mend it, and run the "
                        "same command again."
                    )
                yield line.rstrip("\n"), row

    def _read_journal(self) -> None:
        self._journal.touch()
        whole = 0
        with self._journal.open("rb") as file, contextlib.suppress(ValueError):  # a kill can tear the last line
            for line in file:
                name, facts = json.loads(line[:-1])
                self.notes.setdefault(name, {}).update(facts)
                whole += len(line)
        os.truncate(self._journal, whole)
        for name, facts in self.notes.items():
            if facts.get("is_listed") and not self.table.exists():
                self.note(name, is_listed=False)
