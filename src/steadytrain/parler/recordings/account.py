"""What became of the sound and the words that `prepare-speech` was given."""

from collections import defaultdict
from collections.abc import Sequence

from steadytrain.core.console import first_few
from steadytrain.parler.recordings.aligning import TRANSCRIPT_WORD, unused_stretches

LETTERS_QUOTED = 40


class Account:
    def __init__(self) -> None:
        self.read_seconds = 0.0
        self.dropped_seconds: dict[str, float] = defaultdict(float)  # of whole clips, by reason
        self._given_words = 0
        self._unused: list[str] = []

    def add_transcript(self, transcript: str, used: Sequence[str]) -> None:
        self._given_words += _count_words(transcript)
        self._unused += unused_stretches(transcript, used)

    def of_sound(self, kept_seconds: float) -> str:
        unit, size = ("seconds", 1) if self.read_seconds < 120 else ("minutes", 60)
        dropped = max(0, self.read_seconds - kept_seconds)
        pauses = {"pauses, and sound that is not speech": max(0, dropped - sum(self.dropped_seconds.values()))}
        reasons = pauses | {f"clips {reason}": seconds for reason, seconds in self.dropped_seconds.items()}
        return (
            f"Read {self.read_seconds / size:,.1f} {unit}, kept {kept_seconds / size:,.1f} and dropped "
            f"{dropped / size:,.1f}:"
        ) + "".join(f"\n  {seconds / size:,.2f} in {reason}" for reason, seconds in reasons.items())

    def of_words(self) -> str:
        if not self._unused:
            return ""
        longest = sorted(self._unused, key=len, reverse=True)
        quotes = [f'"{text[:LETTERS_QUOTED]}{"..." * (len(text) > LETTERS_QUOTED)}"' for text in longest]
        return (
            f"{sum(map(_count_words, longest)):,} of the {self._given_words:,} words of your transcripts are in no "
            "clip. They fall between clips, in clips that were left out, or where Whisper heard other words: "
            f"{first_few(quotes)}."
        )


def _count_words(text: str) -> int:
    return len(TRANSCRIPT_WORD.findall(text))
