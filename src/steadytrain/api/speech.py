"""What a Parler-TTS trainer needs."""

from steadytrain.parler.data.dataset import SpeechBatch
from steadytrain.parler.modeling.model import ParlerTTS
from steadytrain.parler.options.trainer import ParlerOptions
from steadytrain.parler.training.card import speech_model_card
from steadytrain.parler.training.dry_run import write_dry_run_clips
from steadytrain.parler.training.evaluation import SpeechEvaluator
from steadytrain.parler.training.inputs import SpeechInputs
from steadytrain.parler.training.setup import (
    attach_parler_adapter,
    create_parler_adapters,
    create_speech_inputs,
    open_speech_data,
    read_base_tensors,
)
from steadytrain.parler.training.weights import ParlerWeights

__all__ = [
    "ParlerOptions",
    "ParlerTTS",
    "ParlerWeights",
    "SpeechBatch",
    "SpeechEvaluator",
    "SpeechInputs",
    "attach_parler_adapter",
    "create_parler_adapters",
    "create_speech_inputs",
    "open_speech_data",
    "read_base_tensors",
    "speech_model_card",
    "write_dry_run_clips",
]
