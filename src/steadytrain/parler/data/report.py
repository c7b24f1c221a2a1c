"""What was left out of a split or is in doubt, and whether a run may go on with the rest."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

from steadytrain.core.console import say, warn
from steadytrain.core.data.tally import Tally
from steadytrain.core.errors import InputError
from steadytrain.parler.data.clips import count_of_clips
from steadytrain.parler.options.trainer import ParlerOptions

UNREADABLE_CLIP = "unreadable"
UNKNOWN_WORDS = "with a transcript that is mostly <unk> to the tokenizer"
NOT_BROKEN = ("over --", "under --", UNKNOWN_WORDS)  # how the reasons begin for which a sound clip is dropped


@dataclass
class ClipReport:
    """It is stored in the prepared table, so that every run which uses that table is judged alike."""

    dropped: Tally = field(default_factory=Tally)
    doubtful: Tally = field(default_factory=Tally)
    undescribed: int = 0
    # Of the clips that are not broken: 'beyond' a limit, 'unknown' to the tokenizer, or 'kept'.
    milliseconds: Counter[str] = field(default_factory=Counter)

    def absorb(self, other: "ClipReport") -> None:
        self.dropped.absorb(other.dropped)
        self.doubtful.absorb(other.doubtful)
        self.undescribed += other.undescribed
        self.milliseconds += other.milliseconds

    def as_notes(self, default_description: str) -> dict[str, Any]:
        tallies = {"dropped": self.dropped, "doubtful": self.doubtful}
        notes = {
            kind: {reason: (count, tally.names[reason]) for reason, count in tally.counts.most_common()}
            for kind, tally in tallies.items()
        }
        return notes | {"undescribed": [self.undescribed, default_description], "milliseconds": self.milliseconds}

    @classmethod
    def from_notes(cls, notes: dict[str, Any]) -> Self:
        report = cls(undescribed=notes.get("undescribed", [0])[0], milliseconds=Counter(notes.get("milliseconds")))
        for kind, tally in {"dropped": report.dropped, "doubtful": report.doubtful}.items():
            for reason, (count, names) in notes.get(kind, {}).items():
                tally.counts[reason], tally.names[reason] = count, names
        return report

    def objections(self, kept: int) -> list[str]:
        """Give each cause to stop, with its remedy."""
        broken = sum(count for reason, count in self.dropped.counts.items() if not reason.startswith(NOT_BROKEN))
        speech, objections = self.milliseconds, []
        if not speech:  # an early table, which goes by the number of clips, and has kept those with unknown words
            unknown = self.doubtful.counts[UNKNOWN_WORDS]
            speech = Counter(beyond=len(self.dropped) - broken, unknown=unknown, kept=kept - unknown)
            broken *= len(self.dropped) > kept  # a few that it lacks cannot be mended in it
        if broken:
            objections.append(
                f"{count_of_clips(broken)} would be left out for other causes than a limit. Mend or remove those files."
            )
        if speech["kept"] < speech.total() / 2:
            if speech["beyond"]:
                objections.append(
                    f"The limits would cost {speech['beyond'] / speech.total():.0%} of the speech. Change those that "
                    "are named above, or cut long recordings into clips with `steadytrain prepare-speech`."
                )
            if speech["unknown"]:
                objections.append(
                    f"The tokenizer cannot read the transcripts of {speech['unknown'] / speech.total():.0%} of the "
                    "speech. Choose a model for their language, or its tokenizer with --prompt_tokenizer_name. "
                    "--keep_bad_clips trains on them as they are."
                )
        return objections


def review_clips(notes: dict[str, Any], kept: int, split: str, options: ParlerOptions) -> None:
    """Tell what a table's notes hold, and stop where the run would not learn from the data as it was meant."""
    report = ClipReport.from_notes(notes)
    dropped = f" Dropped:{report.dropped.lines(shown=10)}" if report.dropped else ""
    objections = "".join(f"\n{text}" for text in report.objections(kept))
    if report.doubtful:
        warn(f"Check these {split} clips, which are kept:{report.doubtful.lines(shown=3)}")
    if not kept:
        raise InputError(f"--{split}_dataset_name: no usable clip is left.{dropped}{objections}")
    if objections and options.data_rules > 1 and not options.skip_bad_samples:
        raise InputError(
            f"Not all of the {split} data can be used.{dropped}{objections}\nTo go on all the same, with "
            f"{count_of_clips(kept)}, add --skip_bad_samples. Nothing is encoded again."
        )
    if dropped:
        warn(f"Keeping {count_of_clips(kept, split)}.{dropped}")
    if report.undescribed:
        say(f"No description for {count_of_clips(report.undescribed, split)}; using {notes['undescribed'][1]!r}")
