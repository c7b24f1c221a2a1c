"""Train a LoRA adapter for Stable Diffusion XL on captioned images, with or without its two text encoders.

    accelerate launch --mixed_precision bf16 train_text_to_image_lora_sdxl.py \\
        --pretrained_model_name_or_path stabilityai/stable-diffusion-xl-base-1.0 \\
        --train_data_dir photos --aspect_buckets --train_batch_size 1 --max_train_steps 1000 --output_dir my-lora
"""

from dataclasses import dataclass

import torch

from steadytrain.core.adapters import CLIP_ATTENTION_LAYERS, Adapters, split_commas
from steadytrain.core.entry import run_script
from steadytrain.core.errors import InputError
from steadytrain.core.optimizers import create_adamw
from steadytrain.core.options import option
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
    size_conditioning,
    squared_error,
)
from steadytrain.diffusion.prompts import SDXLPrompts
from steadytrain.diffusion.publishing import finish_image_run
from steadytrain.diffusion.validation import Validator


@dataclass(kw_only=True)
class Options(ImageAdapterOptions, TextToImageOptions):
    """Stable Diffusion XL."""

    pretrained_vae_model_name_or_path: str | None = option(None, "A VAE to use instead of the base model's own.")
    train_text_encoder: bool = option(False, "Adapt both text encoders as well.")
    debug_loss: bool = option(False, "Report each image's loss to the trackers, under its file name.")
    enable_npu_flash_attention: bool = option(False, "Use the fused attention of Ascend NPUs.")

    output_dir: str = "sd-model-finetuned-lora"
    resolution: int = 1024
    validation_inference_steps: int = 50


def main(options: Options) -> None:
    """Train a LoRA adapter for Stable Diffusion XL."""
    with Run(options) as run:
        # Everything that can be checked is checked before a model loads.
        if options.enable_npu_flash_attention and run.device.type != "npu":
            raise InputError(f"--enable_npu_flash_attention needs an Ascend NPU, and this run is on {run.device}.")
        adapters = Adapters(options, run.seed, run.resumed)
        adapters.require_roles(["unet", "text_encoder", "text_encoder_2"] if options.train_text_encoder else ["unet"])
        images = open_captioned_images(options, run.seed)
        base = BaseModel(options, "StableDiffusionXLPipeline", options.pretrained_vae_model_name_or_path)
        chosen = split_commas(options.lora_layers)
        adapters.check_fit("unet", lambda: base.outline("unet"), chosen)
        scheduler = load_noise_scheduler(base, options.prediction_type)
        data = arrange_image_data(images, base)
        run.plan(data.training)
        if options.dry_run:
            return write_contact_sheet(run, data)

        # The frozen encoders work through a cache, and are in memory only while they have work to do.
        prompts = SDXLPrompts(run, base)
        if not options.train_text_encoder:
            prompts.encode_ahead(data.captions_ahead(run))
        codec = LatentCodec(run, base)
        codec.serve(data)

        unet = load_frozen_denoiser(run, base, "unet", options.quantize_base)
        if options.enable_npu_flash_attention:
            unet.enable_npu_flash_attention()
        adapters.attach("unet", unet, UNET_ATTENTION_LAYERS, chosen)
        if options.train_text_encoder:
            first, second = (encoder.for_training() for encoder in prompts.encoders)
            # The UNet reads the first encoder one layer before its end.
            unread = f"layers.{first.config.num_hidden_layers - 1}"
            adapters.attach("text_encoder", first, CLIP_ATTENTION_LAYERS, idle=[unread])
            adapters.attach("text_encoder_2", second, CLIP_ATTENTION_LAYERS)
        run.prepare(adapters, create_adamw(adapters.parameters().values(), options))

        def loss_of(batch: ImageBatch) -> torch.Tensor:
            latents = codec.encode(batch)
            noise = draw_noise(batch, latents, options.noise_offset)
            timesteps = batch.timesteps(scheduler.config.num_train_timesteps, run.device)
            text = prompts.encode(batch.captions)
            extra = {"text_embeds": text.pooled, "time_ids": size_conditioning(batch, run.device)}

            noisy = scheduler.add_noise(latents, noise, timesteps)
            prediction = unet(noisy, timesteps, text.tokens, added_cond_kwargs=extra).sample
            errors = squared_error(prediction, denoising_target(scheduler, latents, noise, timesteps))
            losses = errors * min_snr_weights(scheduler, timesteps, options.snr_gamma)
            if options.debug_loss and unet.training:
                run.track({f"loss_for_{name}": loss for name, loss in zip(batch.names, losses.tolist(), strict=True)})
            return batch.mean(losses)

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
