"""The parts of the two training objectives: denoising (SD and SDXL) and flow matching (SD3)."""

from typing import Any

import torch
from diffusers import DDPMScheduler
from diffusers.training_utils import compute_density_for_timestep_sampling, compute_snr

from steadytrain.core.errors import InputError
from steadytrain.diffusion.base_model import BaseModel
from steadytrain.diffusion.image_batch import ImageBatch


def load_noise_scheduler(base: BaseModel, prediction_type: str | None) -> Any:
    """Return the forward process of the base model, whichever scheduler its pipeline samples with."""
    changes = {"prediction_type": prediction_type} if prediction_type else {}
    scheduler = DDPMScheduler.from_config(base.config("scheduler"), **changes)
    if (kind := scheduler.config.prediction_type) not in ("epsilon", "v_prediction"):
        raise InputError(f"The model's scheduler predicts {kind!r}. Set --prediction_type to epsilon or v_prediction.")
    return scheduler


def draw_noise(batch: ImageBatch, latents: torch.Tensor, offset: float) -> torch.Tensor:
    """Draw the noise to add. `offset` scales a second draw that is constant over each channel."""
    noise = batch.noise_like(latents)
    return noise + offset * batch.noise_like(latents[:, :, :1, :1], "offset") if offset else noise


def denoising_target(
    scheduler: Any, latents: torch.Tensor, noise: torch.Tensor, timesteps: torch.Tensor
) -> torch.Tensor:
    if scheduler.config.prediction_type == "v_prediction":
        return scheduler.get_velocity(latents, noise, timesteps)
    return noise


def squared_error(prediction: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Return each row's mean squared error, in float32."""
    return (prediction.float() - target.float()).square().flatten(1).mean(dim=1)


def min_snr_weights(scheduler: Any, timesteps: torch.Tensor, gamma: float | None) -> torch.Tensor | float:
    """Weigh timesteps as in Hang et al. 2023, so that the nearly clean ones do not dominate."""
    if gamma is None:
        return 1.0
    snr = compute_snr(scheduler, timesteps)
    if scheduler.config.prediction_type == "v_prediction":
        return snr.clamp(max=gamma) / (snr + 1)
    return (gamma / snr).clamp(max=1)  # min(snr, gamma) / snr, but finite at a terminal ratio of zero


def size_conditioning(batch: ImageBatch, device: torch.device) -> torch.Tensor:
    """Return SDXL's six numbers a row: original height and width, the crop's top and left, target height and width."""
    rows = [(*view.original[::-1], view.top, view.left, *view.target[::-1]) for view in batch.views]
    return torch.tensor(rows, dtype=torch.float32).to(device, non_blocking=True)


def draw_sigmas(
    batch: ImageBatch, scheduler: Any, scheme: str, logit_mean: float, logit_std: float, mode_scale: float
) -> torch.Tensor:
    """Draw each row's noise level from the flow scheduler's shifted table, with the density of Esser et al. 2024."""
    places = batch.fixed_levels or [
        compute_density_for_timestep_sampling(
            scheme, 1, logit_mean, logit_std, mode_scale, generator=draw.generator("timestep")
        ).item()
        for draw in batch.draws
    ]
    count = scheduler.config.num_train_timesteps
    return scheduler.sigmas[(torch.tensor(places) * count).long().clamp(0, count - 1)]
