"""Preparing a split once, with the work shared between ranks, and finding it again in later runs."""

import contextlib
import secrets
import time
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

import numpy

from steadytrain.core.cache import cache_key, cache_root
from steadytrain.core.console import say, warn, with_progress
from steadytrain.core.errors import InputError
from steadytrain.core.randomness import derive_seed
from steadytrain.core.run import Run
from steadytrain.parler.checkpoint import ParlerAssets
from steadytrain.parler.data_options import ClipFilterOptions
from steadytrain.parler.encoding import UNREADABLE_CLIP, ClipEncoder, DroppedClips
from steadytrain.parler.options import ParlerOptions
from steadytrain.parler.prepared import PreparedClips, join_prepared_parts, write_prepared_rows
from steadytrain.parler.sources import ClipSource, SourceReader

ABANDONED_AFTER_SECONDS = 7 * 24 * 3600


class SpeechSplit:
    """The clips for 'train' or 'eval'. Creating it checks the data's names and columns, and needs no model."""

    def __init__(self, split: str, options: ParlerOptions, run: Run) -> None:
        self.split, self.options, self.run = split, options, run
        self.names = [source for source in options.source_names(split) if source.name]
        self.folder = Path(options.save_to_disk or cache_root(options) / "speech").expanduser()
        self.sources: list[ClipSource] = []
        for my_turn in (run.ranks.is_main, not run.ranks.is_main):  # the first rank downloads for all
            with run.ranks.together():
                if my_turn:
                    self.sources = list(self.open_sources())

    def open_sources(self) -> Iterator[ClipSource]:
        options = self.options
        reader = SourceReader(
            options.target_audio_column_name,
            options.prompt_column_name,
            options.description_column_name,
            options.id_column_name,
            options.cache_dir,
            options.model_files.token,
            options.preprocessing_num_workers,
        )
        training_names = (options.train_dataset_name or "").split("+")
        for name, config, split, metadata, _ in self.names:
            held_out_whole = (
                self.split == "eval" and name not in training_names and not options.changed("eval_split_name")
            )
            yield reader.open(f"--{self.split}_dataset_name", name, config, split, metadata, held_out_whole)

    def prepare(self, assets: ParlerAssets) -> PreparedClips:
        """Return the split's tokens and labels, encoding whatever has not been encoded before."""
        ranks = self.run.ranks
        if self.sources:
            path = ranks.on_main(lambda: self.path_for(assets))
            if self.options.overwrite_cache or not ranks.on_main(path.exists):
                self.write(path, assets)
            clips = PreparedClips([path])
        else:
            clips = PreparedClips(ranks.on_main(self.files_left_earlier))
        with ranks.together():
            self.review(clips, assets)
        return clips

    def path_for(self, assets: ParlerAssets) -> Path:
        """Name the file after all that went into it: first the settings, then the state of the data's files."""
        options, decoder = self.options, assets.config.decoder
        recipe = cache_key(
            self.names,
            [getattr(options, setting.name) for setting in fields(ClipFilterOptions) if setting.init],
            (options.target_audio_column_name, options.prompt_column_name, options.description_column_name),
            options.default_description,
            self.run.seed if self.split == "eval" and options.max_eval_samples else None,
            (assets.codec.fingerprint, decoder.num_codebooks, decoder.bos_token_id, decoder.eos_token_id),
            *(content for tokenizer in assets.tokenizers.both() for content in tokenizer.files.values()),
        )
        return self.folder / f"{self.split}-{recipe[:16]}-{cache_key([s.stamp for s in self.sources])[:16]}.arrow"

    def chosen_rows(self) -> numpy.ndarray:
        """(source, row) pairs, before any filter."""
        pairs = []
        for place, (source, wanted) in enumerate(zip(self.sources, self.names, strict=True)):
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
            reports = ranks.gather((encoder.dropped, encoder.undescribed))
            with ranks.together(), self.writing():
                if ranks.is_main:
                    join_prepared_parts(parts, whole, self.notes(reports, assets))
                    whole.replace(path)
                    self.remove_outdated(path)
        finally:
            assets.codec.release()
            for leftover in (parts[ranks.index], whole):
                with contextlib.suppress(OSError):
                    leftover.unlink()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise InputError(
                f"Cannot write the prepared data to {self.folder}: {error}. Choose a folder with --save_to_disk that "
                "has room, and that all machines share."
            ) from error

    def notes(self, reports: list[tuple[DroppedClips, int]], assets: ParlerAssets) -> dict[str, object]:
        dropped = DroppedClips()
        for name in (name for source in self.sources for name in source.without_text):
            dropped.add("without a transcript", name)
        for part, _ in reports:
            dropped.absorb(part)
        return {
            "dropped": {reason: [count, dropped.names[reason]] for reason, count in dropped.counts.most_common()},
            "undescribed": sum(count for _, count in reports),
            "codec": assets.codec.fingerprint,
        }

    def remove_outdated(self, path: Path) -> None:
        """Delete what the same settings made of earlier states of the data, and what killed runs left long ago."""
        for part in self.folder.glob(".*.partial"):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - part.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                    part.unlink()
        for other in self.folder.glob(f"{path.name.rpartition('-')[0]}-*.arrow"):
            if other != path:
                other.unlink(missing_ok=True)

    def files_left_earlier(self) -> list[Path]:
        """With no data set named, `--save_to_disk` is taken as it is, whether we or parler-tts wrote it."""
        ours = sorted(self.folder.glob(f"{self.split}-*.arrow"), key=lambda path: path.stat().st_mtime)[-1:]
        paths = ours or sorted((self.folder / self.split).glob("data-*.arrow"))
        if not paths:
            raise InputError(
                f"--save_to_disk: {self.folder} holds no prepared {self.split} data. Add --{self.split}_dataset_name."
            )
        say(f"No {self.split} data set is named, so {paths[0] if ours else paths[0].parent} is used as it is.")
        return paths

    def review(self, clips: PreparedClips, assets: ParlerAssets) -> None:
        """Tell what was left out, in every run that uses the data, and refuse data that cannot be trained on."""
        notes = clips.notes
        dropped = []
        for reason, (count, names) in notes.get("dropped", {}).items():
            shown = names if reason == UNREADABLE_CLIP else names[:3]
            dropped.append(f"  {count:,} {reason}: {', '.join(shown)}{', ...' if count > len(shown) else ''}")
        if not len(clips):
            raise InputError("\n".join([f"--{self.split}_dataset_name: no usable clip is left. Dropped:", *dropped]))
        if dropped and self.run.ranks.is_main:
            warn("\n".join([f"{len(clips):,} {self.split} clips are kept. Dropped:", *dropped]))
        if count := notes.get("undescribed"):
            say(f"{count:,} {self.split} clips have no description, and get {self.options.default_description!r}")
        fingerprint, codebooks = assets.codec.fingerprint, assets.config.decoder.num_codebooks
        if notes.get("codec", fingerprint) != fingerprint or clips.labels(0).shape[1] != codebooks:
            raise InputError(
                f"--save_to_disk: {clips.paths[0]} was prepared for another model's codec. "
                f"Add --{self.split}_dataset_name to prepare the data again."
            )
