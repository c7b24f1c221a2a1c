"""Encode any batch with any AutoencoderKL: no 32-bit index overflow, no death by memory, and no NaN from fp16."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

from steadytrain.core.console import warn
from steadytrain.core.models.precision import autocast_to
from steadytrain.core.models.transfer import swapped_values
from steadytrain.core.randomness import preserved_randomness, seeded_generator
from steadytrain.core.stages import is_out_of_memory, stage

# Some kernels index with 32-bit integers, and crash or compute nonsense on a larger tensor.
MOST_ACTIVATION_ELEMENTS = 2**31 - 1
TILE_SIZES_TRIED = 3
TRIAL_SIDE = 32  # pixels
TILING_WARNING = "The VAE ran out of memory, and encodes in tiles, which changes the latents a little."


def encode_safely(vae: Any, pixels: torch.Tensor, dtype: torch.dtype | None = None) -> DiagonalGaussianDistribution:
    """Stand in for `vae.encode(pixels).latent_dist`, computing in `dtype` (by default the VAE's) and returning float32.

    Images that overflow fp16 are encoded again in float32. If gradients pass through the VAE, it stays in float32.
    """
    if (dtype := dtype or vae.dtype) != torch.float16:
        return DiagonalGaussianDistribution(encode_in_chunks(vae, pixels, dtype))
    if _overflows_readily(vae, pixels):
        return DiagonalGaussianDistribution(_encode_in_float32(vae, pixels))
    moments = encode_in_chunks(vae, pixels, dtype)
    if (overflowed := ~moments.flatten(1).isfinite().all(dim=1)).any():
        if moments.requires_grad:  # the first attempt would spoil the gradient, even of the rows that it got right
            moments = _encode_in_float32(vae, pixels)
        else:
            moments[overflowed] = _encode_in_float32(vae, pixels[overflowed])
    return DiagonalGaussianDistribution(moments)


@stage("VAE encoding")
def encode_in_chunks(vae: Any, pixels: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the latents' means and log-variances, from as many images at a time as indices and memory allow."""
    fitting = MOST_ACTIVATION_ELEMENTS // largest_activation(vae, *pixels.shape[-2:])
    fitted = vars(vae).setdefault("_chunks_that_fitted", {})  # tiles change the latents, and are never the first try
    chunk = max(1, min(fitting, len(pixels), fitted.get(kind := (dtype, *pixels.shape[1:]), len(pixels))))
    tiles = _tile_sizes(vae, max(pixels.shape[-2:]) // _downscale(vae))
    tile = None if fitting else next(tiles, None)
    parts, done = [], 0
    while done < len(pixels):
        try:
            parts.append(_encode_chunk(vae, pixels[done : done + chunk], dtype, tile))
            done += chunk
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or (chunk == 1 and not (tile := next(tiles, None))):
                raise
            chunk = fitted[kind] = max(1, chunk // 2)
            _warn_once(vae, TILING_WARNING if tile else "The VAE ran out of memory, and encodes smaller chunks.")
    return torch.cat(parts)


def decode_safely(vae: Any, latents: torch.Tensor) -> torch.Tensor:
    """Decoding a large image can take more memory than a training step. If there is none, tiles take far less."""
    tile, tiles = None, _tile_sizes(vae, max(latents.shape[-2:]))
    while True:
        try:
            with _in_tiles(vae, tile):
                return vae.decode(latents).sample
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or not (tile := next(tiles, None)):
                raise
            _warn_once(vae, "The VAE ran out of memory, and decodes in tiles, which changes the images a little.")


def weights_cast_to(vae: Any, dtype: torch.dtype) -> AbstractContextManager[None]:
    return swapped_values(vae.parameters(), [parameter.data.to(dtype) for parameter in vae.parameters()])


def has_tiled_for_memory(vae: Any) -> bool:
    return TILING_WARNING in vars(vae).get("_warnings_given", ())


def largest_activation(vae: Any, height: int, width: int) -> int:
    """Count the elements of the encoder's largest activation for one image, with the padding of its downsampler."""
    channels = vae.config.block_out_channels
    return max(
        max(channels[max(0, level - 1) : level + 1]) * ((height >> level) + 1) * ((width >> level) + 1)
        for level in range(len(channels))
    )


@torch.no_grad()
def _overflows_readily(vae: Any, like: torch.Tensor) -> bool:
    """Try white, black and noise once. Going by the images so far, a resumed run could choose another precision."""
    if "_overflows" not in vars(vae):
        noise = torch.randn(like.shape[1], TRIAL_SIDE, TRIAL_SIDE, generator=seeded_generator("trial")).clamp(-1, 1)
        trial = torch.stack([torch.ones_like(noise), -torch.ones_like(noise), noise]).to(like.device)
        with preserved_randomness():
            vars(vae)["_overflows"] = not encode_in_chunks(vae, trial, torch.float16).isfinite().all()
    return vars(vae)["_overflows"]


def _encode_in_float32(vae: Any, pixels: torch.Tensor) -> torch.Tensor:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (pixels, *vae.parameters())):
        vae.float()  # the backward pass needs these weights too
    with weights_cast_to(vae, torch.float32):
        moments = encode_in_chunks(vae, pixels, torch.float32)
    if moments.isfinite().all():
        _warn_once(vae, "The VAE overflows in fp16, so it encodes in float32 wherever it does.")
    return moments


def _tile_sizes(vae: Any, longer_side: int) -> Iterator[int]:
    """Yield ever smaller sides, in latent cells. diffusers' own tile is as large as the images that a VAE is for."""
    side = min(vae.tile_latent_min_size, longer_side // 2)
    for halvings in range(TILE_SIZES_TRIED):
        if cells := (side >> halvings) // 4 * 4:  # tiles overlap by a quarter, which must be whole cells
            yield cells


def _downscale(vae: Any) -> int:
    return 2 ** (len(vae.config.block_out_channels) - 1)


def _encode_chunk(vae: Any, pixels: torch.Tensor, dtype: torch.dtype, tile: int | None) -> torch.Tensor:
    # Weights in half precision need no autocast, which on a GPU would take every norm through float32.
    autocast_dtype = torch.float32 if vae.dtype == dtype else dtype
    # The meta device has no autocast, and no numbers for which it would matter.
    with _in_tiles(vae, tile), autocast_to(autocast_dtype, torch.device("cpu") if pixels.is_meta else pixels.device):
        return vae.encode(pixels.to(vae.dtype)).latent_dist.parameters.float()


@contextmanager
def _in_tiles(vae: Any, tile: int | None) -> Iterator[None]:
    before = vae.use_tiling, vae.tile_latent_min_size, vae.tile_sample_min_size
    if tile:
        vae.use_tiling, vae.tile_latent_min_size, vae.tile_sample_min_size = True, tile, tile * _downscale(vae)
    try:
        yield
    finally:
        vae.use_tiling, vae.tile_latent_min_size, vae.tile_sample_min_size = before


def _warn_once(vae: Any, message: str) -> None:
    if message not in (said := vars(vae).setdefault("_warnings_given", set())):
        said.add(message)
        warn(message)
