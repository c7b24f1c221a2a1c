"""The parts of the two training objectives: denoising, and flow matching."""

import inspect
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
from diffusers import DDPMScheduler
from diffusers.training_utils import compute_density_for_timestep_sampling, compute_snr
from torch.nn.functional import interpolate

from steadytrain.core.errors import InputError
from steadytrain.core.models.transfer import to_device
from steadytrain.core.options.fields import BaseOptions, option
from steadytrain.diffusion.data.batch import ImageBatch
from steadytrain.diffusion.options import TIMESTEP_SCALE
from steadytrain.diffusion.pretrained.pipeline import PretrainedPipeline

ONLY_DDPM_SCHEDULES = (
    "This trainer adds noise as DDPM does, which would spoil it. For Playground 2.5, use train_dreambooth_lora_sdxl.py."
)
ZERO_SNR_SCHEDULE = {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}  # Lin et al. 2024


def load_noise_scheduler(base: PretrainedPipeline, prediction_type: str | None, zero_terminal_snr: bool = False) -> Any:
    """Return the forward process of the base model, whichever scheduler its pipeline samples with."""
    config = base.config("scheduler")
    for name in (base.classes.get("scheduler"), config.get("_class_name")):
        kind = getattr(diffusers, name or "", DDPMScheduler)
        # Playground 2.5 and CosXL are such models. DDPM would take their config, and fill in betas of its own.
        if "beta_schedule" not in inspect.signature(kind).parameters or config.get("timestep_type") == "continuous":
            raise InputError(f"The model's scheduler, {name}, has another noise schedule. {ONLY_DDPM_SCHEDULES}")
    changes: dict[str, Any] = {"prediction_type": prediction_type} if prediction_type else {}
    scheduler = DDPMScheduler.from_config(config, **changes, **ZERO_SNR_SCHEDULE if zero_terminal_snr else {})
    if (kind := scheduler.config.prediction_type) not in ("epsilon", "v_prediction"):
        raise InputError(f"The model's scheduler predicts {kind!r}. Set --prediction_type to epsilon or v_prediction.")
    if zero_terminal_snr and kind == "epsilon":
        raise InputError(
            "--zero_terminal_snr needs --prediction_type v_prediction: in pure noise, a prediction of the noise says "
            "nothing of the image, and sampling would divide by zero."
        )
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


def split_prediction(
    scheduler: Any, noisy: torch.Tensor, prediction: torch.Tensor, timesteps: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the clean latents and the noise that a prediction stands for, in float32."""
    signal = to_device(scheduler.alphas_cumprod, timesteps.device)[timesteps].view(-1, 1, 1, 1)
    alpha, sigma, prediction = signal.sqrt(), (1 - signal).sqrt(), prediction.float()
    if scheduler.config.prediction_type == "v_prediction":
        return alpha * noisy - sigma * prediction, sigma * noisy + alpha * prediction
    return (noisy - sigma * prediction) / alpha, prediction


def squared_error(prediction: torch.Tensor, target: torch.Tensor, masks: torch.Tensor | None = None) -> torch.Tensor:
    """Return each row's mean squared error, in float32. Each place counts by the mean of the mask that it covers."""
    errors = (prediction.float() - target.float()).square()
    if masks is not None:
        errors = errors * interpolate(to_device(masks, errors.device) / 255, errors.shape[2:], mode="area")
    return errors.flatten(1).mean(dim=1)


def min_snr_weights(scheduler: Any, timesteps: torch.Tensor, gamma: float | None) -> torch.Tensor | float:
    """Weigh timesteps as in Hang et al. 2023, so that the nearly clean ones do not dominate."""
    if gamma is None:
        return 1.0
    snr = compute_snr(scheduler, timesteps)
    if scheduler.config.prediction_type == "v_prediction":
        return snr.clamp(max=gamma) / (snr + 1)
    return (gamma / snr).clamp(max=1)  # min(snr, gamma) / snr, but finite at a terminal ratio of zero


def edm_terms(
    scheduler: Any, latents: torch.Tensor, noise: torch.Tensor, steps: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the model's input, its time, its target and each row's weight, for a loss on the clean latents.

    With an EDM scheduler that is the plain error of Karras et al. 2022's denoiser. With any other it is divided by
    sigma squared, which for epsilon prediction gives the usual loss.
    """
    if "sigma_data" not in scheduler.config:
        signal = to_device(scheduler.alphas_cumprod, steps.device)[steps]
        weights = signal if scheduler.config.prediction_type == "v_prediction" else torch.ones_like(signal)
        target = denoising_target(scheduler, latents, noise, steps)
        return scheduler.add_noise(latents, noise, steps), steps, target, weights
    sigmas = to_device(scheduler.sigmas, steps.device)[steps].view(-1, 1, 1, 1)
    noisy, spread = latents + sigmas * noise, scheduler.config.sigma_data
    c_in = (sigmas**2 + spread**2).rsqrt()
    c_out = sigmas * spread * c_in * (-1 if scheduler.config.prediction_type == "v_prediction" else 1)
    target = (latents - (spread * c_in) ** 2 * noisy) / c_out
    return noisy * c_in, scheduler.precondition_noise(sigmas.flatten()), target, c_out.flatten() ** 2


@dataclass(kw_only=True)
class FlowOptions(BaseOptions):
    """Flow matching."""

    weighting_scheme: str = option(
        "logit_normal",
        "How noise levels are drawn or weighted.",
        choices=("sigma_sqrt", "logit_normal", "mode", "cosmap"),
    )
    logit_mean: float = option(0.0, "Centre of the 'logit_normal' scheme.")
    logit_std: float = option(1.0, "Spread of the 'logit_normal' scheme.", at_least=0)
    mode_scale: float = option(1.29, "How strongly the 'mode' scheme favours middle levels.")

    def __post_init__(self) -> None:
        super().__post_init__()
        unused = {"logit_mean": "logit_normal", "logit_std": "logit_normal", "mode_scale": "mode"}
        others = [name for name, scheme in unused.items() if scheme != self.weighting_scheme]
        self.note_unused(f"with --weighting_scheme {self.weighting_scheme}", *others)


def draw_flow_levels(
    batch: ImageBatch, scheduler: Any, options: FlowOptions, device: torch.device, shift: float | None = None
) -> torch.Tensor:
    """Draw each row's sigma as the options say. A `shift` takes the place of the scheduler's own."""
    density = (options.weighting_scheme, options.logit_mean, options.logit_std, options.mode_scale)
    return to_device(draw_sigmas(batch, scheduler, *density, shift), device)


def draw_sigmas(
    batch: ImageBatch,
    scheduler: Any,
    scheme: str,
    logit_mean: float,
    logit_std: float,
    mode_scale: float,
    shift: float | None = None,
) -> torch.Tensor:
    """Draw each row's noise level from the flow scheduler's shifted table, with the density of Esser et al. 2024."""
    places = batch.fixed_levels or [
        compute_density_for_timestep_sampling(
            scheme, 1, logit_mean, logit_std, mode_scale, generator=draw.generator("timestep")
        ).item()
        for draw in batch.draws
    ]
    count = scheduler.config.num_train_timesteps
    indices = (torch.tensor(places) * count).long().clamp(0, count - 1)
    levels = (count - indices) / count
    sigmas = scheduler.sigmas[indices] if shift is None else shift * levels / (1 + (shift - 1) * levels)
    low, high = (end / TIMESTEP_SCALE for end in batch.timestep_range)
    return low + (high - low) * sigmas  # after the shift, so that the range is of what the model is told
