"""The data of a text-to-image run: images with their captions."""

from steadytrain.core.loop.run import Run
from steadytrain.diffusion.data.splits import ImageData, open_captioned_images, split_image_data
from steadytrain.diffusion.families.family import Family
from steadytrain.diffusion.options import TextToImageOptions


def open_text_to_image_data(run: Run, model: Family) -> ImageData:
    """Open and check the images, and set some aside for evaluation."""
    options: TextToImageOptions = model.options
    return split_image_data(open_captioned_images(options, run.seed), options, model.training_sizes(options))
