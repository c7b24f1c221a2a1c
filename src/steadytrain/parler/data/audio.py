"""Sound in whatever format, rate and channel count it was stored, as mono float32."""

import contextlib
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy
import soundfile
import soxr
import xxhash

from steadytrain.parler.data.mp3 import ForwardSoundFile, open_whole_mp3
from steadytrain.parler.data.stretches import Stretch

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".oga", ".aiff", ".aif", ".au", ".caf", ".sph", ".w64")
UNSUPPORTED_AUDIO_SUFFIXES = (".m4a", ".m4b", ".mp4", ".aac", ".wma", ".webm", ".mka", ".amr", ".3gp", ".ape", ".wv")
LONGEST_OGG_PAGE = 2**16
POSSIBLE_RATES = range(4000, 768_001)
UNKNOWN_LENGTH = 0x7F00_0000  # from here on, a header's length is what a writer to a pipe puts in for want of one


class Recording(NamedTuple):
    samples: numpy.ndarray
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def at_rate(self, rate: int) -> numpy.ndarray:
        return self.samples if rate == self.rate else soxr.resample(self.samples, self.rate, rate)

    def padded_at_rate(self, rate: int) -> numpy.ndarray:
        """An untrained model may say nothing at all, and the models that listen need some input."""
        samples = self.at_rate(rate)
        return numpy.pad(samples, (0, max(0, rate // 2 - len(samples))))

    def as_wav(self) -> bytes:
        soundfile.write(content := io.BytesIO(), self.samples, self.rate, format="WAV")
        return content.getvalue()

    def digest(self) -> str:
        """Names the sound itself, whatever its file is called and wherever it lies."""
        return f"{xxhash.xxh3_128_hexdigest(self.samples.tobytes())}@{self.rate}"


def _is_torn_ogg(file: BinaryIO) -> bool:
    """libsndfile would read it in part, or as empty. The header of the last page tells how long that should be."""
    if file.read(4) != b"OggS":
        return False
    file.seek(max(0, file.seek(0, os.SEEK_END) - LONGEST_OGG_PAGE))
    tail = file.read()
    page = tail[tail.rfind(b"OggS") :]
    return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])


def _lacks_samples(sound: soundfile.SoundFile) -> bool:
    """libsndfile reads what is left of a WAV or AIFF file, and only its log tells that the header promised more."""
    sizes = re.search(r"(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)", sound.extra_info)
    return bool(sizes and int(sizes[2]) + sound.samplerate / 10 < int(sizes[1]) < UNKNOWN_LENGTH)


def _require_possible_rate(rate: object) -> None:
    if rate not in POSSIBLE_RATES:
        raise ValueError(f"it claims a sampling rate of {rate} Hz")


@contextlib.contextmanager
def open_sound(stored: Path | bytes, measures_mp3: bool = True) -> Iterator[soundfile.SoundFile]:
    """Open a file, or its content, to be read from start to end. Raises ValueError with the cause."""
    try:
        with io.BytesIO(stored) if isinstance(stored, bytes) else stored.open("rb") as file:
            if _is_torn_ogg(file):
                raise ValueError("the file is cut short")
            file.seek(0)
            with ForwardSoundFile(file) as sound:
                _require_possible_rate(sound.samplerate)
                if _lacks_samples(sound):
                    raise ValueError("the file is cut short")
                if sound.format != "MP3" or not measures_mp3:
                    yield sound
                    return
                reported = sound.frames
            with open_whole_mp3(file, reported) as sound:
                yield sound
    except soundfile.LibsndfileError as error:
        raise ValueError(error.error_string.rstrip(".") or "it cannot be decoded") from error
    except OSError as error:
        raise ValueError(error.strerror) from error


def move_to_stretch(sound: soundfile.SoundFile, stretch: Stretch | None) -> range:
    """Give the samples to read, and skip those before them."""
    wanted = stretch.samples_in(sound.frames, sound.samplerate) if stretch else range(sound.frames)
    if wanted.start:
        lead_in = min(wanted.start, sound.samplerate)  # an MP3 frame needs those before it
        sound.seek(wanted.start - lead_in)
        sound.read(lead_in, "float32")
    return wanted


def require_sane_samples(samples: numpy.ndarray) -> None:
    if not numpy.isfinite(samples).all():
        raise ValueError("it holds NaN or infinite samples")
    if numpy.abs(samples).max(initial=0) > 2**31:  # not even unscaled integers are, and the codec overflows
        raise ValueError("its samples are far beyond full scale")


def read_channels(
    stored: Any, max_seconds: float, stretch: Stretch | None = None, measures_mp3: bool = True
) -> tuple[numpy.ndarray, int, float]:
    """Decode a cell of an audio column, stopping just past `max_seconds`. Raises ValueError with the cause.

    The result is (sample, channel) sound, its rate, and how many seconds the whole of it has.
    """
    if not isinstance(stored, dict):
        stored = {"bytes": stored} if isinstance(stored, bytes) else {"path": stored}
    if stored.get("array"):
        channels = numpy.atleast_2d(numpy.asarray(stored["array"], dtype=numpy.float32))
        channels, rate = numpy.moveaxis(channels, int(numpy.argmin(channels.shape)), 1), stored["sampling_rate"]
        _require_possible_rate(rate)
        wanted = stretch.samples_in(len(channels), rate) if stretch else range(len(channels))
        channels = channels[wanted.start : wanted.stop]
    elif stored.get("bytes") is None and not stored.get("path"):
        raise ValueError("the row has no audio")
    else:
        file = Path(os.fsdecode(stored["path"])) if stored.get("bytes") is None else stored["bytes"]
        with open_sound(file, measures_mp3) as sound:
            wanted, rate = move_to_stretch(sound, stretch), sound.samplerate
            channels = sound.read(int(min(len(wanted), max_seconds * rate + 1)), "float32", always_2d=True)
    require_sane_samples(channels)
    return channels, rate, (len(wanted) if len(wanted) < UNKNOWN_LENGTH else len(channels)) / rate
