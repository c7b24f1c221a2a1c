"""From batches to latents, through the cache or the VAE, and from latents back to pictures."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from PIL import Image

from steadytrain.core.cache import cache_key
from steadytrain.core.console import with_progress
from steadytrain.core.errors import NumericalError
from steadytrain.core.precision import autocast_to
from steadytrain.core.run import Run
from steadytrain.core.stages import stage
from steadytrain.diffusion.base_model import BaseModel
from steadytrain.diffusion.frozen import OnDemand
from steadytrain.diffusion.image_batch import ImageBatch
from steadytrain.diffusion.image_data import ImageData
from steadytrain.diffusion.image_samples import LatentLookup
from steadytrain.diffusion.safe_vae import encode_safely, has_tiled_for_memory

MOST_IMAGES_AHEAD = 256  # a larger set should not wait for one process to decode it all
EPOCHS_TO_MEET_BOTH_FLIPS = 10


class LatentCodec:
    """The VAE's weights stay in float32 and autocast does the rest, which leaves a safe precision to fall back on."""

    def __init__(self, run: Run, base: BaseModel) -> None:
        self._run = run
        self._vae = OnDemand(run, base, "vae", torch.float32)
        self._cache = base.cache
        self._identity = cache_key("latents", base.identity("vae"), run.dtype, run.device.type)
        self._idle_since: int | None = None  # the first step since its last use that did without the VAE

        config = base.config("vae")
        self._shift = _per_channel(config.get("latents_mean") or config.get("shift_factor") or 0.0, run.device)
        self._scale = config.get("scaling_factor", 0.18215) / _per_channel(config.get("latents_std") or 1.0, run.device)

    def serve(self, data: ImageData) -> None:
        """Let the data's readers look in the cache before they decode an image. A small set is encoded right away."""
        if self._cache is None:
            return
        run, training = self._run, data.training
        epochs = run.progress.total_steps / run.progress.plan.steps_per_epoch
        for samples in filter(None, data):
            samples.lookup = LatentLookup(self._cache, self._identity, epochs)
        if len(training.images) + len(training.class_images or ()) <= MOST_IMAGES_AHEAD:
            count = len(training) * (EPOCHS_TO_MEET_BOTH_FLIPS if training.options.random_flip else 1)
            count = min(count, MOST_IMAGES_AHEAD * EPOCHS_TO_MEET_BOTH_FLIPS)  # --repeats only brings the same again
            with run.ranks.together():
                draws = list(itertools.islice(run.upcoming_draws(), run.ranks.index, count, run.ranks.count))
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
        cached = iter(() if batch.moments is None else batch.moments.to(self._run.device, non_blocking=True))
        fresh = iter(self._encode_pixels(batch))
        rows = [next(cached if is_cached else fresh) for is_cached in batch.is_cached]
        distribution = DiagonalGaussianDistribution(torch.stack([row.contiguous() for row in rows]))
        latents = distribution.mean + distribution.std * batch.noise_like(distribution.mean, "latent")
        return (latents - self._shift) * self._scale

    @stage("VAE decoding")
    @torch.no_grad()
    def decode(self, latents: torch.Tensor) -> list[Image.Image]:
        """Decode one image at a time, and never in fp16, where some VAEs give only black."""
        run, vae = self._run, self._use_vae()
        with autocast_to(torch.float32 if run.dtype == torch.float16 else run.dtype, run.device):
            pixels = torch.cat([vae.decode(row[None].float() / self._scale + self._shift).sample for row in latents])
        if not pixels.isfinite().all():
            raise NumericalError("A generated image is not finite.")
        levels = (pixels.float() * 127.5 + 127.5).round().clamp(0, 255).to("cpu", torch.uint8)
        return [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in levels]

    def _use_vae(self) -> Any:
        self._idle_since = None
        return self._vae.get()

    def _encode_pixels(self, batch: ImageBatch) -> list[torch.Tensor]:
        run, cache = self._run, self._cache
        if batch.pixels is None:
            self._idle_since = run.step if self._idle_since is None else self._idle_since
            if run.step - self._idle_since >= run.progress.plan.steps_per_epoch:
                self._vae.release()
            return []
        pixels = batch.pixels.to(run.device, non_blocking=True).contiguous(memory_format=torch.channels_last)
        pixels = pixels.float() / 127.5 - 1
        if cache is None:
            return list(encode_safely(self._use_vae(), pixels, run.dtype).parameters)

        rows = []
        keys = [key for key, is_cached in zip(batch.cache_keys, batch.is_cached, strict=True) if not is_cached]
        for key, image in zip(keys, pixels.split(1), strict=True):
            if found := key and cache.get(key):  # stored since a worker read ahead
                rows.append(found[0].to(run.device))
                continue
            # Alone, so that its rounding does not depend on which of its neighbours happened to be cached.
            rows.append(encode_safely(self._use_vae(), image, run.dtype).parameters[0])
            if key and rows[-1].isfinite().all() and not has_tiled_for_memory(self._use_vae()):
                cache.put(key, rows[-1:])
        return rows


def _per_channel(values: float | list[float], device: torch.device) -> torch.Tensor:
    return torch.tensor(values, device=device).view(1, -1, 1, 1)
