"""The data of a text-to-image run: images with their captions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from steadytrain.core.loop.run import Run
from steadytrain.diffusion.data.check import check_images
from steadytrain.diffusion.data.columns import ExtraColumns
from steadytrain.diffusion.data.dataset import TrainingImages
from steadytrain.diffusion.data.opening import open_captioned_images
from steadytrain.diffusion.data.splits import ImageData, split_image_data
from steadytrain.diffusion.data.streamed import StreamedImages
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
    if options.streaming:
        model.pipeline.cache = None  # its samples hardly recur, and would only push out those of other runs
    limit, sizes = caption_limit(model), model.training_sizes(options)
    if options.streaming:
        with run.ranks.together():
            stream = StreamedImages(options, run.seed, sizes, extra)
        first = check_images(stream.images, options, limit, needs_a_mask=True)
        return ImageData(stream, split_image_data(first, options, sizes).evaluation)
    data = split_image_data(open_captioned_images(options, run.seed, extra, limit), options, sizes)
    for samples in data:
        if isinstance(samples, TrainingImages):
            samples.keeps_pixels = pixels
    return data
