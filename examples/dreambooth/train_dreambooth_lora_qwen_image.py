"""Teach Qwen-Image a subject from a few pictures, with a LoRA adapter (DreamBooth).

    accelerate launch --mixed_precision bf16 train_dreambooth_lora_qwen_image.py \\
        --pretrained_model_name_or_path Qwen/Qwen-Image \\
        --instance_data_dir dog --instance_prompt "a photo of sks dog" --timestep_shift auto \\
        --train_batch_size 1 --gradient_checkpointing --max_train_steps 500 --output_dir my-lora
"""

from dataclasses import dataclass

import torch

from steadytrain.api import Ignored, Run, run_script
from steadytrain.api.images import (
    FlowDreamBoothOptions,
    ImageBatch,
    ModulationOptions,
    QwenImage,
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
class Options(FlowDreamBoothOptions, ModulationOptions):
    """This trainer."""

    IGNORED_FLAGS = dict.fromkeys(
        ("pretrained_tokenizer_4_name_or_path", "pretrained_text_encoder_4_name_or_path"),
        Ignored("Qwen-Image has one text encoder", "meta-llama/Meta-Llama-3.1-8B-Instruct"),
    )

    output_dir: str = "hidream-dreambooth-lora"
    tracker_project_name: str = "dreambooth-qwen-image-lora"


def main(options: Options) -> None:
    """Train a DreamBooth LoRA adapter for Qwen-Image."""
    with Run(options) as run:
        # Everything that can be checked is checked before any weights load.
        model = QwenImage(run.runtime, options)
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
            sigmas = draw_flow_levels(batch, model.scheduler, options, run.device, model.timestep_shift(batch))
            text = model.encode_text(batch.captions)

            # Rectified flow: the model sees a point on the line from image to noise, and tells the line's direction.
            noisy = torch.lerp(latents, noise, sigmas.view(-1, 1, 1, 1))
            errors = squared_error(model.predict(noisy, sigmas, text, batch), noise - latents, batch.masks)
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
