"""Train a LoRA adapter for Stable Diffusion 1.x or 2.x on captioned images.

    accelerate launch train_text_to_image_lora.py \\
        --pretrained_model_name_or_path stable-diffusion-v1-5/stable-diffusion-v1-5 \\
        --train_data_dir photos --train_batch_size 1 --max_train_steps 1000 --output_dir my-lora

`python -m steadytrain demo` runs this script on a laptop, with nothing to download.
"""

from dataclasses import dataclass

import torch

from steadytrain.core.adapters import Adapters, split_commas
from steadytrain.core.entry import run_script
from steadytrain.core.optimizers import create_adamw
from steadytrain.core.run import Run
from steadytrain.diffusion.base_model import BaseModel
from steadytrain.diffusion.denoisers import UNET_ATTENTION_LAYERS, load_frozen_denoiser
from steadytrain.diffusion.generating import Painter
from steadytrain.diffusion.image_batch import ImageBatch
from steadytrain.diffusion.image_data import arrange_image_data, open_captioned_images, write_contact_sheet
from steadytrain.diffusion.image_options import ImageAdapterOptions, TextToImageOptions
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
class Options(ImageAdapterOptions, TextToImageOptions):
    """This trainer."""

    output_dir: str = "sd-model-finetuned-lora"


def main(options: Options) -> None:
    """Train a LoRA adapter for Stable Diffusion 1.x or 2.x."""
    with Run(options) as run:
        # Everything that can be checked is checked before a model loads.
        adapters = Adapters(options, run.seed, run.resumed)
        adapters.require_roles(["unet"])
        images = open_captioned_images(options, run.seed)
        base = BaseModel(options, "StableDiffusionPipeline")
        chosen = split_commas(options.lora_layers)
        adapters.check_fit("unet", lambda: base.outline("unet"), chosen)
        scheduler = load_noise_scheduler(base, options.prediction_type)
        data = arrange_image_data(images, base)
        run.plan(data.training)
        if options.dry_run:
            return write_contact_sheet(run, data)

        # The frozen encoders work through a cache, and are in memory only while they have work to do.
        prompts = SDPrompts(run, base)
        prompts.encode_ahead(data.captions_ahead(run))
        codec = LatentCodec(run, base)
        codec.serve(data)

        unet = load_frozen_denoiser(run, base, "unet", options.quantize_base)
        adapters.attach("unet", unet, UNET_ATTENTION_LAYERS, chosen)
        run.prepare(adapters, create_adamw(adapters.parameters_of("unet"), options))

        def loss_of(batch: ImageBatch) -> torch.Tensor:
            latents = codec.encode(batch)
            noise = draw_noise(batch, latents, options.noise_offset)
            timesteps = batch.timesteps(scheduler.config.num_train_timesteps, run.device)
            text = prompts.encode(batch.captions)

            prediction = unet(scheduler.add_noise(latents, noise, timesteps), timesteps, text.tokens).sample
            errors = squared_error(prediction, denoising_target(scheduler, latents, noise, timesteps))
            return batch.mean(errors * min_snr_weights(scheduler, timesteps, options.snr_gamma))

        painter = Painter(base, unet, prompts, codec, prediction_type=scheduler.config.prediction_type)
        validator = Validator(run, data, loss_of, painter)
        validator.check()
        for step in run.steps():
            for batch in step:
                run.backward(loss_of, batch)
            run.update()  # check, clip, step, log, checkpoint
            validator.check()

        finish_image_run(run, options, validator)


if __name__ == "__main__":
    run_script(main, Options, __doc__)
