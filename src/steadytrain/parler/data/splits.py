"""Preparing a split once, with the work shared between ranks, and finding it again in later runs."""

import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import numpy

from steadytrain.core.console import say, warn, with_progress
from steadytrain.core.data.cache import cache_key, cache_root
from steadytrain.core.data.tally import Tally
from steadytrain.core.errors import InputError
from steadytrain.core.files import private_files
from steadytrain.core.loop.run import Run
from steadytrain.core.randomness import derive_seed
from steadytrain.parler.data.checksum import damage_in_table
from steadytrain.parler.data.clips import ClipSource
from steadytrain.parler.data.encode import ClipEncoder, program_key
from steadytrain.parler.data.prepared import (
    PREPARED_FORMAT_VERSION,
    PreparedClips,
    choose_prepared_set,
    join_prepared_parts,
    preparation_settings,
    prepared_sets_in,
    write_prepared_rows,
)
from steadytrain.parler.data.report import ClipReport, review_clips
from steadytrain.parler.data.sources import SourceReader
from steadytrain.parler.modeling.assets import ParlerAssets
from steadytrain.parler.options.trainer import ParlerOptions

ABANDONED_AFTER_SECONDS = 7 * 24 * 3600


class SpeechSplit:
    """The clips for 'train' or 'eval'. Creating it checks the data's names and columns, and needs no model."""

    def __init__(self, split: str, options: ParlerOptions, run: Run) -> None:
        self.split, self.options, self.run = split, options, run
        self.reader = SourceReader(split, options)
        self.folder = Path(options.save_to_disk or cache_root(options) / "speech").expanduser()
        self.sources: list[ClipSource] = []
        for my_turn in (run.ranks.is_main, not run.ranks.is_main):  # the first rank downloads for all
            with run.ranks.together():
                if my_turn:
                    self.sources = self.open_sources()

    def open_sources(self) -> list[ClipSource]:
        try:
            return self.reader.open_all()
        except InputError as error:
            is_here = all(os.path.exists(wanted.name) for wanted in self.reader.names)  # noqa: PTH110 - Path may raise
            if is_here or not (self.options.save_to_disk and prepared_sets_in(self.folder, self.split)):
                raise
            raise InputError(
                f"{error}\n{self.folder} holds prepared {self.split} data. To use it as it is, leave out "
                "--train_dataset_name and --eval_dataset_name."
            ) from error

    def prepare(self, assets: ParlerAssets) -> PreparedClips:
        """Return the split's tokens and labels, encoding whatever has not been encoded before."""
        options, ranks = self.options, self.run.ranks
        if self.sources:
            path = ranks.on_main(lambda: self.path_for(assets))
            if options.overwrite_cache or not ranks.on_main(lambda: self.is_ready(path)):
                self.write(path, assets)
            clips = PreparedClips([path])
        else:
            clips = ranks.on_main(lambda: choose_prepared_set(self.folder, self.split, assets, options))
        with ranks.together():  # each must be able to read the table
            notes = clips.notes
        ranks.on_main(lambda: review_clips(notes, len(clips), self.split, options))
        # Only now, as a table that stops the run is no replacement. Nor is one that was made by the older rules.
        if self.sources and options.data_rules > 1:
            ranks.on_main(lambda: self.remove_outdated(clips))
        return clips

    def is_ready(self, path: Path) -> bool:
        if not path.exists():
            return False
        if damage := damage_in_table(path):
            warn(f"The prepared data {path} is damaged ({damage}), and is prepared again.")
        return not damage

    def path_for(self, assets: ParlerAssets) -> Path:
        """Name the file after all that went into it: the settings, the state of the data, and the program."""
        options, decoder = self.options, assets.config.decoder
        recipe = cache_key(
            PREPARED_FORMAT_VERSION,
            self.reader.names,
            [getattr(options, name) for name in preparation_settings(self.split)],
            self.run.seed if self.split == "eval" and options.max_eval_samples else None,
            (assets.codec.fingerprint, decoder.num_codebooks, decoder.bos_token_id, decoder.eos_token_id),
            *(content for tokenizer in assets.tokenizers.both() for content in tokenizer.files.values()),
            *(() if options.keep_bad_clips else ["checked"]),  # tables from before the checks keep their names
        )
        stem = f"{self.split}-{recipe[:16]}-{cache_key([source.stamp for source in self.sources])[:16]}"
        program = cache_key(program_key(options), options.data_rules, options.ignore_start_and_end)
        path, early = self.folder / f"{stem}-{program[:16]}.arrow", self.folder / f"{stem}.arrow"
        # Early tables name no program, and serve only the runs that began with them.
        is_own = options.data_rules == 1 and early.exists() and not (options.overwrite_cache or path.exists())
        return early if is_own else path

    def chosen_rows(self) -> numpy.ndarray:
        """(source, row) pairs, before any filter."""
        pairs = []
        for place, (source, wanted) in enumerate(zip(self.sources, self.reader.names, strict=True)):
            if wanted.rows is not None and wanted.rows > source.length:
                say(f"--train_dataset_samples asks for {wanted.rows:,} rows, but {source.name} has {source.length:,}.")
            rows = numpy.arange(source.length)[: wanted.rows]
            pairs.append(numpy.stack([numpy.full_like(rows, place), rows], axis=1))
        chosen = numpy.concatenate(pairs)
        if self.split == "train":
            return chosen[: self.options.max_train_samples]
        if self.options.max_eval_samples:
            shuffled = numpy.random.default_rng(derive_seed(self.run.seed, "held out")).permutation(len(chosen))
            return chosen[numpy.sort(shuffled[: self.options.max_eval_samples])]
        return chosen

    def write(self, path: Path, assets: ParlerAssets) -> None:
        """Each rank encodes a stretch of the rows. The first joins the stretches, and renames the whole into place."""
        options, ranks = self.options, self.run.ranks
        if (self.folder / "dataset_dict.json").exists():
            say(
                f"{self.folder} holds data that parler-tts prepared, which cannot be checked against the sources. To "
                "train on it as it is, leave out the data sets' names."
            )
        stem = ranks.on_main(lambda: f".{path.stem}-{secrets.token_hex(4)}")  # another run may be at the same work
        *parts, whole = (self.folder / f"{stem}-{index}.partial" for index in range(ranks.count + 1))
        mine = numpy.array_split(self.chosen_rows(), ranks.count)[ranks.index]
        clips = (self.sources[source].clip(int(row)) for source, row in mine)
        encoder = ClipEncoder(options, assets, self.run.device)
        rows_at_once = (options.save_codec_steps or 500) * options.audio_encoder_per_device_batch_size

        try:
            with ranks.together(), self.writing():
                rows = encoder.rows(with_progress(clips, f"Encoding the {self.split} clips", len(mine)))
                write_prepared_rows(parts[ranks.index], rows, rows_at_once)
            reports = ranks.gather(encoder.report)
            with ranks.together(), self.writing():
                if ranks.is_main:
                    join_prepared_parts(parts, whole, self.notes(reports, assets))
                    whole.replace(path)
        finally:
            assets.codec.release()
            for leftover in (parts[ranks.index], whole):
                with contextlib.suppress(OSError):
                    leftover.unlink()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            with private_files():
                self.folder.mkdir(parents=True, exist_ok=True)
                yield
        except OSError as error:
            raise InputError(
                f"Cannot write the prepared data to {self.folder}: {error}. Choose a folder with --save_to_disk that "
                "has room, and that all machines share."
            ) from error

    def notes(self, reports: list[ClipReport], assets: ParlerAssets) -> dict[str, object]:
        options, report = self.options, ClipReport()
        for part in [*(ClipReport(Tally(source.left_out)) for source in self.sources), *reports]:
            report.absorb(part)
        changed = filter(options.changed, preparation_settings(self.split))
        return {
            "sources": [source.name for source in self.sources],
            "settings": {name: getattr(options, name) for name in changed}
            | ({"keep_bad_clips": True} if options.keep_bad_clips else {}),
            "codec": assets.codec.fingerprint,
        } | report.as_notes(options.default_description)

    def remove_outdated(self, clips: PreparedClips) -> None:
        """Delete what killed runs left long ago, and the tables that the same settings made before.

        In --save_to_disk, another program's table stays if its rows differ, as this one could not make it again.
        """
        for part in self.folder.glob(".*.partial"):
            with contextlib.suppress(OSError):
                if time.time() - part.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                    part.unlink()
        split, recipe, *_, program = clips.paths[0].name.split("-")
        for other in set(self.folder.glob(f"{split}-{recipe}-*-*.arrow")).difference(clips.paths):
            is_replaced = other.name.endswith(program) or not self.options.save_to_disk
            if is_replaced or (not damage_in_table(other) and PreparedClips([other]).table.equals(clips.table)):
                with contextlib.suppress(OSError):
                    other.unlink()
