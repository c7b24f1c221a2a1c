"""Finding recordings with their transcripts, and reading one of any length a block at a time."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy

from steadytrain.core.console import first_few, say, warn
from steadytrain.core.data.media_folder import open_media_folder
from steadytrain.core.data.tables import Column
from steadytrain.core.data.tally import Tally
from steadytrain.core.data.walk import file_suffix
from steadytrain.core.errors import InputError
from steadytrain.core.files import existing_folder
from steadytrain.core.text import read_text_file
from steadytrain.parler.data.audio import (
    AUDIO_SUFFIXES,
    UNSUPPORTED_AUDIO_SUFFIXES,
    Recording,
    open_sound,
    require_sane_samples,
)
from steadytrain.parler.data.faults import channels_cancel
from steadytrain.parler.data.sources import SourceReader, unsupported_sound_files

SAMPLES_AT_ONCE = 2**17
HOW_TO_CONVERT = "Convert to WAV or FLAC first, as with `ffmpeg -i talk.m4a talk.flac`."


class FoundRecording(NamedTuple):
    path: Path
    text: str = ""
    description: str = ""


def find_recordings(name: str, output: Path, text_encoding: str | None) -> list[FoundRecording]:
    """Take one file or a folder. Transcripts, where there are any, lie as they do for the trainer."""
    if os.path.isfile(path := os.path.expanduser(name)):  # noqa: PTH111, PTH113 - Path raises for an impossible name
        if file_suffix(path) in UNSUPPORTED_AUDIO_SUFFIXES:
            raise InputError(f"{name} is in a format that cannot be read. {HOW_TO_CONVERT}")
        beside = filter(Path.is_file, (Path(f"{path}.txt"), Path(path).with_suffix(".txt")))
        texts = (read_text_file(file, text_encoding) for file in beside if file != Path(path))
        return [FoundRecording(Path(path).absolute(), next(texts, ""))]

    folder = open_media_folder(
        existing_folder(name, "RECORDINGS"),
        suffixes=AUDIO_SUFFIXES,
        file_column=Column("file_name", other_names=("file", "path", "audio")),
        text_columns=SourceReader("train").text_columns()[:2],
        keep_without_text=True,
        without=[output],
        text_encoding=text_encoding,
    )
    found = [
        FoundRecording(folder.path(row), *((folder.texts(row, column) or ("",))[0] for column in range(2)))
        for row in range(len(folder))
    ]
    found += [FoundRecording(folder.root / file) for file in folder.without_text]
    if remarks := Tally(folder.unread).lines("not read, ", 5):
        say(f"In {name}:{remarks}")
    if folder.other_splits:
        say(f"Leaving out {first_few(folder.other_splits)}, which is not for training. Prepare it into its own folder.")
    if unsupported := unsupported_sound_files(folder):
        warn(f"Leaving out {first_few(unsupported)}, whose format cannot be read. {HOW_TO_CONVERT}")
    if not found:
        raise InputError(f"{name} holds no sound file that can be read, such as WAV, FLAC, MP3 or OGG.")
    return list({recording.path: recording for recording in found}.values())


class LongRecording:
    """Creating it reads the file through once, and raises ValueError with the cause if that fails."""

    def __init__(self, path: Path) -> None:
        self.path, self.length, self.peak = path, 0, 0.0
        with open_sound(path) as sound:
            self.rate: int = sound.samplerate
            powers, power_of_mix = numpy.zeros(sound.channels), 0.0
        for block in self._channels():
            require_sane_samples(block)
            self.length, self.peak = self.length + len(block), max(self.peak, float(numpy.abs(block).max()))
            powers += block.var(axis=0, dtype=numpy.float64)
            power_of_mix += block.mean(axis=1).var(dtype=numpy.float64)
        self.only_channel = int(powers.argmax()) if channels_cancel(power_of_mix, powers.max(), len(powers)) else None

    @property
    def seconds(self) -> float:
        return self.length / self.rate

    def blocks(self) -> Iterator[numpy.ndarray]:
        for block in self._channels():
            yield block.mean(axis=1) if self.only_channel is None else block[:, self.only_channel].copy()

    def excerpts(self, spans: Iterable[tuple[float, float]]) -> Iterator[Recording]:
        """Yield stretches, given in seconds and in order. Nothing seeks, as that is not exact in every format."""
        blocks, held, position = self.blocks(), numpy.empty(0, numpy.float32), 0
        for span in spans:
            start, end = (round(time * self.rate) for time in span)
            while position + len(held) < end and (block := next(blocks, None)) is not None:
                passed = min(len(held), start - position)
                held, position = numpy.concatenate([held[passed:], block]), position + passed
            yield Recording(held[start - position : end - position], self.rate)

    def _channels(self) -> Iterator[numpy.ndarray]:
        with open_sound(self.path) as sound:
            while len(block := sound.read(SAMPLES_AT_ONCE, "float32", always_2d=True)):
                yield block
