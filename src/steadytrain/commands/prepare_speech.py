"""`steadytrain prepare-speech`: its flags. The work is in parler/recordings/."""

import signal
import sys
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

from steadytrain.commands.adding import add_command
from steadytrain.core.errors import InputError
from steadytrain.core.files import real_path
from steadytrain.core.options.fields import BaseOptions, option


@dataclass(kw_only=True)
class PreparationOptions(BaseOptions):
    """Recordings and clips."""

    recordings: str = option(MISSING, "A sound file or a folder of them, with or without transcripts.", positional=True)
    out: str = option(MISSING, "The folder for the clips and their table.", positional=True)
    speaker: str = option("The speaker", "Who speaks, for the descriptions.")
    language: str | None = option(None, "A code such as en or de. Without it, it is detected in each recording.")
    asr_model_name_or_path: str = option("openai/whisper-small", "The Whisper model that transcribes.")
    min_duration_in_seconds: float = option(1.0, "The length of the shortest clip.", at_least=0)
    max_duration_in_seconds: float = option(20.0, "The length of the longest clip.", at_least=1)
    text_encoding: str | None = option(None, "Encoding of transcripts that are not Unicode, such as cp1252.")
    ignore_start_and_end: bool = option(False, "Take each row's whole file, whatever times the row gives.")
    skip_bad_samples: bool = option(False, "Go on without broken recordings, or if most of the speech is left out.")
    keep_earlier_clips: bool = option(False, "Pass over recordings that have changed since their rows were edited.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if 2 * self.min_duration_in_seconds > self.max_duration_in_seconds:
            raise InputError("--max_duration_in_seconds must be at least twice --min_duration_in_seconds.")
        if not self.speaker.strip():
            raise InputError("--speaker is empty. Give the name that the descriptions should use.")
        if not self.out:
            raise InputError("OUT is empty. If it comes from a shell variable, that variable is not set.")
        if real_path(Path(self.recordings)).is_relative_to(real_path(Path(self.out))):
            raise InputError(
                f"The clips need a folder of their own, and {self.out} holds the recordings. Name another."
            )


def add_prepare_speech(commands: Any) -> None:
    add_command(
        commands,
        "prepare-speech",
        PreparationOptions,
        _prepare_speech,
        "cut recordings into transcribed clips for the Parler-TTS trainer",
        "Cut recordings at their pauses into clips of even loudness, and transcribe and describe each.\n"
        "The recordings are only read. After an interruption, the same command continues.",
    )


def _prepare_speech(options: PreparationOptions) -> None:
    from steadytrain.parler.recordings.folder import ClipFolder
    from steadytrain.parler.recordings.preparing import PreparationSettings, SpeechPreparation
    from steadytrain.parler.recordings.reading import find_recordings

    settings = PreparationSettings(**{item.name: getattr(options, item.name) for item in fields(PreparationSettings)})
    output, reads_times = Path(options.out), not options.ignore_start_and_end
    try:
        found, broken = find_recordings(
            options.recordings, output, options.text_encoding, options.language, reads_times
        )
        preparation = SpeechPreparation(ClipFolder(output), settings, broken, options.skip_bad_samples)
        preparation.prepare(found, options.keep_earlier_clips)
    except KeyboardInterrupt:
        print("Stopped. The same command continues from here.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
