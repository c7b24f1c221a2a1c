"""Parler-TTS on today's transformers: the model, its checkpoint format, and what its trainer needs."""

from steadytrain.parler.modeling.model import ParlerTTS

__all__ = ["ParlerTTS"]
