"""Prepared clips: Arrow files in which each row holds a clip's tokens together with its labels.

The columns are those of parler-tts's `--save_to_disk`, with the names and texts added.
"""

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy
import pyarrow
import pyarrow.compute
import torch
from torch import Tensor

from steadytrain.core.console import say
from steadytrain.core.errors import InputError
from steadytrain.core.files import flush_to_disk
from steadytrain.parler.data.checksum import append_checksum, damage_in_table
from steadytrain.parler.data.clips import count_of_clips
from steadytrain.parler.modeling.assets import ParlerAssets
from steadytrain.parler.options.trainer import ParlerOptions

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
ROWS_TOKENIZED_AGAIN = 200
ROWS_ASKED_FOR_DESCRIPTION = 1000


def mapped_batches(path: Path) -> pyarrow.RecordBatchReader:
    return pyarrow.ipc.open_stream(pyarrow.memory_map(str(path)))


def write_prepared_rows(path: Path, rows: Iterator[dict[str, Any]], rows_at_once: int) -> None:
    with pyarrow.ipc.new_stream(str(path), PREPARED_SCHEMA) as writer:
        while held := list(itertools.islice(rows, rows_at_once)):
            writer.write_table(pyarrow.Table.from_pylist(held, PREPARED_SCHEMA))


def join_prepared_parts(parts: Iterable[Path], whole: Path, notes: dict[str, Any]) -> None:
    notes = {"format_version": PREPARED_FORMAT_VERSION, "sealed": True} | notes  # that key promises a checksum
    with pyarrow.ipc.new_stream(str(whole), PREPARED_SCHEMA.with_metadata({"notes": json.dumps(notes)})) as writer:
        for part in parts:
            for batch in mapped_batches(part):
                writer.write_batch(batch)
    append_checksum(whole)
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

    def usual_description(self, assets: ParlerAssets) -> str:
        """Give the description that is commonest in an even sample of the clips."""
        rows = range(0, len(self), max(1, len(self) // ROWS_ASKED_FOR_DESCRIPTION))
        tokens = [tuple(self.tokens("input_ids", row)) for row in rows]
        usual = Counter(tokens).most_common(1)[0][0]
        # parler-tts keeps no texts
        return self.text("description", rows[tokens.index(usual)]) or assets.tokenizers.both()[0].decode(list(usual))

    def token_counts(self, column: str) -> numpy.ndarray:
        return numpy.concatenate([chunk.value_lengths() for chunk in self.table[column].chunks])

    def label_steps(self) -> numpy.ndarray:
        """Read from the lists' offsets, so that the codes themselves stay on disk."""
        codebooks = len(self.table["labels"][0])
        return numpy.concatenate(
            [chunk.flatten().value_lengths()[::codebooks] for chunk in self.table["labels"].chunks]
        )


def preparation_settings(split: str) -> list[str]:
    """The options that decide, beside the sources and the model, what a split's table holds."""
    # Stored tables are found again by these values, in this order.
    filters = [f"max_{split}_samples", "min_duration_in_seconds", "max_duration_in_seconds", "max_text_length"]
    filters += ["max_description_token_length", "max_prompt_token_length"]
    columns = ["target_audio_column_name", "prompt_column_name", "description_column_name", "id_column_name"]
    return [*filters, *columns, "default_description", *(["train_dataset_samples"] if split == "train" else [])]


def prepared_sets_in(folder: Path, split: str) -> list[PreparedClips]:
    """Ours are one file each. parler-tts's, which counts only if there is none of ours, is a folder of shards."""
    ours = [PreparedClips([path]) for path in sorted(folder.glob(f"{split}-*.arrow"))]
    shards = sorted((folder / split).glob("data-*.arrow"))
    return ours or ([PreparedClips(shards)] if shards else [])


def choose_prepared_set(folder: Path, split: str, assets: ParlerAssets, options: ParlerOptions) -> PreparedClips:
    """Take the one set that fits the model. Tables with the same rows count as one."""
    found = prepared_sets_in(folder, split)
    for path in (path for clips in found for path in clips.paths):
        if damage := damage_in_table(path):
            raise InputError(
                f"--save_to_disk: {path} is damaged ({damage}). Restore it, or add --{split}_dataset_name to prepare "
                "the data again."
            )
    found = [clips for clips in found if len(clips)]
    if not found:
        raise InputError(f"--save_to_disk: {folder} holds no prepared {split} data. Add --{split}_dataset_name.")
    fitting = [clips for clips in found if not prepared_misfit(clips, assets)]
    if not fitting:
        raise InputError(
            f"--save_to_disk: {found[0].paths[0]} was prepared for {prepared_misfit(found[0], assets)}. "
            f"Add --{split}_dataset_name to prepare the data again."
        )
    fitting.sort(key=lambda clips: -clips.paths[0].stat().st_mtime)  # of equal rows, the newest report counts
    if not all(clips.table.equals(fitting[0].table) for clips in fitting[1:]):
        listed = "".join(f"\n  {describe_prepared_set(clips)}" for clips in fitting)
        raise InputError(
            f"--save_to_disk: {folder} holds several sets of {split} data:{listed}\nChoose one with "
            f"--{split}_dataset_name and the flags that it was prepared with, or move the others away."
        )
    say(f"No {split} data set is named, so this is used as it is: {describe_prepared_set(fitting[0])}")
    still_pads = ("max_description_token_length", "max_prompt_token_length") if options.pad_to_max_length else ()
    unused = [name for name in preparation_settings(split) if name not in still_pads]
    options.note_unused(f"on {split} data that is already prepared", *unused, "overwrite_cache", "ignore_start_and_end")
    if "keep_bad_clips" in options.given_values.keys() - options.inherited:
        say(f"--keep_bad_clips has no effect on {split} data that is already prepared.")
    return fitting[0]


def describe_prepared_set(clips: PreparedClips) -> str:
    if not (notes := clips.notes):
        return f"{clips.paths[0].parent}, {count_of_clips(len(clips))} that parler-tts prepared"
    flags = "".join(f" --{flag} {value!r}" for flag, value in notes["settings"].items())
    return f"{clips.paths[0]}, {count_of_clips(len(clips))} from {' + '.join(notes['sources'])}{flags}"


def prepared_misfit(clips: PreparedClips, assets: ParlerAssets) -> str | None:
    """Name what the clips were prepared for, if it is not this model."""
    fingerprint, codebooks = assets.codec.fingerprint, assets.config.decoder.num_codebooks
    if clips.notes.get("codec", fingerprint) != fingerprint or clips.labels(0).shape[1] != codebooks:
        return "another model's codec"
    rows = numpy.unique(numpy.linspace(0, len(clips) - 1, ROWS_TOKENIZED_AGAIN).astype(int)).tolist()
    columns = [
        ("description", "input_ids", assets.config.stored["text_encoder"]["vocab_size"]),
        ("prompt", "prompt_input_ids", assets.config.prompt_vocab_size),
    ]
    for tokenizer, (role, ids, embeddings) in zip(assets.tokenizers.both(), columns, strict=True):
        if role in clips.table.column_names:
            fits = all(tokenizer.encode(clips.text(role, row) or "") == clips.tokens(ids, row) for row in rows)
        else:  # parler-tts keeps no texts
            fits = pyarrow.compute.max(pyarrow.compute.list_flatten(clips.table[ids])).as_py() < embeddings
        if not fits:
            return f"another {role} tokenizer"
    return None
