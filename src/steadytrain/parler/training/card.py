"""The model card of a fine-tuned voice."""

from steadytrain.core.tracking.hub import model_card, verbatim
from steadytrain.parler.cli.options import ParlerOptions

USAGE_ON_THE_CARD = """\
import soundfile
from steadytrain.parler import ParlerTTS

model = ParlerTTS.from_pretrained("this repository")
audio = model.speak("Hello there.", description="A person speaks clearly.")
soundfile.write("hello.wav", audio, model.sampling_rate)"""


def speech_model_card(options: ParlerOptions) -> str:
    metadata = {"pipeline_tag": "text-to-speech", "tags": ["parler-tts", "steadytrain"]}
    usage = f"It loads in parler-tts, and in steadytrain:\n\n{verbatim(USAGE_ON_THE_CARD, 'python')}"
    return model_card("A fine-tuned Parler-TTS model", options.model_name_or_path, [usage], metadata)
