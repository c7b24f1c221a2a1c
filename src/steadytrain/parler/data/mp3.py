"""Read all of an MP3, or refuse it. libsndfile trusts a length that may be a guess, or that of the first part only."""

import bisect
import contextlib
import io
import os
from typing import Any

import numpy
import soundfile

ID3V1_BYTES = 128


class ForwardSoundFile(soundfile.SoundFile):
    """soundfile seeks after each read, which fails in a FLAC file that was piped and so has no length in its header."""

    def seekable(self) -> bool:
        return False


class _OverstatedFile:
    """Claims `extra` bytes beyond its size, from which the length of an MP3 without a Xing header is estimated."""

    def __init__(self, file: io.BufferedIOBase, extra: int) -> None:
        self._file, self.readinto, self._extra, self._is_asked_size = file, file.readinto, extra, False
        file.seek(0)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._is_asked_size = (offset, whence) == (0, os.SEEK_END)
        self._file.seek(offset, whence)
        return self.tell()

    def tell(self) -> int:
        return self._file.tell() + self._extra * self._is_asked_size


class _Mp3WithHeader(ForwardSoundFile):
    """Only reading shows that it holds less than its Xing header promises, or more."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._source = file
        super().__init__(file)

    def read(self, frames: int, *args: Any, **kwargs: Any) -> numpy.ndarray:
        samples = super().read(frames, *args, **kwargs)
        if len(samples) < frames and self.tell() + self.samplerate / 10 < self.frames:
            raise ValueError("the file is cut short")
        if self.tell() >= self.frames and _is_more_sound(self._source.read()):
            raise ValueError("it is several MP3 files joined end to end; convert it to WAV or FLAC")
        return samples


class _MeasuredMp3(ForwardSoundFile):
    def __init__(self, file: _OverstatedFile, frames: int) -> None:
        self._frames = frames
        super().__init__(file)

    @property
    def frames(self) -> int:
        return self._frames


def _is_more_sound(rest: bytes) -> bool:
    """Tags and a frame of padding may follow the last sample."""
    with contextlib.suppress(soundfile.LibsndfileError):
        return soundfile.info(io.BytesIO(rest[ID3V1_BYTES * rest.startswith(b"TAG") :])).duration > 0.25
    return False


def _ends_by(sound: soundfile.SoundFile, sample: int) -> bool:
    with contextlib.suppress(soundfile.LibsndfileError):
        sound.seek(sample)
        return not len(sound.read(1, "float32"))
    return True


def open_whole_mp3(file: io.BufferedIOBase, reported: int) -> soundfile.SoundFile:
    """libsndfile reads no further than the `reported` length, which as an estimate may be a fraction of the sound."""
    with ForwardSoundFile(_OverstatedFile(file, 8)) as probe:  # with many more, the decoder would print warnings
        is_promised = probe.frames == reported
    if not is_promised:
        ample = 64 * file.seek(0, os.SEEK_END)  # no two bit rates differ by so much
        with ForwardSoundFile(_OverstatedFile(file, ample)) as probe:
            if not _ends_by(probe, reported):
                length = bisect.bisect(range(probe.frames), False, reported, key=lambda at: _ends_by(probe, at))
                return _MeasuredMp3(_OverstatedFile(file, ample), length)
    file.seek(0)
    return _Mp3WithHeader(file) if is_promised else ForwardSoundFile(file)
