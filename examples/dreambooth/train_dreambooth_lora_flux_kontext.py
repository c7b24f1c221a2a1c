"""Teach FLUX.1 Kontext an edit from pairs of pictures, with a LoRA adapter.

    accelerate launch --mixed_precision bf16 train_dreambooth_lora_flux_kontext.py \\
        --pretrained_model_name_or_path black-forest-labs/FLUX.1-Kontext-dev \\
        --cond_data_dir before --instance_data_dir after --instance_prompt "make it a pencil sketch" \\
        --timestep_shift auto --train_batch_size 1 --gradient_checkpointing --max_train_steps 1000 --output_dir my-lora

The two folders have the same file names. In a data set or a table, --cond_image_column names the sources instead.
With neither flag for the sources, it trains on single images, as the script for FLUX.1 does.
"""

from dataclasses import dataclass

import torch

from steadytrain.api import Run, run_script
from steadytrain.api.images import (
    EditingOptions,
    Flux1Kontext,
    Flux1KontextOptions,
    ImageBatch,
    ModulationOptions,
    Validator,
    compute_loss_weighting_for_sd3,
    draw_flow_levels,
    editing_card,
    finish_image_run,
    open_edit_data,
    open_validation_sources,
    squared_error,
    with_memory_forecast,
    write_contact_sheet,
)


@dataclass(kw_only=True)
class Options(EditingOptions, Flux1KontextOptions, ModulationOptions):
    """This trainer."""

    output_dir: str = "flux-kontext-lora"
    tracker_project_name: str = "dreambooth-flux-kontext-lora"
    validation_inference_steps: int = 28


def main(options: Options) -> None:
    """Train an editing adapter for FLUX.1 Kontext."""
    with Run(options) as run:
        # Everything that can be checked is checked before any weights load.
        model = Flux1Kontext(run.runtime, options)
        adapters = model.create_adapters(run, options.train_text_encoder)
        validation_sources = open_validation_sources(model)
        data = open_edit_data(run, model)
        run.plan(data.training)
        if options.dry_run:
            return write_contact_sheet(run, data)

        model.precompute(run, data)  # the frozen encoders fill the cache and leave memory
        model.attach(adapters)
        run.prepare(adapters)  # and an optimizer of your own, if the flags' will not do

        def loss_of(batch: ImageBatch) -> torch.Tensor:
            latents, sources = model.encode_images(batch), model.encode_sources(batch)
            noise = batch.noise_like(latents)
            sigmas = draw_flow_levels(batch, model.scheduler, options, run.device, model.timestep_shift(batch))
            text = model.encode_text(batch.captions)

            # Rectified flow: the model sees a point on the line from image to noise, and tells the line's direction.
            noisy = torch.lerp(latents, noise, sigmas.view(-1, 1, 1, 1))
            prediction = model.predict(noisy, sigmas, text, batch, sources=sources)  # they get no noise, and no loss
            errors = squared_error(prediction, noise - latents, batch.masks)
            return batch.mean(errors * compute_loss_weighting_for_sd3(options.weighting_scheme, sigmas))

        validator = Validator(run, data, loss_of, model, inputs=validation_sources)
        validator.check()
        for step in run.steps():
            for batch in step:
                run.backward(loss_of, batch)
            run.update()  # check, clip, step, log, checkpoint
            validator.check()

        finish_image_run(run, options, validator, trigger=options.instance_prompt, card=editing_card(model))


if __name__ == "__main__":
    run_script(with_memory_forecast(main), Options, __doc__)
