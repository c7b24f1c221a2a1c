"""`steadytrain prepare-speech` and `steadytrain speak`. They import torch only once they run."""

import argparse
import dataclasses
import math
import signal
import sys
from pathlib import Path
from typing import Any

from steadytrain.core.errors import InputError
from steadytrain.core.text import tidy_text

USUAL = "(default: %(default)s)"


def add_speech_commands(commands: Any) -> None:
    _add_prepare_speech(commands)
    _add_speak(commands)


def _add_prepare_speech(commands: Any) -> None:
    parser = commands.add_parser(
        "prepare-speech",
        help="cut recordings into transcribed clips for the Parler-TTS trainer",
        description="Cut recordings at their pauses into clips of even loudness, and transcribe and describe each. "
        "The recordings are only read. After an interruption, the same command continues.",
    )
    add = parser.add_argument
    add("recordings", metavar="RECORDINGS", help="a sound file or a folder of them, with or without transcripts")
    add("output", metavar="OUT", type=Path, help="the folder for the clips and their table")
    add("--speaker", default="The speaker", metavar="NAME", help=f"who speaks, for the descriptions {USUAL}")
    add("--language", metavar="CODE", help="such as en or de (default: detected in each recording)")
    add("--asr_model_name_or_path", default="openai/whisper-small", metavar="MODEL", help=f"a Whisper model {USUAL}")
    add("--min_duration_in_seconds", type=float, default=1.0, metavar="X", help=f"of a clip {USUAL}")
    add("--max_duration_in_seconds", type=float, default=20.0, metavar="X", help=f"of a clip {USUAL}")
    add("--text_encoding", metavar="NAME", help="of transcripts that are not Unicode, such as cp1252")
    parser.set_defaults(run=_prepare_speech)


def _prepare_speech(options: argparse.Namespace) -> None:
    from steadytrain.parler.recordings.preparing import PreparationSettings, prepare_speech

    settings = {item.name: getattr(options, item.name) for item in dataclasses.fields(PreparationSettings)}
    try:
        prepare_speech(options.recordings, options.output, PreparationSettings(**settings), options.text_encoding)
    except KeyboardInterrupt:
        print("Stopped. The same command continues from here.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def _add_speak(commands: Any) -> None:
    parser = commands.add_parser("speak", help="say a text with a Parler-TTS model, into a sound file")
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run's output folder, a checkpoint, or a model on the Hub")
    add("text", metavar="TEXT", help="the words; a long text is spoken a few sentences at a time")
    add("--output", type=Path, default=Path("speech.wav"), metavar="FILE", help=f"WAV, FLAC or MP3 {USUAL}")
    add("--description", metavar="TEXT", help="of the voice (default: the commonest in training)")
    add("--adapter", metavar="PATH", help="an adapter file, or a folder with one, to apply to the model")
    add("--seed", type=int, default=0, metavar="N", help=f"another gives another reading {USUAL}")
    add("--temperature", type=float, metavar="X", help="above 1 is bolder, and 0 never draws (default: the model's)")
    add("--max_length", type=int, metavar="N", help="steps for each part; 86 make a second (default: the model's)")
    parser.set_defaults(run=_speak)


def _speak(options: argparse.Namespace) -> None:
    output: Path = options.output
    if output.suffix.lower() not in (".wav", ".flac", ".mp3") or output.is_dir():
        raise InputError(f"--output must name a file that ends in .wav, .flac or .mp3, and {output} is none.")
    if not (text := tidy_text(options.text)):
        raise InputError("The text is empty. Give the words to speak.")
    if not 0 <= (options.temperature or 0) < math.inf:
        raise InputError(f"--temperature must be 0 or more, not {options.temperature}.")

    import io

    import soundfile
    import torch
    from accelerate import PartialState

    from steadytrain.core.console import say
    from steadytrain.core.files import write_atomically
    from steadytrain.core.randomness import derive_seed
    from steadytrain.parler.modeling.model import ParlerTTS

    sampling: dict[str, Any] = {} if options.max_length is None else {"max_length": options.max_length}
    if options.temperature is not None:
        sampling |= {"do_sample": options.temperature > 0, "temperature": options.temperature}
    model = ParlerTTS.from_pretrained(options.model, adapter=options.adapter).to(PartialState().device)
    generator = torch.Generator(model.device).manual_seed(derive_seed(options.seed, "speak"))
    description = model.usual_description() if options.description is None else options.description
    say(f"Speaking as described by {description!r}")
    audio = model.speak(text, tidy_text(description), generator=generator, **sampling)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(content := io.BytesIO(), audio, model.sampling_rate, format=output.suffix[1:])
        write_atomically(output, content.getvalue())
    except OSError as error:
        raise InputError(f"--output: cannot write {output}: {error.strerror}.") from error
    say(f"Wrote {len(audio) / model.sampling_rate:.1f} seconds to {output}")
