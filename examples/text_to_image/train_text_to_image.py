"""Fine-tune the whole UNet of Stable Diffusion 1.x or 2.x on captioned images.

    accelerate launch --mixed_precision fp16 train_text_to_image.py \\
        --pretrained_model_name_or_path stable-diffusion-v1-5/stable-diffusion-v1-5 \\
        --train_data_dir photos --use_ema --train_batch_size 1 --gradient_accumulation_steps 4 \\
        --gradient_checkpointing --learning_rate 1e-5 --max_train_steps 15000 --output_dir my-model

The output folder is a whole pipeline, for `DiffusionPipeline.from_pretrained`.
"""

from dataclasses import dataclass
from pathlib import Path

import torch

from steadytrain.api import InputError, Run, option, run_script
from steadytrain.api.images import (
    SD,
    ImageBatch,
    PipelineWeights,
    TextToImageOptions,
    Validator,
    compute_dream_and_update_latents,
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
class Options(TextToImageOptions):
    """Full fine-tuning."""

    use_ema: bool = option(False, "Keep an exponential moving average (EMA) of the weights, as the result.")
    offload_ema: bool = option(False, "Hold the EMA in the CPU's memory between steps.")
    foreach_ema: bool = option(False, "Update the EMA in a few large operations: faster, with more memory.")
    non_ema_revision: str | None = option(None, "Revision whose UNet is trained; the EMA starts at --revision.")
    input_perturbation: float = option(0.0, "Extra noise on the input that the target lacks, commonly 0.1.")
    dream_training: bool = option(False, "DREAM: correct input and target by a first prediction. Costs a forward pass.")
    dream_detail_preservation: float = option(1.0, "DREAM's exponent; larger values correct less.")

    output_dir: str = "sd-model-finetuned"
    validation_epochs: int = 5
    num_validation_images: int = 1
    validation_inference_steps: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        if Path(self.pretrained_model_name_or_path).exists():
            self.note_unused("on a local model", "non_ema_revision")
        if not self.use_ema:
            self.note_unused("without --use_ema", "offload_ema", "foreach_ema")
        if not self.dream_training:
            self.note_unused("without --dream_training", "dream_detail_preservation")


def main(options: Options) -> None:
    """Fine-tune the whole UNet of Stable Diffusion 1.x or 2.x."""
    with Run(options) as run:
        # Everything that can be checked is checked before any weights load.
        model = SD(run.runtime, options)
        scheduler = model.scheduler
        if options.dream_training and (predicts := scheduler.config.prediction_type) != "epsilon":
            raise InputError(f"--dream_training works only for epsilon prediction, and this run has {predicts}.")
        data = open_text_to_image_data(run, model)
        run.plan(data.training)
        if options.dry_run:
            return write_contact_sheet(run, data)

        model.precompute(run, data)  # the frozen encoders fill the cache and leave memory
        unet = model.load_denoiser(trainable=True, revision=options.non_ema_revision)
        weights = PipelineWeights(model.pipeline, unet, **model.scheduling())
        if options.use_ema:
            weights.start_ema(options.foreach_ema, options.offload_ema, from_base=bool(options.non_ema_revision))
        run.prepare(weights)  # and an optimizer of your own, if the flags' will not do

        def loss_of(batch: ImageBatch) -> torch.Tensor | dict[str, torch.Tensor]:
            latents = model.encode_images(batch)
            noise = added = draw_noise(batch, latents, options.noise_offset)
            if options.input_perturbation:
                added = noise + options.input_perturbation * batch.noise_like(noise, "perturbation")
            timesteps = batch.timesteps(scheduler.config.num_train_timesteps, run.device)
            text = model.encode_text(batch.captions)

            noisy = scheduler.add_noise(latents, added, timesteps)
            target = denoising_target(scheduler, latents, noise, timesteps)
            if options.dream_training:
                dream = (noise, noisy, target, text["prompt_embeds"], options.dream_detail_preservation)
                noisy, target = compute_dream_and_update_latents(unet, scheduler, timesteps, *dream)
            errors = squared_error(model.predict(noisy, timesteps, text, batch), target, batch.masks)
            loss = batch.mean(errors * min_snr_weights(scheduler, timesteps, options.snr_gamma))
            return {"loss": loss, "unweighted_loss": batch.mean(errors)} if options.snr_gamma else loss

        validator = Validator(run, data, loss_of, model, shown_weights=weights.ema_weights)
        validator.check()
        for step in run.steps():
            for batch in step:
                run.backward(loss_of, batch)
            run.update()  # check, clip, step, update the EMA, log, checkpoint
            validator.check()

        finish_image_run(run, options, validator)


if __name__ == "__main__":
    run_script(with_memory_forecast(main), Options, __doc__)
