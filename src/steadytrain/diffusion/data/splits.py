"""A run's images for training, and those set aside for evaluation."""

import itertools
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from steadytrain.core.console import say, with_progress
from steadytrain.core.data.held_out import choose_held_out
from steadytrain.core.loop.run import Run
from steadytrain.core.randomness import derive_seed
from steadytrain.diffusion.data import check
from steadytrain.diffusion.data.crops import Size
from steadytrain.diffusion.data.dataset import EvaluationImages, TrainingImages
from steadytrain.diffusion.data.decode import BadImageError
from steadytrain.diffusion.data.folders import open_image_folder
from steadytrain.diffusion.data.sources import ImageSet, unless_bad
from steadytrain.diffusion.data.streamed import StreamedImages
from steadytrain.diffusion.options import ImageOptions

TRAINING_IMAGES_EVALUATED = 4
MOST_CAPTIONS_AHEAD = 10_000


class ImageData(NamedTuple):
    training: TrainingImages | StreamedImages
    evaluation: EvaluationImages | None

    def captions_ahead(self, run: Run) -> list[str] | None:
        """List every text that the run will encode, or return None if there are too many to wait for."""
        if isinstance(self.training, StreamedImages):
            return None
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


def split_image_data(
    images: ImageSet,
    options: ImageOptions,
    sizes: list[Size],
    repeats: int = 1,
    open_class_images: Callable[[], ImageSet | None] | None = None,
    prior_weight: float = 0.0,
) -> ImageData:
    """Choose the images on which `eval_loss` is measured, and give each image one of the sizes."""
    if options.folder_repeats and all(images.repeats(index) == 1 for index in range(len(images))):
        say("--folder_repeats repeats nothing, as no folder's name has a count above 1, as 10_name does.")
    held_out, is_unseen = None, bool(options.eval_fraction)
    if options.eval_data_dir:
        held_out = open_image_folder(options.eval_data_dir, "--eval_data_dir", options, images.extra)
        held_out = check.check_images(held_out, options)
        if not (is_unseen := _count_shared(held_out, images) < len(held_out) / 2):
            say("Most images of --eval_data_dir are also trained on, so eval_loss will not show overfitting.")
    elif options.eval_fraction:
        held = np.sort(_held_out_rows(images, options.eval_fraction, options.eval_split == "position"))
        held_out, images = images.select(held), images.select(np.delete(np.arange(len(images)), held))
        say(f"Holding out {len(held_out):,} of the images for eval_loss.")
    elif options.eval_steps:
        held_out = images.select(np.unique(np.linspace(0, len(images) - 1, TRAINING_IMAGES_EVALUATED).astype(int)))
        say(f"eval_loss uses {len(held_out)} training images. --eval_data_dir or --eval_fraction holds some out.")

    if options.cache_latents and not options.center_crop:
        say("--cache_latents: each image keeps one crop for the whole run, which trades variety for speed.")
    evaluation = EvaluationImages(held_out, options, sizes, is_unseen) if held_out else None
    class_images = open_class_images() if open_class_images else None  # last, as it may have to generate them
    return ImageData(TrainingImages(images, options, sizes, repeats, class_images, prior_weight), evaluation)


def _count_shared(few: ImageSet, many: ImageSet) -> int:
    """Count the images of `few` that `many` has too. Of a large set, only files with one of their names are read."""
    rows: Iterable[int] = range(len(many))
    if len(many) > check.MAX_IMAGES_CHECKED_AT_START:
        names = {PurePath(few.name(index)).name for index in range(len(few))}
        rows = (index for index in range(len(many)) if PurePath(many.name(index)).name in names)
    trained = set(map(unless_bad(many.identity), rows)) - {None}
    return sum(key in trained for key in map(unless_bad(few.identity), range(len(few))))


def _held_out_rows(images: ImageSet, fraction: float, by_position: bool) -> np.ndarray:
    if by_position and len(images) > 1:
        order = np.random.default_rng(derive_seed("held out")).permutation(len(images))
        return order[: max(1, min(round(fraction * len(images)), len(images) - 1))]
    identities = map(unless_bad(images.identity), with_progress(range(len(images)), "Choosing held-out images"))
    return choose_held_out(identities, fraction, "Add images, or replace it with --eval_data_dir.")
