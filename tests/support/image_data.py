"""Open image folders as the trainers do, without a model or a run."""

from collections import Counter

import numpy as np
from PIL import Image

from steadytrain.core.options.parser import parse_options
from steadytrain.core.randomness import Draw
from steadytrain.diffusion.data.check import check_images
from steadytrain.diffusion.data.columns import ExtraColumns
from steadytrain.diffusion.data.opening import open_training_set
from steadytrain.diffusion.data.splits import split_image_data
from tests.support.training import as_flags, script_module


def write_folder(root, files):
    """Write a picture for each image's name, with its caption unless that is None, and any other file's text."""
    for number, (name, content) in enumerate(files.items()):
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Image.Image):
            content.save(path)
            continue
        if path.suffix.lower() in (".png", ".jpg"):
            shape = (16, 24, 3) if number % 2 == 0 else (24, 16, 3)
            Image.fromarray(np.random.default_rng(number).integers(0, 256, shape, dtype=np.uint8)).save(path)
            path = path.with_suffix(".txt")
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def opened(root, sizes=((16, 16),), trainer="lora", **settings):
    """`trainer` is 'lora', 'controlnet' or, for DreamBooth, 'sd3'."""
    data = {"instance_data_dir": root, "instance_prompt": "sks dog"} if trainer == "sd3" else {"train_data_dir": root}
    usual = {"pretrained_model_name_or_path": "none", "resolution": 16, "max_train_steps": 1}
    options = parse_options(script_module(trainer).Options, as_flags(usual | data | settings))
    extra = ExtraColumns(images={"conditioning_image": None} if trainer == "controlnet" else {})
    images = check_images(open_training_set(options, root and str(root), "--data", extra=extra), options)
    return split_image_data(images, options, list(sizes), getattr(options, "repeats", 1))


def epoch(samples):
    """Count each name and caption in one pass."""
    batches = [samples.batch([Draw(index, index)]) for index in range(len(samples))]
    return Counter((batch.names[0], batch.captions[0]) for batch in batches)
