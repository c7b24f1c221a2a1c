"""Turn draws into batches: pick each row's image, caption, crop and flip."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from steadytrain.core.console import warn
from steadytrain.core.data.cache import cache_root
from steadytrain.core.data.fingerprints import ROW_ORDER
from steadytrain.core.data.source_key import source_key
from steadytrain.core.errors import InputError
from steadytrain.core.randomness import Draw, derive_seed
from steadytrain.diffusion.data.batch import BATCH_SOURCES, ImageBatch, collate_columns
from steadytrain.diffusion.data.buckets import assign_buckets, group_by_bucket
from steadytrain.diffusion.data.captions import captions_to_draw_from, finished_caption
from steadytrain.diffusion.data.columns import PairedImage
from steadytrain.diffusion.data.crops import Size, View, choose_view, crop_offsets
from steadytrain.diffusion.data.decode import BadImageError, image_size
from steadytrain.diffusion.data.pairs import assign_pair_shapes, source_view
from steadytrain.diffusion.data.reader import ImageReader
from steadytrain.diffusion.data.sources import ImageSet
from steadytrain.diffusion.options import ImageOptions

MOST_BAD_IMAGES_IN_A_ROW = 100
MOST_SAMPLES_BY_REPEATS = 100_000_000  # an epoch's order is held in memory
LEAST_EVALUATION_SAMPLES = 32


class _ImageRow(NamedTuple):
    draw: Draw
    name: str
    caption: str
    view: View
    key: str | None
    is_cached: bool
    content: torch.Tensor  # moments or pixels
    checksum: int
    columns: dict[str, Any]
    mask: torch.Tensor | None
    source: "_ImageRow | None" = None


class TrainingImages(ImageReader):
    """With class images for prior preservation, a sample is a pair, and their rows follow the others in a batch."""

    noun = "image"
    is_evaluation = False

    def __init__(
        self,
        images: ImageSet,
        options: ImageOptions,
        sizes: Sequence[Size],
        repeats: int = 1,
        class_images: ImageSet | None = None,
        prior_weight: float = 0.0,
    ) -> None:
        super().__init__(options)
        self.images, self.sizes, self.repeats = images, sizes, repeats
        self.class_images, self.prior_weight = class_images, prior_weight
        self.keeps_pixels = False  # whether rows come as pixels even if their latents are cached
        counted = options.folder_repeats and not self.is_evaluation
        self._counts = np.fromiter(map(images.repeats, range(len(images))), np.int64) if counted else None
        self._ends = None if self._counts is None else self._counts.cumsum()
        if (shown := self._shown() * repeats) > max(MOST_SAMPLES_BY_REPEATS, len(images)) and not self.is_evaluation:
            raise InputError(
                f"With --repeats and the counts in folders' names, an epoch would have {shown:,} samples. The limit "
                f"is {MOST_SAMPLES_BY_REPEATS:,}. Lower them, and set the run's length with --max_train_steps."
            )
        self._source = id(self)
        BATCH_SOURCES[self._source] = self
        store = None if options.no_cache else cache_root(options)
        self._buckets = np.zeros(len(images), dtype=np.int16)
        if len(sizes) > 1:
            self._buckets = assign_buckets(images, sizes, store, source_key(options))
        self._shapes: Sequence[tuple[int, ...]] = sizes  # by bucket
        if sources := images.extra.sources:
            assigned = assign_pair_shapes(images, sources, list(sizes), self._buckets, options.skip_bad_samples)
            self._shapes, self._buckets, self._has_whole_source = assigned

    @property
    def description(self) -> str:  # type: ignore[override]
        used = sorted({self._shapes[bucket][:2] for bucket in np.unique(self._buckets)})
        sizes = ", ".join(f"{width}x{height}" for width, height in used)
        repeats = f", {self.repeats} times an epoch" if self.repeats > 1 else ""
        if (shown := self._shown() * self.repeats) > len(self.images) * self.repeats:
            repeats = f", {shown:,} an epoch with their repeats"
        prior = f", paired with {len(self.class_images):,} class images" if self.class_images else ""
        if self.images.extra.sources:
            whole = self._has_whole_source.sum()
            prior = ", each with its source" + f" ({whole:,} of another shape, and so not cropped)" * bool(whole)
        return f"{len(self.images):,} images from {self.images.description} at {sizes}{repeats}{prior}"

    def __len__(self) -> int:
        return max(self._shown() * self.repeats, len(self.class_images or ()))

    def name(self, index: int) -> str:
        return " with ".join(images.name(self._index(images, index)) for images in self._sets())

    def showings_in_epoch(self) -> tuple[float, float]:
        rounds, counts = len(self) / self._shown(), np.ones(1) if self._counts is None else self._counts
        return rounds * counts.min(), rounds * counts.max()

    def fingerprint(self) -> dict[str, str]:
        digests = self.images.fingerprint(self.options.masked_loss)
        if self.class_images:
            digests["the class images"] = self.class_images.fingerprint()[ROW_ORDER]
        return digests

    def row_digests(self) -> str:
        return self.images.row_digests()  # not the class images', which runs on different subjects share

    def shape(self, index: int) -> tuple[int, ...]:
        """Give the width and the height, followed by those of any source."""
        return self._shapes[self._buckets[self._index(self.images, index)]]

    def arrange(self, order: np.ndarray, step_size: int, rng: np.random.Generator) -> np.ndarray:
        if len(self._shapes) == 1:
            return order
        buckets = self._buckets if self._counts is None else self._buckets.repeat(self._counts)
        return group_by_bucket(order, np.resize(buckets, len(self)), step_size, rng)

    def batch(self, draws: Sequence[Draw]) -> ImageBatch:
        BATCH_SOURCES[self._source] = self  # a spawned worker has a copy, which was never constructed
        rows = [self._usable_row(images, draw, self.keeps_pixels) for images, draw in self._row_draws(draws)]
        sources = [row.source for row in rows if row.source]
        batch = self._collated(rows, draws)
        batch.sources = replace(self._collated(sources, draws), is_of_sources=True) if sources else None
        return batch

    def _collated(self, rows: Sequence[_ImageRow], draws: Sequence[Draw]) -> ImageBatch:
        weights = [1.0] * len(draws) + [self.prior_weight] * (len(rows) - len(draws))
        pixels, moments = ([row.content for row in rows if row.is_cached == cached] for cached in (False, True))
        return ImageBatch(
            draws=[row.draw for row in rows],
            names=[row.name for row in rows],
            captions=[row.caption for row in rows],
            views=[row.view for row in rows],
            weights=torch.tensor(weights) / len(draws),
            cache_keys=[row.key for row in rows],
            is_cached=[row.is_cached for row in rows],
            fresh_pixels=torch.stack(pixels) if pixels else None,
            moments=torch.stack(moments) if moments else None,
            columns=collate_columns([row.columns for row in rows[: len(draws)]]),
            checksums=[row.checksum for row in rows],
            source=self._source,
            timestep_range=(self.options.min_timestep, self.options.max_timestep),
            loss_masks=torch.stack(masks) if (masks := [row.mask for row in rows if row.mask is not None]) else None,
        )

    def pixels_of(self, draws: Sequence[Draw], row: int) -> torch.Tensor:
        """Read one row of a batch again, past the cache of latents."""
        images = self._sets()[row * len(self._sets()) // len(draws)]
        return self._usable_row(images, draws[row], as_pixels=True).content

    def source_pixels_of(self, draws: Sequence[Draw], row: int) -> torch.Tensor:
        target = self._usable_row(self.images, draws[row], as_pixels=True)
        return (target.source or target).content

    def captions_of(self, draws: Sequence[Draw]) -> list[str]:
        """Foresee the captions that these draws will bring."""
        return [
            self._caption(images, self._index(images, draw.sample), draw) for images, draw in self._row_draws(draws)
        ]

    def latents_are_kept(self, draw: Draw) -> bool:
        """Foresee, from the files' headers, whether any of this draw's rows is of the kind that the cache keeps."""
        return any(view for _, view in self._kept_views(draw, {}))

    def first_showings(self, draws: Iterable[Draw]) -> Iterator[Draw]:
        """Pick the draws that bring an image for the first time, or a view of it that the cache will keep."""
        seen: set[object] = set()
        sizes: dict[object, Size] = {}
        for draw in draws:
            if not seen.issuperset(views := list(self._kept_views(draw, sizes))):
                seen.update(views)
                yield draw

    def all_captions(self) -> list[str]:
        """List the captions, in the order in which their parts were written."""
        rows = ((images, index) for images in self._sets() for index in range(len(images)))
        captions = [
            self._worded(images, caption) for images, index in rows for caption in self._captions(images, index)
        ]
        return [*captions, *([""] if self.options.caption_dropout else [])]

    def _kept_views(self, draw: Draw, sizes: dict[object, Size]) -> Iterator[tuple[object, View | None]]:
        """Give each row's image, and its view if the cache keeps that. `sizes` spares reading a file twice."""
        for images, row_draw in self._row_draws([draw]):
            image = id(images), (index := self._index(images, draw.sample))
            with contextlib.suppress(BadImageError):  # it is reported when its turn comes
                sizes[image] = sizes.get(image) or image_size(images.read(index), images.name(index))
                view, choices = self._view(sizes[image], index, row_draw)
                yield image, view if self.lookup and self._latents_recur(self.lookup, images, choices) else None

    def _shown(self) -> int:
        return len(self.images) if self._ends is None else int(self._ends[-1])

    def _index(self, images: ImageSet, sample: int) -> int:
        """Find a sample's image. An image's repeats are samples that follow each other."""
        if self._ends is None or images is not self.images:
            return sample % len(images)
        return int(self._ends.searchsorted(sample % self._ends[-1], side="right"))

    def _size(self, draw: Draw) -> Size:
        width, height, *_ = self.shape(draw.sample)
        return width, height

    def _sets(self) -> list[ImageSet]:
        return [self.images, self.class_images] if self.class_images else [self.images]

    def _row_draws(self, draws: Sequence[Draw]) -> Iterator[tuple[ImageSet, Draw]]:
        yield from ((self.images, draw) for draw in draws)
        if self.class_images:
            yield from ((self.class_images, draw._replace(seed=derive_seed(draw.seed, "class"))) for draw in draws)

    def _captions(self, images: ImageSet, index: int) -> Sequence[str]:
        return captions_to_draw_from(images, index, self.options) if images is self.images else images.captions(index)

    def _caption(self, images: ImageSet, index: int, draw: Draw) -> str:
        dropped = draw.rng("caption dropout").random() < self.options.caption_dropout
        return "" if dropped else self._worded(images, draw.rng("caption").choice(self._captions(images, index)), draw)

    def _worded(self, images: ImageSet, caption: str, draw: Draw | None = None) -> str:
        if images is not self.images:  # with the trigger word, class images would teach that it means nothing
            return caption
        return finished_caption(caption, self.options, draw.rng("shuffle") if draw else None)

    def _view(self, original: Size, index: int, draw: Draw) -> tuple[View, int]:
        """Choose the view, and count those that it was chosen from."""
        options, target = self.options, self._size(draw)
        flipped = options.random_flip and draw.rng("flip").random() < 0.5
        if self.images.extra.sources and self._has_whole_source[index]:  # which could not tell where a crop lies
            view, crops = choose_view(original, target, None, flipped), 1
        elif options.has_fixed_crops:
            rng = None if options.center_crop else Draw(index, derive_seed(options.seed or 0, index)).rng("crop")
            view, crops = choose_view(original, target, rng, flipped), 1
        else:
            view = choose_view(original, target, draw.rng("crop"), flipped, options.crop_places)
            crops = math.prod(map(len, crop_offsets(original, target, options.crop_places)))
        return view, crops * (2 if options.random_flip else 1)

    def _usable_row(self, images: ImageSet, draw: Draw, as_pixels: bool) -> _ImageRow:
        """Large sets are checked only now. With --skip_bad_samples the next image stands in for a bad one."""
        for shift in range(MOST_BAD_IMAGES_IN_A_ROW):
            try:
                return self._row(images, (self._index(images, draw.sample) + shift) % len(images), draw, as_pixels)
            except BadImageError as error:
                if not self.options.skip_bad_samples:
                    raise InputError(f"{error}. Repair or remove it, or pass --skip_bad_samples.") from error
                warn(f"Skipping {error}")
        raise InputError(f"{MOST_BAD_IMAGES_IN_A_ROW} images in a row are bad. Is {images.description} still there?")

    def _row(self, images: ImageSet, index: int, draw: Draw, as_pixels: bool) -> _ImageRow:
        name, data = images.name(index), images.read(index)
        caption = self._caption(images, index, draw)
        view, choices = self._view(image_size(data, name), index, draw)
        columns, image = self._columns(images, index, view), PairedImage(name, data)
        mask = self._mask(images, index, image, view) if self.options.masked_loss else None
        layer = "colours" if self.options.masked_loss else "picture"  # a mask must not fade what it covers

        def row_of(image: PairedImage, view: View, choices: int, layer: str) -> _ImageRow:
            content = self._content(images, image, view, choices, as_pixels, layer)
            return _ImageRow(draw, image.name, caption, view, *content, {}, None)

        source = None
        if sources := images.extra.sources:
            cell = columns.pop(sources.column)
            size, wanted = image_size(cell.data, cell.name), self.shape(draw.sample)[2:]
            if (seen := source_view(view, size, sources.multiple)).target != wanted:  # it stands in for a bad pair
                seen = choose_view(size, (wanted[0], wanted[1]), None, view.flipped)
            source = row_of(cell, seen, choices if seen is view else min(choices, 2), "picture")
        return row_of(image, view, choices, layer)._replace(columns=columns, mask=mask, source=source)


class EvaluationImages(TrainingImages):
    """Each image several times, cropped in the middle, at noise levels that together cover the range evenly."""

    is_evaluation = True

    def __init__(self, images: ImageSet, options: ImageOptions, sizes: Sequence[Size], is_held_out: bool) -> None:
        super().__init__(images, options, sizes, repeats=max(2, -(-LEAST_EVALUATION_SAMPLES // len(images))))
        self._is_held_out = is_held_out

    def held_out_count(self) -> int:
        return len(self.images) if self._is_held_out else 0

    def batch(self, draws: Sequence[Draw]) -> ImageBatch:
        return replace(super().batch(draws), fixed_levels=[(draw.sample + 0.5) / len(self) for draw in draws])

    def _caption(self, images: ImageSet, index: int, draw: Draw) -> str:
        return self._worded(images, draw.rng("caption").choice(self._captions(images, index)))

    def _view(self, original: Size, index: int, draw: Draw) -> tuple[View, int]:
        return choose_view(original, self._size(draw), None, flipped=False), 1
