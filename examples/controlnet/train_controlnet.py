"""Train a ControlNet for Stable Diffusion 1.x or 2.x on captioned images, each paired with a hint.

    accelerate launch --mixed_precision fp16 train_controlnet.py \\
        --pretrained_model_name_or_path stable-diffusion-v1-5/stable-diffusion-v1-5 \\
        --train_data_dir pairs --learning_rate 1e-5 --max_train_steps 10000 \\
        --validation_image edges.png --validation_prompt "a red house" --output_dir my-controlnet

`pairs` has a metadata.csv or metadata.jsonl with the columns file_name, conditioning_image and text. The output folder
is for `ControlNetModel.from_pretrained`.
"""

from dataclasses import dataclass

import torch
from PIL import Image

from steadytrain.api import Run, run_script
from steadytrain.api.images import (
    SD,
    ControlNetOptions,
    ControlNetSource,
    ImageBatch,
    ModelWeights,
    Validator,
    denoising_target,
    draw_noise,
    finish_image_run,
    min_snr_weights,
    open_text_to_image_data,
    open_validation_images,
    squared_error,
    with_memory_forecast,
    write_contact_sheet,
)


@dataclass(kw_only=True)
class Options(ControlNetOptions):
    """This trainer."""

    output_dir: str = "controlnet-model"
    train_batch_size: int = 4
    num_train_epochs: float = 1
    learning_rate: float = 5e-6
    center_crop: bool = True
    image_interpolation_mode: str = "bilinear"
    validation_steps: int | None = 100
    validation_inference_steps: int = 20
    tracker_project_name: str = "train_controlnet"


def main(options: Options) -> None:
    """Train a copy of the UNet's encoder, whose residuals steer the frozen UNet by a hint."""
    with Run(options) as run:
        # Everything that can be checked is checked before any weights load.
        model = SD(run.runtime, options)
        source, hint_column = ControlNetSource(model), options.conditioning_image_column
        validation_hints = open_validation_images(model)
        data = open_text_to_image_data(run, model, image_columns=[hint_column])
        run.plan(data.training)
        if options.dry_run:
            return write_contact_sheet(run, data)

        model.precompute(run, data)  # the frozen encoders fill the cache and leave memory
        controlnet = source.load()
        model.load_denoiser()
        run.prepare(ModelWeights("controlnet", controlnet))  # and an optimizer of your own, if the flags' will not do
        scheduler = model.scheduler

        def loss_of(batch: ImageBatch) -> torch.Tensor | dict[str, torch.Tensor]:
            latents = model.encode_images(batch)
            noise = draw_noise(batch, latents, options.noise_offset)
            timesteps = batch.timesteps(scheduler.config.num_train_timesteps, run.device)
            text = model.encode_text(batch.captions)
            hints = batch.columns[hint_column].to(run.device) / 255

            noisy = scheduler.add_noise(latents, noise, timesteps)
            down, middle = controlnet(noisy, timesteps, text["prompt_embeds"], hints, return_dict=False)
            residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
            prediction = model.predict(noisy, timesteps, text, batch, **residuals)
            errors = squared_error(prediction, denoising_target(scheduler, latents, noise, timesteps), batch.masks)
            loss = batch.mean(errors * min_snr_weights(scheduler, timesteps, options.snr_gamma))
            return {"loss": loss, "unweighted_loss": batch.mean(errors)} if options.snr_gamma else loss

        def generate(prompt: str, seed: int, hint: Image.Image) -> Image.Image:
            stock = {"pipeline_class": model.controlnet_pipeline_class, "components": {"controlnet": controlnet}}
            return model.generate(prompt, [seed], options.validation_inference_steps, image=hint, **stock)[0]

        validator = Validator(run, data, loss_of, generate, inputs=validation_hints)
        validator.check()
        for step in run.steps():
            for batch in step:
                run.backward(loss_of, batch)
            run.update()  # check, clip, step, log, checkpoint
            validator.check()

        finish_image_run(run, options, validator, card=source.card)


if __name__ == "__main__":
    run_script(with_memory_forecast(main), Options, __doc__)
