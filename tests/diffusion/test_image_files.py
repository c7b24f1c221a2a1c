import io
import struct
import zlib
from pathlib import Path

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from steadytrain.diffusion.data import decode as image_files
from steadytrain.diffusion.data.decode import BadImageError, decode_image, image_size, image_size_in_file, verify_image

NOISE = Image.fromarray(numpy.random.default_rng(0).integers(0, 256, (16, 24, 3), dtype=numpy.uint8))
# 64 x 32 as stored, red on the left and blue on the right, with the tag for a quarter turn clockwise.
HEIC_PHOTO = Path(__file__).parents[1] / "data" / "turned.heic"


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def first_row(data, **options):
    image = decode_image(data, "x", **options)
    assert image.mode == "RGB"
    return [image.getpixel((x, 0)) for x in range(image.width)]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_images_come_out_upright(kind):
    stored = Image.open(io.BytesIO(encoded(NOISE, kind))).convert("RGB")
    for orientation in range(1, 9):
        stored.getexif()[0x0112] = orientation
        upright = ImageOps.exif_transpose(stored)
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = encoded(NOISE, kind, exif=exif)

        image = decode_image(data, "x")
        assert image.size == image_size(data, "x") == upright.size
        assert image.tobytes() == upright.tobytes()
        assert ImageOps.exif_transpose(image).tobytes() == image.tobytes()


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_garbled_exif_block_does_not_cost_the_image():
    assert decode_image(encoded(NOISE, exif=b"Exif\0\0garbled"), "x").tobytes() == NOISE.tobytes()


@pytest.mark.parametrize(("kind", "options"), [("PNG", {}), ("WEBP", {"lossless": True, "exact": True}), ("TIFF", {})])
def test_transparency_does_not_show_the_hidden_colours(kind, options):
    pixels = numpy.array([[[255, 0, 0, 0], [0, 0, 0, 128], [0, 0, 255, 255]]], dtype=numpy.uint8)
    data = encoded(Image.fromarray(pixels), kind, **options)
    assert first_row(data) == [(255, 255, 255), (127, 127, 127), (0, 0, 255)]
    assert first_row(data, background=(0, 100, 0)) == [(0, 100, 0), (0, 50, 0), (0, 0, 255)]


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_palette_with_a_transparent_entry(kind):
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([255, 0, 0, 0, 0, 255])
    assert first_row(encoded(image, kind, transparency=0)) == [(255, 255, 255), (0, 0, 255)]


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_16_bit_grey_does_not_turn_white(kind):
    image = Image.fromarray(numpy.array([[0, 257, 100 * 257, 65535]], dtype=numpy.uint16))
    assert first_row(encoded(image, kind)) == [(grey,) * 3 for grey in (0, 1, 100, 255)]


def test_16_bit_grey_with_a_transparent_value():
    image = Image.fromarray(numpy.array([[1000, 1001]], dtype=numpy.uint16))
    assert first_row(encoded(image, transparency=1000)) == [(255, 255, 255), (4, 4, 4)]


def test_floating_point_grey_must_lie_between_0_and_1():
    assert first_row(encoded(Image.new("F", (1, 1), 0.2), "TIFF")) == [(51, 51, 51)]
    with pytest.raises(BadImageError, match="outside 0 to 1"):
        decode_image(encoded(Image.new("F", (1, 1), 4000.0), "TIFF"), "x")


@pytest.mark.parametrize("profile", [None, b"not a profile"])
def test_cmyk(profile):
    data = encoded(Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "JPEG", icc_profile=profile)
    assert first_row(data) == [(255, 0, 0)]


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def display_p3():
    """The profile of sRGB, whose curves it shares, with its own primaries."""
    profile = bytearray(SRGB)
    primaries = {b"r": (0.5151, 0.2412, -0.0011), b"g": (0.2920, 0.6922, 0.0419), b"b": (0.1571, 0.0666, 0.7841)}
    for colour, values in primaries.items():
        (start,) = struct.unpack_from(">I", profile, profile.index(colour + b"XYZ") + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(value * 65536) for value in values))
    return bytes(profile)


@pytest.mark.parametrize(("mode", "kind"), [("RGB", "PNG"), ("RGB", "TIFF"), ("RGBA", "PNG"), ("P", "PNG")])
def test_display_p3_is_converted_to_srgb(mode, kind):
    srgb_red = (234, 51, 35)  # in Display P3
    image = Image.new("RGB", (1, 1), srgb_red).convert(mode, palette=Image.Palette.ADAPTIVE)
    data = encoded(image, kind, icc_profile=display_p3())
    assert first_row(data)[0] == pytest.approx((255, 0, 0), abs=4)
    assert first_row(data, to_srgb=False) == [srgb_red]


@pytest.mark.parametrize("profile", [SRGB, b"not a profile"], ids=["sRGB", "damaged"])
def test_a_profile_that_says_nothing_new_changes_no_pixel(profile):
    assert decode_image(encoded(NOISE, icc_profile=profile), "x").tobytes() == NOISE.tobytes()


def test_16_bit_colour_is_known_by_its_depth():
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header, row = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), struct.pack(">B3H", 0, 16000, 9000, 500)
    parts = (b"IHDR" + header, b"IDAT" + zlib.compress(row), b"IEND")
    facts = verify_image(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)), "x")
    assert (facts.has_16_bits, facts.is_dark) == (True, True)


def png_header(width, height):
    chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + chunk + struct.pack(">I", zlib.crc32(chunk)) + b"\0\0\0\0IDAT"


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_is_within_the_limit():
    assert image_size(png_header(16320, 12240), "x") == (16320, 12240)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [18_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(BadImageError, match=r"huge\.png: more than the limit of 300,000,000 pixels"):
        decode_image(png_header(side, side), "huge.png")


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_the_size_comes_from_the_start_of_the_file(kind):
    data = encoded(NOISE.resize((600, 400), Image.Resampling.BICUBIC), kind)
    file = io.BytesIO(data)
    assert image_size_in_file(file, "x") == (600, 400)
    assert file.tell() < len(data) / 10


@pytest.mark.parametrize("read", [decode_image, verify_image])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "the file is empty"),
        (b"<!DOCTYPE html>", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image in a known format"),
        (encoded(NOISE, "JPEG")[:-50], "truncated"),
        (encoded(NOISE)[:-200], "truncated"),
    ],
    ids=["empty", "html", "lfs", "postscript", "cut jpeg", "cut png"],
)
def test_a_broken_file_is_named_with_the_cause(read, data, cause):
    with pytest.raises(BadImageError, match=rf"^cat\.jpg: .*{cause}"):
        read(data, "cat.jpg")


def test_a_heic_photo_is_turned_once():
    if "HEIF" not in image_files._prepare_pillow():
        pytest.skip("needs pillow-heif")
    image = decode_image(HEIC_PHOTO.read_bytes(), "x")
    assert image.size == image_size(HEIC_PHOTO.read_bytes(), "x") == (32, 64)
    assert image.getpixel((16, 8)) == pytest.approx((255, 0, 0), abs=10)


def test_a_heic_photo_without_a_decoder_says_what_to_install(monkeypatch):
    monkeypatch.setattr(image_files, "_prepare_pillow", lambda: ["JPEG"])
    with pytest.raises(BadImageError, match="pip install pillow-heif"):
        decode_image(HEIC_PHOTO.read_bytes(), "x")


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["JPEG", "PNG", "WEBP", "GIF"]), st.integers(30, 2000), st.binary(min_size=1, max_size=6))
def test_the_check_and_the_size_agree_with_decoding_on_damaged_files(kind, position, junk):
    def outcome(read):
        try:
            return read(data, "x")
        except BadImageError:
            return "bad"

    whole = encoded(NOISE, kind)
    position %= len(whole)
    data = whole[:position] + junk + whole[position + len(junk) :]
    image = outcome(decode_image)
    assert (outcome(verify_image) == "bad") == (image == "bad")
    assert image == "bad" or (image.mode, image.size) == ("RGB", image_size(data, "x"))
