"""Train a LoRA adapter for Stable Diffusion XL on captioned images, with or without its two text encoders.

    accelerate launch --mixed_precision bf16 train_text_to_image_lora_sdxl.py \\
        --pretrained_model_name_or_path stabilityai/stable-diffusion-xl-base-1.0 \\
        --train_data_dir photos --aspect_buckets --train_batch_size 1 --max_train_steps 1000 --output_dir my-lora
"""

from dataclasses import dataclass

import torch

from steadytrain.api import InputError, Run, option, run_script
from steadytrain.api.images import (
    SDXL,
    ImageAdapterOptions,
    ImageBatch,
    SDXLOptions,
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
class Options(TextEncoderOptions, ImageAdapterOptions, TextToImageOptions, SDXLOptions):
    """Stable Diffusion XL."""

    debug_loss: bool = option(False, "Report each image's loss to the trackers, under its file name.", per_launch=True)
    enable_npu_flash_attention: bool = option(False, "Use the fused attention of Ascend NPUs.", per_launch=True)

    output_dir: str = "sd-model-finetuned-lora"
    resolution: int = 1024
    validation_inference_steps: int = 50


def main(options: Options) -> None:
    """Train a LoRA adapter for Stable Diffusion XL."""
    with Run(options) as run:
        # Everything that can be checked is checked before any weights load.
        if options.enable_npu_flash_attention and run.device.type != "npu":
            raise InputError(f"--enable_npu_flash_attention needs an Ascend NPU, and this run is on {run.device}.")
        model = SDXL(run.runtime, options)
        adapters = model.create_adapters(run, options.train_text_encoder)
        data = open_text_to_image_data(run, model)
        run.plan(data.training)
        if options.dry_run:
            return write_contact_sheet(run, data)

        model.precompute(run, data)  # the frozen encoders fill the cache and leave memory
        model.attach(adapters)
        if options.enable_npu_flash_attention:
            model.denoiser.enable_npu_flash_attention()
        run.prepare(adapters)  # and an optimizer of your own, if the flags' will not do
        scheduler = model.scheduler

        def loss_of(batch: ImageBatch) -> torch.Tensor | dict[str, torch.Tensor]:
            latents = model.encode_images(batch)
            noise = draw_noise(batch, latents, options.noise_offset)
            timesteps = batch.timesteps(scheduler.config.num_train_timesteps, run.device)
            text = model.encode_text(batch.captions)

            # From the batch, the UNet also learns each image's original size and the place of its crop.
            prediction = model.predict(scheduler.add_noise(latents, noise, timesteps), timesteps, text, batch)
            errors = squared_error(prediction, denoising_target(scheduler, latents, noise, timesteps), batch.masks)
            losses = errors * min_snr_weights(scheduler, timesteps, options.snr_gamma)
            if options.debug_loss and model.denoiser.training:
                run.track({f"loss_for_{name}": loss for name, loss in zip(batch.names, losses.tolist(), strict=True)})
            loss = batch.mean(losses)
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
