"""What a clip's sound and the length of its transcript tell about whether the two belong together."""

from typing import NamedTuple

import numpy

from steadytrain.parler.data.audio import Recording

LEVEL_FRAME_SECONDS = 0.02
FAINTEST_USUAL_PEAK = 1 / 50  # 10 bits of sound in a 16-bit file reach 1 / 64
FAINTEST_AUDIBLE_PEAK = 1 / 4000  # what dither and lossy codecs make of silence stays below this
LONGEST_USUAL_SILENCE = 2.0
TOO_MUCH_TEXT = "with far more text than anyone could say in the time"


class ClipFault(NamedTuple):
    reason: str
    detail: str
    is_certain: bool  # whether the clip cannot be right


def count_letters(text: str) -> int:
    return sum(map(str.isalnum, text))


def is_unspeakable(text: str, seconds: float) -> bool:
    """Brisk English has 16 letters a second. The allowance beyond the rate is for the few words of a short clip."""
    return count_letters(text) > 40 + 40 * seconds


def channels_cancel(power_of_mix: float, power_of_loudest: float, channels: int) -> bool:
    """Averaging with silent channels only makes a sound fainter. Opposite polarity takes it far below that."""
    return power_of_mix * channels**2 < power_of_loudest / 10


def frame_levels(recording: Recording) -> numpy.ndarray:
    """In decibels, without any constant offset."""
    size = min(len(recording.samples), max(2, round(LEVEL_FRAME_SECONDS * recording.rate)))
    frames = recording.samples[: len(recording.samples) // size * size].reshape(-1, size)
    return 10 * numpy.log10(frames.var(axis=1, dtype=numpy.float64) + 1e-20)


def clip_faults(channels: numpy.ndarray, recording: Recording, text: str) -> list[ClipFault]:
    """`recording` is the mix of the (sample, channel) `channels`."""
    powers = channels.var(axis=0, dtype=numpy.float64)
    if channels_cancel(float(recording.samples.var(dtype=numpy.float64)), powers.max(), len(powers)):
        return [ClipFault("with channels that cancel each other (keep only one of them)", "", True)]
    peak, levels = numpy.ptp(recording.samples) / 2, frame_levels(recording)
    # However faint, speech rises and falls. The hiss and hum of an empty room do not.
    is_steady = recording.seconds >= 1 and levels.max() - numpy.percentile(levels, 10) < 6
    if peak < FAINTEST_AUDIBLE_PEAK or (peak < FAINTEST_USUAL_PEAK and is_steady):
        return [ClipFault("silent", "", True)]

    faults, letters = [], count_letters(text)
    pace = f"{letters:,} letters in {recording.seconds:.1f} s"
    sounding = numpy.flatnonzero(levels > levels.max() - 35)
    silence = (numpy.diff(sounding, prepend=-1, append=len(levels)).max() - 1) * LEVEL_FRAME_SECONDS
    if is_unspeakable(text, recording.seconds):
        faults.append(ClipFault(TOO_MUCH_TEXT, pace, True))
    elif letters > 20 + 25 * recording.seconds:
        faults.append(ClipFault("with much text for their length", pace, False))
    elif len(sounding) * LEVEL_FRAME_SECONDS > 3 + letters / 2:
        faults.append(ClipFault("with little text for their length", pace, False))
    if silence >= LONGEST_USUAL_SILENCE:
        reason = "with seconds of silence (`steadytrain prepare-speech` trims the ends)"
        faults.append(ClipFault(reason, f"{silence:.1f} s", False))
    if peak < FAINTEST_USUAL_PEAK:
        faults.append(ClipFault("nearly silent", "", False))
    return faults
