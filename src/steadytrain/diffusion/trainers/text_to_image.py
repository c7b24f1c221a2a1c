"""The data of a text-to-image run: images with their captions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from steadytrain.core.loop.run import Run
from steadytrain.diffusion.data.columns import ExtraColumns
from steadytrain.diffusion.data.opening import open_captioned_images
from steadytrain.diffusion.data.splits import ImageData, split_image_data
from steadytrain.diffusion.families.family import Family
from steadytrain.diffusion.options import TextToImageOptions
from steadytrain.diffusion.trainers.caption_limit import caption_limit


def open_text_to_image_data(
    run: Run,
    model: Family,
    columns: Mapping[str, Callable[[str], Any]] | None = None,
    image_columns: Sequence[str] = (),
    pixels: bool = False,
) -> ImageData:
    """Open and check the images, and set some aside for evaluation.

    `batch.columns` gets the `columns`, each as its type says, and the `image_columns`, cropped and flipped as the
    image is. With `pixels`, the loader reads `batch.pixels` ahead even where the latents are cached.
    """
    options: TextToImageOptions = model.options
    names = [image_columns] if isinstance(image_columns, str) else image_columns
    flags = {value: options.flag(name) for name, value in vars(options).items() if name.endswith("_column")}
    extra = ExtraColumns(columns or {}, {name: flags.get(name) for name in names})
    images = open_captioned_images(options, run.seed, extra, caption_limit(model))
    data = split_image_data(images, options, model.training_sizes(options))
    for samples in filter(None, data):
        samples.keeps_pixels = pixels
    return data
