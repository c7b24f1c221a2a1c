"""Teach Stable Diffusion XL or Playground 2.5 a subject from a few pictures, with a LoRA adapter (DreamBooth).

    accelerate launch --mixed_precision fp16 train_dreambooth_lora_sdxl.py \\
        --pretrained_model_name_or_path stabilityai/stable-diffusion-xl-base-1.0 \\
        --instance_data_dir dog --instance_prompt "a photo of sks dog" \\
        --train_batch_size 1 --gradient_checkpointing --max_train_steps 500 --output_dir my-lora
"""

from dataclasses import dataclass

import torch

from steadytrain.api import InputError, Run, option, run_script
from steadytrain.api.images import (
    DreamBoothOptions,
    ImageBatch,
    SDXLOptions,
    SDXLWithEDM,
    Validator,
    denoising_target,
    edm_terms,
    finish_image_run,
    min_snr_weights,
    open_dreambooth_data,
    squared_error,
    with_memory_forecast,
    write_contact_sheet,
)


@dataclass(kw_only=True)
class Options(DreamBoothOptions, SDXLOptions):
    """This trainer."""

    snr_gamma: float | None = option(None, "Min-SNR weighting: cap the ratio at this value, commonly 5.", above=0)
    do_edm_style_training: bool = option(False, "Measure the error in the clean latents. An EDM scheduler implies it.")
    output_kohya_format: bool = option(False, "Also write pytorch_lora_weights_kohya.safetensors.", per_launch=True)

    output_dir: str = "lora-dreambooth-model"
    resolution: int = 1024
    validation_inference_steps: int = 25
    tracker_project_name: str = "dreambooth-lora-sd-xl"

    @property
    def kohya_copy(self) -> str | None:
        return "pytorch_lora_weights_kohya.safetensors" if self.output_kohya_format else None


def main(options: Options) -> None:
    """Train a DreamBooth LoRA adapter for Stable Diffusion XL."""
    with Run(options) as run:
        # Everything that can be checked is checked before any weights load.
        model = SDXLWithEDM(run.runtime, options)
        scheduler, is_edm = model.scheduler, options.do_edm_style_training or model.has_edm_schedule
        if is_edm and options.snr_gamma:
            raise InputError("--snr_gamma does not apply to EDM-style training, which has a weighting of its own.")
        adapters = model.create_adapters(run, options.train_text_encoder)
        data = open_dreambooth_data(run, model)
        run.plan(data.training)
        if options.dry_run:
            return write_contact_sheet(run, data)

        model.precompute(run, data)  # the frozen encoders fill the cache and leave memory
        model.attach(adapters)
        run.prepare(adapters)  # and an optimizer of your own, if the flags' will not do

        def loss_of(batch: ImageBatch) -> torch.Tensor | dict[str, torch.Tensor]:
            latents = model.encode_images(batch)
            noise = batch.noise_like(latents)
            timesteps = batch.timesteps(scheduler.config.num_train_timesteps, run.device)
            text = model.encode_text(batch.captions)

            weights: torch.Tensor | float
            if is_edm:
                noisy, timesteps, target, weights = edm_terms(scheduler, latents, noise, timesteps)
            else:
                noisy = scheduler.add_noise(latents, noise, timesteps)
                target = denoising_target(scheduler, latents, noise, timesteps)
                weights = min_snr_weights(scheduler, timesteps, options.snr_gamma)
            errors = squared_error(model.predict(noisy, timesteps, text, batch), target, batch.masks)
            loss = batch.mean(errors * weights)
            return {"loss": loss, "unweighted_loss": batch.mean(errors)} if options.snr_gamma else loss

        validator = Validator(run, data, loss_of, model)
        validator.check()
        for step in run.steps():
            for batch in step:
                run.backward(loss_of, batch)
            run.update()  # check, clip, step, log, checkpoint
            validator.check()

        finish_image_run(run, options, validator, trigger=options.instance_prompt)


if __name__ == "__main__":
    run_script(with_memory_forecast(main), Options, __doc__)
