"""A source of clips, whether a folder or a data set, and joining it with the texts of a metadata set."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.compute

from steadytrain.core.console import first_few, say, warn
from steadytrain.core.data.library import linked_file
from steadytrain.core.data.tables import cell_texts
from steadytrain.core.errors import InputError
from steadytrain.parler.data.stretches import Stretch


class SpeechClip(NamedTuple):
    name: str
    audio: Any  # still encoded: see `read_channels`
    prompt: str
    description: str
    stretch: Stretch | None = None


@dataclass(frozen=True)
class ClipSource:
    """Columns of equal length. Those of a data set stay on disk, mapped into memory."""

    name: str
    length: int
    stamp: str  # changes whenever a clip or a text may have
    header: list[str]  # empty for a folder, whose tables may each have their own
    audio: Any = None
    prompts: Any = None
    descriptions: Any = None
    ids: Any = None
    left_out: dict[str, list[str]] = field(default_factory=dict)  # a folder's files that are no clips, by reason
    stretches: Sequence[Stretch | None] = ()  # for each row, or for none
    home: Path | None = None  # the folder of a data set, whose rows may hold paths that start there

    def clip(self, row: int) -> SpeechClip:
        audio = self.audio[row].as_py()
        path = audio.get("path") if isinstance(audio, dict) else audio if isinstance(audio, str) else None
        name = f"{self.name}, row {row}" + (f" ({os.fsdecode(path)})" if path else "")
        if isinstance(path, bytes):  # a folder's file needs no row number
            name = os.fsdecode(path)
        elif path:
            path = linked_file(path, self.home)
            audio = audio | {"path": path} if isinstance(audio, dict) else path
        if stretch := self.stretches[row] if self.stretches else None:
            name += f" at {stretch.start:g} s"
        try:
            texts = [
                () if texts is None else cell_texts(texts[row].as_py()) for texts in (self.prompts, self.descriptions)
            ]
        except ValueError as error:
            raise InputError(f"{name}: {error}") from error
        prompt, description = (text[0] if text else "" for text in texts)
        return SpeechClip(name, audio, prompt, description, stretch)


def count_of_clips(count: int, kind: str = "") -> str:
    """'1 clip', or '1,200 train clips'."""
    return " ".join(filter(None, [f"{count:,}", kind, "clip" if count == 1 else "clips"]))


def length_of_speech(seconds: float) -> str:
    unit, size = ("seconds", 1) if seconds < 120 else ("minutes", 60) if seconds < 7200 else ("hours", 3600)
    return f"{seconds / size:,.1f} {unit} of speech"


def join_metadata(source: ClipSource, metadata: ClipSource, id_column: str | None) -> ClipSource:
    """Take the texts that the metadata has, which include corrected transcripts, by id or else by position."""
    texts = {"prompts": metadata.prompts, "descriptions": metadata.descriptions}
    texts = {role: column for role, column in texts.items() if column is not None}
    by_id = id_column and source.ids is not None and metadata.ids is not None
    if id_column and not by_id:
        warn(f"{source.name} and {metadata.name} do not both have the column '{id_column}': rows are paired in order.")
    if by_id:
        ids, metadata_ids = (part.ids.cast(pyarrow.large_string()) for part in (source, metadata))
        if not ids.equals(metadata_ids):
            rows = rows_with_ids(ids, metadata_ids, source.name, metadata.name)
            texts = {role: column.take(rows) for role, column in texts.items()}
            say(f"{metadata.name} is in another order than {source.name}: rows are paired by '{id_column}'.")
    elif source.length != metadata.length:
        raise InputError(
            f"{source.name} has {source.length:,} rows and its metadata, {metadata.name}, has {metadata.length:,}, so "
            "they cannot be paired in order. Name a column that both have with --id_column_name."
        )
    return replace(
        source,
        name=f"{source.name} with {metadata.name}",
        stamp=f"{source.stamp} {metadata.stamp} {id_column}",
        header=list(dict.fromkeys(source.header + metadata.header)),
        **texts,
    )


def require_sure_pairing(source: ClipSource, metadata: ClipSource, id_column: str | None, is_alone: bool) -> None:
    """Rows that are paired wrongly give each clip another's text. Of several sources, some may well have no ids."""
    names = f"{source.name} and {metadata.name}"
    if source.ids is None or metadata.ids is None:
        if id_column and is_alone:
            raise InputError(
                f"--id_column_name: {names} do not both have the column '{id_column}'. Name one that they have, or "
                "leave the flag out to pair the rows in order."
            )
    elif not id_column:
        ids, others = (part.ids.cast(pyarrow.large_string()) for part in (source, metadata))
        if not ids.equals(others) and ids.sort().equals(others.sort()):
            raise InputError(f"{names} have the same ids in another order. Add --id_column_name id to pair by them.")


def rows_with_ids(ids: Any, metadata_ids: Any, name: str, metadata_name: str) -> Any:
    if len(metadata_ids.unique()) < len(metadata_ids):
        raise InputError(f"{metadata_name} repeats some ids. Choose a column of unique ones with --id_column_name.")
    rows = pyarrow.compute.index_in(ids, value_set=metadata_ids)
    if rows.null_count:
        absent = [str(value) for value in ids.filter(rows.is_null()).to_pylist()]
        raise InputError(
            f"{metadata_name} has no row for these ids of {name}: {first_few(absent)}. Check that the two lists of "
            "data sets are in the same order, and --id_column_name."
        )
    return rows
