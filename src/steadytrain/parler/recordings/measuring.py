"""A clip's loudness and pitch, and the words that describe its voice."""

import numpy
from numpy.lib.stride_tricks import sliding_window_view

from steadytrain.core.errors import import_extra
from steadytrain.parler.data.audio import Recording

CLIP_LUFS = -23.0  # the level of EBU R 128, which leaves room for the peaks of speech
HIGHEST_CLIP_PEAK = 0.99
PITCH_RATE, LOWEST_PITCH, HIGHEST_PITCH = 16_000, 60, 500
# A clip is described against its speaker's median, which holds for any voice and any script.
USUAL_PACE_FACTOR, USUAL_PITCH_FACTOR = 1.2, 2 ** (2 / 12)
PACE_WORDS = ("slowly", "at a moderate pace", "quickly")
PITCH_WORDS = ("low", "moderate", "high")


def at_even_loudness(clip: Recording) -> Recording:
    """Only a gain is applied, so a clip whose peaks would be clipped stays fainter."""
    meter = import_extra("pyloudnorm", "prepare-speech").Meter(clip.rate)
    samples = clip.samples - clip.samples.mean()
    samples /= max(numpy.abs(samples).max(), 1e-9)  # the meter takes all below -70 LUFS for silence
    loudness = meter.integrated_loudness(numpy.resize(samples, max(len(samples), clip.rate)))
    return Recording(samples * numpy.float32(min(10 ** ((CLIP_LUFS - loudness) / 20), HIGHEST_CLIP_PEAK)), clip.rate)


def median_pitch(clip: Recording) -> float | None:
    """Give the fundamental frequency in hertz by the YIN method, or None if nothing is voiced."""
    lags = PITCH_RATE // LOWEST_PITCH
    samples = numpy.pad(clip.at_rate(PITCH_RATE), (0, 3 * lags))
    frames = sliding_window_view(samples, 3 * lags)[::lags]
    frames = frames[frames.var(axis=1) > frames.var(axis=1).max() / 300]
    window = frames[:, : 2 * lags]
    differences = numpy.stack([((window - frames[:, lag : lag + 2 * lags]) ** 2).sum(1) for lag in range(1, lags)], 1)
    relative = differences * numpy.arange(1, lags) / (differences.cumsum(axis=1) + 1e-12)
    is_period = (relative[:, :-1] < 0.2) & (relative[:, :-1] <= relative[:, 1:])
    is_period[:, : PITCH_RATE // HIGHEST_PITCH - 1] = False
    periods = is_period.argmax(axis=1)[is_period.any(axis=1)] + 1
    return round(PITCH_RATE / float(numpy.median(periods)), 1) if len(periods) else None


def describe_voice(speaker: str, pace: float, pitch: float) -> str:
    """`pace` and `pitch` are multiples of what is usual for the speaker."""

    def word(words: tuple[str, str, str], value: float, factor: float) -> str:
        return words[(value >= 1 / factor) + (value > factor)]

    pace_word, pitch_word = word(PACE_WORDS, pace, USUAL_PACE_FACTOR), word(PITCH_WORDS, pitch, USUAL_PITCH_FACTOR)
    return f"{speaker} speaks {pace_word}, with a {pitch_word} pitch."
