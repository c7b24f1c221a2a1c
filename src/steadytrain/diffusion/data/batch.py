"""A micro-batch of images, and the random numbers that belong to its rows."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
import xxhash
from torch.utils.data._utils.pin_memory import pin_memory as pin_tensors

from steadytrain.core.errors import InputError
from steadytrain.core.models.transfer import to_device
from steadytrain.core.randomness import Draw
from steadytrain.diffusion.data.crops import View
from steadytrain.diffusion.options import TIMESTEP_SCALE

# A batch comes from a loader worker, and cannot bring the data that it was read from.
BATCH_SOURCES: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@dataclass
class ImageBatch:
    """Each row comes either as pixels or, from the cache, already encoded. `CachedVAE` puts them together."""

    draws: list[Draw]
    names: list[str]
    captions: list[str]
    views: list[View]
    weights: torch.Tensor  # each row's part in the batch's loss
    cache_keys: list[str | None]  # None for a view that is not worth storing
    is_cached: list[bool]
    fresh_pixels: torch.Tensor | None  # uint8, for the rows that are not cached
    moments: torch.Tensor | None  # for those that are
    fixed_levels: list[float] | None = None  # noise levels in [0, 1), in evaluation only
    columns: Mapping[str, Any] = field(default_factory=dict)  # the further columns that the script asked for
    checksums: Sequence[int] = ()  # of the pixels that the cache keys stand for
    source: int = 0  # in BATCH_SOURCES
    timestep_range: tuple[int, int] = (0, TIMESTEP_SCALE)
    loss_masks: torch.Tensor | None = None
    masks_were_read: bool = False
    sources: "ImageBatch | None" = None  # for edit pairs: the images that are to become these
    is_of_sources: bool = False

    @property
    def pixels(self) -> torch.Tensor:
        """Every row in uint8. Those that came from the cache are read only now, as few losses need them."""
        if self.fresh_pixels is not None and not any(self.is_cached):
            return self.fresh_pixels
        source, fresh = BATCH_SOURCES[self.source], iter(() if self.fresh_pixels is None else self.fresh_pixels)
        read = source.source_pixels_of if self.is_of_sources else source.pixels_of
        rows = [read(self.draws, row) if cached else next(fresh) for row, cached in enumerate(self.is_cached)]
        self.pixels = pixels = torch.stack(rows)
        return pixels

    @pixels.setter
    def pixels(self, pixels: torch.Tensor) -> None:
        self.fresh_pixels, self.is_cached, self.moments = pixels, [False] * len(pixels), None

    @property
    def masks(self) -> torch.Tensor | None:
        """In uint8 with one channel, under --masked_loss."""
        self.masks_were_read = True
        return self.loss_masks

    def pixel_values(self, device: torch.device) -> torch.Tensor:
        """Return the images in [-1, 1], as the VAE takes and gives them."""
        return to_device(self.pixels, device) / 127.5 - 1

    def noise_like(self, like: torch.Tensor, purpose: str = "noise") -> torch.Tensor:
        """Draw standard normal noise. Each row has its own, whatever batch it is in; each purpose gives another."""
        rows = [torch.randn(like.shape[1:], generator=draw.generator(purpose)) for draw in self.draws]
        return to_device(torch.stack(rows), like.device)

    def timesteps(self, count: int, device: torch.device) -> torch.Tensor:
        """Draw each row's timestep uniformly from `count`, or from the part of them that the flags ask for."""
        levels = self.fixed_levels or [draw.rng("timestep").random() for draw in self.draws]
        low, high = (end * count // TIMESTEP_SCALE for end in self.timestep_range)
        return to_device(torch.tensor([low + int(level * (high - low)) for level in levels]), device)

    def mean(self, losses: torch.Tensor) -> torch.Tensor:
        """Reduce one loss a row to the batch's. Class images count by the prior's weight, on top of the others."""
        if self.loss_masks is not None and not self.masks_were_read:
            raise InputError("--masked_loss: this script's loss uses no mask. Pass `batch.masks` to `squared_error`.")
        if losses.shape not in ((), self.weights.shape):  # it would broadcast, and add up all its elements
            losses = losses.flatten(1).mean(dim=1) if len(losses) == len(self.weights) else losses
        return (losses * to_device(self.weights, losses.device)).sum()

    def pin_memory(self) -> Self:
        """torch's loader calls this, as it does not look into a dataclass itself."""
        return replace(self, **pin_tensors(vars(self)))


def pixel_checksum(pixels: torch.Tensor) -> int:
    """Tell whether a script has changed a row since it was read."""
    if not pixels.is_cpu or pixels.dtype != torch.uint8:
        return -1
    return xxhash.xxh3_64_intdigest(pixels.contiguous().numpy().data) >> 1


def collate_columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Make a tensor of each column of numbers or images, and a list of any other."""
    return {column: _collate(column, [row[column] for row in rows]) for column in rows[0]}


def _collate(column: str, cells: list[Any]) -> Any:
    if isinstance(cells[0], torch.Tensor):
        return torch.stack(cells)
    if not isinstance(cells[0][0] if isinstance(cells[0], list) and cells[0] else cells[0], int | float):
        return cells
    try:
        return torch.tensor(cells)
    except (TypeError, ValueError) as error:
        raise InputError(f"The rows of the column '{column}' do not all hold as many numbers: {error}.") from error
