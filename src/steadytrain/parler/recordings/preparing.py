"""`steadytrain prepare-speech`: from recordings of any length to a folder of clips that the trainer reads."""

import itertools
import re
import statistics
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy
from accelerate import PartialState

from steadytrain.core.console import did_you_mean, say, warn, with_progress
from steadytrain.core.data.cache import cache_key
from steadytrain.core.errors import InputError, import_extra
from steadytrain.core.files import file_checksum, real_path
from steadytrain.core.models.pretrained import hide_loading_bars
from steadytrain.parler.data.audio import Recording
from steadytrain.parler.data.clips import count_of_clips, length_of_speech
from steadytrain.parler.data.encode import UNREADABLE_CLIP, ClipTally
from steadytrain.parler.data.faults import TOO_MUCH_TEXT, count_letters, is_unspeakable
from steadytrain.parler.data.splits import tally_lines
from steadytrain.parler.data.transcribe import Transcriber
from steadytrain.parler.modeling.tensors import PretrainedFiles
from steadytrain.parler.recordings.aligning import share_transcript
from steadytrain.parler.recordings.cutting import MARGIN_SECONDS, SpeechDetector, plan_cuts
from steadytrain.parler.recordings.folder import ClipFolder
from steadytrain.parler.recordings.measuring import at_even_loudness, describe_voice, median_pitch
from steadytrain.parler.recordings.reading import FoundRecording, LongRecording, find_recordings

GIVEN_BY_USER = "given"
CLIPS_HEARD_FOR_LANGUAGE = 8


@dataclass(frozen=True)
class PreparationSettings:
    """The command's flags."""

    speaker: str
    min_duration_in_seconds: float
    max_duration_in_seconds: float
    asr_model_name_or_path: str
    language: str | None

    def __post_init__(self) -> None:
        if not 0 <= 2 * self.min_duration_in_seconds <= self.max_duration_in_seconds >= 1:
            raise InputError(
                "--max_duration_in_seconds must be at least 1, and at least twice --min_duration_in_seconds, which "
                "cannot be negative."
            )
        if not self.speaker.strip():
            raise InputError("--speaker is empty. Give the name that the descriptions should use.")


def prepare_speech(recordings: str, output: Path, settings: PreparationSettings, text_encoding: str | None) -> None:
    if real_path(Path(recordings)).is_relative_to(real_path(output)):
        raise InputError(f"The clips need a folder of their own, and {output} holds the recordings. Name a new one.")
    found = find_recordings(recordings, output, text_encoding)
    hide_loading_bars()
    folder = ClipFolder(output)
    with folder.opened():
        preparation = SpeechPreparation(folder, settings)
        names = list(map(preparation.add, with_progress(found, "Recordings") if len(found) > 1 else found))
        preparation.finish(list(dict.fromkeys(filter(None, names))))


class SpeechPreparation:
    """A recording is known by its content, so one that is moved or copied is not prepared twice."""

    def __init__(self, folder: ClipFolder, settings: PreparationSettings) -> None:
        import_extra("pyloudnorm", "prepare-speech")
        self.folder, self.notes, self.settings = folder, folder.notes, settings
        self.detector, self.left_out = SpeechDetector(), ClipTally()

    @cached_property
    def transcriber(self) -> Transcriber:
        name, language = self.settings.asr_model_name_or_path, self.settings.language
        try:
            transcriber = Transcriber(PretrainedFiles(name), PartialState().device)
        except (InputError, OSError, ValueError, AttributeError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(
                f"--asr_model_name_or_path: {name} cannot be loaded as a Whisper model. {cause}"
            ) from error
        if language and language not in transcriber.languages:
            raise InputError(
                f"--language takes the code of a language that {name} knows, such as en, and not {language!r}."
                + did_you_mean(language[:2], transcriber.languages)
            )
        return transcriber

    def add(self, found: FoundRecording) -> str | None:
        """Write whichever of the recording's clips are not there yet, and give its name if it can be read."""
        try:
            name = cache_key(file_checksum(found.path), found.text, found.description)[:12]
            earlier = self.notes.get(name, {})
            changed = {key: was for key, was in earlier.get("settings", {}).items() if was != vars(self.settings)[key]}
            if earlier.get("is_listed") and not changed:
                return name
            sound = LongRecording(found.path)
        except (OSError, ValueError) as error:
            self.left_out.add(UNREADABLE_CLIP, str(found.path), getattr(error, "strerror", str(error)))
            return None
        if earlier.get("is_listed") and earlier["measured"]:  # its rows may have been corrected since
            flags = (f"without --{key}" if was is None else f"with --{key} {was!r}" for key, was in changed.items())
            raise InputError(
                f"{found.path} was prepared into {self.folder.path} {' and '.join(flags)}. Keep to that, or name a "
                "new folder."
            )
        if changed or not earlier:
            for clip in earlier.get("clips", ()):
                (self.folder.path / clip).unlink(missing_ok=True)
            self.plan(name, found, sound)
        self.write_clips(self.notes[name], sound)
        return name

    def plan(self, name: str, found: FoundRecording, sound: LongRecording) -> None:
        shortest, longest = self.settings.min_duration_in_seconds, self.settings.max_duration_in_seconds
        if not found.text:
            _ = self.transcriber  # so that a wrong name costs no waiting
        if sound.only_channel is not None:
            say(f"The channels of {found.path} cancel each other, so only channel {sound.only_channel + 1} is used.")
        chances = self.detector.chances(sound)
        spans = plan_cuts(self.detector.speech(chances), chances, sound.seconds, shortest, longest)
        is_whole = bool(found.text and spans) and spans[-1][1] - spans[0][0] <= longest
        if is_whole:  # its transcript is of all of it
            spans = [(spans[0][0], spans[-1][1])]

        language = self.settings.language
        if len(spans) > 1 and not language:  # one short clip is easily taken for another language
            heard = [clip.samples for clip in sound.excerpts(spans[:CLIPS_HEARD_FOR_LANGUAGE])]
            language = self.transcriber.language_of(at_even_loudness(Recording(numpy.concatenate(heard), sound.rate)))
            say(f"Whisper takes the language of {found.path.name} for '{language}'. If it is not, use --language.")
        stem = re.sub(r"[^A-Za-z0-9]+", "-", found.path.stem)[:40].strip("-") or "clip"
        clips = {f"clips/{stem}-{name}-{number:04}.wav": span for number, span in enumerate(spans, 1)}
        facts = found._asdict() | {"path": str(found.path), "settings": asdict(self.settings)}
        self.folder.note(name, **facts, clips=clips, is_whole=is_whole, language=language, is_listed=False)

    def write_clips(self, plan: dict[str, Any], sound: LongRecording) -> None:
        todo = {name: span for name, span in plan["clips"].items() if not self.is_written(name)}
        if 0 < len(todo) < len(plan["clips"]):
            say(f"Continuing {sound.path.name}, with {len(todo):,} of its {len(plan['clips']):,} clips left.")
        excerpts = with_progress(sound.excerpts(todo.values()), f"Transcribing {sound.path.name}", len(todo))
        for name, excerpt in zip(todo, excerpts, strict=True):
            clip = at_even_loudness(excerpt)
            # A clip that is too short is heard too: its words have their place in the recording's transcript.
            is_needed = not plan["is_whole"] and (plan["text"] or self.is_long_enough(todo[name]))
            heard = self.transcriber.transcribe(clip, plan["language"]) if is_needed else ""
            self.folder.write_clip(name, clip)
            self.folder.note(name, heard=heard, pitch=median_pitch(clip))

    def is_written(self, clip: str) -> bool:
        return clip in self.notes and (self.folder.path / clip).exists()

    def is_long_enough(self, span: tuple[float, float]) -> bool:
        return span[1] - span[0] >= self.settings.min_duration_in_seconds

    def rows_of(self, plan: dict[str, Any]) -> list[dict[str, Any]]:
        """Give the table's rows for the clips that are usable, and count the others."""
        if not plan["clips"]:
            self.left_out.add("without speech", plan["path"])
        heard = [self.notes[name]["heard"] for name in plan["clips"]]
        given = [" ".join(plan["text"].split())] if plan["is_whole"] else share_transcript(plan["text"], heard)
        rows = []
        for (name, (start, end)), model_text, given_text in zip(plan["clips"].items(), heard, given, strict=True):
            text = given_text or model_text
            faults = {
                "under --min_duration_in_seconds": not self.is_long_enough((start, end)),
                "without words": not count_letters(text),
                TOO_MUCH_TEXT: is_unspeakable(text, end - start),  # as when Whisper repeats itself
            }
            if reason := next((reason for reason, applies in faults.items() if applies), None):
                self.left_out.add(reason, f"{Path(plan['path']).name} at {start:.1f} s")
                continue
            rows.append(
                {
                    "file_name": name,
                    "text": text,
                    "text_source": GIVEN_BY_USER if given_text else f"model: {self.settings.asr_model_name_or_path}",
                    "description": plan["description"],
                    "description_source": GIVEN_BY_USER if plan["description"] else "automatic, from pace and pitch",
                    "recording": Path(plan["path"]).name,
                    "start": round(start, 6),
                    "end": round(end, 6),
                    "letters_per_second": round(count_letters(text) / max(end - start - 2 * MARGIN_SECONDS, 0.1), 2),
                    "pitch_hz": self.notes[name]["pitch"],
                }
            )
        return rows

    def describe(self, rows: list[dict[str, Any]], earlier: list[list[float]]) -> None:
        """`earlier` holds the pace and pitch of the speaker's clips that are in the table already."""
        measured = [*earlier, *map(_pace_and_pitch, rows)]
        usual = [statistics.median(list(filter(None, column)) or [1]) for column in zip(*measured, strict=True)]
        for row in rows:
            factors = (
                value / median if value else 1 for value, median in zip(_pace_and_pitch(row), usual, strict=True)
            )
            row["description"] = row["description"] or describe_voice(self.settings.speaker.strip(), *factors)

    def finish(self, names: list[str]) -> None:
        """List the new clips in place of those of the same files' earlier states, and report."""
        new = {name: self.rows_of(self.notes[name]) for name in names if not self.notes[name].get("is_listed")}
        paths, current = {self.notes[name]["path"] for name in new}, set(names)
        listed = {name: note for name, note in self.notes.items() if note.get("is_listed")}
        outdated = [name for name, note in listed.items() if note["path"] in paths and name not in current]
        of_speaker = (note for note in listed.values() if note["settings"]["speaker"] == self.settings.speaker)
        rows = list(itertools.chain(*new.values()))
        self.describe(rows, [pair for note in of_speaker for pair in note["measured"]])

        reasons = tally_lines(self.left_out.summary())
        if not rows and not any(listed[name]["measured"] for name in current & listed.keys()):
            raise InputError(f"No usable clip was found.{reasons and ' Left out:'}{reasons}")
        touched = {clip for name in (*new, *outdated) for clip in self.notes[name]["clips"]}
        if touched:
            self.folder.update_table(rows, without=touched)
        for clip in touched - {row["file_name"] for row in rows}:
            (self.folder.path / clip).unlink(missing_ok=True)
        for name in outdated:
            say(f"{self.notes[name]['path']} or its transcript has changed, so new clips replace its earlier ones.")
            self.folder.note(name, is_listed=False)
        for name, its_rows in new.items():
            self.folder.note(name, is_listed=True, measured=list(map(_pace_and_pitch, its_rows)))

        if reasons:
            warn(f"Left out:{reasons}")
        if done := len(names) - len(new):
            say(f"Recordings that were in {self.folder.path} already, and stay as they are: {done:,}.")
        if rows:
            length = length_of_speech(sum(row["end"] - row["start"] for row in rows))
            say(f"Wrote {count_of_clips(len(rows))}, {length}. Train with --train_dataset_name {self.folder.path}")
        if by_model := sum(row["text_source"] != GIVEN_BY_USER for row in rows):
            say(
                f"A model, {self.settings.asr_model_name_or_path}, wrote {by_model:,} of the transcripts. Correct its "
                f"mistakes in {self.folder.table}."
            )


def _pace_and_pitch(row: dict[str, Any]) -> list[float]:
    return [row["letters_per_second"], row["pitch_hz"]]
