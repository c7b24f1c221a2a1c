"""The spoken words of a subtitle file, without its markup, its notes on other sounds, and its repeated lines."""

import html
import itertools
import re
from pathlib import Path
from typing import NamedTuple

import pysubs2

from steadytrain.core.errors import InputError
from steadytrain.core.text import read_lines, tidy_text

SUBTITLE_SUFFIXES = (".srt", ".vtt", ".ass", ".ssa")
# pysubs2 would take WebVTT's comments and the names of its cues for words, and two inline times for a new cue.
_NOT_IN_A_CUE = re.compile(
    r"^[ \t]*\n(?:(?:NOTE|STYLE|REGION)\b.*\n(?:.*\S.*\n)*|(?!.*-->).+\n(?=.*-->))|<[\d:.]+>|<rt>.*?</rt>", re.MULTILINE
)
_NOT_SPOKEN = re.compile(
    r"\[[^]]*\]|\([^a-z)]*[A-Z]{3}[^a-z)]*\)|[\u266a\u266b]|>>+|[\u200e\u200f\u202a-\u202e]"  # [Music], (LAUGHS)
    r"|^\W*\([^)]*\) *$|^ *[-\u2013](?!\d)",  # a whole line in brackets, and the dash before another speaker
    re.MULTILINE,
)
_SPEAKER = re.compile(r"^[A-Z][A-Z\d_ .'-]+: ")


class Cue(NamedTuple):
    start: float  # seconds
    end: float
    text: str


def read_subtitles(path: Path, encoding: str | None) -> list[Cue]:
    content, suffix = "".join(read_lines(path, encoding)), path.suffix.lower()
    kind = "vtt" if content.lstrip().startswith("WEBVTT") else suffix[1:]
    try:
        cleaned = _NOT_IN_A_CUE.sub("", f"{content}\n") if kind in ("srt", "vtt") else content
        events = pysubs2.SSAFile.from_string(cleaned, kind)
    except (pysubs2.exceptions.Pysubs2Error, ValueError, LookupError) as error:
        raise InputError(f"{path} cannot be read as subtitles ({error}). Save them again as SRT.") from error
    events.sort()
    cues = [Cue(event.start / 1000, event.end / 1000, _spoken(event.plaintext)) for event in events if event.is_text]
    # The library passes over a line of times that it cannot read, which then counts as words.
    if (content.strip() and not events) or any(re.search(r"\d *-+> *\d", cue.text) for cue in cues):
        raise InputError(f"{path} has subtitles without valid times. Save them again as SRT, or as plain text.")
    cues = _without_rolled_lines([cue for cue in cues if cue.text])
    return [cue._replace(text=" ".join(cue.text.split())) for cue in cues if cue.text]


def _spoken(text: str) -> str:
    lines = _NOT_SPOKEN.sub("", tidy_text(html.unescape(text))).splitlines()
    return "\n".join(filter(None, (_SPEAKER.sub("", " ".join(line.split())) for line in lines)))


def _without_rolled_lines(cues: list[Cue]) -> list[Cue]:
    """In automatic captions, each cue begins with the last lines of the one before. Elsewhere a repeat is spoken."""

    def repeated(before: Cue, cue: Cue) -> int:
        lines = before.text.split("\n")
        endings = ("\n".join(lines[first:]) for first in range(len(lines)))
        return next((len(ending) for ending in endings if cue.text.startswith(ending)), 0)

    repeats = [repeated(*pair) for pair in itertools.pairwise(cues)]
    pairs = zip(itertools.pairwise(cues), repeats, strict=True)
    grows = any(0 < length < len(cue.text) and cue.start - before.end < 0.1 for (before, cue), length in pairs)
    if not grows or 2 * sum(map(bool, repeats)) < len(repeats):
        return cues
    return [cue._replace(text=cue.text[length:]) for cue, length in zip(cues, [0, *repeats], strict=True)]
