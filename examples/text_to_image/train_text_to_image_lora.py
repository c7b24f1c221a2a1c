"""Train a LoRA adapter for Stable Diffusion 1.x or 2.x on captioned images.

    accelerate launch train_text_to_image_lora.py \\
        --pretrained_model_name_or_path stable-diffusion-v1-5/stable-diffusion-v1-5 \\
        --train_data_dir photos --train_batch_size 1 --max_train_steps 1000 --output_dir my-lora

`steadytrain demo` runs this script on a laptop, with nothing to download.
"""

from dataclasses import dataclass

import torch

from steadytrain.api import Run, run_script
from steadytrain.api.images import (
    SD,
    ImageAdapterOptions,
    ImageBatch,
    TextEncoderOptions,
    TextToImageOptions,
    Validator,
    denoising_target,
    draw_noise,
    finish_image_run,
    min_snr_weights,
    open_text_to_image_data,
    squared_error,
    with_memory_forecast,
    write_contact_sheet,
)


@dataclass(kw_only=True)
class Options(TextEncoderOptions, ImageAdapterOptions, TextToImageOptions):
    """This trainer."""

    output_dir: str = "sd-model-finetuned-lora"


def main(options: Options) -> None:
    """Train a LoRA adapter for Stable Diffusion 1.x or 2.x."""
    with Run(options) as run:
        # Everything that can be checked is checked before any weights load.
        model = SD(run.runtime, options)
        adapters = model.create_adapters(run, options.train_text_encoder)
        data = open_text_to_image_data(run, model)
        run.plan(data.training)
        if options.dry_run:
            return write_contact_sheet(run, data)

        model.precompute(run, data)  # the frozen encoders fill the cache and leave memory
        model.attach(adapters)
        run.prepare(adapters)  # and an optimizer of your own, if the flags' will not do
        scheduler = model.scheduler

        def loss_of(batch: ImageBatch) -> torch.Tensor | dict[str, torch.Tensor]:
            latents = model.encode_images(batch)
            noise = draw_noise(batch, latents, options.noise_offset)
            timesteps = batch.timesteps(scheduler.config.num_train_timesteps, run.device)
            text = model.encode_text(batch.captions)

            prediction = model.predict(scheduler.add_noise(latents, noise, timesteps), timesteps, text, batch)
            errors = squared_error(prediction, denoising_target(scheduler, latents, noise, timesteps), batch.masks)
            loss = batch.mean(errors * min_snr_weights(scheduler, timesteps, options.snr_gamma))
            return {"loss": loss, "unweighted_loss": batch.mean(errors)} if options.snr_gamma else loss

        validator = Validator(run, data, loss_of, model)
        validator.check()
        for step in run.steps():
            for batch in step:
                run.backward(loss_of, batch)
            run.update()  # check, clip, step, log, checkpoint
            validator.check()

        finish_image_run(run, options, validator)


if __name__ == "__main__":
    run_script(with_memory_forecast(main), Options, __doc__)
