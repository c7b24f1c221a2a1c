"""The model card of a fine-tuned voice."""

from steadytrain.core.cards import model_card, verbatim
from steadytrain.parler.data.dataset import SpeechSamples
from steadytrain.parler.options.trainer import ParlerOptions

USAGE_ON_THE_CARD = """\
import soundfile
from steadytrain.parler import ParlerTTS

model = ParlerTTS.from_pretrained({repository})
audio = model.speak("Hello there.", description={description})
soundfile.write("hello.wav", audio, model.sampling_rate)"""


def speech_model_card(options: ParlerOptions, trained_on: SpeechSamples | None = None) -> str:
    """The example speaks with the description that most clips had: another would not call up the voice."""
    description = trained_on.usual_description if trained_on else options.default_description
    code = USAGE_ON_THE_CARD.format(repository=repr(options.repository), description=repr(description))
    metadata = {"pipeline_tag": "text-to-speech", "tags": ["parler-tts", "steadytrain"]}
    usage = f"It loads in parler-tts, and in steadytrain:\n\n{verbatim(code, 'python')}"
    return model_card("A fine-tuned Parler-TTS model", options.model_name_or_path, [usage], metadata)
