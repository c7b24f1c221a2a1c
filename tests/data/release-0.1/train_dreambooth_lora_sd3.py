"""Teach Stable Diffusion 3 or 3.5 a subject from a few pictures, with a LoRA adapter (DreamBooth).

    accelerate launch --mixed_precision bf16 train_dreambooth_lora_sd3.py \\
        --pretrained_model_name_or_path stabilityai/stable-diffusion-3-medium-diffusers \\
        --instance_data_dir dog --instance_prompt "a photo of sks dog" \\
        --train_batch_size 1 --learning_rate 4e-4 --max_train_steps 500 --output_dir my-lora
"""

from dataclasses import MISSING, dataclass
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from diffusers.training_utils import compute_loss_weighting_for_sd3

from steadytrain.core.adapters import CLIP_ATTENTION_LAYERS, Adapters, split_commas
from steadytrain.core.console import say, warn
from steadytrain.core.entry import run_script
from steadytrain.core.errors import InputError
from steadytrain.core.optimizers import create_adamw, import_extra
from steadytrain.core.options import BaseOptions, option
from steadytrain.core.precision import COMPUTE_DTYPES
from steadytrain.core.run import Run
from steadytrain.diffusion.base_model import BaseModel
from steadytrain.diffusion.class_images import ClassImages
from steadytrain.diffusion.denoisers import load_frozen_denoiser
from steadytrain.diffusion.generating import Painter
from steadytrain.diffusion.image_batch import ImageBatch
from steadytrain.diffusion.image_data import arrange_image_data, open_training_set, write_contact_sheet
from steadytrain.diffusion.image_options import ImageAdapterOptions, ImageOptions
from steadytrain.diffusion.image_report import check_images
from steadytrain.diffusion.image_sets import ImageSet
from steadytrain.diffusion.latents import LatentCodec
from steadytrain.diffusion.objectives import draw_sigmas, squared_error
from steadytrain.diffusion.prompts import SD3Prompts
from steadytrain.diffusion.publishing import finish_image_run
from steadytrain.diffusion.sd3_rescue import CLIP_ROLES, rescue_text_encoders
from steadytrain.diffusion.validation import Validator

IMAGE_STREAM_LAYERS = ("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0")
TEXT_STREAM_LAYERS = ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj", "attn.to_add_out")


@dataclass(kw_only=True)
class SubjectOptions(BaseOptions):
    """The subject, and prior preservation."""

    instance_prompt: str = option(MISSING, "The prompt for pictures without a caption, as in 'a photo of sks dog'.")
    instance_data_dir: str | None = option(None, "A folder of pictures of the subject.")
    repeats: int = option(1, "How often an epoch shows each of them.", at_least=1)
    with_prior_preservation: bool = option(
        False, "Also train on pictures of the subject's class, lest it be forgotten."
    )
    class_data_dir: str | None = option(None, "The folder of those pictures. Missing ones are generated into it.")
    class_prompt: str | None = option(None, "Their prompt, as in 'a photo of a dog'.")
    num_class_images: int = option(100, "How many of them to use.", at_least=1)
    prior_loss_weight: float = option(1.0, "Weight of their loss.", at_least=0)
    sample_batch_size: int = option(4, "How many to generate at a time on each device.", at_least=1)
    prior_generation_precision: str | None = option(
        None, "Precision for generating them; fp16 on a GPU if unset.", choices=("no", "fp32", "fp16", "bf16")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.with_prior_preservation:
            unused = ("class_data_dir", "class_prompt", "num_class_images", "prior_loss_weight", "sample_batch_size")
            self.note_unused("without --with_prior_preservation", *unused, "prior_generation_precision")
        elif not self.class_data_dir or self.class_prompt is None:
            raise InputError("--with_prior_preservation needs --class_data_dir and --class_prompt.")


@dataclass(kw_only=True)
class Options(SubjectOptions, ImageAdapterOptions, ImageOptions):
    """Stable Diffusion 3."""

    train_text_encoder: bool = option(False, "Adapt both CLIP encoders as well. T5 stays frozen.")
    text_encoder_lr: float = option(5e-6, "The rate for those encoders; 0 means --learning_rate.", at_least=0)
    adam_weight_decay_text_encoder: float = option(1e-3, "Their weight decay.", at_least=0)
    recover_checkpoint: bool = option(False, "Resume from what survives in a checkpoint that has lost text encoders.")
    max_sequence_length: int = option(77, "Tokens that T5 reads of a prompt.", at_least=1, at_most=512)
    lora_blocks: str | None = option(None, "Numbers of the transformer blocks to adapt, joined by commas.")
    upcast_before_saving: bool = option(False, "Not needed: the adapter is always saved in float32.")

    weighting_scheme: str = option(
        "logit_normal",
        "How noise levels are drawn or weighted.",
        choices=("sigma_sqrt", "logit_normal", "mode", "cosmap"),
    )
    logit_mean: float = option(0.0, "Centre of the 'logit_normal' scheme.")
    logit_std: float = option(1.0, "Spread of the 'logit_normal' scheme.", at_least=0)
    mode_scale: float = option(1.29, "How strongly the 'mode' scheme favours middle levels.")
    precondition_outputs: int = option(1, "1 measures the error in the clean latents, 0 in the velocity.")

    optimizer: str = option("AdamW", "AdamW, or Prodigy, which finds its own rate and needs prodigyopt.")
    prodigy_beta3: float | None = option(None, "Decay of Prodigy's step size estimate; the root of beta2 if unset.")
    prodigy_decouple: bool = option(True, "Apply Prodigy's weight decay apart from the gradient.")
    prodigy_use_bias_correction: bool = option(True, "Correct the bias of Prodigy's moments.")
    prodigy_safeguard_warmup: bool = option(True, "Keep a warm-up from inflating Prodigy's step size.")

    output_dir: str = "sd3-dreambooth"
    caption_column: str | None = None
    image_interpolation_mode: str = "bilinear"
    train_batch_size: int = 4
    num_train_epochs: float = 1
    adam_weight_decay: float = 1e-4
    validation_epochs: int = 50
    validation_inference_steps: int = 28
    tracker_project_name: str = "dreambooth-sd3-lora"

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.instance_data_dir is None) == (self.dataset_name is None):
            raise InputError("Give either --instance_data_dir or --dataset_name.")
        if self.optimizer.lower() not in ("adamw", "prodigy"):
            raise InputError(f"--optimizer must be AdamW or Prodigy, not {self.optimizer!r}.")
        if self.optimizer.lower() == "prodigy":
            import_extra("prodigyopt", "--optimizer prodigy")
            self.note_unused("with Prodigy", "use_8bit_adam", "text_encoder_lr")
            self.use_8bit_adam = False
            if self.learning_rate <= 0.1:
                warn(f"Prodigy expects a --learning_rate near 1; at {self.learning_rate} it will hardly learn.")
        else:
            self.note_unused("with AdamW", *(name for name in vars(self) if name.startswith("prodigy_")))
        if not self.train_text_encoder:
            self.note_unused("without --train_text_encoder", "text_encoder_lr", "adam_weight_decay_text_encoder")
        unused = {"logit_mean": "logit_normal", "logit_std": "logit_normal", "mode_scale": "mode"}
        others = [name for name, scheme in unused.items() if scheme != self.weighting_scheme]
        self.note_unused(f"with --weighting_scheme {self.weighting_scheme}", *others)
        self.note_unused("as the adapter is always saved in float32", "upcast_before_saving")


def chosen_blocks(options: Options, depth: int) -> list[str]:
    numbers = split_commas(options.lora_blocks)
    if not all(number.isdecimal() and int(number) < depth for number in numbers):
        raise InputError(f"--lora_blocks takes numbers from 0 to {depth - 1}, not {options.lora_blocks!r}.")
    return [f"transformer_blocks.{int(number)}" for number in numbers]


def create_optimizer(adapters: Adapters, options: Options) -> torch.optim.Optimizer:
    """Give each role a parameter group, so that the text encoders can have their own rate and decay."""
    is_prodigy = options.optimizer.lower() == "prodigy"
    groups: list[dict[str, Any]] = [{"params": adapters.parameters_of(role)} for role in adapters.models]
    for group in groups[1:]:
        group["weight_decay"] = options.adam_weight_decay_text_encoder
        if options.text_encoder_lr and not is_prodigy:
            group |= {"lr": options.text_encoder_lr, "unscaled": True}
    if not is_prodigy:
        return create_adamw(groups, options)
    return import_extra("prodigyopt", "--optimizer prodigy").Prodigy(
        groups,
        lr=options.learning_rate,
        betas=(options.adam_beta1, options.adam_beta2),
        beta3=options.prodigy_beta3,
        weight_decay=options.adam_weight_decay,
        eps=options.adam_epsilon,
        decouple=options.prodigy_decouple,
        use_bias_correction=options.prodigy_use_bias_correction,
        safeguard_warmup=options.prodigy_safeguard_warmup,
    )


def add_class_images(run: Run, options: Options, base: BaseModel) -> ImageSet | None:
    """Return the class images, after generating those that the folder lacks."""
    folder = ClassImages(options, options.class_data_dir or "", options.class_prompt or "", options.num_class_images)
    present = folder.open()
    if options.dry_run:
        say(f"A real run would first generate {options.num_class_images - len(present or ())} class images.")
        return present
    dtype = COMPUTE_DTYPES[options.prior_generation_precision or ("fp32" if run.device.type == "cpu" else "fp16")]
    prompts = SD3Prompts(run, base, options.max_sequence_length)
    return folder.open() if folder.generate_missing(run, base, prompts, dtype, options.sample_batch_size) else present


def main(options: Options) -> None:
    """Train a DreamBooth LoRA adapter for Stable Diffusion 3 or 3.5."""
    with Run(options) as run:
        # Everything that can be checked is checked before a model loads.
        adapters = Adapters(options, run.seed, run.resumed)
        rescue_text_encoders(run, adapters, options.train_text_encoder, options.recover_checkpoint)
        adapters.require_roles(["transformer", *CLIP_ROLES] if options.train_text_encoder else ["transformer"])
        images = open_training_set(
            options, options.instance_data_dir, "--instance_data_dir", options.instance_prompt, options.class_data_dir
        )
        images = check_images(images, skip_bad=options.skip_bad_samples)
        base = BaseModel(options, "StableDiffusion3Pipeline")
        scheduler = FlowMatchEulerDiscreteScheduler.from_config(base.config("scheduler"))
        depth = base.config("transformer")["num_layers"]
        chosen, blocks = split_commas(options.lora_layers), chosen_blocks(options, depth)
        adapters.check_fit("transformer", lambda: base.outline("transformer"), chosen)
        data = arrange_image_data(images, base, options.repeats, options.instance_prompt)
        if options.with_prior_preservation:
            data.training.class_images = add_class_images(run, options, base)
            data.training.prior_weight = options.prior_loss_weight
        run.plan(data.training)
        if options.dry_run:
            return write_contact_sheet(run, data)

        # T5 does all its work into the cache and leaves, before the transformer loads.
        prompts = SD3Prompts(run, base, options.max_sequence_length)
        clips = {clip.role: clip.for_training() for clip in prompts.clips if options.train_text_encoder}
        prompts.encode_ahead(data.captions_ahead(run))
        codec = LatentCodec(run, base)
        codec.serve(data)

        transformer = load_frozen_denoiser(run, base, "transformer", options.quantize_base)
        # The last block's text tokens are only attended to; what they would ask is thrown away.
        unread = f"transformer_blocks.{depth - 1}.attn.add_q_proj"
        layers = IMAGE_STREAM_LAYERS + TEXT_STREAM_LAYERS
        adapters.attach("transformer", transformer, layers, chosen, idle=[unread], within=blocks)
        for role, clip in clips.items():
            adapters.attach(role, clip, CLIP_ATTENTION_LAYERS)
        run.prepare(adapters, create_optimizer(adapters, options))

        def loss_of(batch: ImageBatch) -> torch.Tensor:
            latents = codec.encode(batch)
            noise = batch.noise_like(latents)
            scheme = options.weighting_scheme
            sigmas = draw_sigmas(batch, scheduler, scheme, options.logit_mean, options.logit_std, options.mode_scale)
            sigmas = sigmas.to(run.device, non_blocking=True)
            text = prompts.encode(batch.captions)

            # Rectified flow: the model sees a point on the line from image to noise, and tells the line's direction.
            noisy = torch.lerp(latents, noise, sigmas.view(-1, 1, 1, 1))
            velocity = transformer(
                noisy,
                timestep=sigmas * scheduler.config.num_train_timesteps,
                encoder_hidden_states=text.tokens,
                pooled_projections=text.pooled,
            ).sample
            errors = squared_error(velocity, noise - latents)
            if options.precondition_outputs:
                errors = errors * sigmas**2  # the error of the clean latents, noisy - sigma * velocity
            return batch.mean(errors * compute_loss_weighting_for_sd3(scheme, sigmas))

        validator = Validator(run, data, loss_of, Painter(base, transformer, prompts, codec))
        validator.check()
        for step in run.steps():
            for batch in step:
                run.backward(loss_of, batch)
            run.update()  # check, clip, step, log, checkpoint
            validator.check()

        finish_image_run(run, options, validator, trigger=options.instance_prompt)


if __name__ == "__main__":
    run_script(main, Options, __doc__)
