"""Sharing out the transcript of a whole recording among its clips, by what Whisper heard in each."""

import itertools
import re
from collections.abc import Sequence

import jiwer

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
UNSPACED_SCRIPTS = "\u3040-\u30ff\u3400-\u9fff"
TRANSCRIPT_WORD = re.compile(rf"[^\w\s]*(?:[{UNSPACED_SCRIPTS}][^\w\s]*|\w[^\s\-\u2014{UNSPACED_SCRIPTS}]*)")
MOST_LETTERS_MISHEARD = 0.3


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
