"""Opening a named source: a folder of sound files or a data set, either of them with a metadata set beside it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.compute

from steadytrain.core.console import first_few, say
from steadytrain.core.data.library import (
    dataset_home,
    declares_data_files,
    is_saved_dataset,
    is_text_type,
    linked_file,
    locate_dataset,
    open_dataset_split,
    rows_of_split,
    split_name,
)
from steadytrain.core.data.listing import METADATA_NAMES, has_table_of_file_names
from steadytrain.core.data.pairing import LIKE_A_CLASS
from steadytrain.core.data.tables import TABLE_SUFFIXES, Column, cell_texts
from steadytrain.core.data.walk import (
    AbsentSplitError,
    file_suffix,
    folder_prefix,
    splits_named,
    usual_split_name,
    walk_folder,
)
from steadytrain.core.errors import InputError
from steadytrain.core.files import stamp_of_files
from steadytrain.parler.data.audio import AUDIO_SUFFIXES, UNSUPPORTED_AUDIO_SUFFIXES
from steadytrain.parler.data.clips import ClipSource, count_of_clips, join_metadata, require_sure_pairing
from steadytrain.parler.data.sound_folder import (
    TRANSCRIPTS,
    UNSUPPORTED_FORMAT,
    SoundFolder,
    is_list_of_clips,
    transcript_columns,
)
from steadytrain.parler.data.stretches import STRETCH_COLUMNS, Stretch, stretches_of_rows
from steadytrain.parler.options.data import SourceName, same_place
from steadytrain.parler.options.trainer import ParlerOptions

SPLITS_OF_A_HELD_OUT_FOLDER = ("test", "validation", "train")  # the last is also that of a folder without splits


class SourceReader:
    """Opens the sources for 'train' or for 'eval', which all have the same columns."""

    def __init__(self, role: str, options: ParlerOptions) -> None:
        self.role, self.options = role, options
        self.names = [source for source in options.source_names(role) if source.name]
        self.audio_column = Column(options.target_audio_column_name, "--target_audio_column_name")
        self.reads_times = options.data_rules > 1 and not options.ignore_start_and_end
        other = "eval" if role == "train" else "train"
        lists = (getattr(options, f"{other}_{kind}_name") or "" for kind in ("dataset", "metadata_dataset"))
        self.other_role = [name for names in lists for name in names.split("+") if name]
        # What the run writes, or reads in the other role, is no part of a data folder in which it happens to lie.
        foreign = (options.output_dir, f"{options.output_dir}/samples", *self.other_role)
        self.foreign_folders = [Path(os.path.expanduser(name)) for name in foreign]  # noqa: PTH111 - Path may raise

    def open_all(self) -> list[ClipSource]:
        return list(map(self.open, self.names))

    def open(self, wanted: SourceName) -> ClipSource:
        source, id_column = self.read_sound(wanted), self.options.id_column_name
        if wanted.metadata:
            metadata = self.read_metadata(wanted.metadata, wanted)
            if self.options.data_rules > 1:
                require_sure_pairing(source, metadata, id_column, is_alone=len(self.names) == 1)
            source = join_metadata(source, metadata, id_column)
        prompt, description, _ = self.text_columns()
        if source.prompts is None:
            raise absent_text_column(prompt, source)
        if source.descriptions is None and self.options.description_column_name:
            raise absent_text_column(description, source)
        return source

    def read_sound(self, wanted: SourceName) -> ClipSource:
        name, column = wanted.name, self.audio_column
        # Data that was named only for evaluation is held out as it is, and needs no split called 'test'.
        any_split = self.role == "eval" and wanted.split == "test" and not self.is_shared(name)
        source = self.read(f"--{self.role}_dataset_name", wanted, any_split, needs_texts=not wanted.metadata)
        if source.audio is None:
            raise column.absent(source.header, f"The data set {name}")
        if not can_hold_sound(source.audio.type):
            raise InputError(
                f"The column '{column.name}' of {name} holds {source.audio.type}, and not sound files, their paths, or "
                f"arrays with a sampling_rate. Choose another with {column.flag}."
            )
        return source

    def read_metadata(self, name: str, wanted: SourceName) -> ClipSource:
        """It has no flags of its own for the config and the split, so one that has neither is taken whole."""
        flag = f"--{self.role}_metadata_dataset_name"
        any_split = is_saved_dataset(name) and (self.role == "train" or not self.is_shared(name))
        metadata = self.read(flag, wanted._replace(name=name), any_split, needs_texts=False)
        if metadata.prompts is None and metadata.descriptions is None:
            raise InputError(
                f"{flag}: {name} has no column of texts. Its columns are: {first_few(metadata.header, 20)}. Choose one "
                "with --prompt_column_name or --description_column_name."
            )
        return metadata

    def is_shared(self, name: str) -> bool:
        return any(same_place(name, other) for other in self.other_role)

    def evaluated_splits(self, root: Path) -> set[str]:
        """Give the splits of a folder that the flags ask to hold out."""
        sources = self.options.source_names("eval") if self.options.do_eval and not self.options.eval_fraction else []
        return {usual_split_name(split_name(each.split)) for each in sources if same_place(each.name, str(root))}

    def text_columns(self, required: bool = False) -> list[Column]:
        options = self.options
        return transcript_columns(
            options.prompt_column_name, options.description_column_name, options.id_column_name, required
        )

    def read(self, flag: str, wanted: SourceName, any_split: bool, needs_texts: bool) -> ClipSource:
        try:
            place = locate_dataset(wanted.name, flag)
            if isinstance(place, Path):
                wanted = wanted._replace(name=str(place))
                if wanted.config in (None, "default") and (
                    is_sound_folder(place, self.foreign_folders) or (needs_texts and has_table_of_file_names(place))
                ):
                    *preferred, last = SPLITS_OF_A_HELD_OUT_FOLDER if any_split else (wanted.split,)
                    for split in preferred:
                        with suppress(AbsentSplitError):
                            return self.read_folder(place, split, needs_texts, is_guess=True)
                    return self.read_folder(place, last, needs_texts)
            return self.read_dataset(flag, wanted, any_split)
        except AbsentSplitError as error:
            elsewhere = "" if self.role == "train" else f", or name other held-out data with {flag}"
            raise InputError(f"{error} Choose a split with --{self.role}_split_name{elsewhere}.") from error

    def read_folder(self, root: Path, split: str, needs_texts: bool, is_guess: bool = False) -> ClipSource:
        folder = SoundFolder(
            root,
            self.text_columns(required=needs_texts),
            self.foreign_folders,
            self.options.data_encoding,
            split=split_name(split),
            audio_column=self.audio_column.name,
            reads_times=self.reads_times,
            plain_texts=self.options.data_rules == 1,
        )
        if is_guess and folder.files.may_be_classes and self.options.data_rules > 1:
            raise AbsentSplitError(f"{root} may have no split '{split}'.")
        if folder.files.other_splits:
            say(
                f"The {self.role} data is the split '{split}' of {root}. That leaves out "
                f"{count_of_clips(folder.files.outside_split)} in {first_few(folder.files.other_splits)}"
            )
        sounds = folder.sounds()
        sounds = [sounds[row] for row in rows_of_split(split, len(sounds))]
        paths, stretches = [os.fsencode(sound.path) for sound in sounds], [sound.stretch for sound in sounds]
        texts = [[getattr(sound, role) or None for sound in sounds] for role in ("text", "description", "id")]
        prompts, descriptions, ids = (pyarrow.chunked_array([column], pyarrow.large_string()) for column in texts)
        left_out = folder.files.overlooked | {UNSUPPORTED_FORMAT: folder.unsupported()}
        if self.role == "train" and (in_doubt := left_out.get(LIKE_A_CLASS)):
            held_out = self.evaluated_splits(root)
            left_out[LIKE_A_CLASS] = [
                name for name in in_doubt if not splits_named(folder_prefix(name), "/") & held_out
            ]
        facts: object = texts, stretches, left_out
        if self.options.data_rules == 1:  # such a run's table is stored under these very words
            unsupported = {"in a format that cannot be read (convert them to WAV or FLAC)": folder.unsupported()}
            facts = texts, {"without a transcript": folder.files.without_text} | unsupported
        return ClipSource(
            name=str(root),
            length=len(sounds),
            stamp=stamp_of_files(paths, repr(facts)),
            header=[],
            audio=pyarrow.StructArray.from_arrays([pyarrow.array(paths, pyarrow.large_binary())], ["path"]),
            prompts=prompts if needs_texts or any(texts[0]) else None,
            descriptions=descriptions if any(texts[1]) else None,
            ids=ids if any(texts[2]) else None,
            left_out={reason: [str(root / name) for name in names] for reason, names in left_out.items()},
            stretches=stretches,
        )

    def read_dataset(self, flag: str, wanted: SourceName, any_split: bool) -> ClipSource:
        name, split, options = wanted.name, wanted.split, self.options
        dataset = open_dataset_split(
            name,
            flag,
            split,
            any_split=any_split,
            config=wanted.config,
            cache_dir=options.cache_dir,
            token=options.model_files.token,
            workers=options.preprocessing_num_workers,
            text_encoding=options.data_encoding,
        )
        table = dataset.data.table  # the stored bytes: the library would need torchcodec to decode them
        columns = [self.audio_column, *self.text_columns()]
        places = [column.find(table.column_names, f"The data set {name}") for column in columns]
        audio, prompts, descriptions, ids = (None if place is None else table.column(place) for place in places)
        home = dataset_home(name)
        files = [file["filename"] for file in dataset.cache_files]
        files += (linked_file(path, home) for path in linked_audio_files(audio) if path)
        stretches = stretches_in_table(table, audio, name) if self.reads_times and audio is not None else []
        facts = f"{name} {split} {len(table)} {places} {'' if files else dataset._fingerprint}"
        stamp, header = stamp_of_files(files, facts), table.column_names
        return ClipSource(name, len(table), stamp, header, audio, prompts, descriptions, ids, {}, stretches, home)


def stretches_in_table(table: pyarrow.Table, audio: Any, name: str) -> list[Stretch | None]:
    places = [column.find(table.column_names, f"The data set {name}") for column in STRETCH_COLUMNS]
    places = [None if at is None or pyarrow.types.is_nested(table.field(at).type) else at for at in places]
    if not any(at is not None for at in places[:4]):
        return []
    columns = [[()] * len(table) if at is None else list(map(cell_texts, table[at].to_pylist())) for at in places]
    files = [path or f"{name}, row {row}" for row, path in enumerate(linked_audio_files(audio))]
    return stretches_of_rows(files, columns)


def absent_text_column(column: Column, source: ClipSource) -> InputError:
    if source.header:
        return column.absent(source.header, f"The data set {source.name}")
    return InputError(f"No clip in {source.name} has a text in a column '{column.name}'. Check {column.flag}.")


def is_sound_folder(root: Path, without: list[Path]) -> bool:
    """Beside a data set's own files, sound files that have no texts are only examples, or what its rows point to."""
    has_sound, has_table, has_data_files = False, False, is_saved_dataset(str(root))
    data_suffixes = (*TABLE_SUFFIXES, ".json") if declares_data_files(root) else (".parquet",)
    for prefix, files in walk_folder(root, AUDIO_SUFFIXES, without):
        sounds = [name for name in files if file_suffix(name) in AUDIO_SUFFIXES + UNSUPPORTED_AUDIO_SUFFIXES]
        texts = {name.partition(".")[0] for name in files if file_suffix(name) in TRANSCRIPTS.suffixes}
        has_table |= any(name.lower() in METADATA_NAMES or is_list_of_clips(root, prefix + name) for name in files)
        has_sound |= bool(sounds)
        if (has_sound and has_table) or any(name.partition(".")[0] in texts for name in sounds):
            return True
        has_data_files |= any(file_suffix(name) in data_suffixes for name in files)
    return has_sound and not has_data_files


def can_hold_sound(kind: pyarrow.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    if pyarrow.types.is_struct(kind):
        names = set(kind.names)
        return "sampling_rate" in names if "array" in names else bool(names & {"bytes", "path"})
    return kind in (pyarrow.string(), pyarrow.large_string(), pyarrow.binary(), pyarrow.large_binary())


def linked_audio_files(audio: Any) -> Iterator[str | None]:
    """For each row, the file that it points to, unless it holds the sound itself."""
    for chunk in [] if audio is None else audio.chunks:
        chunk = getattr(chunk, "storage", chunk)
        if pyarrow.types.is_struct(chunk.type) and {"bytes", "path"} <= set(chunk.type.names):
            chunk = pyarrow.compute.if_else(chunk.field("bytes").is_null(), chunk.field("path"), None)
        yield from chunk.to_pylist() if is_text_type(chunk.type) else [None] * len(chunk)
