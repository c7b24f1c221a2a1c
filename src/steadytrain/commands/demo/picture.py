"""The before-and-after picture, drawn by stock diffusers to show that the adapter needs nothing of ours."""

from collections.abc import Sequence
from pathlib import Path

import torch
from diffusers import StableDiffusionPipeline
from diffusers.utils.logging import disable_progress_bar
from PIL import Image

from steadytrain.commands.demo.shipped import DEMO_BASE_MODEL, DEMO_PROMPT, DEMO_TRAINING_PHOTOS
from steadytrain.core.lora.format import ADAPTER_FILE
from steadytrain.diffusion.grids import labelled_grid

DEMO_COLUMNS = 8
DEMO_TILE = 96


def load_demo_pipeline() -> StableDiffusionPipeline:
    disable_progress_bar()
    pipeline = StableDiffusionPipeline.from_pretrained(DEMO_BASE_MODEL)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def draw_demo_row(pipeline: StableDiffusionPipeline, prompt: str) -> list[Image.Image]:
    """Draw from the same seeds every time, so that two rows differ only by the prompt and the weights."""
    generators = [torch.Generator().manual_seed(seed) for seed in range(DEMO_COLUMNS)]
    # eta adds fresh noise at each step, which washes out the errors that so small a model makes on the way.
    drawn = pipeline([prompt] * DEMO_COLUMNS, generator=generators, num_inference_steps=30, guidance_scale=2.0, eta=1.0)
    return drawn.images


def before_and_after(adapter_dir: Path) -> Image.Image:
    """Show some training photographs, then the same prompt without and with the adapter."""
    photos = [Image.open(path).convert("RGB") for path in sorted(DEMO_TRAINING_PHOTOS.glob("*.png"))]
    pipeline = load_demo_pipeline()
    before = draw_demo_row(pipeline, DEMO_PROMPT)
    # Offline, diffusers wants the file's name even in a local folder.
    pipeline.load_lora_weights(adapter_dir, weight_name=ADAPTER_FILE)
    after = draw_demo_row(pipeline, DEMO_PROMPT)
    return labelled_grid(
        [
            (f"Training photographs ({DEMO_COLUMNS} of {len(photos)})", _enlarged_tiles(photos[:DEMO_COLUMNS])),
            (f'Before: "{DEMO_PROMPT}", from a base model that has never seen any', _enlarged_tiles(before)),
            ("After: the same prompt and seeds, with the adapter", _enlarged_tiles(after)),
        ]
    )


def _enlarged_tiles(images: Sequence[Image.Image]) -> list[Image.Image]:
    return [image.resize((DEMO_TILE, DEMO_TILE), Image.Resampling.BICUBIC) for image in images]
