"""Distil Stable Diffusion 1.x or 2.x into a LoRA adapter that draws in two to four steps: latent consistency.

    accelerate launch train_consistency.py \\
        --pretrained_model_name_or_path stable-diffusion-v1-5/stable-diffusion-v1-5 \\
        --train_data_dir photos --rank 64 --max_train_steps 2000 --output_dir my-consistency-lora

The loss is algorithm 1 of Luo et al. 2023, "Latent Consistency Models", at one guidance scale. The teacher is the base
model without any adapter, and the target network is the adapter's EMA. Draw with LCMScheduler and `guidance_scale=1`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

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


@dataclass(kw_only=True)
class Options(TextEncoderOptions, ImageAdapterOptions, TextToImageOptions):
    """Consistency distillation."""

    teacher_guidance_scale: float = option(7.5, "The guidance that the adapter learns to do without.", at_least=1)
    teacher_steps: int = option(50, "Into how many DDIM steps the teacher's path is cut.", at_least=2, at_most=1000)
    ema_decay: float = option(0.95, "How slowly the target network follows the student.", at_least=0, below=1)

    output_dir: str = "sd-consistency-lora"
    validation_inference_steps: int = 4
    validation_guidance_scale: float | None = 1.0


def main(options: Options) -> None:
    """Train a LoRA adapter to map every point of the teacher's path to that path's end."""
    with Run(options) as run:
        model = SD(run.runtime, options)
        model.sample_with("LCMScheduler")
        adapters = model.create_adapters(run, options.train_text_encoder)
        data = open_text_to_image_data(run, model)
        run.plan(data.training)
        if options.dry_run:
            return write_contact_sheet(run, data)

        model.precompute(run, data)
        model.attach(adapters)
        adapters.start_ema(decay=options.ema_decay)
        run.prepare(adapters)
        scheduler = model.scheduler
        stride = scheduler.config.num_train_timesteps // options.teacher_steps

        def loss_of(batch: ImageBatch) -> Tensor:
            def predict(noisy: Tensor, timesteps: Tensor, captions: list[str]) -> Tensor:
                return model.predict(noisy, timesteps, model.encode_text(captions), batch).float()

            def path_end(noisy: Tensor, timesteps: Tensor) -> Tensor:
                """The consistency function, which is the identity at timestep 0. Its constants are LCMScheduler's."""
                clean, _ = split_prediction(scheduler, noisy, predict(noisy, timesteps, batch.captions), timesteps)
                time = 10 * timesteps.view(-1, 1, 1, 1)
                return 0.25 / (time**2 + 0.25) * noisy + time / (time**2 + 0.25).sqrt() * clean

            latents = model.encode_images(batch)
            later = (batch.timesteps(options.teacher_steps, run.device) + 1) * stride - 1
            earlier = (later - stride).clamp(min=0)
            noisy = scheduler.add_noise(latents, draw_noise(batch, latents, options.noise_offset), later)

            with torch.no_grad(), adapters.disabled():  # one guided DDIM step of the teacher
                unguided = predict(noisy, later, [""] * len(noisy))
                guided = torch.lerp(unguided, predict(noisy, later, batch.captions), options.teacher_guidance_scale)
                less_noisy = scheduler.add_noise(*split_prediction(scheduler, noisy, guided, later), earlier)
            with adapters.ema_weights():
                target = path_end(less_noisy, earlier)

            errors = squared_error(path_end(noisy, later), target, batch.masks)
            distances = (errors + 0.001**2).sqrt() - 0.001  # pseudo-Huber, as in Song and Dhariwal 2023
            return batch.mean(distances * min_snr_weights(scheduler, later, options.snr_gamma))

        validator = Validator(run, data, loss_of, model)
        validator.check()
        for step in run.steps():
            for batch in step:
                run.backward(loss_of, batch)
            run.update()  # the EMA follows here
            validator.check()

        finish_image_run(run, options, validator)


if __name__ == "__main__":
    run_script(with_memory_forecast(main), Options, __doc__)
