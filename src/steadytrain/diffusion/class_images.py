"""Class images for prior preservation: generate those that are missing, then open them."""

import itertools
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image

from steadytrain.core.console import say, with_progress
from steadytrain.core.data.walk import file_suffix, walk_folder
from steadytrain.core.errors import InputError
from steadytrain.core.files import existing_folder
from steadytrain.core.loop.run import Run
from steadytrain.core.models.precision import autocast_to
from steadytrain.diffusion.data.check import check_training_images
from steadytrain.diffusion.data.decode import IMAGE_SUFFIXES
from steadytrain.diffusion.data.folders import open_image_folder
from steadytrain.diffusion.data.masks import MASK_ENDING
from steadytrain.diffusion.data.sources import ImageSet
from steadytrain.diffusion.options import ImageOptions
from steadytrain.diffusion.pretrained.placement import return_memory
from steadytrain.diffusion.validation import image_seed, save_png

CLASS_IMAGE_STEPS = 28


class ClassImages:
    """A folder that should hold `count` pictures of the class prompt. The user's own pictures there count too."""

    def __init__(self, options: ImageOptions, folder: str, prompt: str, count: int) -> None:
        self._options, self._prompt, self._count = options, prompt, count
        self._folder = Path(folder).expanduser()
        if self._folder.is_file() or any(quote in folder for quote in '"\u201c\u201d\u2018\u2019'):
            existing_folder(folder, "--class_data_dir")

    def open(self) -> ImageSet | None:
        """Return the checked images that are there now."""
        if not self._present():
            return None
        images = open_image_folder(
            str(self._folder),
            flag="--class_data_dir",
            caption_column=None,
            default_caption=self._prompt,
            caption_advice="all class images get --class_prompt",
        )
        images = images.select(range(min(len(images), self._count)))
        return check_training_images(images, self._options)

    def fill(
        self, run: Run, load: Callable[[], Callable[..., list[Image.Image]]], dtype: torch.dtype, batch_size: int
    ) -> bool:
        """Generate what is missing, on all ranks, with the function that `load` gives. Returns whether anything was.

        A picture depends only on the prompt and its number, and appears whole, so an interrupted round just goes on.
        """
        numbers = run.ranks.on_main(self._missing_numbers)
        if not numbers:
            return False
        say(f"Generating {len(numbers)} class images in {self._folder}.")
        mine = numbers[run.ranks.index :: run.ranks.count]
        rounds = range(0, len(numbers[:: run.ranks.count]), batch_size)
        with run.loaded_ahead(load) as generate, autocast_to(dtype, run.device):
            for first in run.time_limit.pace(with_progress(rounds, "Class images")):
                group = mine[first : first + batch_size]
                seeds = [self._seed(number) for number in group] or [0]  # a sharded model takes all ranks in each round
                for number, image in zip(group, generate(self._prompt, seeds, CLASS_IMAGE_STEPS), strict=False):
                    try:
                        save_png(image, self._path(number))
                    except OSError as error:
                        raise InputError(f"--class_data_dir: cannot write to {self._folder}: {error}.") from error
        del generate
        return_memory()
        return True

    def _seed(self, number: int) -> int:
        return image_seed(self._prompt, number)

    def _path(self, number: int) -> Path:
        return self._folder / f"class-{number:05d}.png"

    def _present(self) -> int:
        listing = walk_folder(self._folder, IMAGE_SUFFIXES) if self._folder.is_dir() else ()
        files = (name for _, names in listing for name in names if not name.lower().endswith(MASK_ENDING))
        return sum(file_suffix(name) in IMAGE_SUFFIXES for name in files)

    def _missing_numbers(self) -> list[int]:
        unused = (number for number in itertools.count() if not self._path(number).exists())
        return list(itertools.islice(unused, max(0, self._count - self._present())))
