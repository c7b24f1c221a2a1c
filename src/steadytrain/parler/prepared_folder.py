"""Using `--save_to_disk` with no data set named, when nothing can be prepared again and so all must be checked."""

from dataclasses import fields
from pathlib import Path

import numpy
import pyarrow.compute

from steadytrain.core.console import say
from steadytrain.core.errors import InputError
from steadytrain.parler.checkpoint import ParlerAssets
from steadytrain.parler.data_options import ClipFilterOptions
from steadytrain.parler.options import ParlerOptions
from steadytrain.parler.prepared import PreparedClips
from steadytrain.parler.sources import count_of_clips

ROWS_TOKENIZED_AGAIN = 200


def preparation_settings(split: str) -> list[str]:
    """The options that decide, beside the sources and the model, what a split's table holds."""
    other_limit = "max_eval_samples" if split == "train" else "max_train_samples"
    filters = [item.name for item in fields(ClipFilterOptions) if item.init and item.name != other_limit]
    columns = ["target_audio_column_name", "prompt_column_name", "description_column_name", "id_column_name"]
    return [*filters, *columns, "default_description", *(["train_dataset_samples"] if split == "train" else [])]


def prepared_sets_in(folder: Path, split: str) -> list[PreparedClips]:
    """Ours are one file each. parler-tts's, which counts only if there is none of ours, is a folder of shards."""
    ours = [PreparedClips([path]) for path in sorted(folder.glob(f"{split}-*.arrow"))]
    shards = sorted((folder / split).glob("data-*.arrow"))
    return ours or ([PreparedClips(shards)] if shards else [])


def choose_prepared_set(folder: Path, split: str, assets: ParlerAssets, options: ParlerOptions) -> PreparedClips:
    """Take the one set that fits the model."""
    found = [clips for clips in prepared_sets_in(folder, split) if len(clips)]
    if not found:
        raise InputError(f"--save_to_disk: {folder} holds no prepared {split} data. Add --{split}_dataset_name.")
    fitting = [clips for clips in found if not prepared_misfit(clips, assets)]
    if not fitting:
        raise InputError(
            f"--save_to_disk: {found[0].paths[0]} was prepared for {prepared_misfit(found[0], assets)}. "
            f"Add --{split}_dataset_name to prepare the data again."
        )
    if len(fitting) > 1:
        listed = "".join(f"\n  {describe_prepared_set(clips)}" for clips in fitting)
        raise InputError(
            f"--save_to_disk: {folder} holds several sets of {split} data:{listed}\nChoose one with "
            f"--{split}_dataset_name and the flags that it was prepared with, or move the others away."
        )
    say(f"No {split} data set is named, so this is used as it is: {describe_prepared_set(fitting[0])}")
    still_pads = ("max_description_token_length", "max_prompt_token_length") if options.pad_to_max_length else ()
    unused = [name for name in preparation_settings(split) if name not in still_pads]
    options.note_unused(f"on {split} data that is already prepared", *unused, "overwrite_cache")
    return fitting[0]


def describe_prepared_set(clips: PreparedClips) -> str:
    if not (notes := clips.notes):
        return f"{clips.paths[0].parent}, {count_of_clips(len(clips))} that parler-tts prepared"
    flags = "".join(f" --{flag} {value!r}" for flag, value in notes["settings"].items())
    return f"{clips.paths[0]}, {count_of_clips(len(clips))} from {' + '.join(notes['sources'])}{flags}"


def prepared_misfit(clips: PreparedClips, assets: ParlerAssets) -> str | None:
    """Name what the clips were prepared for, if it is not this model."""
    fingerprint, codebooks = assets.codec.fingerprint, assets.config.decoder.num_codebooks
    if clips.notes.get("codec", fingerprint) != fingerprint or clips.labels(0).shape[1] != codebooks:
        return "another model's codec"
    rows = numpy.unique(numpy.linspace(0, len(clips) - 1, ROWS_TOKENIZED_AGAIN).astype(int)).tolist()
    columns = [
        ("description", "input_ids", assets.config.stored["text_encoder"]["vocab_size"]),
        ("prompt", "prompt_input_ids", assets.config.prompt_vocab_size),
    ]
    for tokenizer, (role, ids, embeddings) in zip(assets.tokenizers.both(), columns, strict=True):
        if role in clips.table.column_names:
            fits = all(tokenizer.encode(clips.text(role, row) or "") == clips.tokens(ids, row) for row in rows)
        else:  # parler-tts keeps no texts
            fits = pyarrow.compute.max(pyarrow.compute.list_flatten(clips.table[ids])).as_py() < embeddings
        if not fits:
            return f"another {role} tokenizer"
    return None
