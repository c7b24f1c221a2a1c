"""Sharing out the transcript of a whole recording among its clips, by what Whisper heard or by subtitles' times."""

import itertools
import re
from collections.abc import Sequence

import jiwer
import numpy

from steadytrain.parler.data.subtitles import Cue

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
UNSPACED_SCRIPTS = "\u3040-\u30ff\u3400-\u9fff"
TRANSCRIPT_WORD = re.compile(rf"[^\w\s]*(?:[{UNSPACED_SCRIPTS}][^\w\s]*|\w[^\s\-\u2014{UNSPACED_SCRIPTS}]*)")
MOST_LETTERS_MISHEARD = 0.3
CUE_SLACK_SECONDS = 0.4  # subtitles appear a little early, and stay a little longer


def _bare_word(word: re.Match[str]) -> str:
    return "".join(filter(str.isalnum, word[0])).casefold() or "_"


def share_transcript(transcript: str, heard: Sequence[str]) -> list[str | None]:
    """Give each clip its stretch of the transcript, or None where either end is unsure or the words are others."""
    words = list(TRANSCRIPT_WORD.finditer(transcript))
    written = list(map(_bare_word, words))
    clips = [list(map(_bare_word, TRANSCRIPT_WORD.finditer(text))) for text in heard]
    if not written or not any(clips):
        return [None] * len(heard)

    ends = list(itertools.accumulate(map(len, clips)))
    same = {-1: -1, ends[-1]: len(written)}  # from the place of a word that was heard right to its written place
    for chunk in jiwer.process_words(" ".join(written), " ".join(itertools.chain(*clips))).alignments[0]:
        if chunk.type == "equal":
            same.update(zip(range(chunk.hyp_start_idx, chunk.hyp_end_idx), itertools.count(chunk.ref_start_idx)))

    shares: list[str | None] = []
    for clip, end in zip(clips, ends, strict=True):
        # An end is sure if the word on one side of the cut was heard right.
        start = end - len(clip)
        first = same.get(start, same[start - 1] + 1 if start - 1 in same else len(written))
        last = same.get(end - 1, same[end] - 1 if end in same else -1)
        fits = clip and first <= last
        if fits and jiwer.cer("".join(written[first : last + 1]), "".join(clip)) <= MOST_LETTERS_MISHEARD:
            shares.append(" ".join(transcript[words[first].start() : words[last].end()].split()))
        else:
            shares.append(None)
    return shares


def unused_stretches(transcript: str, shares: Sequence[str]) -> list[str]:
    """Give the stretches of the transcript that none of its shares holds."""
    words = list(TRANSCRIPT_WORD.finditer(transcript))
    used = [_bare_word(word) for share in shares for word in TRANSCRIPT_WORD.finditer(share)]
    gaps = [(0, len(words))] if words else []
    if words and used:
        chunks = jiwer.process_words(" ".join(map(_bare_word, words)), " ".join(used)).alignments[0]
        gaps = [(chunk.ref_start_idx, chunk.ref_end_idx) for chunk in chunks if chunk.type in ("delete", "substitute")]
    return [" ".join(transcript[words[first].start() : words[end - 1].end()].split()) for first, end in gaps]


def fill_from_cues(shares: list[str | None], spans: Sequence[Sequence[float]], cues: Sequence[Cue]) -> list[str | None]:
    """Where Whisper did not find a clip's words, take the cues of its time, if they cover it and no other clip."""
    if not cues or not spans:
        return shares
    (starts, ends), (cue_starts, cue_ends) = numpy.array(spans).T, numpy.array([cue[:2] for cue in cues]).T
    overlap = (numpy.minimum(ends[:, None], cue_ends) - numpy.maximum(starts[:, None], cue_starts)).clip(0)
    belongs = overlap > numpy.minimum(CUE_SLACK_SECONDS, overlap.max(axis=0) / 2)
    is_divided = belongs.sum(axis=0) > 1
    timed = [
        " ".join(cue.text for cue in itertools.compress(cues, own))
        if not is_divided[own].any() and seconds[own].sum() > 0.7 * length
        else None
        for own, seconds, length in zip(belongs, overlap, ends - starts, strict=True)
    ]
    agree = [share in text for share, text in zip(shares, timed, strict=True) if share and text]
    if 2 * sum(agree) < len(agree):  # the subtitles are out of step with the sound
        return shares
    return [share or text for share, text in zip(shares, timed, strict=True)]
