"""Class images for prior preservation: generate those that are missing, then open them."""

import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from diffusers.training_utils import free_memory
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from steadytrain.core.console import first_few, say, with_progress
from steadytrain.core.data.fingerprints import fingerprint_weights
from steadytrain.core.data.walk import file_suffix, walk_folder
from steadytrain.core.errors import InputError
from steadytrain.core.files import existing_folder, write_atomically
from steadytrain.core.loop.run import Run
from steadytrain.core.models.precision import autocast_to
from steadytrain.diffusion.data.check import check_images
from steadytrain.diffusion.data.decode import IMAGE_SUFFIXES
from steadytrain.diffusion.data.folders import open_image_folder
from steadytrain.diffusion.data.masks import MASK_ENDING
from steadytrain.diffusion.data.sources import ImageSet
from steadytrain.diffusion.options import ImageOptions
from steadytrain.diffusion.validation import image_seed

CLASS_IMAGE_STEPS = 28
RECORD_KEY = "steadytrain class image"  # in the PNG's own text, so that it stays with a picture that is moved
_OUR_NAME = re.compile(r"class-(\d{5,})\.png")


class _Record(NamedTuple):
    prompt: str | None
    base: str | None
    number: int  # with the prompt, it gives the seed


class ClassImages:
    """A folder that should hold `count` pictures of the class prompt.

    The user's own pictures there count too, and those that were generated for another prompt or base do not.
    `base_files` gives the denoiser's weights, or none in a run that does not fetch them.
    """

    def __init__(
        self, options: ImageOptions, folder: str, prompt: str, count: int, base_files: Callable[[], list[Path]]
    ) -> None:
        self._options, self._prompt, self._count, self._base_files = options, prompt, count, base_files
        self._folder = Path(folder).expanduser()
        if self._folder.is_file() or any(quote in folder for quote in '"\u201c\u201d\u2018\u2019'):
            existing_folder(folder, "--class_data_dir")

    def open(self) -> ImageSet | None:
        """Return the checked images that are there now."""
        images, numbers, others = self._survey()
        if others:
            say(f"Passing over class images that are not recorded as of this prompt and base: {first_few(others)}.")
        return check_images(images.select(list(numbers)), self._options) if images and numbers else None

    def fill(
        self, run: Run, load: Callable[[], Callable[..., list[Image.Image]]], dtype: torch.dtype, batch_size: int
    ) -> bool:
        """Generate what is missing, on all ranks, with the function that `load` gives. Returns whether anything was.

        A picture depends only on the prompt and its number, and appears whole, so an interrupted round just goes on.
        """
        numbers = run.ranks.on_main(lambda: list(zip(self._missing_numbers(), self._free_paths(), strict=False)))
        if not numbers:
            return False
        say(f"Generating {len(numbers)} class images in {self._folder}.")
        mine = numbers[run.ranks.index :: run.ranks.count]
        rounds = range(0, len(numbers[:: run.ranks.count]), batch_size)
        with run.loaded_ahead(load) as generate, autocast_to(dtype, run.device):
            for first in run.time_limit.pace(with_progress(rounds, "Class images")):
                group = mine[first : first + batch_size]
                seeds = [image_seed(self._prompt, number) for number, _ in group]
                seeds = seeds or [0]  # a sharded model takes all ranks in each round
                for (number, path), image in zip(group, generate(self._prompt, seeds, CLASS_IMAGE_STEPS), strict=False):
                    self._save(image, number, path)
        del generate
        free_memory()
        return True

    @cached_property
    def _base(self) -> str | None:
        return "".join(fingerprint_weights({"denoiser": files}).values()) if (files := self._base_files()) else None

    def _save(self, image: Image.Image, number: int, path: Path) -> None:
        (text := PngInfo()).add_text(RECORD_KEY, json.dumps(_Record(self._prompt, self._base, number)))
        image.save(encoded := io.BytesIO(), "PNG", pnginfo=text)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(path, encoded.getvalue(), durable=False)
        except OSError as error:
            raise InputError(f"--class_data_dir: cannot write to {self._folder}: {error}.") from error

    def _survey(self) -> tuple[ImageSet | None, dict[int, int | None], list[str]]:
        """Give the folder's images, the rows that fit with the numbers of those that we drew, and the others' names."""
        listing = walk_folder(self._folder, IMAGE_SUFFIXES) if self._folder.is_dir() else ()
        files = (name for _, names in listing for name in names if not name.lower().endswith(MASK_ENDING))
        if not any(file_suffix(name) in IMAGE_SUFFIXES for name in files):
            return None, {}, []
        images = open_image_folder(str(self._folder), "--class_data_dir", self._options, class_prompt=self._prompt)
        numbers: dict[int, int | None] = {}
        others = []
        for row in itertools.takewhile(lambda _: len(numbers) < self._count, range(len(images))):
            if not (record := self._record(images.name(row))):
                numbers[row] = None
            elif record.prompt == self._prompt and self._base in (record.base, None):
                numbers[row] = record.number
            else:
                others.append(images.name(row))
        return images, numbers, others

    def _record(self, name: str) -> _Record | None:
        """Tell how a picture was generated. The user's own have no record."""
        # A broken file is reported by the check.
        with suppress(Exception), Image.open(self._folder / name, formats=["PNG"]) as image:
            return _Record(*json.loads(image.info[RECORD_KEY]))
        if not (ours := _OUR_NAME.fullmatch(name)):
            return None
        # It is from before the records, and only a run that began then can be trusted to have drawn it.
        return _Record(self._prompt if self._options.data_rules == 1 else None, self._base, int(ours[1]))

    def _missing_numbers(self) -> list[int]:
        _, numbers, _ = self._survey()
        unused = itertools.filterfalse(set(numbers.values()).__contains__, itertools.count())
        return list(itertools.islice(unused, self._count - len(numbers)))

    def _free_paths(self) -> Iterator[Path]:
        paths = (self._folder / f"class-{place:05d}.png" for place in itertools.count())
        return itertools.filterfalse(Path.exists, paths)
