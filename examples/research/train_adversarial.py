"""Distil Stable Diffusion 1.x or 2.x into a LoRA adapter that draws in one, two or four steps, against a discriminator.

    accelerate launch train_adversarial.py \\
        --pretrained_model_name_or_path stable-diffusion-v1-5/stable-diffusion-v1-5 \\
        --train_data_dir photos --rank 64 --max_train_steps 2000 --output_dir my-adversarial-lora

The losses are equations 1 to 4 of Sauer et al. 2023, "Adversarial Diffusion Distillation". Unlike theirs, both work on
latents, and the discriminator is small, new and reads no text. Draw with LCMScheduler and `guidance_scale=1`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from steadytrain.api import Run, option, run_script
from steadytrain.api.images import (
    SD,
    ImageAdapterOptions,
    ImageBatch,
    TextEncoderOptions,
    TextToImageOptions,
    Validator,
    draw_noise,
    finish_image_run,
    min_snr_weights,
    open_text_to_image_data,
    split_prediction,
    squared_error,
    with_memory_forecast,
    write_contact_sheet,
)

STUDENT_TIMESTEPS = (259, 499, 759, 999)  # those at which LCMScheduler calls the model, in up to four steps


@dataclass(kw_only=True)
class Options(TextEncoderOptions, ImageAdapterOptions, TextToImageOptions):
    """Adversarial distillation."""

    discriminator_lr: float = option(2e-4, "The discriminator's learning rate.", above=0)
    distillation_weight: float = option(2.5, "How much the teacher counts beside the discriminator.", at_least=0)
    r1_weight: float = option(2.0, "The penalty on the discriminator's gradient at real images.", at_least=0)

    output_dir: str = "sd-adversarial-lora"
    adam_beta1: float = 0.5
    validation_inference_steps: int = 4
    validation_guidance_scale: float | None = 1.0


def main(options: Options) -> None:
    """Train a LoRA adapter whose guess at the clean image passes for a real one."""
    with Run(options) as run:
        model = SD(run.runtime, options)
        model.sample_with("LCMScheduler")
        adapters = model.create_adapters(run, options.train_text_encoder)
        channels = model.input_channels()
        layers = nn.Conv2d(channels, 64, 3, 1, 1), nn.SiLU(), nn.Conv2d(64, 128, 3, 2, 1), nn.SiLU()
        scores = nn.Conv2d(128, 128, 3, 2, 1), nn.SiLU(), nn.Conv2d(128, 1, 3, 1, 1)  # one for each patch
        discriminator = adapters.add("discriminator", nn.Sequential(*layers, *scores))
        optimizer = torch.optim.Adam(discriminator.parameters(), options.discriminator_lr, betas=(0.5, 0.99))
        run.add_optimizer("discriminator", optimizer)  # it is trained on "discriminator_loss", and on nothing else
        data = open_text_to_image_data(run, model)
        run.plan(data.training)
        if options.dry_run:
            return write_contact_sheet(run, data)

        model.precompute(run, data)
        model.attach(adapters)
        run.prepare(adapters)
        scheduler, student_timesteps = model.scheduler, torch.tensor(STUDENT_TIMESTEPS, device=run.device)

        def loss_of(batch: ImageBatch) -> dict[str, Tensor]:
            def denoised(latents: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
                noisy = scheduler.add_noise(latents, noise, timesteps)
                prediction = model.predict(noisy, timesteps, model.encode_text(batch.captions), batch)
                return split_prediction(scheduler, noisy, prediction, timesteps)[0]

            real = model.encode_images(batch)
            starts = student_timesteps[[draw.rng("student").randrange(len(STUDENT_TIMESTEPS)) for draw in batch.draws]]
            fake = denoised(real, draw_noise(batch, real, options.noise_offset), starts)

            timesteps = batch.timesteps(scheduler.config.num_train_timesteps, run.device)
            with torch.no_grad(), adapters.disabled():
                taught = denoised(fake, batch.noise_like(fake, "teacher"), timesteps)
            signal = scheduler.alphas_cumprod.to(run.device)[timesteps].sqrt()
            weights = signal * min_snr_weights(scheduler, timesteps, options.snr_gamma)
            distillation = batch.mean(weights * squared_error(fake, taught, batch.masks))

            fake_scores = discriminator(fake).float()
            with torch.enable_grad():  # which an evaluation has switched off
                real_scores = discriminator(real := real.detach().requires_grad_()).float()
                (slope,) = torch.autograd.grad(real_scores.mean((1, 2, 3)).sum(), real, create_graph=True)
            hinge = batch.mean((1 - real_scores).relu() + (1 + fake_scores).relu())
            return {
                "loss": options.distillation_weight * distillation - batch.mean(fake_scores),
                "discriminator_loss": hinge + options.r1_weight * batch.mean(slope.square().sum((1, 2, 3))),
                "distillation": distillation,
            }

        validator = Validator(run, data, loss_of, model)
        validator.check()
        for step in run.steps():
            for batch in step:
                run.backward(loss_of, batch)
            run.update()  # steps both optimizers
            validator.check()

        finish_image_run(run, options, validator)


if __name__ == "__main__":
    run_script(with_memory_forecast(main), Options, __doc__)
