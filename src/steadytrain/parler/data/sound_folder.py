"""A folder of sound files with their transcripts, as the trainer and `prepare-speech` both read it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from steadytrain.core.console import first_few, say
from steadytrain.core.data.listing import TEXT_FILE_SUFFIXES, USUAL_TEXTS, TextSources
from steadytrain.core.data.media_folder import MediaFolder, open_media_folder
from steadytrain.core.data.tables import Column
from steadytrain.core.data.tally import Tally
from steadytrain.core.data.walk import file_suffix, fold_name, folded_stem, folder_prefix
from steadytrain.core.errors import InputError
from steadytrain.core.text import read_text_file
from steadytrain.parler.data.audio import AUDIO_SUFFIXES, UNSUPPORTED_AUDIO_SUFFIXES
from steadytrain.parler.data.stretches import STRETCH_COLUMNS, Stretch, stretches_of_rows
from steadytrain.parler.data.subtitles import SUBTITLE_SUFFIXES, Cue, read_subtitles

PROMPT_COLUMNS = ("text", "transcript", "transcription", "sentence", "normalized_text", "prompt")
DESCRIPTION_COLUMNS = ("description", "text_description")
FILE_COLUMNS = ("audio", "audio_file", "audio_path", "audio_filepath", "file_path", "wav", "wav_path", "wav_filename")
UNSUPPORTED_FORMAT = "in a format that cannot be read (convert to WAV or FLAC, as with `ffmpeg -i a.m4a a.flac`)"
_LANGUAGE_CODES = TO_LANGUAGE_CODE | {"eng": "en"}
_LANGUAGE_TAG = re.compile(
    rf"(?i)\.([a-z]{{2,3}}|{'|'.join(_LANGUAGE_CODES)})(?:[-_][\w-]+)?(?:\.(?:sdh|cc))?(?=\.(?:srt|vtt|ass|ssa)$)"
)
_LIST_NAME = re.compile(
    r"(?i).+\.list|(.*[-_./])?(metadata|(file)?list|transcripts?|train|val|dev|eval|test)([-_.][^/]*)?\.txt"
)


def is_list_of_clips(root: Path, name: str) -> bool:
    """Only files with likely names are opened, as there may be a transcript for each of millions of clips."""
    if _LIST_NAME.fullmatch(name):
        with suppress(OSError), (root / name).open("rb") as file:
            return bool(re.search(rb"\||file_name", file.read(4096)))
    return False


TRANSCRIPTS = TextSources(
    suffixes=(*TEXT_FILE_SUFFIXES, ".lab", *SUBTITLE_SUFFIXES), is_list=is_list_of_clips, name_tag=_LANGUAGE_TAG
)


class FoundSound(NamedTuple):
    path: Path
    text: str = ""
    description: str = ""
    id: str = ""
    stretch: Stretch | None = None
    cues: Sequence[Cue] = ()  # if the text comes from subtitles
    language: str | None = None  # if their name tells it

    def is_translation(self, spoken: str | None) -> bool:
        return bool(spoken and self.language and len(self.language) == len(spoken) and self.language != spoken)


def transcript_columns(prompt: str | None, description: str | None, id: str | None, required: bool) -> list[Column]:
    """A column that was not named is looked for under its usual names."""
    prompts = (prompt,) if prompt else PROMPT_COLUMNS
    descriptions = (description,) if description else DESCRIPTION_COLUMNS
    return [
        Column(prompts[0], "--prompt_column_name", required, prompts[1:]),
        Column(descriptions[0], "--description_column_name", required and bool(description), descriptions[1:]),
        Column(id or "id", "--id_column_name", False),
    ]


class SoundFolder:
    """One split of a folder. `columns` are the `transcript_columns`. `plain_texts` reads only tables and .txt files."""

    def __init__(
        self,
        root: Path,
        columns: Sequence[Column],
        without: Collection[Path],
        encoding: str | None,
        *,
        split: str = "train",
        audio_column: str = "audio",
        keep_without_text: bool = False,
        reads_times: bool = True,
        plain_texts: bool = False,
    ) -> None:
        self.reads_times = reads_times
        self.files: MediaFolder = open_media_folder(
            root,
            suffixes=AUDIO_SUFFIXES,
            file_column=Column("file_name", other_names=("file", "path", audio_column, *FILE_COLUMNS)),
            text_columns=[*columns, *(STRETCH_COLUMNS if reads_times else ())],
            split=split,
            keep_without_text=keep_without_text,
            in_row_order=True,  # metadata sets and row counts go by position
            without=without,
            text_encoding=encoding,
            sources=USUAL_TEXTS if plain_texts else TRANSCRIPTS,
        )

    def sounds(self, language: str | None = None) -> list[FoundSound]:
        """Read the texts. `language` chooses among a recording's subtitles."""
        files, rows = self.files, range(len(self.files))
        if remarks := Tally(files.unread).lines("not read, ", 5):
            say(f"In {files.root}:{remarks}")
        unused: defaultdict[str, list[Path]] = defaultdict(list)
        for name in chain(*files.unread.values()):
            unused[_without_language(files.root / name)].append(files.root / name)

        paths = list(map(files.path, rows))
        columns = [self._column(3 + at) for at in range(len(STRETCH_COLUMNS) * self.reads_times)]
        descriptions, ids = ([cell[0] if cell else "" for cell in self._column(at)] for at in (1, 2))
        found = []
        for row, stretch in enumerate(stretches_of_rows(paths, columns)):
            if text_file := files.text_file(row):
                choice = [text_file, *unused.get(_without_language(text_file), ())]
                found.append(with_transcript(paths[row], choice, files.encoding, language))
            else:
                text = (files.texts(row) or ("",))[0]
                found.append(FoundSound(paths[row], text, descriptions[row], ids[row], stretch))
        return found

    def unsupported(self) -> list[str]:
        """Name the split's files in other formats, unless they were converted, or have a row and so are unreadable."""
        files = self.files
        found = [name for name in files.other_files if file_suffix(name) in UNSUPPORTED_AUDIO_SUFFIXES]
        if not found:
            return []
        readable = [*map(files.name, range(len(files))), *files.without_text]
        stems, folders = set(map(folded_stem, readable)), set(map(folder_prefix, readable))
        names = {name.rpartition(".")[0] for name in readable}
        return [
            name
            for name in found
            if ((folder := folder_prefix(name)) or "./") not in files.other_splits
            # Originals may lie in a folder of their own, but speakers' folders often repeat the same names.
            and not (name.rpartition(".")[0] in names or (folder not in folders and folded_stem(name) in stems))
        ]

    def _column(self, at: int) -> list[tuple[str, ...]]:
        if len(self.files.with_empty_cell(at)) == len(self.files):
            return [()] * len(self.files)
        return [self.files.texts(row, at) for row in range(len(self.files))]


def transcripts_beside(sound: Path) -> list[Path]:
    """Find a single file's transcripts, the preferred one first."""
    stems = {fold_name(str(sound)), fold_name(str(sound.with_suffix("")))}
    texts = [path for path in sorted(sound.parent.iterdir()) if path != sound and path.is_file()]
    texts = [path for suffix in TRANSCRIPTS.suffixes for path in texts if path.suffix.lower() == suffix]
    return [path for path in texts if stems & {fold_name(str(path.with_suffix(""))), _without_language(path)}]


def with_transcript(sound: Path, choice: Iterable[Path], encoding: str | None, language: str | None) -> FoundSound:
    """Read the first of these files, unless they are subtitles in several languages."""
    first, *others = choice
    if first.suffix.lower() not in SUBTITLE_SUFFIXES:
        return FoundSound(sound, read_text_file(first, encoding))
    by_language = {_language_of(path, sound): path for path in reversed([first, *others])}
    if (spoken := _language_of(first, sound)) and len(by_language.keys() - {None}) > 1:
        if (spoken := language) is None or spoken not in by_language:
            raise InputError(
                f"{sound} has subtitles in several languages: {first_few([path.name for path in (first, *others)])}. "
                "Keep only those in the spoken one, or name it to `steadytrain prepare-speech` with --language."
            )
        first = by_language[spoken]
    cues = read_subtitles(first, encoding)
    return FoundSound(sound, " ".join(cue.text for cue in cues), cues=cues, language=spoken)


def _without_language(path: Path) -> str:
    return fold_name(_LANGUAGE_TAG.sub("", str(path))).rpartition(".")[0]


def _language_of(subtitles: Path, sound: Path) -> str | None:
    tag = _LANGUAGE_TAG.search(subtitles.name)
    if not tag or fold_name(subtitles.stem) in map(fold_name, (sound.name, sound.stem)):
        return None
    return _LANGUAGE_CODES.get(tag[1].lower(), tag[1].lower())
