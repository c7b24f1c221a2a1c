"""From a clip to a row of tokens and labels, or to the reason why it is dropped."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steadytrain.core.console import first_few, warn
from steadytrain.core.data.cache import TensorCache, cache_key, cache_root
from steadytrain.core.data.source_key import source_key
from steadytrain.core.errors import NumericalError
from steadytrain.core.stages import stage
from steadytrain.parler.data.audio import Recording, read_channels
from steadytrain.parler.data.clips import SpeechClip
from steadytrain.parler.data.faults import clip_faults
from steadytrain.parler.modeling.assets import ParlerAssets
from steadytrain.parler.modeling.delay_pattern import delay_codes
from steadytrain.parler.options.trainer import ParlerOptions

BATCHES_SORTED_TOGETHER = 4
UNREADABLE_CLIP = "unreadable"
NAMES_KEPT_PER_REASON = 20
LOWEST_USUAL_RATE = 16_000


def program_key(options: ParlerOptions) -> str:
    """Data that `--preprocessing_only` prepared must serve the run that then trains."""
    return source_key(options, ignoring=("preprocessing_only", "do_train", "do_eval", "freeze_text_encoder"))


@dataclass
class ClipTally:
    """How many clips were singled out for each reason, and the first few of them."""

    counts: Counter[str] = field(default_factory=Counter)
    names: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add(self, reason: str, name: str, detail: str = "") -> None:
        self.counts[reason] += 1
        if len(self.names[reason]) < NAMES_KEPT_PER_REASON:
            self.names[reason].append(f"{name} ({detail})" if detail else name)

    def absorb(self, other: "ClipTally") -> None:
        self.counts.update(other.counts)
        for reason, names in other.names.items():
            self.names[reason] += names

    def summary(self) -> dict[str, tuple[int, list[str]]]:
        return {reason: (count, self.names[reason]) for reason, count in self.counts.most_common()}


@dataclass
class PendingClip:
    row: dict[str, Any]
    key: str
    codes: Tensor | None = None
    waveform: Tensor = field(default_factory=lambda: torch.empty(0))  # only if the codes are not in the cache
    doubts: list[tuple[str, str]] = field(default_factory=list)  # reasons, each with a detail


class ClipEncoder:
    """Codes are cached under a hash of the sound, the codec and the program, so they never meet another text."""

    def __init__(self, options: ParlerOptions, assets: ParlerAssets, device: torch.device) -> None:
        self.options, self.assets, self.device = options, assets, device
        self.dropped, self.doubtful = ClipTally(), ClipTally()
        self.undescribed = 0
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
                    if isinstance(loaded, PendingClip):
                        pending.append(loaded)
                        for doubt, detail in loaded.doubts:
                            self.doubtful.add(doubt, clip.name, detail)
                        self.undescribed += not clip.description
                        if self.assets.tokenizers.both()[1].loses_most_of(clip.prompt):
                            self.doubtful.add("with a transcript that is mostly <unk> to the tokenizer", clip.name)
                    else:
                        reason, detail = loaded
                        self.dropped.add(reason, clip.name, detail)
                        if reason == UNREADABLE_CLIP:
                            warn(f"{clip.name} cannot be read, and is left out: {detail}.")
                self.encode([clip for clip in pending if clip.codes is None])
                yield from map(self.finish, pending)

    def tokenize(self, clip: SpeechClip) -> dict[str, Any] | None:
        options = self.options
        description_tokenizer, prompt_tokenizer = self.assets.tokenizers.both()
        description = clip.description or options.default_description
        input_ids, prompt_input_ids = description_tokenizer.encode(description), prompt_tokenizer.encode(clip.prompt)
        faults = {
            "without a transcript": not clip.prompt or not prompt_input_ids,
            "without a description": not input_ids,
            "over --max_text_length": len(description) >= options.max_text_length,
            "over --max_description_token_length": len(input_ids) >= (options.max_description_token_length or math.inf),
            "over --max_prompt_token_length": len(prompt_input_ids) >= (options.max_prompt_token_length or math.inf),
        }
        if reason := next((reason for reason, applies in faults.items() if applies), None):
            self.dropped.add(reason, clip.name)
            return None
        return {
            "name": clip.name.encode(errors="replace").decode(),
            "prompt": clip.prompt,
            "description": description,
            "input_ids": input_ids,
            "prompt_input_ids": prompt_input_ids,
        }

    @stage("reading sound")
    def load_audio(self, clip: SpeechClip, row: dict[str, Any]) -> PendingClip | tuple[str, str]:
        """Decode the clip and look for its codes, or give the reason to drop it. This runs in threads."""
        shortest, longest = self.options.min_duration_in_seconds, self.options.max_duration_in_seconds
        try:
            channels, rate = read_channels(clip.audio, longest)
        except ValueError as error:
            return UNREADABLE_CLIP, str(error)
        recording, codec = Recording(channels.mean(axis=1), rate), self.assets.codec
        samples = round(recording.seconds * codec.sampling_rate)
        if recording.seconds >= longest:
            return "over --max_duration_in_seconds", f"{longest:g} s or more"
        if recording.seconds <= shortest or samples < 2:
            return "under --min_duration_in_seconds", f"{recording.seconds:.2f} s"

        pending = PendingClip(row | {"target_length": samples}, cache_key(recording.digest(), self._key))
        if recording.rate < min(LOWEST_USUAL_RATE, codec.sampling_rate):
            pending.doubts.append((f"recorded at under {LOWEST_USUAL_RATE:,} Hz, and so muffled", ""))
        for reason, detail, is_certain in clip_faults(channels, recording, clip.prompt):
            if is_certain and not self.options.keep_bad_clips:
                return reason, detail
            pending.doubts.append((reason, detail))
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
