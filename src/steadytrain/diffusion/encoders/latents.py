"""From batches to latents, through the cache or the VAE, and from latents back to pictures."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from PIL import Image

from steadytrain.core.console import with_progress
from steadytrain.core.data.cache import cache_key
from steadytrain.core.engine.runtime import Runtime
from steadytrain.core.errors import NumericalError
from steadytrain.core.models.precision import autocast_to
from steadytrain.core.randomness import Draw
from steadytrain.core.stages import stage
from steadytrain.diffusion.data.batch import ImageBatch
from steadytrain.diffusion.data.dataset import LatentLookup
from steadytrain.diffusion.data.splits import ImageData
from steadytrain.diffusion.encoders.vae import encode_safely, has_tiled_for_memory
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline
from steadytrain.diffusion.pretrained.placement import LazyModel

MOST_IMAGES_AHEAD = 256  # a larger set should not wait for one process to decode it all
EPOCHS_TO_MEET_BOTH_FLIPS = 10


class LatentSpace:
    """How the VAE's output becomes the latents that the denoiser sees. This one suits an AutoencoderKL."""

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
    """The VAE's weights stay in float32 and autocast does the rest, which leaves a safe precision to fall back on."""

    def __init__(self, runtime: Runtime, pipeline: PretrainedPipeline, space: LatentSpace) -> None:
        self._runtime, self.space = runtime, space
        self._vae = LazyModel(runtime, pipeline, "vae", torch.float32)
        self._cache = pipeline.cache
        self._identity = cache_key("latents", pipeline.identity("vae"), runtime.dtype, runtime.device.type)
        self._rows_an_epoch = math.inf  # on this rank
        self._rows_without_vae = 0

    def precompute(self, data: ImageData, upcoming: Iterator[Draw], epochs: float) -> None:
        """Let the data's readers look in the cache before they decode an image. A small set is encoded right away."""
        if self._cache is None:
            return
        ranks, training = self._runtime.ranks, data.training
        self._rows_an_epoch = len(training) * (2 if training.class_images else 1) / ranks.count
        for samples in filter(None, data):
            samples.lookup = LatentLookup(self._cache, self._identity, epochs)
        if len(training.images) + len(training.class_images or ()) <= MOST_IMAGES_AHEAD:
            count = len(training) * (EPOCHS_TO_MEET_BOTH_FLIPS if training.options.random_flip else 1)
            count = min(count, MOST_IMAGES_AHEAD * EPOCHS_TO_MEET_BOTH_FLIPS)  # --repeats only brings the same again
            with ranks.together():
                draws = list(itertools.islice(upcoming, ranks.index, count, ranks.count))
                self._encode_ahead(training.batch([draw]) for draw in with_progress(draws, "Encoding images"))

    def _encode_ahead(self, batches: Iterable[ImageBatch]) -> None:
        """Fill the cache and leave memory before the denoiser takes it up, unless the steps need the VAE anyway."""
        for batch in batches:
            if None in batch.cache_keys or (self._cache and self._cache.is_full):
                return
            self._encode_pixels(batch)
        self._vae.release()

    def encode(self, batch: ImageBatch) -> torch.Tensor:
        """Sample each row's latent distribution, and scale the result as the denoiser expects it."""
        cached = iter(() if batch.moments is None else batch.moments.to(self._runtime.device, non_blocking=True))
        fresh = iter(self._encode_pixels(batch))
        rows = [next(cached if is_cached else fresh) for is_cached in batch.is_cached]
        distribution = DiagonalGaussianDistribution(torch.stack([row.contiguous() for row in rows]))
        latents = distribution.mean + distribution.std * batch.noise_like(distribution.mean, "latent")
        return self.space.normalize(latents)

    @stage("VAE decoding")
    @torch.no_grad()
    def decode(self, latents: torch.Tensor) -> list[Image.Image]:
        """Decode one image at a time, and never in fp16, where some VAEs give only black."""
        runtime, vae = self._runtime, self._use_vae()
        with autocast_to(torch.float32 if runtime.dtype == torch.float16 else runtime.dtype, runtime.device):
            pixels = torch.cat([vae.decode(self.space.denormalize(row[None].float())).sample for row in latents])
        if not pixels.isfinite().all():
            raise NumericalError("A generated image is not finite.")
        levels = (pixels.float() * 127.5 + 127.5).round().clamp(0, 255).to("cpu", torch.uint8)
        return [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in levels]

    def _use_vae(self) -> Any:
        self._rows_without_vae = 0
        return self._vae.get()

    def _encode_pixels(self, batch: ImageBatch) -> list[torch.Tensor]:
        runtime, cache = self._runtime, self._cache
        if batch.pixels is None:
            self._rows_without_vae += 0 if batch.fixed_levels else len(batch.draws)
            if self._rows_without_vae > self._rows_an_epoch:
                self._vae.release()
            return []
        pixels = batch.pixels.to(runtime.device, non_blocking=True).contiguous(memory_format=torch.channels_last)
        pixels = pixels.float() / 127.5 - 1
        if cache is None:
            return list(encode_safely(self._use_vae(), pixels, runtime.dtype).parameters)

        rows = []
        keys = [key for key, is_cached in zip(batch.cache_keys, batch.is_cached, strict=True) if not is_cached]
        for key, image in zip(keys, pixels.split(1), strict=True):
            if found := key and cache.get(key):  # stored since a worker read ahead
                rows.append(found[0].to(runtime.device))
                continue
            # Alone, so that its rounding does not depend on which of its neighbours happened to be cached.
            rows.append(encode_safely(self._use_vae(), image, runtime.dtype).parameters[0])
            if key and rows[-1].isfinite().all() and not has_tiled_for_memory(self._use_vae()):
                cache.put(key, rows[-1:])
        return rows


def _per_channel(values: float | list[float], device: torch.device) -> torch.Tensor:
    return torch.tensor(values, device=device).view(1, -1, 1, 1)
