"""Speech to text, with Whisper."""

from typing import Any

import torch
import transformers

from steadytrain.core.models.pretrained import quiet_transformers
from steadytrain.parler.data.audio import Recording
from steadytrain.parler.modeling.tensors import PretrainedFiles


class Transcriber:
    def __init__(self, files: PretrainedFiles, device: torch.device) -> None:
        folder, self.device = files.whole_folder(), device
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.extractor = self.processor.feature_extractor
        self.whisper = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(
            folder, dtype=torch.float32, use_kernels=False
        ).to(device)
        self.is_multilingual = getattr(self.whisper.generation_config, "is_multilingual", False)

    @property
    def languages(self) -> list[str]:
        tokens = self.whisper.generation_config.lang_to_id if self.is_multilingual else ["en"]
        return [token.strip("<|>") for token in tokens]

    @torch.no_grad()
    def language_of(self, recording: Recording) -> str:
        """Give the code of the language in the first 30 seconds."""
        if not self.is_multilingual:
            return "en"
        token = self.whisper.detect_language(self._features(recording, truncation=True)["input_features"])
        return self.processor.tokenizer.convert_ids_to_tokens(int(token)).strip("<|>")

    @torch.no_grad()
    @quiet_transformers()
    def transcribe(self, recording: Recording, language: str | None = None) -> str:
        is_long = recording.seconds > self.extractor.chunk_length  # Whisper then moves its window along by timestamps
        task = {"task": "transcribe", "language": language} if self.is_multilingual else {}
        tokens = self.whisper.generate(**self._features(recording, not is_long), return_timestamps=is_long, **task)
        return self.processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()

    def _features(self, recording: Recording, truncation: bool) -> Any:
        rate = self.extractor.sampling_rate
        samples = recording.padded_at_rate(rate)
        return self.extractor(
            samples, sampling_rate=rate, truncation=truncation, return_attention_mask=True, return_tensors="pt"
        ).to(self.device)
