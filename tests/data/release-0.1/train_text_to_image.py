"""Fine-tune the whole UNet of Stable Diffusion 1.x or 2.x on captioned images.

    accelerate launch --mixed_precision fp16 train_text_to_image.py \\
        --pretrained_model_name_or_path stable-diffusion-v1-5/stable-diffusion-v1-5 \\
        --train_data_dir photos --use_ema --train_batch_size 1 --gradient_accumulation_steps 4 \\
        --gradient_checkpointing --learning_rate 1e-5 --max_train_steps 15000 --output_dir my-model

The output folder is a whole pipeline, for `DiffusionPipeline.from_pretrained`.
"""

from dataclasses import dataclass

import torch
from diffusers.training_utils import compute_dream_and_update_latents

from steadytrain.core.entry import run_script
from steadytrain.core.errors import InputError
from steadytrain.core.optimizers import create_adamw
from steadytrain.core.options import option
from steadytrain.core.run import Run
from steadytrain.diffusion.base_model import BaseModel
from steadytrain.diffusion.denoisers import load_trainable_denoiser
from steadytrain.diffusion.full_weights import UNetWeights
from steadytrain.diffusion.generating import Painter
from steadytrain.diffusion.image_batch import ImageBatch
from steadytrain.diffusion.image_data import arrange_image_data, open_captioned_images, write_contact_sheet
from steadytrain.diffusion.image_options import TextToImageOptions
from steadytrain.diffusion.latents import LatentCodec
from steadytrain.diffusion.objectives import (
    denoising_target,
    draw_noise,
    load_noise_scheduler,
    min_snr_weights,
    squared_error,
)
from steadytrain.diffusion.prompts import SDPrompts
from steadytrain.diffusion.publishing import finish_image_run
from steadytrain.diffusion.validation import Validator


@dataclass(kw_only=True)
class Options(TextToImageOptions):
    """Full fine-tuning."""

    use_ema: bool = option(False, "Keep a moving average of the weights, and make that the result.")
    offload_ema: bool = option(False, "Hold the average in the CPU's memory between steps.")
    foreach_ema: bool = option(False, "Update the average in a few large operations: faster, with more memory.")
    non_ema_revision: str | None = option(
        None, "Revision whose UNet is trained, while the average starts at --revision."
    )
    input_perturbation: float = option(0.0, "Extra noise on the input that the target lacks, commonly 0.1.")
    dream_training: bool = option(False, "DREAM: correct input and target by a first prediction. Costs a forward pass.")
    dream_detail_preservation: float = option(1.0, "DREAM's exponent; larger values correct less.")

    output_dir: str = "sd-model-finetuned"
    validation_epochs: int = 5
    num_validation_images: int = 1
    validation_inference_steps: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.use_ema:
            self.note_unused("without --use_ema", "offload_ema", "foreach_ema")
        if not self.dream_training:
            self.note_unused("without --dream_training", "dream_detail_preservation")


def main(options: Options) -> None:
    """Fine-tune the whole UNet of Stable Diffusion 1.x or 2.x."""
    with Run(options) as run:
        # Everything that can be checked is checked before a model loads.
        images = open_captioned_images(options, run.seed)
        base = BaseModel(options, "StableDiffusionPipeline")
        base.require_apart_from(options.output_dir)
        if base.is_local:
            options.note_unused("on a local model", "non_ema_revision")
        scheduler = load_noise_scheduler(base, options.prediction_type)
        prediction_type = scheduler.config.prediction_type
        if options.dream_training and prediction_type != "epsilon":
            raise InputError(f"--dream_training works only for epsilon prediction, and this run has {prediction_type}.")
        data = arrange_image_data(images, base)
        run.plan(data.training)
        if options.dry_run:
            return write_contact_sheet(run, data)

        # The frozen encoders work through a cache, and are in memory only while they have work to do.
        prompts = SDPrompts(run, base)
        prompts.encode_ahead(data.captions_ahead(run))
        codec = LatentCodec(run, base)
        codec.serve(data)

        unet = load_trainable_denoiser(run, base, "unet", options.non_ema_revision)
        weights = UNetWeights(base, unet, prediction_type)
        if options.use_ema:
            weights.start_average(options.foreach_ema, options.offload_ema, from_base=bool(options.non_ema_revision))
        run.prepare(weights, create_adamw(unet.parameters(), options))

        def loss_of(batch: ImageBatch) -> torch.Tensor:
            latents = codec.encode(batch)
            noise = added = draw_noise(batch, latents, options.noise_offset)
            if options.input_perturbation:
                added = noise + options.input_perturbation * batch.noise_like(noise, "perturbation")
            timesteps = batch.timesteps(scheduler.config.num_train_timesteps, run.device)
            text = prompts.encode(batch.captions)

            noisy = scheduler.add_noise(latents, added, timesteps)
            target = denoising_target(scheduler, latents, noise, timesteps)
            if options.dream_training:
                noisy, target = compute_dream_and_update_latents(
                    unet, scheduler, timesteps, noise, noisy, target, text.tokens, options.dream_detail_preservation
                )
            errors = squared_error(unet(noisy, timesteps, text.tokens).sample, target)
            return batch.mean(errors * min_snr_weights(scheduler, timesteps, options.snr_gamma))

        painter = Painter(base, unet, prompts, codec, prediction_type=prediction_type)
        validator = Validator(run, data, loss_of, painter, shown_weights=weights.averaged)
        validator.check()
        for step in run.steps():
            for batch in step:
                run.backward(loss_of, batch)
            run.update()  # check, clip, step, average, log, checkpoint
            validator.check()

        finish_image_run(run, options, validator)


if __name__ == "__main__":
    run_script(main, Options, __doc__)
