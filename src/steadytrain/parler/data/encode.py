"""From a clip to a row of tokens and labels, or to the reason why it is dropped."""

import itertools
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steadytrain.core.console import first_few
from steadytrain.core.data.cache import TensorCache, cache_key, cache_root
from steadytrain.core.data.source_key import source_key
from steadytrain.core.errors import NumericalError
from steadytrain.core.stages import stage
from steadytrain.parler.data.audio import Recording, read_channels
from steadytrain.parler.data.clips import SpeechClip
from steadytrain.parler.data.faults import clip_faults
from steadytrain.parler.data.report import UNKNOWN_WORDS, UNREADABLE_CLIP, ClipReport
from steadytrain.parler.data.time_stamps import without_time_stamps
from steadytrain.parler.modeling.assets import ParlerAssets
from steadytrain.parler.modeling.delay_pattern import delay_codes
from steadytrain.parler.options.trainer import ParlerOptions

BATCHES_SORTED_TOGETHER = 4
LOWEST_USUAL_RATE = 16_000


def program_key(options: ParlerOptions) -> str:
    """Data that `--preprocessing_only` prepared must serve the run that then trains."""
    return source_key(options, ignoring=("preprocessing_only", "do_train", "do_eval", "freeze_text_encoder"))


class DroppedClip(NamedTuple):
    reason: str
    detail: str = ""
    seconds: float = 0  # of speech that a limit or the tokenizer costs


@dataclass
class PendingClip:
    row: dict[str, Any]
    key: str
    seconds: float
    codes: Tensor | None = None
    waveform: Tensor = field(default_factory=lambda: torch.empty(0))  # only if the codes are not in the cache
    doubts: list[tuple[str, str]] = field(default_factory=list)  # reasons, each with a detail


class ClipEncoder:
    """Codes are cached under a hash of the sound, the codec and the program, so they never meet another text."""

    def __init__(self, options: ParlerOptions, assets: ParlerAssets, device: torch.device) -> None:
        self.options, self.assets, self.device = options, assets, device
        self.report = ClipReport()
        self._key = cache_key(program_key(options), assets.codec.fingerprint)
        if options.temporary_save_to_disk:
            self.cache = TensorCache(Path(options.temporary_save_to_disk).expanduser() / "codes", math.inf)
        else:
            self.cache = TensorCache(cache_root(options) / "speech-codes", options.cache_limit_gb * 1e9)

    def rows(self, clips: Iterable[SpeechClip]) -> Iterator[dict[str, Any]]:
        """Yield the rows in the clips' order, holding only a few batches of sound at a time."""
        window = BATCHES_SORTED_TOGETHER * self.options.audio_encoder_per_device_batch_size
        described = ((clip, row) for clip in clips if (row := self.tokenize(clip)))
        with ThreadPoolExecutor(self.options.preprocessing_num_workers or 1) as threads:
            while held := list(itertools.islice(described, window)):
                pending = []
                for (clip, _), loaded in zip(held, threads.map(lambda pair: self.load_audio(*pair), held), strict=True):
                    self.count(clip, loaded)
                    if isinstance(loaded, PendingClip):
                        pending.append(loaded)
                self.encode([clip for clip in pending if clip.codes is None])
                yield from map(self.finish, pending)

    def count(self, clip: SpeechClip, loaded: PendingClip | DroppedClip) -> None:
        report, kind = self.report, "kept"
        if isinstance(loaded, DroppedClip):
            report.dropped.add(loaded.reason, clip.name, loaded.detail)
            kind = "unknown" if loaded.reason == UNKNOWN_WORDS else "beyond"
        else:
            report.undescribed += not clip.description
            for doubt, detail in loaded.doubts:
                report.doubtful.add(doubt, clip.name, detail)
        report.milliseconds[kind] += round(1000 * loaded.seconds)

    def tokenize(self, clip: SpeechClip) -> dict[str, Any] | None:
        try:
            prompt = without_time_stamps(clip.prompt) if self.options.data_rules > 1 else clip.prompt
        except ValueError as error:
            self.report.dropped.add("with times among their words", clip.name, str(error))
            return None
        description_tokenizer, prompt_tokenizer = self.assets.tokenizers.both()
        description = clip.description or self.options.default_description
        input_ids, prompt_input_ids = description_tokenizer.encode(description), prompt_tokenizer.encode(prompt)
        if not (prompt and prompt_input_ids and input_ids):
            self.report.dropped.add("without a transcript" if input_ids else "without a description", clip.name)
            return None
        return {
            "name": clip.name.encode(errors="replace").decode(),
            "prompt": prompt,
            "description": description,
            "input_ids": input_ids,
            "prompt_input_ids": prompt_input_ids,
        }

    def limit_passed(self, row: dict[str, Any], seconds: float) -> str | None:
        sizes = {
            "max_text_length": len(row["description"]),
            "max_description_token_length": len(row["input_ids"]),
            "max_prompt_token_length": len(row["prompt_input_ids"]),
            "max_duration_in_seconds": seconds,
        }
        for limit, size in sizes.items():
            if size >= (getattr(self.options, limit) or math.inf):
                return f"over --{limit}"
        return "under --min_duration_in_seconds" if seconds <= self.options.min_duration_in_seconds else None

    @stage("reading sound")
    def load_audio(self, clip: SpeechClip, row: dict[str, Any]) -> PendingClip | DroppedClip:
        """Decode the clip and look for its codes, or give the reason to drop it. This runs in threads."""
        try:
            channels, rate, seconds = read_channels(
                clip.audio, self.options.max_duration_in_seconds, clip.stretch, measures_mp3=self.options.data_rules > 1
            )
        except ValueError as error:
            return DroppedClip(UNREADABLE_CLIP, str(error))
        recording, codec = Recording(channels.mean(axis=1), rate), self.assets.codec
        samples = round(recording.seconds * codec.sampling_rate)
        if samples < 2:
            return DroppedClip(UNREADABLE_CLIP, "it holds no sound")
        if limit := self.limit_passed(row, recording.seconds):
            return DroppedClip(limit, f"{seconds:.2f} s", seconds)

        pending = PendingClip(row | {"target_length": samples}, cache_key(recording.digest(), self._key), seconds)
        if recording.rate < min(LOWEST_USUAL_RATE, codec.sampling_rate):
            pending.doubts.append((f"recorded at under {LOWEST_USUAL_RATE:,} Hz, and so muffled", ""))
        for reason, detail, is_certain in clip_faults(channels, recording, row["prompt"]):
            if is_certain and not self.options.keep_bad_clips:
                return DroppedClip(reason, detail)
            pending.doubts.append((reason, detail))
        if self.assets.tokenizers.both()[1].loses_most_of(row["prompt"]):
            if self.options.data_rules > 1 and not self.options.keep_bad_clips:
                return DroppedClip(UNKNOWN_WORDS, seconds=seconds)
            pending.doubts.append((UNKNOWN_WORDS, ""))
        if not self.options.overwrite_cache and (cached := self.cache.get(pending.key)):
            pending.codes = cached[0]
        else:
            pending.waveform = torch.from_numpy(recording.at_rate(codec.sampling_rate))
        return pending

    @stage("encoding sound")
    def encode(self, clips: list[PendingClip]) -> None:
        clips = sorted(clips, key=lambda clip: -len(clip.waveform))
        while clips:
            # A CPU gains nothing from a batch, and many GPU kernels cannot index more than 2^31 elements.
            widest = len(clips[0].waveform) * self.assets.codec.network.config.encoder_hidden_size
            most = 1 if self.device.type == "cpu" else self.options.audio_encoder_per_device_batch_size
            size = max(1, min(most, int(0.95 * 2**31) // widest))
            batch, clips = clips[:size], clips[size:]
            try:
                encoded = self.assets.codec.encode([clip.waveform.to(self.device) for clip in batch])
            except NumericalError as error:
                names = first_few([clip.row["name"] for clip in batch], 8)
                raise NumericalError(f"Cannot encode {names}. {error}") from error
            for clip, codes in zip(batch, encoded, strict=True):
                clip.codes = codes.to("cpu", torch.int16)
                self.cache.put(clip.key, [clip.codes])

    def finish(self, clip: PendingClip) -> dict[str, Any]:
        assert clip.codes is not None
        config = self.assets.config.decoder
        labels = delay_codes(clip.codes[: config.num_codebooks], config)
        return clip.row | {"labels": list(labels.T.to(torch.int16).contiguous().numpy())}
