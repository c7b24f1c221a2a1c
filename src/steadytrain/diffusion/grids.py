"""Pictures of pictures, with labels."""

import textwrap
from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

GRID_MARGIN = 8
LABEL_SIZE = 15
LABEL_LINE_HEIGHT = 19
SHEET_TILE = 224
SMALLEST_CELL = 128
SHEET_COLUMNS = 6


def labelled_grid(rows: Sequence[tuple[str, Sequence[Image.Image]]]) -> Image.Image:
    """Lay out rows of images, each under its label."""
    width = max(320, *(sum(image.width + GRID_MARGIN for image in images) + GRID_MARGIN for _, images in rows))
    labels = [_wrap_label(label, width - 2 * GRID_MARGIN, most_lines=3) for label, _ in rows]
    heights = [max(image.height for image in images) + GRID_MARGIN for _, images in rows]
    grid = Image.new("RGB", (width, GRID_MARGIN + sum(heights) + LABEL_LINE_HEIGHT * sum(map(len, labels))), "white")
    top = GRID_MARGIN
    for (_, images), lines, height in zip(rows, labels, heights, strict=True):
        top = _write_label(grid, lines, GRID_MARGIN, top, "black")
        left = GRID_MARGIN
        for image in images:
            grid.paste(image, (left, top))
            left += image.width + GRID_MARGIN
        top += height
    return grid


def comparison_grid(columns: Sequence[str], rows: Sequence[tuple[str, Mapping[int, Image.Image]]]) -> Image.Image:
    """Lay out rows of images by their columns, under the columns' labels. Images too small to judge are enlarged."""
    width, height = (max(sides) for sides in zip(*(item.size for _, row in rows for item in row.values()), strict=True))
    zoom = -(-SMALLEST_CELL // width)
    across = width * zoom + GRID_MARGIN

    def strip(row: Mapping[int, Image.Image]) -> Image.Image:
        joined = Image.new("RGB", (across * len(columns) - GRID_MARGIN, height * zoom), "white")
        for column, image in row.items():
            joined.paste(ImageOps.scale(image, zoom, Image.Resampling.NEAREST), (column * across, 0))
        return joined

    body = labelled_grid([(label, [strip(row)]) for label, row in rows])
    titles = [_wrap_label(title, width * zoom, most_lines=4) for title in columns]
    top = GRID_MARGIN + LABEL_LINE_HEIGHT * max(map(len, titles))
    grid = ImageOps.expand(body, (0, top, 0, 0), "#ddd")
    for column, lines in enumerate(titles):
        _write_label(grid, lines, GRID_MARGIN + column * across, GRID_MARGIN // 2, "black")
    return grid


def contact_sheet(tiles: Sequence[tuple[Image.Image, str, str]]) -> Image.Image:
    """Lay out images with their file names and captions, on a grey that shows where a white background ends."""
    columns = min(SHEET_COLUMNS, len(tiles))
    across, down = SHEET_TILE + GRID_MARGIN, SHEET_TILE + 5 * LABEL_LINE_HEIGHT + GRID_MARGIN
    sheet = Image.new("RGB", (columns * across + GRID_MARGIN, -(-len(tiles) // columns) * down + GRID_MARGIN), "#ddd")
    for place, (image, name, caption) in enumerate(tiles):
        left, top = GRID_MARGIN + place % columns * across, GRID_MARGIN + place // columns * down
        sheet.paste(ImageOps.pad(image, (SHEET_TILE, SHEET_TILE), Image.Resampling.BOX, "#ddd"), (left, top))
        top = _write_label(sheet, _wrap_label(name[-24:], SHEET_TILE, 1), left, top + SHEET_TILE, "#555")
        _write_label(sheet, _wrap_label(caption or "(empty caption)", SHEET_TILE, 4), left, top, "black")
    return sheet


def _label_font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's built-in font has no accented letters, so try the systems' usual ones first."""
    for name in ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf"):
        try:
            return ImageFont.truetype(name, LABEL_SIZE)
        except OSError:
            continue
    return ImageFont.load_default(LABEL_SIZE)


def _wrap_label(text: str, width: int, most_lines: int) -> list[str]:
    text, font = text[:2000].encode(errors="replace").decode(), _label_font()
    for characters in range(width // 6, 4, -2):
        lines = textwrap.wrap(text, characters, max_lines=most_lines, placeholder="...") or [""]
        if all(font.getlength(line) <= width for line in lines):
            break
    return lines


def _write_label(canvas: Image.Image, lines: Sequence[str], left: int, top: int, colour: str) -> int:
    """Write the lines, and return where they end."""
    pen, font = ImageDraw.Draw(canvas), _label_font()
    for number, line in enumerate(lines):
        pen.text((left, top + number * LABEL_LINE_HEIGHT), line, fill=colour, font=font)
    return top + len(lines) * LABEL_LINE_HEIGHT
