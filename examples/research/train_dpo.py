"""Teach a LoRA adapter for Stable Diffusion 1.x or 2.x to prefer one image of each pair: Diffusion-DPO.

    accelerate launch train_dpo.py \\
        --pretrained_model_name_or_path stable-diffusion-v1-5/stable-diffusion-v1-5 \\
        --train_data_dir pairs --rejected_image_column rejected_image --learning_rate 1e-5 \\
        --max_train_steps 2000 --output_dir my-dpo-lora

Each row has a caption, the chosen image and the rejected one. The loss is equation 14 of Wallace et al. 2023,
"Diffusion Model Alignment Using Direct Preference Optimization". Its reference is the base model without any adapter.
"""

from dataclasses import dataclass

import torch
from torch.nn.functional import logsigmoid

from steadytrain.api import InputError, Run, option, run_script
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
    """Preferences."""

    rejected_image_column: str = option("rejected_image", "The column with the image that --image_column's beats.")
    beta_dpo: float = option(2500.0, "How closely the model is held to the base: beta T in the paper.", above=0)

    output_dir: str = "sd-dpo-lora"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rejected_image_column == self.image_column:
            raise InputError("--rejected_image_column and --image_column name the same column.")


def main(options: Options) -> None:
    """Train a LoRA adapter on pairs of a chosen and a rejected image."""
    with Run(options) as run:
        model = SD(run.runtime, options)
        adapters = model.create_adapters(run, options.train_text_encoder)
        data = open_text_to_image_data(run, model, image_columns=[options.rejected_image_column])
        run.plan(data.training)
        if options.dry_run:
            return write_contact_sheet(run, data)

        model.precompute(run, data)
        model.attach(adapters)
        run.prepare(adapters)
        scheduler = model.scheduler

        def loss_of(batch: ImageBatch) -> dict[str, torch.Tensor]:
            chosen = model.encode_images(batch)
            rejected = model.encode_pixels(batch.columns[options.rejected_image_column])
            noise = draw_noise(batch, chosen, options.noise_offset)  # a pair shares it, so that only the images differ
            timesteps = batch.timesteps(scheduler.config.num_train_timesteps, run.device)

            def errors(latents: torch.Tensor) -> torch.Tensor:
                noisy, text = scheduler.add_noise(latents, noise, timesteps), model.encode_text(batch.captions)
                target = denoising_target(scheduler, latents, noise, timesteps)
                return squared_error(model.predict(noisy, timesteps, text, batch), target, batch.masks)

            with torch.no_grad(), adapters.disabled():
                reference_gap = errors(rejected) - errors(chosen)
            # Positive where the adapter has helped the chosen image more than the rejected one.
            margins = errors(rejected) - errors(chosen) - reference_gap
            logits = options.beta_dpo * min_snr_weights(scheduler, timesteps, options.snr_gamma) * margins
            return {"loss": batch.mean(-logsigmoid(logits)), "accuracy": batch.mean((margins.sign() + 1) / 2)}

        validator = Validator(run, data, loss_of, model)
        validator.check()
        for step in run.steps():
            for batch in step:
                run.backward(loss_of, batch)
            run.update()
            validator.check()

        finish_image_run(run, options, validator)


if __name__ == "__main__":
    run_script(with_memory_forecast(main), Options, __doc__)
