"""Where to cut a recording: Silero VAD finds the speech, and the longest pauses divide it."""

import array
import itertools
import warnings
from collections.abc import Iterator

import numpy
import soxr
import torch

from steadytrain.core.console import with_progress
from steadytrain.core.errors import import_extra
from steadytrain.parler.recordings.reading import SAMPLES_AT_ONCE, LongRecording

DETECTOR_RATE, DETECTOR_FRAME = 16_000, 512
DETECTOR_FRAME_SECONDS = DETECTOR_FRAME / DETECTOR_RATE
MARGIN_SECONDS = 0.15  # kept around speech, whose faint first and last sounds the detector misses
SENTENCE_PAUSE_SECONDS = 0.5  # is cut, unless that leaves too short a clip
LONGEST_PAUSE_IN_A_CLIP = 1.5

TimeSpan = tuple[float, float]


class SpeechDetector:
    def __init__(self) -> None:
        threads = torch.get_num_threads()
        self.silero = import_extra("silero_vad", "prepare-speech")
        torch.set_num_threads(threads)  # that import leaves torch, and so Whisper, a single one
        with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
            self.model = self.silero.load_silero_vad()

    @torch.no_grad()
    def chances(self, recording: LongRecording) -> numpy.ndarray:
        """Give the probability of speech in each frame. That is all that is kept: half a megabyte for an hour."""
        self.model.reset_states()
        chances = array.array("f")
        for frame in self._frames(recording):
            chances.append(self.model(torch.from_numpy(frame), DETECTOR_RATE).item())
        return numpy.asarray(chances)

    def speech(self, chances: numpy.ndarray) -> list[TimeSpan]:
        found = self.silero.get_speech_timestamps_from_probs(chances, min_speech_duration_ms=60, speech_pad_ms=0)
        return [(part["start"] / DETECTOR_RATE, part["end"] / DETECTOR_RATE) for part in found]

    @staticmethod
    def _frames(recording: LongRecording) -> Iterator[numpy.ndarray]:
        resampler, held = soxr.ResampleStream(recording.rate, DETECTOR_RATE, 1), numpy.empty(0, numpy.float32)
        count = -(-recording.length // SAMPLES_AT_ONCE)
        blocks = with_progress(recording.blocks(), f"Finding the speech in {recording.path.name}", count)
        for index, block in enumerate(blocks, 1):
            louder = block / numpy.float32(max(recording.peak, 1e-3))  # the detector misses faint speech
            held = numpy.concatenate([held, resampler.resample_chunk(louder, last=index == count)])
            whole = len(held) // DETECTOR_FRAME * DETECTOR_FRAME
            yield from held[:whole].reshape(-1, DETECTOR_FRAME)
            held = held[whole:]


def plan_cuts(
    speech: list[TimeSpan], chances: numpy.ndarray, seconds: float, shortest: float, longest: float
) -> list[TimeSpan]:
    """Divide the speech into clips of at most `longest` seconds. Only what stands alone is below `shortest`."""
    if not speech:
        return []
    starts, ends = numpy.array(speech).T
    pauses = starts[1:] - ends[:-1]
    margins = numpy.minimum(pauses / 2, MARGIN_SECONDS)
    starts = numpy.maximum(starts - numpy.r_[MARGIN_SECONDS, margins], 0)
    ends = numpy.minimum(ends + numpy.r_[margins, MARGIN_SECONDS], seconds)

    breaks = [0, *numpy.flatnonzero(pauses > LONGEST_PAUSE_IN_A_CLIP) + 1, len(speech)]
    pending = [(first, after - 1) for first, after in itertools.pairwise(breaks)]
    clips: list[TimeSpan] = []
    while pending:
        first, last = pending.pop()
        start, end, inner = float(starts[first]), float(ends[last]), pauses[first:last]
        leaves_enough = (ends[first:last] - start >= shortest) & (end - starts[first + 1 : last + 1] >= shortest)
        usable = leaves_enough & (inner >= SENTENCE_PAUSE_SECONDS)
        if end - start > longest:  # a clip that is lost for being short does less harm than a cut through a word
            usable = leaves_enough if leaves_enough.any() else inner >= 0
        if usable.any():
            cut = first + int(numpy.argmax(numpy.where(usable, inner, -1)))
            pending += [(first, cut), (cut + 1, last)]
        else:
            clips += _cut_without_pause(start, end, chances, longest)
    return sorted(clips)


def _cut_without_pause(start: float, end: float, chances: numpy.ndarray, longest: float) -> Iterator[TimeSpan]:
    """Cut where the detector is least sure of speech, leaving at least half of `longest` on either side."""
    while end - start > longest:
        earliest, latest = start + longest / 2, min(start + longest, end - longest / 2)
        first, last = (int(time / DETECTOR_FRAME_SECONDS) for time in (earliest, latest))
        cut = (first + int(chances[first : last + 1].argmin())) * DETECTOR_FRAME_SECONDS
        yield start, cut
        start = cut
    yield start, end
