"""Open a run's images as its flags say."""

from collections.abc import Sequence
from functools import partial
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
    others = (options.output_dir, f"{options.output_dir}/samples", options.eval_data_dir, class_folder)
    open_own = partial(open_folder, options, extra=extra, without=[Path(name).expanduser() for name in others if name])
    if (name := options.dataset_name) is None:
        images = open_own(folder or "", flag)
    elif options.dataset_config_name in (None, "default") and (plain := plain_image_folder(name, folder)):
        images = open_own(plain, "--dataset_name")
    else:
        images = open_image_dataset(
            name,
            config_name=options.dataset_config_name,
            data_dir=folder,
            image_column=options.image_column,
            caption_column=options.caption_column,
            caption_files=options.reads_caption_files,
            default_caption=options.subject_prompt,
            cache_dir=options.cache_dir,
            token=options.hub_token,
            extra=extra,
            text_encoding=options.text_encoding,
        )
    if options.data_rules > 1:
        _require_what_was_meant(images, options)
    return images


def open_folder(
    options: ImageOptions, folder: str, flag: str, extra: ExtraColumns, without: Sequence[Path] = ()
) -> ImageSet:
    return open_image_folder(
        folder,
        extra=extra,
        flag=flag,
        image_column=options.image_column,
        caption_column=options.caption_column,
        caption_files=options.reads_caption_files,
        default_caption=options.subject_prompt,
        text_encoding=options.data_encoding,
        folder_repeats=bool(options.folder_repeats),
        without=without,
        data_rules=options.data_rules,
    )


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
        # DreamBooth's default length is in steps.
        in_epochs = options.subject_prompt is None or "num_train_epochs" in options.given
        prefixes = {folder_prefix(images.name(index)) for index in range(len(images))}
        survey.folder_names.require_choice(prefixes, in_epochs and options.max_train_steps is None)
    if options.subject_prompt is not None and options.caption_column and len(survey.empty_captions) == len(images):
        raise InputError(
            f"--caption_column: no image in {images.description} has a '{options.caption_column}'. Give each a .txt "
            "or .json file of its name or a row in a metadata.csv, or leave the flag out."
            + Tally(survey.unread).lines("not read, ", 5)
        )
