"""Scoring generated speech with other models: are the words right, does it fit its description, is it clean?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

import jiwer
import numpy
import torch
import transformers
from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

from steadytrain.core.console import warn
from steadytrain.core.models.pretrained import quiet_transformers
from steadytrain.parler.data.audio import Recording
from steadytrain.parler.data.transcribe import Transcriber
from steadytrain.parler.modeling.tensors import PretrainedFiles

SQUIM_SECONDS = 15  # its memory grows quickly with the length


class SpokenSample(NamedTuple):
    prompt: str
    description: str
    recording: Recording


def transcribe_speech(samples: Sequence[SpokenSample], files: PretrainedFiles, device: torch.device) -> list[str]:
    whisper = Transcriber(files, device)
    return [whisper.transcribe(sample.recording) for sample in samples]


def clap_similarities(samples: Sequence[SpokenSample], files: PretrainedFiles, device: torch.device) -> list[float]:
    folder = files.whole_folder()
    processor = transformers.ClapProcessor.from_pretrained(folder)
    clap = transformers.ClapModel.from_pretrained(folder, dtype=torch.float32, use_kernels=False).to(device)
    rate = processor.feature_extractor.sampling_rate
    similarities = []
    for sample in samples:
        text = processor.tokenizer(sample.description, truncation=True, return_tensors="pt").to(device)
        heard = sample.recording.padded_at_rate(rate)
        audio = processor.feature_extractor(heard, sampling_rate=rate, return_tensors="pt").to(device)
        output = clap(input_ids=text["input_ids"], attention_mask=text["attention_mask"], **audio)
        similarities.append(torch.cosine_similarity(output.text_embeds, output.audio_embeds).item())
    return similarities


def estimated_si_sdr(samples: Sequence[SpokenSample], device: torch.device) -> list[float]:
    """The ratio of signal to distortion in decibels, as SQUIM estimates it without a reference."""
    try:
        bundle = import_module("torchaudio.pipelines").SQUIM_OBJECTIVE
    except ImportError as error:
        raise ImportError("it needs torchaudio: pip install torchaudio") from error
    squim, rate = bundle.get_model().to(device), int(bundle.sample_rate)
    clips = (torch.from_numpy(each.recording.padded_at_rate(rate)[: SQUIM_SECONDS * rate]) for each in samples)
    return [squim(clip[None].to(device))[2].nan_to_num(nan=-100).item() for clip in clips]  # silence gives NaN


@dataclass
class SpeechMetrics:
    """Each model is loaded for one evaluation and then let go. One that fails is reported once and left out."""

    asr: PretrainedFiles
    clap: PretrainedFiles | None
    measure_noise: bool
    failed: set[str] = field(default_factory=set)

    @torch.no_grad()
    @quiet_transformers()
    def score(self, samples: Sequence[SpokenSample], device: torch.device) -> list[dict[str, Any]]:
        """Give a row for each sample, with `transcript`, `clap` and `si_sdr` as far as they could be had."""
        rows: list[dict[str, Any]] = [{"prompt": each.prompt, "description": each.description} for each in samples]

        def measure(key: str, title: str, metric: Callable[[], Sequence[Any]]) -> None:
            if key in self.failed or not samples:
                return
            try:
                for row, value in zip(rows, metric(), strict=True):
                    row[key] = value
            except Exception as error:  # no metric is worth a training run
                self.failed.add(key)
                cause = (str(error).strip() or type(error).__name__).splitlines()[0]
                warn(f"{title} is skipped in this run: {cause}")

        measure("transcript", "WER (--asr_model_name_or_path)", lambda: transcribe_speech(samples, self.asr, device))
        if (clap := self.clap) is not None:
            measure("clap", "CLAP (--clap_model_name_or_path)", lambda: clap_similarities(samples, clap, device))
        if self.measure_noise:
            measure(
                "si_sdr", "The noise metric (--compute_noise_level_metric)", lambda: estimated_si_sdr(samples, device)
            )
        return rows


def word_error_rate(rows: Sequence[dict[str, Any]]) -> float | None:
    """In percent, over all words. Whisper's English rules would strip other scripts, so they get the basic ones."""
    english, basic = EnglishTextNormalizer({}), BasicTextNormalizer()
    references, transcripts = [], []
    for row in rows:
        normalize = english if all(letter.isascii() for letter in row["prompt"] if letter.isalpha()) else basic
        reference = normalize(row["prompt"]).strip()
        if any(map(str.isalnum, reference)):
            references.append(reference)
            transcripts.append(normalize(row["transcript"]).strip())
    return 100 * jiwer.wer(references, transcripts) if references else None


def summarize_speech_scores(rows: Sequence[dict[str, Any]], clean_above: float) -> dict[str, float]:
    """A metric that is missing for some of the samples is left out: it could not be compared between evaluations."""
    known = set.intersection(*(set(row) for row in rows))
    metrics: dict[str, float | None] = {}
    if "transcript" in known:
        metrics["wer"] = word_error_rate(rows)
    if "clap" in known:
        metrics["clap"] = sum(row["clap"] for row in rows) / len(rows)
    if "si_sdr" in known:
        clean = [row for row in rows if row["si_sdr"] >= clean_above]
        metrics["percent_clean_samples"] = len(clean) / len(rows)  # a fraction, as in parler-tts
        if "transcript" in known:
            metrics["clean_wer"] = word_error_rate(clean)
            metrics["noisy_word_error"] = word_error_rate([row for row in rows if row["si_sdr"] < clean_above])
    return {name: value for name, value in metrics.items() if value is not None and numpy.isfinite(value)}
