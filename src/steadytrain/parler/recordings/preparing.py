"""`steadytrain prepare-speech`: from recordings of any length to a folder of clips that the trainer reads."""

import itertools
import re
import statistics
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy
from accelerate import PartialState

from steadytrain.core.console import did_you_mean, first_few, say, warn, with_progress
from steadytrain.core.data.cache import cache_key
from steadytrain.core.data.tally import Tally
from steadytrain.core.errors import InputError, import_extra
from steadytrain.core.files import file_checksum
from steadytrain.core.models.pretrained import hide_loading_bars
from steadytrain.parler.data.audio import Recording, move_to_stretch, open_sound
from steadytrain.parler.data.clips import count_of_clips, length_of_speech
from steadytrain.parler.data.faults import TOO_MUCH_TEXT, count_letters, is_unspeakable
from steadytrain.parler.data.report import UNREADABLE_CLIP
from steadytrain.parler.data.sound_folder import FoundSound
from steadytrain.parler.data.subtitles import Cue
from steadytrain.parler.data.time_stamps import without_time_stamps
from steadytrain.parler.data.transcribe import Transcriber
from steadytrain.parler.modeling.tensors import PretrainedFiles
from steadytrain.parler.recordings.account import Account
from steadytrain.parler.recordings.aligning import fill_from_cues, share_transcript
from steadytrain.parler.recordings.cutting import MARGIN_SECONDS, SpeechDetector, plan_cuts
from steadytrain.parler.recordings.folder import ClipFolder
from steadytrain.parler.recordings.measuring import at_even_loudness, describe_voice, median_pitch
from steadytrain.parler.recordings.reading import LongRecording

GIVEN_BY_USER = "given"
CLIPS_HEARD_FOR_LANGUAGE = 8


@dataclass(frozen=True)
class PreparationSettings:
    """The flags that shape the clips, and are noted with each recording."""

    speaker: str
    min_duration_in_seconds: float
    max_duration_in_seconds: float
    asr_model_name_or_path: str
    language: str | None


class SpeechPreparation:
    """A recording is known by its content, so one that is moved or copied is not prepared twice."""

    def __init__(self, folder: ClipFolder, settings: PreparationSettings, broken: Tally, skips_bad: bool) -> None:
        import_extra("pyloudnorm", "prepare-speech")
        self.folder, self.notes, self.settings = folder, folder.notes, settings
        self.broken, self.skips_bad = broken, skips_bad  # whole recordings
        self.left_out = Tally()
        self.account = Account()

    def prepare(self, found: list[FoundSound], keeps_earlier_clips: bool) -> None:
        hide_loading_bars()
        with self.folder.opened():
            named = self.by_name(found)
            self.require_nothing_broken()
            if keeps_earlier_clips and (edited := self.edited_paths(named)):
                say(f"Passing over {first_few(edited)}, whose earlier clips stay.")
                named = {
                    name: each for name, each in named.items() if self.is_listed(name) or str(each.path) not in edited
                }
            self.require_no_edits(named)
            pairs = with_progress(named.items(), "Recordings") if len(named) > 1 else named.items()
            self.finish({name: each for name, each in pairs if self.add(name, each)})

    def by_name(self, found: list[FoundSound]) -> dict[str, FoundSound]:
        named, checksum = {}, cache(file_checksum)
        for each in found:
            try:
                with open_sound(each.path) as sound:
                    move_to_stretch(sound, each.stretch)
                text, times = without_time_stamps(each.text), each.stretch[:2] if each.stretch else ()
                named[cache_key(checksum(each.path), text, each.description, *times)[:12]] = each._replace(text=text)
            except (OSError, ValueError) as error:
                self.broken.add(UNREADABLE_CLIP, str(each.path), getattr(error, "strerror", str(error)))
        return named

    def require_nothing_broken(self) -> None:
        if self.broken and not self.skips_bad:
            raise InputError(
                f"These recordings would be left out:{self.broken.lines()}\nRepair or remove them, or add "
                "--skip_bad_samples to go on without them."
            )

    def is_listed(self, name: str) -> bool:
        return bool(self.notes.get(name, {}).get("is_listed"))

    def outdated(self, named: dict[str, FoundSound]) -> list[str]:
        """Give the earlier states of the files that have changed."""
        paths = {str(each.path) for name, each in named.items() if not self.is_listed(name)}
        listed = filter(self.is_listed, self.notes)
        return [name for name in listed if name not in named and self.notes[name]["path"] in paths]

    def edited_paths(self, named: dict[str, FoundSound]) -> list[str]:
        """Give the changed files whose rows are not as they were written. Rows that have no digest may not be."""
        table, paths = self.folder.rows_by_clip(), set()
        for note in (self.notes[name] for name in self.outdated(named)):
            rows = [row for clip in note["clips"] for row in table.get(clip, ())]
            if rows and self.folder.digest(rows) != note.get("digest"):
                paths.add(note["path"])
        return sorted(paths)

    def require_no_edits(self, named: dict[str, FoundSound]) -> None:
        if edited := self.edited_paths(named):
            raise InputError(
                f"{first_few(edited)}: the recording or its transcript has changed, and new clips would replace rows "
                f"of {self.folder.table} that may have been edited. Add --keep_earlier_clips to keep them and pass "
                "over the change. To prepare it anew, name a new folder, or take all its rows out of the table."
            )

    @cached_property
    def detector(self) -> SpeechDetector:
        return SpeechDetector()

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

    def add(self, name: str, found: FoundSound) -> bool:
        """Write whichever of the recording's clips are not there yet, and tell whether it can be read."""
        earlier = self.notes.get(name, {})
        changed = {key: was for key, was in earlier.get("settings", {}).items() if was != vars(self.settings)[key]}
        if self.is_listed(name) and not changed:
            return True
        if changed and earlier.get("measured"):  # it has rows, which may have been corrected since
            flags = (f"without --{key}" if was is None else f"with --{key} {was!r}" for key, was in changed.items())
            raise InputError(
                f"{found.path} was prepared into {self.folder.path} {' and '.join(flags)}. Keep to that, or name a "
                "new folder."
            )
        try:
            sound = LongRecording(found.path, found.stretch)
        except ValueError as error:
            self.broken.add(UNREADABLE_CLIP, str(found.path), str(error))
            self.require_nothing_broken()
            return False
        if changed or not earlier:
            for clip in earlier.get("clips", ()):
                (self.folder.path / clip).unlink(missing_ok=True)
            self.plan(name, found, sound)
        self.write_clips(self.notes[name], sound)
        self.account.read_seconds += sound.seconds
        return True

    def plan(self, name: str, found: FoundSound, sound: LongRecording) -> None:
        shortest, longest = self.settings.min_duration_in_seconds, self.settings.max_duration_in_seconds
        if found.is_translation(self.settings.language):
            found = found._replace(text="", cues=())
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
            if found.is_translation(language):
                raise InputError(
                    f"The subtitles of {found.path} may be a translation. Add --language {found.language} if that is "
                    f"spoken, or --language {language} to have Whisper write the words."
                )
        stem = re.sub(r"[^A-Za-z0-9]+", "-", found.path.stem)[:40].strip("-") or "clip"
        clips = {f"clips/{stem}-{name}-{number:04}.wav": span for number, span in enumerate(spans, 1)}
        source = {"path": str(found.path), "start": sound.start, "settings": asdict(self.settings)}
        texts = {"text": found.text, "description": found.description, "cues": found.cues, "language": language}
        self.folder.note(name, **source, **texts, clips=clips, is_whole=is_whole, is_listed=False)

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
            (self.broken if plan["text"] else self.left_out).add("without speech", plan["path"])
        heard = [self.notes[name]["heard"] for name in plan["clips"]]
        given: list[str | None]
        given = [" ".join(plan["text"].split())] if plan["is_whole"] else share_transcript(plan["text"], heard)
        given = fill_from_cues(given, list(plan["clips"].values()), [Cue(*cue) for cue in plan.get("cues", ())])
        rows = []
        for (name, span), model_text, given_text in zip(plan["clips"].items(), heard, given, strict=True):
            start, end = (plan.get("start", 0) + time for time in span)
            text = given_text or model_text
            faults = {
                "under --min_duration_in_seconds": not self.is_long_enough(span),
                "without words": not count_letters(text),
                TOO_MUCH_TEXT: is_unspeakable(text, end - start),  # as when Whisper repeats itself
            }
            if reason := next((reason for reason, applies in faults.items() if applies), None):
                self.left_out.add(reason, f"{Path(plan['path']).name} at {start:.1f} s")
                self.account.dropped_seconds[reason] += end - start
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
        self.account.add_transcript(plan["text"], [row["text"] for row in rows if row["text_source"] == GIVEN_BY_USER])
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

    def finish(self, named: dict[str, FoundSound]) -> None:
        """List the new clips in place of those of the same files' earlier states, and report."""
        new = {name: self.rows_of(self.notes[name]) for name in named if not self.is_listed(name)}
        listed = {name: note for name, note in self.notes.items() if self.is_listed(name)}
        of_speaker = (note for note in listed.values() if note["settings"]["speaker"] == self.settings.speaker)
        rows = list(itertools.chain(*new.values()))
        self.describe(rows, [pair for note in of_speaker for pair in note["measured"]])

        reasons, seconds = self.broken.lines() + self.left_out.lines(), sum(row["end"] - row["start"] for row in rows)
        if not rows and not any(note["measured"] for name, note in listed.items() if name in named or not named):
            raise InputError(f"No usable clip was found.{reasons and ' Left out:'}{reasons}")
        self.require_nothing_broken()
        earlier = sum(end - start for note in listed.values() for start, end in note["clips"].values())
        if sum(self.account.dropped_seconds.values()) > seconds + earlier and not self.skips_bad:
            raise InputError(
                f"Most of the speech would be left out:{reasons}\nChange that limit or mend the transcripts, or add "
                "--skip_bad_samples to keep the rest."
            )
        self.require_no_edits(named)  # again, as transcribing takes long
        self.replace_rows(new, self.outdated(named))

        if reasons:
            warn(f"Left out:{reasons}")
        if words := self.account.of_words():
            warn(words)
        if new:
            say(self.account.of_sound(seconds))
        if done := len(named) - len(new):
            say(f"Recordings that were in {self.folder.path} already, and stay as they are: {done:,}.")
        if rows:
            length = length_of_speech(seconds)
            say(f"Wrote {count_of_clips(len(rows))}, {length}. Train with --train_dataset_name {self.folder.path}")
        if by_model := sum(row["text_source"] != GIVEN_BY_USER for row in rows):
            say(
                f"A model, {self.settings.asr_model_name_or_path}, wrote {by_model:,} of the transcripts. Correct its "
                f"mistakes in {self.folder.table}."
            )

    def replace_rows(self, new: dict[str, list[dict[str, Any]]], outdated: list[str]) -> None:
        table, added = self.folder.rows_by_clip(), []
        for name, rows in new.items():
            self.folder.note(name, measured=list(map(_pace_and_pitch, rows)), digest=self.folder.digest(rows))
            if table.keys().isdisjoint(self.notes[name]["clips"]):  # or a killed run has got as far as the table
                added += rows
        replaced = {clip for name in outdated for clip in self.notes[name]["clips"]}
        if added or replaced:
            self.folder.update_table(added, without=replaced)
        unused = {clip for name in new for clip in self.notes[name]["clips"]} - table.keys()
        for clip in replaced | (unused - {row["file_name"] for row in added}):
            (self.folder.path / clip).unlink(missing_ok=True)
        for name in outdated:
            say(f"{self.notes[name]['path']} or its transcript has changed, so new clips replace its earlier ones.")
            self.folder.note(name, is_listed=False, measured=[])
        for name in new:
            self.folder.note(name, is_listed=True)


def _pace_and_pitch(row: dict[str, Any]) -> list[float]:
    return [row["letters_per_second"], row["pitch_hz"]]
