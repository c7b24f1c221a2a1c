"""From the bytes of an image file to the RGB pixels that a viewer would show."""

import importlib
import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy
from PIL import ExifTags, Image, ImageChops, ImageCms, ImageColor

from steadytrain.core.errors import InputError
from steadytrain.core.files import is_lfs_pointer

MAX_IMAGE_PIXELS = 300_000_000  # phones reach 200 million, which Pillow refuses by default
MAX_IMAGE_BYTES = 2**30

# Only these decoders are tried, whatever a file is called. Pillow has others that start outside programs.
_SUFFIXES_BY_FORMAT = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png .apng",
    "WEBP": ".webp",
    "AVIF": ".avif",
    "HEIF": ".heic .heif .hif",
    "TIFF": ".tif .tiff",
    "BMP": ".bmp",
    "GIF": ".gif",
    "JPEG2000": ".jp2 .j2k",
    "PPM": ".ppm .pgm .pbm .pnm",
    "PSD": ".psd",
    "QOI": ".qoi",
    "TGA": ".tga",
}
IMAGE_SUFFIXES = frozenset(" ".join(_SUFFIXES_BY_FORMAT.values()).split())

_JPEG_FRAME_MARKERS = (0xFFC0, 0xFFC1, 0xFFC2)
_JPEG_PLAIN_MARKERS = (0xFFE0, 0xFFDB, 0xFFC4, 0xFFDD, 0xFFFE)  # JFIF, two kinds of table, restarts, a comment
_JPEG_SCAN_MARKER = 0xFFDA

_TURN_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class BadImageError(InputError):
    """One sample cannot be used. The message begins with its name."""


def image_size(data: bytes, name: str) -> tuple[int, int]:
    """Give the width and height that `decode_image` will give, from the header alone."""
    return image_size_in_file(io.BytesIO(data), name)


def image_size_in_file(file: BinaryIO, name: str) -> tuple[int, int]:
    """Like `image_size`, reading no more of an open file than its format needs."""
    if size := _plain_jpeg_size(file.read(2048)):
        return size
    file.seek(0)
    with _opened_image(file, name) as image:
        width, height = image.size
        return (height, width) if _exif_orientation(image) >= 5 else (width, height)


def decode_image(
    data: bytes, name: str, background: tuple[int, int, int] | None = (255, 255, 255), to_srgb: bool = True
) -> Image.Image:
    """Give the image upright and in RGB, laid on any background. Of an animation, this is the first frame.

    Without `to_srgb`, the values are taken as they are, whatever colour profile the file has.
    """
    with _opened_image(io.BytesIO(data), name) as image:
        turn = _TURN_BY_ORIENTATION.get(_exif_orientation(image))
        pixels = _as_rgb(image, background, to_srgb)
    pixels.info.clear()  # or whatever saves or shows the result would turn it a second time
    return pixels if turn is None else pixels.transpose(turn)


def decode_hint(data: bytes, name: str) -> Image.Image:
    """Read an image as diffusers' `load_image` will at inference, which drops transparency and colour profiles."""
    hint = decode_image(data, name, None, to_srgb=False)
    if hint.getcolors(1) and not decode_alpha(data, name).getcolors(1):
        raise BadImageError(
            f"{name}: it is drawn only in its transparency, which diffusers drops from a hint; lay it on a background"
        )
    return hint


def has_alpha(data: bytes, name: str) -> bool:
    with _opened_image(io.BytesIO(data), name) as image:
        return image.has_transparency_data


def decode_alpha(data: bytes, name: str) -> Image.Image:
    """Give the opacity of what `decode_image` gives."""
    with _opened_image(io.BytesIO(data), name) as image:
        turn = _TURN_BY_ORIENTATION.get(_exif_orientation(image))
        shallow = _deep_grey_in_8_bits(image) if image.mode.startswith(("I", "F")) else image
        alpha = shallow.convert("RGBA").getchannel("A")
    return alpha if turn is None else alpha.transpose(turn)


class ImageFacts(NamedTuple):
    size: tuple[int, int]  # as stored, whichever way up
    has_16_bits: bool
    is_dark: bool
    is_black_and_white: bool  # as a mask is


def verify_image(data: bytes, name: str) -> ImageFacts:
    """Raise what `decode_image` would. A JPEG is read to its end at an eighth of its size, which is faster."""
    with _opened_image(io.BytesIO(data), name) as image:
        size = image.size
        # Pillow opens 16-bit colour as plain RGB, and only the decoder's arguments still tell.
        has_16_bits = image.mode.startswith("I") or ";16" in str(getattr(image, "tile", ""))
        if image.format in ("JPEG", "MPO"):
            image.draft(None, (1, 1))
        counts = numpy.reshape(_as_rgb(image, (255, 255, 255), to_srgb=False).histogram(), (3, 256))
    shares = counts.sum(axis=0) / counts.sum()
    # 12 bits of data in a 16-bit file come to 16 of 255, and 14 bits to 64. A sensor has a few hot pixels.
    is_dark = shares[65 if has_16_bits else 17 :].sum() < 1e-4
    return ImageFacts(size, has_16_bits, is_dark, (counts == counts[0]).all() and shares[32:224].sum() < 0.15)


def _plain_jpeg_size(start: bytes) -> tuple[int, int] | None:
    """Read the frame header of a JPEG without EXIF or XMP, as large sets hold them, in a tenth of Pillow's time."""
    size = None
    at = 2 if start.startswith(b"\xff\xd8") else len(start)
    while at + 9 <= len(start):
        marker, length, _, height, width = struct.unpack_from(">HHBHH", start, at)
        if marker in _JPEG_FRAME_MARKERS:
            size = (width, height) if 0 < width * height <= MAX_IMAGE_PIXELS else None
        elif marker == _JPEG_SCAN_MARKER:  # only now is it certain that no tag turns the image
            return size
        elif marker not in _JPEG_PLAIN_MARKERS:
            break
        at += 2 + length
    return None


@cache
def _prepare_pillow() -> list[str]:
    """Run once in each process, loader workers included, and give the formats that it can read."""
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_IMAGE_PIXELS)
    Image.init()
    with suppress(ImportError):
        importlib.import_module("pillow_heif").register_heif_opener()
    return [name for name in _SUFFIXES_BY_FORMAT if name in Image.OPEN]


@contextmanager
def _opened_image(file: BinaryIO, name: str) -> Iterator[Image.Image]:
    formats = _prepare_pillow()
    try:
        with Image.open(file, formats=formats) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise BadImageError(f"{name}: more than the limit of {MAX_IMAGE_PIXELS:,} pixels; scale it down") from error
    except Image.UnidentifiedImageError as error:
        file.seek(0)
        raise BadImageError(f"{name}: {_what_it_is_instead(file.read(64))}") from error
    except MemoryError:
        raise
    except Exception as error:  # on damaged files, decoders raise anything from SyntaxError to struct.error
        raise BadImageError(f"{name}: cannot be decoded ({str(error).strip() or type(error).__name__})") from error


def _what_it_is_instead(start: bytes) -> str:
    if not start:
        return "the file is empty"
    if is_lfs_pointer(start):
        return "a Git LFS pointer, not the image; run `git lfs pull`"
    if start.lstrip().startswith(b"<"):
        return "a web page or other markup, not an image; download it again"
    if start[4:8] == b"ftyp" and start[8:11] in (b"hei", b"hev", b"mif") and "HEIF" not in _prepare_pillow():
        return "a HEIC photo, which needs a decoder; run `pip install pillow-heif`"
    return "damaged, or not an image in a known format"


def _exif_orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        # PNG's own getexif decodes the whole image to look for a tag behind the pixels, where viewers ignore it.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # a garbled tag block does not make the pixels unusable
        return 1
    return orientation if orientation in _TURN_BY_ORIENTATION else 1


def _as_rgb(image: Image.Image, background: tuple[int, int, int] | None, to_srgb: bool) -> Image.Image:
    image.load()
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _deep_grey_in_8_bits(image)
    layer = image.convert("RGBA") if image.has_transparency_data else None
    mode = image.mode if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"
    # Inks are far from the ideal ones that a plain conversion assumes, so their profile always counts.
    transform = isinstance(profile, bytes) and (to_srgb or mode == "CMYK") and _transform_to_srgb(profile, mode)
    colours = transform.apply((layer or image).convert(mode)) if transform else (layer or image).convert("RGB")
    if layer is None or background is None:
        return colours
    canvas = Image.new("RGB", image.size, background)
    canvas.paste(colours, mask=layer)
    return canvas


@lru_cache(maxsize=16)
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Give None for a damaged profile, and for one that is sRGB already, whose transform would only add rounding."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    probe = Image.frombytes(mode, (256, 1), numpy.random.default_rng(0).bytes(256 * len(mode)))
    changes = numpy.asarray(ImageChops.difference(transform.apply(probe), probe.convert("RGB")))
    return transform if changes.mean() > 0.5 else None


def _deep_grey_in_8_bits(image: Image.Image) -> Image.Image:
    """Scale by the type's range. Pillow's own conversion clips at 255, which turns nearly everything white."""
    values = numpy.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= -0.01 * white and values.max() <= 1.01 * white):
        raise ValueError(f"its grey values lie outside 0 to {white}; save it with 8 or 16 bits")
    grey = Image.fromarray((values.astype(numpy.float32) * (255 / white)).round().clip(0, 255).astype(numpy.uint8))
    if (transparent := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != transparent))
    return grey


def read_given_image(path: str | Path, flag: str, background: str | None) -> Image.Image:
    """Read an image to draw from: as a training picture on this background, or without one as a hint."""
    try:
        data = Path(path).expanduser().read_bytes()
        if background is None:
            return decode_hint(data, str(path))
        red, green, blue, *_ = ImageColor.getrgb(background)
        return decode_image(data, str(path), (red, green, blue))
    except (OSError, ValueError, BadImageError) as error:
        raise InputError(f"{flag}: {error}.") from error
