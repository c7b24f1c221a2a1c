"""From batches to latents, through the cache or the VAE, and from latents back to pictures."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from PIL import Image

from steadytrain.core.console import with_progress
from steadytrain.core.data.cache import cache_key
from steadytrain.core.data.sampler import read_batch
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import NumericalError
from steadytrain.core.models.precision import autocast_to
from steadytrain.core.models.transfer import to_device
from steadytrain.core.options.shared import RunOptions
from steadytrain.core.randomness import Draw, global_random_state, preserved_randomness
from steadytrain.core.stages import stage
from steadytrain.diffusion.data.batch import ImageBatch, pixel_checksum
from steadytrain.diffusion.data.dataset import TrainingImages
from steadytrain.diffusion.data.reader import LatentLookup
from steadytrain.diffusion.data.splits import ImageData
from steadytrain.diffusion.encoders.identity import IMAGE_OPTIONS, encoder_key
from steadytrain.diffusion.encoders.vae import decode_safely, encode_safely, has_tiled_for_memory, weights_cast_to
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline
from steadytrain.diffusion.pretrained.placement import LazyModel

MOST_IMAGES_AHEAD = 256  # a larger set should not wait for one process to decode it all
MOST_VIEWS_AHEAD = 16 * MOST_IMAGES_AHEAD
TRIES_FOR_EACH_VIEW = 10  # so many draws for each view of an image leave hardly any unmet


class LatentSpace:
    """How the VAE's output becomes the latents that the denoiser sees. This one suits an AutoencoderKL."""

    is_sampled = True  # or the model was trained on the posterior's mode
    vae_wrapper: Any = None  # makes another kind of VAE look like that one

    def __init__(self, config: Mapping[str, Any], device: torch.device) -> None:
        self.downscale: int = 2 ** (len(config["block_out_channels"]) - 1)  # pixels along one side of a latent cell
        self.channels: int = config.get("latent_channels", 4)
        self._shift = _per_channel(config.get("latents_mean") or config.get("shift_factor") or 0.0, device)
        self._scale = config.get("scaling_factor", 0.18215) / _per_channel(config.get("latents_std") or 1.0, device)

    def normalize(self, latents: torch.Tensor) -> torch.Tensor:
        return (latents - self._shift) * self._scale

    def denormalize(self, latents: torch.Tensor) -> torch.Tensor:
        return latents / self._scale + self._shift


class CachedVAE:
    """The VAE, in the run's precision, behind the cache."""

    def __init__(self, runtime: Runtime, pipeline: PretrainedPipeline, space: LatentSpace) -> None:
        self._runtime, self.space = runtime, space
        self._vae = LazyModel(runtime, pipeline, "vae", runtime.dtype, space.vae_wrapper)
        self._cache = pipeline.cache
        self._pipeline = pipeline
        self._rows_an_epoch = math.inf  # on this rank
        self._rows_without_vae: float = 0
        self._alone = runtime.deterministic  # whether images pass the VAE one at a time

    @cached_property
    def _identity(self) -> str:
        return encoder_key(self._runtime, self._pipeline, ["vae"], IMAGE_OPTIONS)

    @cached_property
    def _differentiable_vae(self) -> Any:
        """A copy of its own, as the other leaves memory. It is never in fp16, in which some VAEs overflow."""
        runtime = self._runtime
        vae = self._pipeline.load("vae", torch.float32 if runtime.dtype == torch.float16 else runtime.dtype)
        options = self._pipeline.options
        if isinstance(options, RunOptions) and options.gradient_checkpointing and vae._supports_gradient_checkpointing:
            vae.enable_gradient_checkpointing()
        vae = self.space.vae_wrapper(vae) if self.space.vae_wrapper else vae
        runtime.loaded["differentiable_vae"] = vae.to(runtime.device)
        return vae

    def encode_pixels(self, pixels: torch.Tensor, sample: bool = True) -> torch.Tensor:
        """Turn any images, in [-1, 1] or in uint8, into normalised latents. Gradients pass, and nothing is cached."""
        pixels = to_device(pixels, self._runtime.device)
        pixels = pixels / 127.5 - 1 if pixels.dtype == torch.uint8 else pixels
        distribution = encode_safely(self._differentiable_vae, pixels)
        return self.space.normalize(distribution.sample() if sample and self.space.is_sampled else distribution.mode())

    @stage("VAE decoding")
    def decode_latents(self, latents: torch.Tensor) -> torch.Tensor:
        """Turn normalised latents into float32 images near [-1, 1]. Gradients pass."""
        vae = self._differentiable_vae
        with autocast_to(torch.float32, self._runtime.device):
            return vae.decode(self.space.denormalize(latents.float()).to(vae.dtype)).sample.float()

    def precompute(self, data: ImageData, upcoming: Iterator[Draw], epochs: float) -> None:
        """Let the data's readers look in the cache before they decode an image. A small set is encoded right away."""
        ranks, training = self._runtime.ranks, data.training
        if self._cache is None or not isinstance(training, TrainingImages):
            return
        rows = 2 if training.class_images or training.images.extra.sources else 1
        self._rows_an_epoch = len(training) * rows / ranks.count
        options = training.options
        is_small = len(training.images) + len(training.class_images or ()) <= MOST_IMAGES_AHEAD
        places = 0 if options.has_fixed_crops else options.crop_places
        views = max(places, 1) * (2 if options.random_flip else 1)
        # Alone, a crop rounds the same whatever the cache holds. Only a large set that meets few again needs batches.
        self._alone |= bool(places) and (is_small or views <= epochs * len(training) / len(training.images))
        self._alone |= options.train_batch_size == 1 and not training.class_images
        for samples in filter(None, (training, data.evaluation)):
            key = cache_key(self._identity, type(samples).__name__)  # a script may change how only one split is read
            samples.lookup = LatentLookup(self._cache, key, epochs, self._alone, is_small or samples.is_evaluation)
        if is_small:
            count = min(len(training), MOST_IMAGES_AHEAD) * views * TRIES_FOR_EACH_VIEW
            with ranks.together():
                draws = training.first_showings(itertools.islice(upcoming, count))
                self._encode_ahead(training, list(itertools.islice(draws, ranks.index, MOST_VIEWS_AHEAD, ranks.count)))

    @preserved_randomness()
    def _encode_ahead(self, training: TrainingImages, draws: list[Draw]) -> None:
        """Fill the cache, and leave memory before the denoiser takes it up, unless the steps need the VAE anyway."""
        stays = False
        for draw in with_progress(draws, "Encoding images"):
            if self._cache and self._cache.is_full:
                return
            if training.latents_are_kept(draw):
                batch = read_batch(training, [draw])
                for part in filter(None, (batch, batch.sources)):
                    self._encode_pixels(_as_it_stands(part), alone=True)
            else:
                stays = True
        if not stays:
            self._vae.release()

    def encode(self, batch: ImageBatch) -> torch.Tensor:
        """Sample each row's latent distribution, and scale the result as the denoiser expects it."""
        self._rows_without_vae += 0 if batch.fixed_levels else len(batch.draws)
        batch = _as_it_stands(batch)
        cached = iter(() if batch.moments is None else to_device(batch.moments, self._runtime.device))
        # An evaluation's rounding must not depend on which of its images are cached.
        fresh = iter(self._encode_pixels(batch, alone=self._alone or bool(batch.fixed_levels)))
        if self._rows_without_vae > self._rows_an_epoch:
            self._vae.release()
        rows = [next(cached if is_cached else fresh) for is_cached in batch.is_cached]
        distribution = DiagonalGaussianDistribution(torch.stack(rows).contiguous())
        if not self.space.is_sampled:
            return self.space.normalize(distribution.mean)
        noise = batch.noise_like(distribution.mean, "source's latent" if batch.is_of_sources else "latent")
        return self.space.normalize(distribution.mean + distribution.std * noise)

    @torch.no_grad()
    def encode_picture(self, image: Image.Image) -> torch.Tensor:
        """Give the normalised mode, as a pipeline does for the image that it edits."""
        rows = self._rows_without_vae if "vae" in self._runtime.loaded else math.inf  # as in `decode`
        pixels = torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)
        moments, self._rows_without_vae = self._moments(pixels[None], [0], alone=True), rows
        return self.space.normalize(DiagonalGaussianDistribution(moments).mean)

    @stage("VAE decoding")
    @torch.no_grad()
    def decode(self, latents: torch.Tensor) -> list[Image.Image]:
        """Decode one image at a time, and never in fp16, where some VAEs give only black."""
        if "vae" not in self._runtime.loaded:
            self._rows_without_vae = math.inf  # so that it leaves again before it adds to a step's peak
        runtime, vae = self._runtime, self._vae.get()
        dtype = torch.float32 if runtime.dtype == torch.float16 else runtime.dtype
        with weights_cast_to(vae, dtype), autocast_to(torch.float32, runtime.device):
            rows = self.space.denormalize(latents.float()).to(dtype).split(1)
            pixels = torch.cat([decode_safely(vae, row) for row in rows])
        if not pixels.isfinite().all():
            raise NumericalError("A generated image is not finite.")
        levels = (pixels.float() * 127.5 + 127.5).round().clamp(0, 255).to("cpu", torch.uint8)
        return [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in levels]

    def _use_vae(self) -> Any:
        self._rows_without_vae = 0
        return self._vae.get()

    def _encode_pixels(self, batch: ImageBatch, alone: bool) -> list[torch.Tensor]:
        """Return the moments of the rows that came as pixels."""
        if (pixels := batch.fresh_pixels) is None:
            return []
        cache, device = self._cache, self._runtime.device
        keys = [key for key, is_cached in zip(batch.cache_keys, batch.is_cached, strict=True) if not is_cached]
        crops = [place for place, key in enumerate(keys) if key is None]
        new = {key: place for place, key in enumerate(keys) if key}
        # Some may have been stored since a worker read ahead.
        known = {key: to_device(found[0], device) for key in new if cache and (found := cache.get(key))}
        new = {key: place for key, place in new.items() if key not in known}
        if new:
            before = global_random_state()
            moments = self._moments(pixels, list(new.values()), alone)
            cache = cache if global_random_state() == before else None  # it would freeze an edit's augmentation
            known.update(zip(new, moments, strict=True))
            if cache and not cache.is_full and not has_tiled_for_memory(self._use_vae()):
                for key, row in zip(new, moments.cpu(), strict=True):
                    if row.isfinite().all():
                        cache.put(key, [row, torch.tensor(pixel_checksum(pixels[new[key]]))])
        # Apart from the others, so that their rounding is the same once those are cached.
        passing = iter(self._moments(pixels, crops, alone) if crops else ())
        return [known[key] if key else next(passing) for key in keys]

    def _moments(self, pixels: torch.Tensor, places: list[int], alone: bool) -> torch.Tensor:
        pixels = to_device(pixels if places == list(range(len(pixels))) else pixels[places], self._runtime.device)
        pixels = pixels.contiguous(memory_format=torch.channels_last).float() / 127.5 - 1
        parts = pixels.split(1) if alone else [pixels]
        return torch.cat([encode_safely(self._use_vae(), part).parameters for part in parts])


def _as_it_stands(batch: ImageBatch) -> ImageBatch:
    """Let rows that a script has changed since they were read neither come from the cache nor enter it."""
    if (pixels := batch.fresh_pixels) is None:
        return batch
    keys, fresh = list(batch.cache_keys), (row for row, is_cached in enumerate(batch.is_cached) if not is_cached)
    for row, image in zip(fresh, pixels, strict=True):
        if keys[row] and (len(batch.checksums) != len(keys) or batch.checksums[row] != pixel_checksum(image)):
            keys[row] = None
    return replace(batch, cache_keys=keys)


def _per_channel(values: float | list[float], device: torch.device) -> torch.Tensor:
    return torch.tensor(values, device=device).view(1, -1, 1, 1)
