"""The Parler-TTS trainer's flags for finding, filtering and batching speech."""

import contextlib
import math
import os
from dataclasses import dataclass
from typing import NamedTuple

from steadytrain.core.console import say
from steadytrain.core.errors import InputError
from steadytrain.core.options.fields import BaseOptions, option
from steadytrain.core.options.shared import MOST_WORKERS
from steadytrain.parler.modeling.assets import PLAIN_DESCRIPTION

HELD_OUT_FLAGS = ("eval_dataset_name", "eval_dataset_config_name", "eval_split_name", "eval_metadata_dataset_name")
MOST_TOKENS = 2**16  # --pad_to_max_length would allocate any more


def same_place(name: str, other: str) -> bool:
    """Compare two folders however they are spelled, or two names on the Hub."""
    return len({os.path.realpath(os.path.expanduser(path)) for path in (name, other)}) == 1  # noqa: PTH111


class SourceName(NamedTuple):
    """One of the data sets that `+` joins."""

    name: str
    config: str | None
    split: str
    metadata: str | None
    rows: int | None


@dataclass(kw_only=True)
class SpeechDataOptions(BaseOptions):
    """Speech data. Join several values with +."""

    train_dataset_name: str | None = option(None, "A folder of sound files, or a data set on the Hub or on disk.")
    train_dataset_config_name: str | None = option(None, "The config of each data set.")
    train_split_name: str = option("train", "The split of each data set.")
    train_metadata_dataset_name: str | None = option(None, "For each data set, another whose texts replace its own.")
    train_dataset_samples: str | None = option(None, "How many rows to take from the start of each data set.")
    eval_dataset_name: str | None = option(
        None, "Held-out data. Without it, the training data's other split.", replaces=("eval_fraction",)
    )
    eval_dataset_config_name: str | None = option(None, "The config of each held-out data set.")
    eval_split_name: str = option("test", "The split of each held-out data set.")
    eval_metadata_dataset_name: str | None = option(None, "Texts for each held-out data set.")
    eval_fraction: float | None = option(
        None, "Share of the training clips to hold out instead.", above=0, below=1, replaces=HELD_OUT_FLAGS
    )
    target_audio_column_name: str = option("audio", "The column that holds the sound.")
    prompt_column_name: str | None = option(None, "The column of spoken words, unless it is 'text' or 'transcript'.")
    description_column_name: str | None = option(None, "The column that describes the voice, unless 'description'.")
    id_column_name: str | None = option(None, "Pair rows with their metadata by this column, and not by position.")
    ignore_start_and_end: bool = option(False, "Train on each row's whole file, whatever times the row gives.")
    default_description: str = option(PLAIN_DESCRIPTION, "The description of clips that have none.")

    max_train_samples: int | None = option(
        None, "Use only this many rows, from the start.", at_least=1, group="Which clips are kept"
    )
    max_eval_samples: int | None = option(None, "Evaluate on only this many rows, chosen by the seed.", at_least=1)
    min_duration_in_seconds: float = option(0.0, "Keep clips that last longer than this.", at_least=0)
    max_duration_in_seconds: float = option(35.0, "Keep clips that are shorter than this.", above=0)
    max_text_length: int = option(500, "Keep clips whose description has fewer characters than this.", at_least=1)
    max_description_token_length: int | None = option(
        None, "The same for the description's tokens.", at_least=1, at_most=MOST_TOKENS
    )
    max_prompt_token_length: int | None = option(
        None, "The same for the tokens of the spoken words.", at_least=1, at_most=MOST_TOKENS
    )
    skip_bad_samples: bool = option(False, "Go on without broken clips, or although most of the speech is lost.")
    keep_bad_clips: bool = option(False, "Keep clips that cannot be right, such as silent ones.", formerly=True)

    save_to_disk: str | None = option(
        None,
        "Folder for the prepared data, instead of the cache.",
        group="Encoding and batching",
        replaces=(
            "train_dataset_name",
            "eval_dataset_name",
        ),  # given without them, it means the data as it was prepared
    )
    temporary_save_to_disk: str | None = option(
        None, "Folder for each clip's codes, instead of the cache.", per_launch=True
    )
    overwrite_cache: bool = option(False, "Encode every clip again.", per_launch=True)
    preprocessing_only: bool = option(False, "Prepare the data and stop.", per_launch=True)
    dry_run: bool = option(
        False, "Prepare the data, print the plan, write the first clips to listen to, and stop.", per_launch=True
    )
    preprocessing_num_workers: int | None = option(
        None, "Threads that decode and resample sound.", at_least=1, at_most=MOST_WORKERS, per_launch=True
    )
    audio_encoder_per_device_batch_size: int = option(
        8, "Clips that a GPU encodes at a time.", at_least=1, per_launch=True
    )
    save_codec_steps: int | None = option(
        500, "Encoded batches that are held in memory between writes.", at_least=1, per_launch=True
    )
    group_by_length: bool = option(False, "Put clips of like length into the same step.")
    pad_to_multiple_of: int | None = option(
        2, "Round the padded length of texts up to a multiple of this.", at_least=1, at_most=4096
    )
    pad_to_max_length: bool = option(False, "Pad all batches alike: to the token limits and the longest clip.")
    prompt_padding_side: str = option("left", "Where the spoken words are padded.", choices=("left", "right"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eval_fraction and (other := next(filter(self.changed, HELD_OUT_FLAGS), None)):
            raise InputError(f"Give --{other} or --eval_fraction, not both.")
        if any(count is not None and count % 1 for count in self.row_counts()):
            say(
                f"--train_dataset_samples {self.train_dataset_samples} has no effect: it takes row counts, and data "
                "sets are joined whole and never weighted, as in parler-tts."
            )
            self.train_dataset_samples = None

    def row_counts(self) -> list[float | None]:
        with contextlib.suppress(ValueError):
            counts = [float(part) if part.strip() else None for part in (self.train_dataset_samples or "").split("+")]
            if all(count is None or 0 <= count < math.inf for count in counts):
                return counts
        raise InputError(f"--train_dataset_samples takes row counts such as 100+20, not {self.train_dataset_samples}.")

    def source_names(self, split: str) -> list[SourceName]:
        """Resolve the parallel lists for 'train' or 'eval'. A single config or split serves all data sets."""
        borrowed = split == "eval" and not self.eval_dataset_name
        names = (getattr(self, "train_dataset_name" if borrowed else f"{split}_dataset_name") or "").split("+")

        def values(name: str, fallback: str | None = None) -> list[str]:
            parts = (getattr(self, name) or fallback or "").split("+")
            if len(parts) not in (1, len(names)):
                raise InputError(
                    f"{self.flag(name)} comes to {len(parts)} values, but there are {len(names)} data sets. "
                    "Give one value for each, joined by +."
                )
            return [part.strip() for part in parts] * (len(names) // len(parts))

        training = (self.train_dataset_name or "").split("+")
        same_sets = split == "eval" and len(names) == len(training) and all(map(same_place, names, training))
        configs = values(f"{split}_dataset_config_name", self.train_dataset_config_name if same_sets else None)
        metadata = values(f"{split}_metadata_dataset_name", self.train_metadata_dataset_name if same_sets else None)
        counts = values("train_dataset_samples") if split == "train" else [""] * len(names)
        rows = [int(float(count)) if count else None for count in counts]
        columns = zip(names, configs, values(f"{split}_split_name"), metadata, rows, strict=True)
        return [SourceName(name, config or None, part, texts or None, n) for name, config, part, texts, n in columns]
