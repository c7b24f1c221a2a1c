"""A ControlNet for restoration, with a module of its own, a weight for each sample and a loss through the VAE.

Rows of metadata.jsonl have file_name, text, weight, and the degraded image as conditioning_image.
"""

from dataclasses import dataclass

import numpy as np
import torch

from steadytrain.api import Run, option, run_script
from steadytrain.api.images import (
    SD,
    ControlNetOptions,
    ControlNetSource,
    ModelWeights,
    Validator,
    denoising_target,
    draw_noise,
    finish_image_run,
    open_text_to_image_data,
    open_validation_images,
    squared_error,
    write_contact_sheet,
)


@dataclass(kw_only=True)
class Options(ControlNetOptions):
    """This trainer."""

    pixel_weight: float = option(0.1, "Weight of the loss on decoded pixels.")
    output_dir: str = "controlnet"


def main(options):
    with Run(options) as run:
        model = SD(run.runtime, options)
        source, shown, column = (
            ControlNetSource(model),
            open_validation_images(model),
            options.conditioning_image_column,
        )
        data = open_text_to_image_data(run, model, columns={"weight": float}, image_columns=[column], pixels=True)
        run.plan(data.training)
        if options.dry_run:
            return write_contact_sheet(run, data)

        model.precompute(run, data)
        controlnet, scheduler = source.load(), model.scheduler
        model.load_denoiser()
        weights = ModelWeights("controlnet", controlnet)
        cleaner = weights.add(
            "cleaner", torch.nn.Sequential(torch.nn.Conv2d(3, 3, 3, padding=1), torch.nn.BatchNorm2d(3))
        )
        run.prepare(weights)

        def loss_of(batch):
            latents, text = model.encode_images(batch), model.encode_text(batch.captions)
            noise = draw_noise(batch, latents, options.noise_offset)
            timesteps = batch.timesteps(scheduler.config.num_train_timesteps, run.device)
            noisy = scheduler.add_noise(latents, noise, timesteps)
            hint = cleaner(batch.columns[column].to(run.device) / 255)
            down, middle = controlnet(noisy, timesteps, text["prompt_embeds"], hint, return_dict=False)
            residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
            prediction = model.predict(noisy, timesteps, text, batch, **residuals)
            errors = squared_error(prediction, denoising_target(scheduler, latents, noise, timesteps))
            denoising = batch.mean(errors * batch.columns["weight"].to(run.device))

            alpha = scheduler.alphas_cumprod.to(run.device)[timesteps].view(-1, 1, 1, 1)
            if scheduler.config.prediction_type == "epsilon":
                clean = (noisy - (1 - alpha).sqrt() * prediction) / alpha.sqrt()
            else:
                clean = alpha.sqrt() * noisy - (1 - alpha).sqrt() * prediction
            pixel = batch.mean(squared_error(model.decode_latents(clean), batch.pixel_values(run.device)))
            return {"loss": denoising + options.pixel_weight * pixel, "denoising": denoising, "pixel": pixel}

        def generate(prompt, seed, image):
            pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).unsqueeze(0)
            stock = {"pipeline_class": model.controlnet_pipeline_class, "components": {"controlnet": controlnet}}
            hint = cleaner(pixels.to(run.device) / 255)
            return model.generate(prompt, [seed], options.validation_inference_steps, image=hint, **stock)[0]

        validator = Validator(run, data, loss_of, generate, inputs=shown)
        for step in run.steps():
            for batch in step:
                run.backward(loss_of, batch)
            run.update()
            validator.check()
        finish_image_run(run, options, validator, card=source.card)


if __name__ == "__main__":
    run_script(main, Options, __doc__)
