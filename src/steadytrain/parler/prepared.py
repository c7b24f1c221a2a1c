"""Prepared clips: Arrow files in which each row holds a clip's tokens together with its labels.

The columns are those of parler-tts's `--save_to_disk`, with the names and texts added.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy
import pyarrow
import torch
from torch import Tensor

from steadytrain.core.errors import InputError
from steadytrain.core.files import flush_to_disk

PREPARED_FORMAT_VERSION = 1
PREPARED_SCHEMA = pyarrow.schema(
    {
        "name": pyarrow.string(),
        "prompt": pyarrow.string(),
        "description": pyarrow.string(),
        "input_ids": pyarrow.list_(pyarrow.int32()),
        "prompt_input_ids": pyarrow.list_(pyarrow.int32()),
        "labels": pyarrow.list_(pyarrow.list_(pyarrow.int16())),  # (codebook, step)
        "target_length": pyarrow.int64(),  # samples of sound
    }
)


def mapped_batches(path: Path) -> pyarrow.RecordBatchReader:
    return pyarrow.ipc.open_stream(pyarrow.memory_map(str(path)))


def write_prepared_rows(path: Path, rows: Iterator[dict[str, Any]], rows_at_once: int) -> None:
    with pyarrow.ipc.new_stream(str(path), PREPARED_SCHEMA) as writer:
        while held := list(itertools.islice(rows, rows_at_once)):
            writer.write_table(pyarrow.Table.from_pylist(held, PREPARED_SCHEMA))


def join_prepared_parts(parts: Iterable[Path], whole: Path, notes: dict[str, Any]) -> None:
    notes = {"format_version": PREPARED_FORMAT_VERSION} | notes
    with pyarrow.ipc.new_stream(str(whole), PREPARED_SCHEMA.with_metadata({"notes": json.dumps(notes)})) as writer:
        for part in parts:
            for batch in mapped_batches(part):
                writer.write_batch(batch)
    flush_to_disk(whole)


def notes_of_table(table: pyarrow.Table) -> dict[str, Any]:
    """Where the clips came from, what was dropped, and which codec was used. parler-tts's files say none of it."""
    return json.loads((table.schema.metadata or {}).get(b"notes", "{}"))


class PreparedClips:
    """The files stay on disk, mapped into memory. A loader worker gets their paths and maps them again."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = list(paths)

    def __getstate__(self) -> dict[str, Any]:
        return {"paths": self.paths}

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def table(self) -> pyarrow.Table:
        try:
            table = pyarrow.concat_tables(mapped_batches(path).read_all() for path in self.paths)
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(
                f"The prepared data {self.paths[0]} cannot be read ({error}). Add --overwrite_cache to write it again. "
                "Several machines must share its folder, which --save_to_disk chooses."
            ) from error
        if (version := notes_of_table(table).get("format_version", 0)) > PREPARED_FORMAT_VERSION:
            raise InputError(
                f"The prepared data {self.paths[0]} has format version {version}, and this steadytrain reads up to "
                f"{PREPARED_FORMAT_VERSION}. Upgrade steadytrain."
            )
        return table

    @property
    def notes(self) -> dict[str, Any]:
        return notes_of_table(self.table)

    def text(self, column: str, row: int) -> str | None:
        return self.table[column][row].as_py() if column in self.table.column_names else None

    def tokens(self, column: str, row: int) -> list[int]:
        return self.table[column][row].as_py()

    def labels(self, row: int) -> Tensor:
        """(step, codebook)"""
        codebooks = self.table["labels"][row].values
        return torch.from_numpy(codebooks.flatten().to_numpy().astype(numpy.int64)).view(len(codebooks), -1).T

    def token_counts(self, column: str) -> numpy.ndarray:
        return numpy.concatenate([chunk.value_lengths() for chunk in self.table[column].chunks])

    def label_steps(self) -> numpy.ndarray:
        """Read from the lists' offsets, so that the codes themselves stay on disk."""
        codebooks = len(self.table["labels"][0])
        return numpy.concatenate(
            [chunk.flatten().value_lengths()[::codebooks] for chunk in self.table["labels"].chunks]
        )
