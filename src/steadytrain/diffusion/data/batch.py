"""A micro-batch of images, and the random numbers that belong to its rows."""

from typing import NamedTuple

import torch

from steadytrain.core.models.transfer import to_device
from steadytrain.core.randomness import Draw
from steadytrain.diffusion.data.crops import View


class ImageBatch(NamedTuple):
    """Each row comes either as pixels or, from the cache, already encoded. `CachedVAE` puts them together."""

    draws: list[Draw]
    names: list[str]
    captions: list[str]
    views: list[View]
    weights: torch.Tensor  # each row's part in the batch's loss
    cache_keys: list[str | None]  # None for a view that is not worth storing
    is_cached: list[bool]
    pixels: torch.Tensor | None  # uint8, for the rows that are not cached
    moments: torch.Tensor | None  # for those that are
    fixed_levels: list[float] | None  # noise levels in [0, 1), in evaluation only

    def noise_like(self, like: torch.Tensor, purpose: str = "noise") -> torch.Tensor:
        """Draw standard normal noise. Each row has its own, whatever batch it is in; each purpose gives another."""
        rows = [torch.randn(like.shape[1:], generator=draw.generator(purpose)) for draw in self.draws]
        return to_device(torch.stack(rows), like.device)

    def timesteps(self, count: int, device: torch.device) -> torch.Tensor:
        """Draw each row's timestep uniformly from `count`."""
        levels = self.fixed_levels or [draw.rng("timestep").random() for draw in self.draws]
        return to_device(torch.tensor([int(level * count) for level in levels]), device)

    def mean(self, losses: torch.Tensor) -> torch.Tensor:
        """Reduce one loss a row to the batch's. Class images count by the prior's weight, on top of the others."""
        return (losses * to_device(self.weights, losses.device)).sum()
