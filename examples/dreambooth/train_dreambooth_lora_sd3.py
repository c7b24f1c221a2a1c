"""Teach Stable Diffusion 3 or 3.5 a subject from a few pictures, with a LoRA adapter (DreamBooth).

    accelerate launch --mixed_precision bf16 train_dreambooth_lora_sd3.py \\
        --pretrained_model_name_or_path stabilityai/stable-diffusion-3-medium-diffusers \\
        --instance_data_dir dog --instance_prompt "a photo of sks dog" \\
        --train_batch_size 1 --learning_rate 4e-4 --max_train_steps 500 --output_dir my-lora
"""

from dataclasses import dataclass

import torch

from steadytrain.api import Run, option, run_script
from steadytrain.api.images import (
    SD3,
    DreamBoothOptions,
    FlowOptions,
    ImageBatch,
    ModulationOptions,
    SD3Options,
    Validator,
    compute_loss_weighting_for_sd3,
    draw_flow_levels,
    finish_image_run,
    open_dreambooth_data,
    squared_error,
    with_memory_forecast,
    write_contact_sheet,
)


@dataclass(kw_only=True)
class Options(FlowOptions, DreamBoothOptions, SD3Options, ModulationOptions):
    """Flow matching."""

    precondition_outputs: int = option(1, "1 measures the error in the clean latents, 0 in the velocity.")

    output_dir: str = "sd3-dreambooth"
    image_interpolation_mode: str = "bilinear"
    validation_inference_steps: int = 28
    tracker_project_name: str = "dreambooth-sd3-lora"


def main(options: Options) -> None:
    """Train a DreamBooth LoRA adapter for Stable Diffusion 3 or 3.5."""
    with Run(options) as run:
        # Everything that can be checked is checked before any weights load.
        model = SD3(run.runtime, options)
        adapters = model.create_adapters(run, options.train_text_encoder)
        data = open_dreambooth_data(run, model)
        run.plan(data.training)
        if options.dry_run:
            return write_contact_sheet(run, data)

        model.precompute(run, data)  # the frozen encoders fill the cache and leave memory
        model.attach(adapters)
        run.prepare(adapters)  # and an optimizer of your own, if the flags' will not do

        def loss_of(batch: ImageBatch) -> torch.Tensor:
            latents = model.encode_images(batch)
            noise = batch.noise_like(latents)
            sigmas = draw_flow_levels(batch, model.scheduler, options, run.device)
            text = model.encode_text(batch.captions)

            # Rectified flow: the model sees a point on the line from image to noise, and tells the line's direction.
            noisy = torch.lerp(latents, noise, sigmas.view(-1, 1, 1, 1))
            errors = squared_error(model.predict(noisy, sigmas, text, batch), noise - latents, batch.masks)
            if options.precondition_outputs:
                errors = errors * sigmas**2  # the error of the clean latents, noisy - sigma * velocity
            return batch.mean(errors * compute_loss_weighting_for_sd3(options.weighting_scheme, sigmas))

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
