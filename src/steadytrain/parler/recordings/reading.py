"""Finding recordings with their transcripts, and reading one of any length a block at a time."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy

from steadytrain.core.console import first_few, say
from steadytrain.core.data.tally import Tally
from steadytrain.core.data.walk import file_suffix
from steadytrain.core.errors import InputError
from steadytrain.core.files import existing_folder
from steadytrain.parler.data.audio import (
    UNSUPPORTED_AUDIO_SUFFIXES,
    Recording,
    move_to_stretch,
    open_sound,
    require_sane_samples,
)
from steadytrain.parler.data.faults import channels_cancel
from steadytrain.parler.data.sound_folder import (
    UNSUPPORTED_FORMAT,
    FoundSound,
    SoundFolder,
    transcript_columns,
    transcripts_beside,
    with_transcript,
)
from steadytrain.parler.data.stretches import Stretch

SAMPLES_AT_ONCE = 2**17


def find_recordings(
    name: str, output: Path, encoding: str | None, language: str | None, reads_times: bool
) -> tuple[list[FoundSound], Tally]:
    """Take one file or a folder, with transcripts that lie as they do for the trainer. Also give what is left out."""
    if os.path.isfile(path := os.path.expanduser(name)):  # noqa: PTH111, PTH113 - Path raises for an impossible name
        if file_suffix(path) in UNSUPPORTED_AUDIO_SUFFIXES:
            raise InputError(f"{name} is {UNSUPPORTED_FORMAT}.")
        beside = transcripts_beside(sound := Path(path).absolute())
        return [with_transcript(sound, beside, encoding, language) if beside else FoundSound(sound)], Tally()

    root, columns = existing_folder(name, "RECORDINGS"), transcript_columns(None, None, None, required=False)
    folder = SoundFolder(root, columns, [output], encoding, keep_without_text=True, reads_times=reads_times)
    files, without_row = folder.files, set(folder.files.without_text)
    found = folder.sounds(language) + [FoundSound(files.root / file) for file in files.without_text]
    strays = {why: [file for file in names if file not in without_row] for why, names in files.overlooked.items()}
    left_out = Tally(strays | {UNSUPPORTED_FORMAT: folder.unsupported()})
    if files.other_splits:
        say(f"Leaving out {first_few(files.other_splits)}, which is not for training. Prepare it into its own folder.")
    if not found:
        raise InputError(f"{name} holds no sound file such as WAV, FLAC, MP3 or OGG.{left_out.lines()}")
    return list({(recording.path, recording.stretch): recording for recording in found}.values()), left_out


class LongRecording:
    """A file, or a stretch of one. Creating it reads that through once, and may raise ValueError with the cause."""

    def __init__(self, path: Path, stretch: Stretch | None = None) -> None:
        self.path, self.stretch, self.length, self.peak = path, stretch, 0, 0.0
        with open_sound(path) as sound:
            self.rate: int = sound.samplerate
            self.start = move_to_stretch(sound, stretch).start / self.rate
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
            left = len(move_to_stretch(sound, self.stretch))
            while left and len(block := sound.read(min(left, SAMPLES_AT_ONCE), "float32", always_2d=True)):
                left -= len(block)
                yield block
