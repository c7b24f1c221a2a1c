"""Open and check a run's images, and set some aside for evaluation, all before any model loads."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from steadytrain.core.console import first_few, say, with_progress
from steadytrain.core.data.held_out import choose_held_out
from steadytrain.core.data.media_folder import prefixes_inside
from steadytrain.core.errors import InputError
from steadytrain.core.files import real_path
from steadytrain.core.loop.run import Run
from steadytrain.core.randomness import derive_seed
from steadytrain.diffusion.data.buckets import bucket_sizes
from steadytrain.diffusion.data.captions import CaptionLimit
from steadytrain.diffusion.data.check import check_training_images
from steadytrain.diffusion.data.columns import ExtraColumns
from steadytrain.diffusion.data.crops import Size
from steadytrain.diffusion.data.dataset import EvaluationImages, TrainingImages
from steadytrain.diffusion.data.decode import BadImageError
from steadytrain.diffusion.data.folders import open_image_folder
from steadytrain.diffusion.data.hf_dataset import open_image_dataset
from steadytrain.diffusion.data.sources import ImageSet, unless_bad
from steadytrain.diffusion.grids import contact_sheet
from steadytrain.diffusion.options import ImageOptions, TextToImageOptions

TRAINING_IMAGES_EVALUATED = 4
CONTACT_SHEET_SAMPLES = 24
MOST_CAPTIONS_AHEAD = 10_000


class ImageData(NamedTuple):
    training: TrainingImages
    evaluation: EvaluationImages | None

    def captions_ahead(self, run: Run) -> list[str] | None:
        """List every text that the run will encode, or return None if there are too many to wait for."""
        options = self.training.options
        draws = list(itertools.islice(run.upcoming_draws(), MOST_CAPTIONS_AHEAD + 1))
        # By the whole run and not by what is left of it, so that a resumed run encodes in the same batches.
        shown = run.progress.total_steps * run.progress.plan.step_size
        if (shown if options.shuffle_caption else min(len(self.training.images), shown)) > MOST_CAPTIONS_AHEAD:
            return None
        try:
            if len(draws) <= MOST_CAPTIONS_AHEAD:
                captions = self.training.captions_of(draws)
            else:
                captions = self.training.all_captions()
        except BadImageError:
            return None  # it is reported when its turn comes
        captions += self.evaluation.all_captions() if self.evaluation else []
        prompts = options.sample_prompts + options.final_prompts
        return captions + ([*prompts, "", options.validation_negative_prompt or ""] if prompts else [])


def open_training_set(
    options: ImageOptions,
    folder: str | None,
    flag: str,
    default_caption: str | None = None,
    class_folder: str | None = None,
    extra: ExtraColumns = ImageSet.extra,
) -> ImageSet:
    """Open `--dataset_name`, inside which `folder` is then a directory, or else the folder."""
    if options.dataset_name is None:
        images = _open_folder(options, folder or "", flag, default_caption, extra)
    else:
        images = open_image_dataset(
            options.dataset_name,
            config_name=options.dataset_config_name,
            data_dir=folder,
            image_column=options.image_column,
            caption_column=options.caption_column,
            default_caption=default_caption,
            cache_dir=options.cache_dir,
            token=options.hub_token,
            extra=extra,
            text_encoding=options.data_encoding,
            folder_repeats=bool(options.folder_repeats),
        )
    root = real_path(Path(options.dataset_name or "", folder or "").expanduser())
    others = (options.output_dir, f"{options.output_dir}/samples", options.eval_data_dir, class_folder)
    return _without_folders(images, root, [Path(other).expanduser() for other in others if other])


def _without_folders(images: ImageSet, root: Path, folders: list[Path]) -> ImageSet:
    """Keep the run's own samples, and its class and held-out images, out of the training set that they lie in."""
    if not (prefixes := prefixes_inside(root, folders)):
        return images
    kept = [index for index in range(len(images)) if not images.name(index).startswith(prefixes)]
    if not kept:
        raise InputError(f"All images in {root} lie in {first_few(prefixes)}, which the run uses for other purposes.")
    return images.select(kept)


def open_captioned_images(
    options: TextToImageOptions, seed: int, extra: ExtraColumns = ImageSet.extra, limit: CaptionLimit | None = None
) -> ImageSet:
    """Return the checked images of a text-to-image run."""
    images = open_training_set(options, options.train_data_dir, "--train_data_dir", extra=extra)
    if options.max_train_samples:
        order = np.random.default_rng(derive_seed(seed, "subset")).permutation(len(images))
        images = images.select(np.sort(order[: options.max_train_samples]))
    return check_training_images(images, options, limit, needs_a_mask=True)


def split_image_data(
    images: ImageSet,
    options: ImageOptions,
    sizes: list[Size],
    repeats: int = 1,
    default_caption: str | None = None,
    open_class_images: Callable[[], ImageSet | None] | None = None,
    prior_weight: float = 0.0,
) -> ImageData:
    """Choose the images on which `eval_loss` is measured, and give each image one of the sizes."""
    if options.folder_repeats and all(images.repeats(index) == 1 for index in range(len(images))):
        say("--folder_repeats repeats nothing, as no folder's name has a count above 1, as 10_name does.")
    held_out = None
    if options.eval_data_dir:
        held_out = _open_folder(options, options.eval_data_dir, "--eval_data_dir", default_caption, images.extra)
        held_out = check_training_images(held_out, options)
    elif options.eval_fraction:
        held = np.sort(_held_out_rows(images, options.eval_fraction, options.eval_split == "position"))
        held_out, images = images.select(held), images.select(np.delete(np.arange(len(images)), held))
        say(f"Holding out {len(held_out):,} of the images for eval_loss.")
    elif options.eval_steps:
        held_out = images.select(np.unique(np.linspace(0, len(images) - 1, TRAINING_IMAGES_EVALUATED).astype(int)))
        say(f"eval_loss uses {len(held_out)} training images. --eval_data_dir or --eval_fraction holds some out.")

    if options.cache_latents and not options.center_crop:
        say("--cache_latents: each image keeps one crop for the whole run, which trades variety for speed.")
    evaluation = EvaluationImages(held_out, options, sizes) if held_out else None
    class_images = open_class_images() if open_class_images else None  # last, as it may have to generate them
    return ImageData(TrainingImages(images, options, sizes, repeats, class_images, prior_weight), evaluation)


def _held_out_rows(images: ImageSet, fraction: float, by_position: bool) -> np.ndarray:
    if by_position and len(images) > 1:
        order = np.random.default_rng(derive_seed("held out")).permutation(len(images))
        return order[: max(1, min(round(fraction * len(images)), len(images) - 1))]
    identities = map(unless_bad(images.identity), with_progress(range(len(images)), "Choosing held-out images"))
    return choose_held_out(identities, fraction, "Add images, or replace it with --eval_data_dir.")


def write_contact_sheet(run: Run, data: ImageData) -> None:
    """Draw the run's first samples exactly as the model would get them."""
    draws = itertools.islice(run.upcoming_draws(), min(CONTACT_SHEET_SAMPLES, len(data.training)))
    tiles = []
    for batch in (data.training.batch([draw]) for draw in draws):
        for row, (name, caption) in enumerate(zip(batch.names, batch.captions, strict=True)):
            shown = [(batch.pixels[row], caption)]
            shown += [] if batch.masks is None else [(batch.masks[row].expand(3, -1, -1), "its mask")]
            shown += [(batch.columns[column][row], f"its {column}") for column in data.training.images.extra.images]
            tiles += [(Image.fromarray(pixels.permute(1, 2, 0).numpy()), name, text) for pixels, text in shown]
    if tiles and run.ranks.is_main:
        path = Path(run.options.output_dir, "samples", "contact-sheet.png")
        path.parent.mkdir(exist_ok=True)
        contact_sheet(tiles).save(path)
        say(f"Dry run: nothing was trained. {path} shows what the model would see.")


def _open_folder(
    options: ImageOptions, folder: str, flag: str, default_caption: str | None, extra: ExtraColumns
) -> ImageSet:
    return open_image_folder(
        folder,
        extra=extra,
        flag=flag,
        image_column=options.image_column,
        caption_column=options.caption_column,
        default_caption=default_caption,
        text_encoding=options.data_encoding,
        folder_repeats=bool(options.folder_repeats),
    )


def training_sizes(options: ImageOptions, multiple: int, most_tokens_a_side: int | None) -> list[Size]:
    """List the sizes to train at, for a model that makes one token of `multiple` by `multiple` pixels."""
    for width, height in options.bucket_list:
        if width % multiple or height % multiple or not 0 < width * height <= 16384**2:
            raise InputError(f"A bucket of {height},{width} does not suit this model. Use multiples of {multiple}.")
    if options.bucket_list:
        return options.bucket_list
    longest_side = multiple * (most_tokens_a_side or options.resolution)
    resolution = options.resolution // multiple * multiple
    if not multiple <= resolution <= longest_side:
        limit = f"at least {multiple}" if resolution < multiple else f"at most {longest_side}"
        raise InputError(f"--resolution must be {limit} for this model, not {options.resolution}.")
    if resolution != options.resolution:
        say(f"--resolution {options.resolution} is rounded down to {resolution}, a multiple of {multiple}.")
    return bucket_sizes(resolution, multiple, longest_side) if options.aspect_buckets else [(resolution, resolution)]
