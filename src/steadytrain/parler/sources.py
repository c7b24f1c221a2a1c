"""Where clips come from: a folder of sound files, or a data set, either of them with a metadata set beside it."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pyarrow
import pyarrow.compute
import xxhash

from steadytrain.core.console import first_few, say, warn
from steadytrain.core.errors import InputError
from steadytrain.core.folder_walk import file_suffix, walk_folder
from steadytrain.core.folders import existing_folder, open_media_folder
from steadytrain.core.tables import Column, cell_texts
from steadytrain.parler.audio import AUDIO_SUFFIXES

USUAL_PROMPT_COLUMNS = ("text", "transcript", "transcription", "sentence", "normalized_text", "prompt")
USUAL_DESCRIPTION_COLUMNS = ("description", "text_description")


class SpeechClip(NamedTuple):
    name: str
    audio: Any  # still encoded: see `read_recording`
    prompt: str
    description: str


@dataclass(frozen=True)
class ClipSource:
    """Columns of equal length. Those of a data set stay on disk, mapped into memory."""

    name: str
    length: int
    stamp: str  # changes whenever a clip or a text may have
    header: list[str]
    audio: Any = None
    prompts: Any = None
    descriptions: Any = None
    ids: Any = None
    without_text: list[str] = field(default_factory=list)  # files of a folder that no row or text file mentions

    def clip(self, row: int) -> SpeechClip:
        audio = self.audio[row].as_py()
        path = audio.get("path") if isinstance(audio, dict) else audio if isinstance(audio, str) else None
        name = f"{self.name}, row {row}" + (f" ({os.fsdecode(path)})" if path else "")
        if isinstance(path, bytes):  # a folder's file needs no row number
            name = os.fsdecode(path)
        try:
            texts = [
                () if texts is None else cell_texts(texts[row].as_py()) for texts in (self.prompts, self.descriptions)
            ]
        except ValueError as error:
            raise InputError(f"{name}: {error}") from error
        return SpeechClip(name, audio, *(text[0] if text else "" for text in texts))


@dataclass(frozen=True)
class SourceReader:
    """Opens the sources of one run, which all have the same columns."""

    audio_column: str = "audio"
    prompt_column: str | None = None
    description_column: str | None = None
    id_column: str | None = None
    cache_dir: str | None = None
    token: str | None = field(default=None, repr=False)
    workers: int | None = None

    def open(
        self, flag: str, name: str, config: str | None, split: str, metadata: str | None = None, any_split: bool = False
    ) -> ClipSource:
        """`any_split` takes the whole of a folder that has no such split."""
        source = self.read(flag, name, config, split, any_split)
        if source.audio is None:
            raise Column(self.audio_column, "--target_audio_column_name").absent(source.header, f"The data set {name}")
        if metadata:
            metadata_flag = flag.replace("_dataset_", "_metadata_dataset_")
            source = join_metadata(source, self.read(metadata_flag, metadata, config, split, any_split), self.id_column)
        prompt, description, _ = self.text_columns()
        if source.prompts is None:
            raise prompt.absent(source.header, f"The data set {source.name}")
        if source.descriptions is None and self.description_column:
            raise description.absent(source.header, f"The data set {source.name}")
        return source

    def text_columns(self, required: bool = False) -> list[Column]:
        """The prompt, the description and the id. A column that was not named is looked for under its usual names."""
        prompt = (self.prompt_column,) if self.prompt_column else USUAL_PROMPT_COLUMNS
        description = (self.description_column,) if self.description_column else USUAL_DESCRIPTION_COLUMNS
        return [
            Column(prompt[0], "--prompt_column_name", required, prompt[1:]),
            Column(description[0], "--description_column_name", False, description[1:]),
            Column(self.id_column or "id", "--id_column_name", False),
        ]

    def read(self, flag: str, name: str, config: str | None, split: str, any_split: bool) -> ClipSource:
        if not Path(name).exists() and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?|hf://.*", name):
            return self.read_dataset(flag, name, config, split)
        folder = existing_folder(name, flag)
        files = (file for _, files in walk_folder(folder, AUDIO_SUFFIXES) for file in files)
        if config in (None, "default") and any(file_suffix(file) in AUDIO_SUFFIXES for file in files):
            return self.read_folder(folder, split, any_split)
        return self.read_dataset(flag, str(folder), config, split)

    def read_folder(self, root: Path, split: str, any_split: bool) -> ClipSource:
        try:
            folder = open_media_folder(
                root,
                suffixes=AUDIO_SUFFIXES,
                file_column=Column("file_name", other_names=("file", "path", self.audio_column)),
                text_columns=self.text_columns(required=True),
                split=split,
            )
        except InputError:
            if not any_split:
                raise
            return self.read_folder(root, "train", any_split=False)
        rows = range(len(folder))
        paths = [os.fsencode(folder.path(row)) for row in rows]
        texts = [[(folder.texts(row, column) or (None,))[0] for row in rows] for column in range(3)]
        prompts, descriptions, ids = (pyarrow.chunked_array([column], pyarrow.large_string()) for column in texts)
        return ClipSource(
            name=str(root),
            length=len(folder),
            stamp=stamp_of_files(paths, repr((texts, folder.without_text))),
            header=["file_name", self.text_columns()[0].name],
            audio=pyarrow.StructArray.from_arrays([pyarrow.array(paths, pyarrow.large_binary())], ["path"]),
            prompts=prompts,
            descriptions=descriptions if any(texts[1]) else None,
            ids=ids if any(texts[2]) else None,
            without_text=[str(root / name) for name in folder.without_text],
        )

    def read_dataset(self, flag: str, name: str, config: str | None, split: str) -> ClipSource:
        try:
            if any(Path(name, marker).is_file() for marker in ("state.json", "dataset_dict.json")):
                dataset = datasets.load_from_disk(name)
            else:
                dataset = datasets.load_dataset(
                    name, config, split=split, cache_dir=self.cache_dir, token=self.token, num_proc=self.workers
                )
        except Exception as error:  # the library passes on the errors of every format and transport beneath it
            raise InputError(
                f"{flag}: {name} cannot be loaded as a data set ({error}), and is no folder of "
                f"{', '.join(AUDIO_SUFFIXES[:4])} files. Check the name, the config and the split; a private data set "
                "also needs `hf auth login`."
            ) from error
        if isinstance(dataset, dict):
            if split not in dataset:
                raise InputError(f"{flag}: {name} has no split '{split}'. Choose one of: {', '.join(dataset)}.")
            dataset = dataset[split]

        table = dataset.data.table  # the stored bytes: the library would need torchcodec to decode them
        columns = [Column(self.audio_column), *self.text_columns()]
        places = [column.find(table.column_names, f"The data set {name}") for column in columns]
        audio, prompts, descriptions, ids = (None if place is None else table.column(place) for place in places)
        files = [*(file["filename"] for file in dataset.cache_files), *linked_audio_files(audio)]
        stamp = stamp_of_files(files, f"{name} {split} {len(table)} {places} {'' if files else dataset._fingerprint}")
        return ClipSource(name, len(table), stamp, table.column_names, audio, prompts, descriptions, ids)


def linked_audio_files(audio: Any) -> Iterator[str]:
    """The files that rows point to, where they do not hold the sound themselves."""
    for chunk in [] if audio is None else audio.chunks:
        chunk = getattr(chunk, "storage", chunk)
        if pyarrow.types.is_struct(chunk.type) and {"bytes", "path"} <= set(chunk.type.names):
            chunk = chunk.field("path").filter(chunk.field("bytes").is_null())
        if pyarrow.types.is_string(chunk.type) or pyarrow.types.is_large_string(chunk.type):
            yield from chunk.drop_null().to_pylist()


def stamp_of_files(paths: Iterable[str | bytes], other_facts: str) -> str:
    """Includes the time of the last change of status, which no copy, rename or `touch` can set back."""
    digest = xxhash.xxh3_128(other_facts.encode(errors="replace"))
    for path in paths:
        try:
            status = Path(os.fsdecode(path)).stat()
            digest.update(f"{path!r} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode())
        except OSError:
            digest.update(f"{path!r} absent".encode())
    return digest.hexdigest()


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
