"""Training on pairs of images: the flags for the second image, and the ones that samples are made from."""

import math
from dataclasses import dataclass

from PIL import Image

from steadytrain.core.errors import InputError
from steadytrain.core.options.fields import option
from steadytrain.diffusion.data.crops import choose_view
from steadytrain.diffusion.data.decode import read_given_image
from steadytrain.diffusion.families.family import Family
from steadytrain.diffusion.generation import SampleSettings
from steadytrain.diffusion.options import TextToImageOptions


@dataclass(kw_only=True)
class PairedImageOptions(TextToImageOptions):
    """The second image."""

    conditioning_image_column: str = option("conditioning_image", "The column with the image that the model is given.")
    validation_image: list[str] | None = option(
        None, "Such images to generate samples from: one, or one a prompt.", per_launch=True
    )
    validation_prompt: list[str] | None = option(None, "Prompts for sample images: one, or one an image.")  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        images, prompts = len(self.validation_image or ()), len(self._prompts)
        if bool(images) != bool(prompts):
            raise InputError("Give --validation_image and --validation_prompt together: a sample needs one of each.")
        require_matching_counts(images, prompts)
        if self.conditioning_image_column == self.caption_column:
            raise InputError("--conditioning_image_column and --caption_column name the same column.")

    @property
    def sample_prompts(self) -> list[str]:
        return self._prompts * (len(self.validation_image or ()) if len(self._prompts) == 1 else 1)

    @property
    def hint_column(self) -> str | None:
        return self.conditioning_image_column if self.data_rules > 1 else None

    @property
    def _prompts(self) -> list[str]:
        return (self.validation_prompt or []) + (self.validation_prompts or [])


def require_matching_counts(images: int, prompts: int) -> None:
    if images != prompts and min(images, prompts) > 1:
        raise InputError(
            f"There are {images} of --validation_image and {prompts} of --validation_prompt. Give as many of "
            "each, or only one of either. A prompt of several words needs quotes."
        )


def open_validation_images(model: Family) -> list[Image.Image]:
    """Read `--validation_image`: one for each prompt, cropped in the middle to the samples' size.

    Without one, that is the training size nearest in shape.
    """
    options: PairedImageOptions = model.options
    images = []
    for name in options.validation_image or ():
        image = read_given_image(name, "--validation_image", None if options.hint_column else options.background_color)
        _, size = min(
            (abs(math.log(width / height * image.height / image.width)), (width, height))
            for width, height in model.training_sizes(options)
        )
        size = SampleSettings.of_validation(options).size or size
        images.append(choose_view(image.size, size, None, False).render(image, options.image_interpolation_mode))
    return images * (len(options.sample_prompts) if len(images) == 1 else 1)
