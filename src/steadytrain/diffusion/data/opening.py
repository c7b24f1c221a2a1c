"""Open a run's images as its flags say."""

from collections import Counter
from pathlib import Path

import numpy as np

from steadytrain.core.data.tally import Tally
from steadytrain.core.data.walk import folder_prefix
from steadytrain.core.errors import InputError
from steadytrain.core.randomness import derive_seed
from steadytrain.diffusion.data.captions import CaptionLimit
from steadytrain.diffusion.data.check import check_images
from steadytrain.diffusion.data.columns import ExtraColumns
from steadytrain.diffusion.data.folders import open_image_folder
from steadytrain.diffusion.data.hf_dataset import open_image_dataset, plain_image_folder
from steadytrain.diffusion.data.sources import ImageSet
from steadytrain.diffusion.options import ImageOptions, TextToImageOptions


def open_training_set(
    options: ImageOptions,
    folder: str | None,
    flag: str,
    class_folder: str | None = None,
    extra: ExtraColumns = ImageSet.extra,
) -> ImageSet:
    """Open `--dataset_name`, inside which `folder` is then a directory, or else the folder."""
    # The run's own samples, and its class and held-out images, may lie inside the training set.
    others = [options.output_dir, f"{options.output_dir}/samples", options.eval_data_dir, class_folder]
    others += getattr(options, "validation_image", None) or []
    without = [Path(name).expanduser() for name in others if name]
    if (name := options.dataset_name) is None:
        images = open_image_folder(folder or "", flag, options, extra, without)
    elif options.dataset_config_name in (None, "default") and (plain := plain_image_folder(name, folder)):
        images = open_image_folder(plain, "--dataset_name", options, extra, without)
    else:
        images = open_image_dataset(name, folder, options, extra)
    if options.data_rules > 1:
        _require_what_was_meant(images, options)
    return images


def open_captioned_images(
    options: TextToImageOptions, seed: int, extra: ExtraColumns = ImageSet.extra, limit: CaptionLimit | None = None
) -> ImageSet:
    """Return the checked images of a text-to-image run."""
    images = open_training_set(options, options.train_data_dir, "--train_data_dir", extra=extra)
    if options.max_train_samples:
        order = np.random.default_rng(derive_seed(seed, "subset")).permutation(len(images))
        images = images.select(np.sort(order[: options.max_train_samples]))
    return check_images(images, options, limit, needs_a_mask=True)


def _require_what_was_meant(images: ImageSet, options: ImageOptions) -> None:
    survey = images.survey()
    if survey.folder_names and options.folder_repeats is None:
        step = options.train_batch_size * options.gradient_accumulation_steps
        survey.folder_names.require_choice(
            Counter(folder_prefix(images.name(index)) for index in range(len(images))),
            lambda samples: options.max_train_steps is None and not options.resolve_length(samples // step),
        )
    if options.subject_prompt is not None and options.caption_column and len(survey.empty_captions) == len(images):
        raise InputError(
            f"--caption_column: no image in {images.description} has a '{options.caption_column}'. Give each a .txt "
            "or .json file of its name or a row in a metadata.csv, or leave the flag out."
            + Tally(survey.unread).lines("not read, ", 5)
        )
