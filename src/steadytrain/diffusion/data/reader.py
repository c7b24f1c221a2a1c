"""From an image's file to the pixels of one view of it, or to its latents if the cache has them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageColor

from steadytrain.core.data.cache import TensorCache, cache_key
from steadytrain.core.data.sampler import Samples
from steadytrain.core.randomness import global_random_state
from steadytrain.diffusion.data.batch import ImageBatch, pixel_checksum
from steadytrain.diffusion.data.columns import PairedImage
from steadytrain.diffusion.data.crops import View
from steadytrain.diffusion.data.decode import decode_hint, decode_image
from steadytrain.diffusion.data.masks import decode_mask, mask_layers
from steadytrain.diffusion.data.sources import ImageSet
from steadytrain.diffusion.options import ImageOptions

LEAST_SHRINKING_STORED = 2  # by area; a smaller file decodes about as fast as its resized copy is read


@dataclass(frozen=True)
class LatentLookup:
    """Where loader workers find latents, so that a cached image is not even decoded."""

    cache: TensorCache
    key: str  # of the program, the VAE and the options by which images are read
    epochs: float
    # Whether random crops reach the VAE one at a time. In a batch, a hit would change the others' rounding.
    crops_come_alone: bool = True
    # Whether an image with one crop is stored even if the run shows it only once, so that the VAE can leave memory.
    is_filled_ahead: bool = True


class ImageReader(Samples[ImageBatch]):
    """Reads the views that a subclass chooses, and caches what the run is long enough to meet again."""

    def __init__(self, options: ImageOptions) -> None:
        self.options = options
        self.lookup: LatentLookup | None = None

    def _content(
        self, images: ImageSet, image: PairedImage, view: View, choices: int, as_pixels: bool, layer: str
    ) -> tuple[str | None, bool, torch.Tensor, int]:
        """Give the cache's key, whether it had the moments, those or else the pixels, and the pixels' checksum."""
        (name, data), key = image, None
        if self.lookup and self._latents_recur(self.lookup, images, choices):
            key = cache_key(self.lookup.key, data, tuple(view), layer)
            if not as_pixels and (found := self.lookup.cache.get(key)):
                return key, True, found[0], int(found[1])
        before = key and global_random_state()
        pixels = self._pixels(images, data, name, view, choices > 2 or as_pixels, layer)
        if key and global_random_state() != before:
            key = None  # an edit has made the pixels random, and the cache would freeze them
        return key, False, pixels, pixel_checksum(pixels) if key else 0

    def _mask(self, images: ImageSet, index: int, image: PairedImage, view: View) -> torch.Tensor:
        mask = torch.full((1, *view.target[::-1]), 255)
        for layer, (name, data) in mask_layers(image, images.mask_file(index)).items():
            mask = mask * self._pixels(images, data, name, view, True, layer) // 255
        return mask.to(torch.uint8)

    def _columns(self, images: ImageSet, index: int, view: View) -> dict[str, Any]:
        columns, sources = images.columns(index), images.extra.sources
        for column in (name for name in images.extra.images if not (sources and name == sources.column)):
            name, data = columns[column]
            layer = "hint" if column == self.options.hint_column else "picture"
            columns[column] = self._pixels(images, data, name, view, True, layer)
        return columns

    def _pixels(
        self, images: ImageSet, data: bytes, name: str, view: View, recurs: bool, layer: str = "picture"
    ) -> torch.Tensor:
        if recurs and self.lookup and self._visits(self.lookup, images) > 1:
            image = self._shrunk(self.lookup, data, name, view, layer)
        else:
            image = self._layer(data, name, layer)
        seen = view.render(image, self.options.image_interpolation_mode)
        return torch.from_numpy(np.atleast_3d(np.array(seen))).permute(2, 0, 1)

    def _visits(self, lookup: LatentLookup, images: ImageSet) -> float:
        return lookup.epochs * len(self) / len(images)

    def _latents_recur(self, lookup: LatentLookup, images: ImageSet, choices: int) -> bool:
        visits = self._visits(lookup, images)
        if choices <= 2:
            return lookup.is_filled_ahead or visits > 1
        return lookup.crops_come_alone and choices <= visits

    def _shrunk(self, lookup: LatentLookup, data: bytes, name: str, view: View, layer: str) -> Image.Image:
        """Decode and resize a large photo only once. For any other image, return the original."""
        if not view.is_resized_whole or math.prod(view.original) < LEAST_SHRINKING_STORED * math.prod(view.cover):
            return self._layer(data, name, layer)
        cache, key = lookup.cache, cache_key("resized", lookup.key, data, view.cover, layer)
        if found := cache.get(key):
            return Image.fromarray(found[0].numpy())
        before = global_random_state()
        image = view.resize(self._layer(data, name, layer), self.options.image_interpolation_mode)
        if global_random_state() == before:
            cache.put(key, [torch.from_numpy(np.array(image))])
        return image

    def _layer(self, data: bytes, name: str, layer: str) -> Image.Image:
        if layer == "hint":
            return decode_hint(data, name)
        is_mask = layer not in ("picture", "colours")
        return decode_mask(data, name, layer) if is_mask else self._decode(data, name, layer == "picture")

    def _decode(self, data: bytes, name: str, on_background: bool = True) -> Image.Image:
        red, green, blue, *_ = ImageColor.getrgb(self.options.background_color)
        return decode_image(data, name, (red, green, blue) if on_background else None, self.options.data_rules > 1)
