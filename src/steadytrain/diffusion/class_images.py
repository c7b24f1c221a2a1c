"""Class images for prior preservation: generate those that are missing, then open them."""

import itertools
from pathlib import Path

import torch

from steadytrain.core.console import say, with_progress
from steadytrain.core.errors import InputError
from steadytrain.core.folder_walk import file_suffix, walk_folder
from steadytrain.core.folders import existing_folder
from steadytrain.core.precision import autocast_to
from steadytrain.core.randomness import derive_seed
from steadytrain.core.run import Run
from steadytrain.diffusion.base_model import BaseModel
from steadytrain.diffusion.frozen import return_memory
from steadytrain.diffusion.generating import Painter
from steadytrain.diffusion.image_files import IMAGE_SUFFIXES
from steadytrain.diffusion.image_options import ImageOptions
from steadytrain.diffusion.image_report import check_images
from steadytrain.diffusion.image_sets import ImageSet, open_image_folder
from steadytrain.diffusion.latents import LatentCodec
from steadytrain.diffusion.prompts import Prompts
from steadytrain.diffusion.validation import save_png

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
            str(self._folder), flag="--class_data_dir", caption_column=None, default_caption=self._prompt
        )
        images = images.select(range(min(len(images), self._count)))
        return check_images(images, skip_bad=self._options.skip_bad_samples)

    def generate_missing(
        self, run: Run, base: BaseModel, prompts: Prompts, dtype: torch.dtype, batch_size: int
    ) -> bool:
        """Let the base model paint what is missing, shared among the ranks. Returns whether anything was.

        A picture depends only on the prompt and its number, and appears whole, so an interrupted round just goes on.
        """
        numbers = run.ranks.on_main(self._missing_numbers)
        if not numbers:
            return False
        say(f"Generating {len(numbers)} class images in {self._folder}.")
        prompts.encode_ahead([self._prompt, ""])
        mine = numbers[run.ranks.index :: run.ranks.count]
        with run.ranks.together(), autocast_to(dtype, run.device):
            painter = Painter(base, base.load("transformer", dtype).to(run.device), prompts, LatentCodec(run, base))
            for first in run.time_limit.pace(with_progress(range(0, len(mine), batch_size), "Class images")):
                group = mine[first : first + batch_size]
                seeds = [derive_seed(self._prompt, number) for number in group]
                for number, image in zip(group, painter.paint(self._prompt, seeds, CLASS_IMAGE_STEPS), strict=True):
                    try:
                        save_png(image, self._path(number))
                    except OSError as error:
                        raise InputError(f"--class_data_dir: cannot write to {self._folder}: {error}.") from error
        del painter
        return_memory()
        return True

    def _path(self, number: int) -> Path:
        return self._folder / f"class-{number:05d}.png"

    def _present(self) -> int:
        listing = walk_folder(self._folder, IMAGE_SUFFIXES) if self._folder.is_dir() else ()
        return sum(file_suffix(name) in IMAGE_SUFFIXES for _, names in listing for name in names)

    def _missing_numbers(self) -> list[int]:
        unused = (number for number in itertools.count() if not self._path(number).exists())
        return list(itertools.islice(unused, max(0, self._count - self._present())))
