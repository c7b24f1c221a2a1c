"""DreamBooth: a subject's pictures under one prompt, and pictures of its class so that the class is not forgotten."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass
from typing import Any, ClassVar

import torch
from diffusers.training_utils import free_memory
from PIL import Image

from steadytrain.core.console import say, warn
from steadytrain.core.errors import InputError, NumericalError
from steadytrain.core.loop.run import Run
from steadytrain.core.models.precision import COMPUTE_DTYPES
from steadytrain.core.options.fields import Ignored, option
from steadytrain.core.options.shared import MOST_STEPS
from steadytrain.diffusion.class_images import ClassImages
from steadytrain.diffusion.data.check import check_images
from steadytrain.diffusion.data.columns import ExtraColumns
from steadytrain.diffusion.data.opening import open_training_set
from steadytrain.diffusion.data.sources import ImageSet
from steadytrain.diffusion.data.splits import ImageData, split_image_data
from steadytrain.diffusion.encoders.text import encode_captions_ahead
from steadytrain.diffusion.families.family import Family
from steadytrain.diffusion.options import ImageAdapterOptions, ImageOptions, TextEncoderOptions
from steadytrain.diffusion.pretrained.placement import load_quantized
from steadytrain.diffusion.trainers.caption_limit import caption_limit

LEAST_STEPS = 500  # one epoch of a few photos teaches nothing


@dataclass(kw_only=True)
class DreamBoothOptions(TextEncoderOptions, ImageAdapterOptions, ImageOptions):
    """The subject, and prior preservation."""

    IGNORED_FLAGS: ClassVar[Mapping[str, str | Ignored]] = {
        "upcast_before_saving": Ignored("the adapter is always saved in float32")
    }

    instance_prompt: str = option(MISSING, "The prompt for pictures without a caption, as in 'a photo of sks dog'.")
    instance_data_dir: str | None = option(
        None, "A folder of pictures of the subject.", replaces=("dataset_name", "dataset_config_name")
    )
    caption_files: bool = option(
        True, "Read the data's own captions, and put that prompt before any that lacks it.", formerly=False
    )
    repeats: int = option(1, "How often an epoch shows each picture.", at_least=1, at_most=1_000_000)
    with_prior_preservation: bool = option(
        False, "Also train on pictures of the subject's class, lest it be forgotten."
    )
    class_data_dir: str | None = option(None, "The folder of those pictures. Missing ones are generated into it.")
    class_prompt: str | None = option(None, "Their prompt, as in 'a photo of a dog'.")
    num_class_images: int = option(100, "How many of them to use.", at_least=0, at_most=1_000_000)
    prior_loss_weight: float = option(1.0, "Weight of their loss.", at_least=0)
    sample_batch_size: int = option(4, "How many to generate at a time on each device.", at_least=1, per_launch=True)
    prior_generation_precision: str | None = option(
        None,
        "Precision for generating them; else the run's if that is half, else fp16 on a GPU.",
        choices=("no", "fp32", "fp16", "bf16"),
    )

    text_encoder_lr: float = option(
        5e-6, "Their learning rate; 0 means --learning_rate.", at_least=0, group="The text encoders"
    )
    adam_weight_decay_text_encoder: float = option(1e-3, "Their weight decay.", at_least=0)

    caption_column: str | None = None
    train_batch_size: int = 4
    num_train_epochs: float = option(
        1,
        f"Passes over the data. If no length is given, a run also takes at least {LEAST_STEPS} steps.",
        at_least=0,
        at_most=MOST_STEPS,
        replaces=("max_train_steps",),
        formerly=1,
    )
    adam_weight_decay: float = 1e-4
    validation_epochs: int = 50

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.instance_data_dir is None) == (self.dataset_name is None):
            raise InputError("Give either --instance_data_dir or --dataset_name.")
        if not self.train_text_encoder:
            self.note_unused("without --train_text_encoder", "adam_weight_decay_text_encoder")
        if not self.with_prior_preservation:
            unused = ("class_data_dir", "class_prompt", "num_class_images", "prior_loss_weight", "sample_batch_size")
            self.note_unused("without --with_prior_preservation", *unused, "prior_generation_precision")
        elif not self.class_data_dir or self.class_prompt is None:
            raise InputError("--with_prior_preservation needs --class_data_dir and --class_prompt.")
        elif not self.num_class_images:
            raise InputError("--with_prior_preservation needs --num_class_images of at least 1.")

    @property
    def subject_prompt(self) -> str | None:
        return self.instance_prompt

    @property
    def reads_caption_files(self) -> bool:
        return self.caption_files and self.caption_column is None

    def resolve_length(self, steps_per_epoch: int) -> dict[str, Any]:
        is_open = self.max_train_steps is None and self.num_train_epochs == 1 and "num_train_epochs" not in self.given
        return {"max_train_steps": LEAST_STEPS} if is_open and steps_per_epoch < LEAST_STEPS else {}

    def group_settings(self, role: str) -> dict[str, Any]:
        decay = {"weight_decay": self.adam_weight_decay_text_encoder} if role.startswith("text_encoder") else {}
        return decay | super().group_settings(role)


def open_dreambooth_data(run: Run, model: Family, extra: ExtraColumns = ImageSet.extra) -> ImageData:
    """Open and check the subject's images. With prior preservation, generate the class images that are missing."""
    options: DreamBoothOptions = model.options
    sizes = model.training_sizes(options)
    images = open_training_set(options, options.instance_data_dir, "--instance_data_dir", options.class_data_dir, extra)
    images = check_images(images, options, caption_limit(model), needs_a_mask=True)
    prior = (lambda: open_class_images(run, model)) if options.with_prior_preservation else None
    return split_image_data(images, options, sizes, options.repeats, prior, options.prior_loss_weight)


def open_class_images(run: Run, model: Family) -> ImageSet | None:
    options: DreamBoothOptions = model.options
    folder = ClassImages(
        options,
        options.class_data_dir or "",
        options.class_prompt or "",
        options.num_class_images,
        lambda: [] if options.dry_run else model.pipeline.weight_files(model.denoiser_role),
    )
    present = folder.open()
    if options.dry_run:
        say(f"A real run would first generate {options.num_class_images - len(present or ())} class images.")
        return present
    # Unless it is asked for, the model takes no more memory here than it will in training.
    usual = torch.float16 if run.dtype == torch.float32 and run.device.type != "cpu" else run.dtype
    dtype = COMPUTE_DTYPES.get(options.prior_generation_precision or "", usual)

    def load(dtype: torch.dtype) -> Callable[..., list[Image.Image]]:
        encode_captions_ahead(model.encoders.values(), [options.class_prompt or "", ""])
        denoiser = load_quantized(model.pipeline, model.denoiser_role, dtype, options.quantization, run.device)
        if dtype == torch.float16:
            model.fit_into_fp16(denoiser)
        return functools.partial(model.generate_with, run.runtime.place(denoiser))

    def fill(dtype: torch.dtype) -> ImageSet | None:
        has_added = folder.fill(run, functools.partial(load, dtype), dtype, options.sample_batch_size)
        return folder.open() if has_added else present

    if dtype != torch.float16:
        return fill(dtype)
    with contextlib.suppress(NumericalError):
        return fill(dtype)
    warn("The model overflows in fp16, so the other class images are generated in float32.")
    free_memory()
    return fill(torch.float32)
