"""Masks for the loss: an image's alpha channel, and a file of its name that ends in `-masklabel.png`."""

from collections.abc import Iterable

import numpy
from PIL import Image

from steadytrain.core.data.walk import fold_name
from steadytrain.diffusion.data.columns import PairedImage
from steadytrain.diffusion.data.decode import decode_alpha, decode_image, has_alpha

MASK_ENDING = "-masklabel.png"


def mask_files(names: Iterable[str]) -> dict[str, str]:
    """Pick out the masks, and file each under the `mask_stem` of its image."""
    return {fold_name(name[: -len(MASK_ENDING)]): name for name in names if name.lower().endswith(MASK_ENDING)}


def mask_stem(image_name: str) -> str:
    return fold_name(image_name.rpartition(".")[0])


def mask_layers(image: PairedImage, label: PairedImage | None) -> dict[str, PairedImage]:
    """Give the files that an image's mask is the product of, by the layer that `decode_mask` takes from each."""
    return ({"alpha": image} if has_alpha(image.data, image.name) else {}) | ({"label": label} if label else {})


def decode_mask(data: bytes, name: str, layer: str) -> Image.Image:
    """Give a grey image that is white where the loss counts. What is transparent in a label does not."""
    if layer == "alpha":
        return decode_alpha(data, name)
    return decode_image(data, name, (0, 0, 0), to_srgb=False).convert("L")


def mask_extremes(image: PairedImage, label: PairedImage | None) -> tuple[int, int]:
    """Give the darkest and the lightest value of an image's mask, or of its darker layer. No mask is all white."""
    layers = mask_layers(image, label).items()
    values = [numpy.asarray(decode_mask(data, name, layer)) for layer, (name, data) in layers] or [numpy.array(255)]
    return min(int(item.min()) for item in values), min(int(item.max()) for item in values)
