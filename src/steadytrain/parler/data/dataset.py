"""Prepared clips as padded batches."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy
import torch
import xxhash
from torch import Tensor

from steadytrain.core.data.fingerprints import digest_rows, fingerprint_rows
from steadytrain.core.data.sampler import Samples
from steadytrain.core.randomness import Draw
from steadytrain.parler.data.clips import count_of_clips, length_of_speech
from steadytrain.parler.data.prepared import PreparedClips
from steadytrain.parler.modeling.assets import ParlerAssets
from steadytrain.parler.modeling.delay_pattern import LABEL_PADDING
from steadytrain.parler.modeling.tokenizer import pad_token_rows
from steadytrain.parler.options.trainer import ParlerOptions

STEPS_SORTED_TOGETHER = 50  # more would pad less, but make each epoch's steps more alike


class SpeechBatch(NamedTuple):
    """The arguments of `ParlerTTS.forward`."""

    input_ids: Tensor
    attention_mask: Tensor
    prompt_input_ids: Tensor
    prompt_attention_mask: Tensor
    labels: Tensor


class SpeechSamples(Samples[SpeechBatch]):
    noun = "clip"

    def __init__(self, clips: PreparedClips, assets: ParlerAssets, options: ParlerOptions) -> None:
        self.clips, self.options = clips, options
        self.description_pad, self.prompt_pad = (tokenizer.pad_token_id for tokenizer in assets.tokenizers.both())
        self.usual_description = clips.usual_description(assets)
        self.codebooks = assets.config.decoder.num_codebooks
        self.label_steps = clips.label_steps()
        self.prompt_lengths = clips.token_counts("prompt_input_ids")

        self.least_description = self.least_prompt = self.least_steps = 0
        if options.pad_to_max_length:
            self.least_description = options.max_description_token_length or int(clips.token_counts("input_ids").max())
            self.least_prompt = options.max_prompt_token_length or int(self.prompt_lengths.max())
            self.least_steps = int(self.label_steps.max())

        frames = self.label_steps.sum(dtype=numpy.int64) - self.codebooks * len(clips)
        seconds = frames * assets.codec.hop_length / assets.codec.sampling_rate
        self.description = f"{count_of_clips(len(clips))}, {length_of_speech(seconds)}"

    def __len__(self) -> int:
        return len(self.label_steps)

    def name(self, index: int) -> str:
        return self.clips.text("name", index) or f"row {index}"

    def held_out_count(self) -> int:
        options = self.options
        is_training_set = options.eval_dataset_name in (None, options.train_dataset_name)
        is_training_set &= options.eval_dataset_config_name in (None, options.train_dataset_config_name)
        is_trained_on = is_training_set and options.eval_split_name == options.train_split_name
        return 0 if is_trained_on and not options.eval_fraction else len(self)

    def fingerprint(self) -> dict[str, str]:
        columns: dict[str, Callable[[int], object]] = {
            "the file names": self.name,
            "the transcripts": functools.partial(self.clips.tokens, "prompt_input_ids"),
            "the descriptions": functools.partial(self.clips.tokens, "input_ids"),
            "the sound": lambda index: xxhash.xxh3_64_intdigest(self.clips.labels(index).numpy().tobytes()),
        }
        return fingerprint_rows(len(self), columns)

    def row_digests(self) -> str:
        def content(index: int) -> object:
            """Go by the length and not by the codes, of which another device may round a few differently."""
            return self.clips.tokens("prompt_input_ids", index), int(self.label_steps[index])

        return digest_rows(len(self), self.name, content)

    def weight(self, index: int) -> float:
        """Each codebook predicts the clip's frames and one end token."""
        return float(self.label_steps[index] - self.codebooks + 1)

    def arrange(self, order: numpy.ndarray, step_size: int, rng: numpy.random.Generator) -> numpy.ndarray:
        if not self.options.group_by_length:
            return order
        lengths, whole = self.label_steps + self.prompt_lengths, len(order) // step_size * step_size
        pool = STEPS_SORTED_TOGETHER * step_size
        pools = numpy.split(order, range(pool, len(order), pool))
        by_length = numpy.concatenate([part[numpy.argsort(lengths[part], kind="stable")] for part in pools])
        steps = rng.permutation(by_length[:whole].reshape(-1, step_size))
        return numpy.concatenate([steps.ravel(), by_length[whole:]])

    def padded_length(self, step: Sequence[Draw]) -> int:
        """The decoder's positions count the prompt's padding, so it must not depend on how a step is split."""
        return self.rounded_up(max(self.least_prompt, *(int(self.prompt_lengths[draw.sample]) for draw in step)))

    def rounded_up(self, length: int) -> int:
        return length + -length % (self.options.pad_to_multiple_of or 1)

    def batch(self, draws: Sequence[Draw]) -> SpeechBatch:
        descriptions = [self.clips.tokens("input_ids", draw.sample) for draw in draws]
        prompts = [self.clips.tokens("prompt_input_ids", draw.sample) for draw in draws]
        description_length = self.rounded_up(max(self.least_description, *map(len, descriptions)))
        prompt_length = draws[0].padded_length or self.padded_length(draws)

        steps = max(self.least_steps, *(int(self.label_steps[draw.sample]) for draw in draws))
        labels = torch.full((len(draws), steps, self.codebooks), LABEL_PADDING)
        for row, draw in zip(labels, draws, strict=True):
            row[: self.label_steps[draw.sample]] = self.clips.labels(draw.sample)
        return SpeechBatch(
            *pad_token_rows(descriptions, self.description_pad, "right", description_length),
            *pad_token_rows(prompts, self.prompt_pad, self.options.prompt_padding_side, prompt_length),
            labels,
        )

    def description_tokens(self) -> Iterator[tuple[int, ...]]:
        for chunk in self.clips.table["input_ids"].chunks:
            yield from map(tuple, chunk.to_pylist())
