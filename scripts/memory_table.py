"""Forecast every image trainer on the published models' configs, and print the table of docs/memory.md.

    python scripts/memory_table.py
    python scripts/memory_table.py --rows "FLUX.1 LoRA"

It needs no weights, no GPU and no network.
"""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmark import print_markdown
from memory_models import CAPTION, write_configs, write_squares

from steadytrain.api import parse_options
from steadytrain.diffusion.forecast.process import simulations
from steadytrain.diffusion.forecast.report import CARD_SIZES
from steadytrain.diffusion.forecast.savers import Advice, room_on

# The model, its trainer, and the side of the images that it was made for.
TABLE_ROWS = {
    "SD 1.5 LoRA": ("SD 1.5", "text_to_image.train_text_to_image_lora", 512),
    "SD 1.5, whole UNet": ("SD 1.5", "text_to_image.train_text_to_image", 512),
    "SD 1.5 ControlNet": ("SD 1.5", "controlnet.train_controlnet", 512),
    "SDXL LoRA": ("SDXL", "text_to_image.train_text_to_image_lora_sdxl", 1024),
    "SDXL DreamBooth": ("SDXL", "dreambooth.train_dreambooth_lora_sdxl", 1024),
    "SD3 Medium LoRA": ("SD3 Medium", "dreambooth.train_dreambooth_lora_sd3", 1024),
    "SD3.5 Large LoRA": ("SD3.5 Large", "dreambooth.train_dreambooth_lora_sd3", 1024),
    "FLUX.1 LoRA": ("FLUX.1", "dreambooth.train_dreambooth_lora_flux", 1024),
    "FLUX.2 klein 4B LoRA": ("FLUX.2 klein 4B", "dreambooth.train_dreambooth_lora_flux2_klein", 1024),
    "FLUX.2 klein 9B LoRA": ("FLUX.2 klein 9B", "dreambooth.train_dreambooth_lora_flux2_klein", 1024),
    "Qwen-Image LoRA": ("Qwen-Image", "dreambooth.train_dreambooth_lora_qwen_image", 1024),
    "Z-Image LoRA": ("Z-Image", "dreambooth.train_dreambooth_lora_z_image", 1024),
}
SHORT_NAMES = {
    "gradient_checkpointing": "C",
    "gradient_checkpointing_fraction": "C {}",
    "offload_modulation": "M",
    "use_8bit_adam": "A",
    "quantize_base": "{}",
    "resolution": "{} px",
}


def table_cell(advice: Advice | None) -> str:
    if advice is None:
        return "no"
    names = [SHORT_NAMES.get(name, f"{name} {{}}").format(value) for name, value in advice.flags.items()]
    return f"{', '.join(names)} ({advice.peak / 1e9:.1f})" if names else "yes"


def script_and_options(title: str, folder: Path, *changes: str) -> tuple[Any, Any]:
    model, trainer, side = TABLE_ROWS[title]
    script, pictures = importlib.import_module(f"steadytrain.examples.{trainer}"), write_squares(folder / "pictures")
    flags = [f"--pretrained_model_name_or_path={write_configs(model, folder / 'model')}", f"--resolution={side}"]
    flags += ["--mixed_precision=bf16", "--train_batch_size=1", f"--cache_dir={folder / 'cache'}"]
    if trainer.startswith("dreambooth"):
        flags += [f"--instance_data_dir={pictures}", f"--instance_prompt={CAPTION}"]
    else:
        flags += [f"--train_data_dir={pictures}"]
    return script, parse_options(script.Options, [*flags, *changes])


def table_row(title: str, folder: Path) -> list[str]:
    script, options = script_and_options(title, folder)
    with simulations(script.main, options) as forecaster:
        peak = forecaster.given().peak
        cells = [table_cell(forecaster.least_costly(room_on(size * 2**30))) for size in CARD_SIZES]
    return [title, str(options.resolution), f"{peak / 1e9:.1f}", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=TABLE_ROWS, default=list(TABLE_ROWS), metavar="ROW")
    importlib.import_module("torch.distributed._tools.mem_tracker")  # once, rather than for each row
    rows = []
    for title in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(table_row(title, Path(folder)))
        print(*rows[-1], sep=" | ", file=sys.stderr)
    print_markdown(["Trainer", "Pixels", "Forecast GB", *(f"{size} GB" for size in CARD_SIZES)], rows)


if __name__ == "__main__":
    main()
