"""The picture that a dry run leaves."""

import io
import itertools
from pathlib import Path

from PIL import Image

from steadytrain.core.console import say
from steadytrain.core.data.streams import Stream
from steadytrain.core.errors import InputError
from steadytrain.core.files import write_atomically
from steadytrain.core.loop.run import Run
from steadytrain.diffusion.data.splits import ImageData
from steadytrain.diffusion.grids import contact_sheet

CONTACT_SHEET_SAMPLES = 24


def write_contact_sheet(run: Run, data: ImageData) -> None:
    """Draw the run's first samples exactly as the model would get them."""
    count = len(data.training.images if isinstance(data.training, Stream) else data.training)
    draws = itertools.islice(run.upcoming_draws(), min(CONTACT_SHEET_SAMPLES, count))
    tiles = []
    for batch in (data.training.batch([draw]) for draw in draws):
        for row, (name, caption) in enumerate(zip(batch.names, batch.captions, strict=True)):
            shown = [(batch.pixels[row], caption)]
            shown += [] if batch.masks is None else [(batch.masks[row].expand(3, -1, -1), "its mask")]
            if batch.sources:
                shown.insert(0, (batch.sources.pixels[row], "its source"))
            elif row == 0:  # a class image has no further columns
                shown += [(batch.columns[column][row], f"its {column}") for column in data.training.images.extra.images]
            tiles += [(Image.fromarray(pixels.permute(1, 2, 0).numpy()), name, text) for pixels, text in shown]
    if tiles and run.ranks.is_main:
        path = Path(run.options.output_dir, "samples", "contact-sheet.png")
        contact_sheet(tiles).save(encoded := io.BytesIO(), "PNG")
        try:
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, encoded.getvalue(), durable=False)
        except OSError as error:
            raise InputError(
                f"Cannot write {path}: {error.strerror}. Make room, or use another --output_dir."
            ) from error
        say(f"Dry run: nothing was trained. {path} shows what the model would see.")
