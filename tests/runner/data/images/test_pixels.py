"""Decoding: image modes, pixel ranges and EXIF orientation."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from runner.data.images.pixels import decode_image, to_pixel_tensor
from runner.errors import UserError
from tests.runner.data.image_helpers import encode_image, generate_noise, load_image_preset


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("mode", "image_format"),
    [("L", "PNG"), ("LA", "PNG"), ("RGBA", "PNG"), ("P", "GIF"), ("CMYK", "JPEG"), ("I;16", "PNG"), ("F", "TIFF")],
)
def test_every_mode_keeps_its_brightness(mode, image_format, channels):
    pixel_by_mode = {"I;16": 102 * 257, "F": 0.4}
    image = (
        Image.new(mode, (5, 4), pixel_by_mode[mode])
        if mode in pixel_by_mode
        else Image.new("L", (5, 4), 102).convert(mode)
    )
    pixels = to_pixel_tensor(decode_image(encode_image(image, image_format), "image"), channels)
    assert pixels.shape == (channels, 4, 5)
    assert (pixels.int() - 102).abs().max() <= 1


@pytest.mark.parametrize(
    ("dtype", "max_pixel", "message"),
    [
        (np.float32, 255, "float pixels from 0 to 255"),
        (np.float32, -1, "float pixels from -1 to -?0"),
        (np.float32, np.nan, "float pixels from nan"),
        (np.int32, 10**6, r"integer pixels from 0 to 1e\+06"),
        (np.int32, 255, "from 0 to 255 at most, and would be black"),
    ],
)
def test_out_of_range_pixels_are_rejected(tmp_path, dtype, max_pixel, message):
    for label in "ab":
        (tmp_path / "set" / label).mkdir(parents=True)
        Image.fromarray((np.eye(4) * max_pixel).astype(dtype)).save(tmp_path / "set" / label / "1.tif")
    with pytest.raises(UserError, match=rf"a/1\.tif .*{message}"):
        load_image_preset("image_folder", path=tmp_path / "set")


def test_transparency_becomes_white_and_exif_orientation_is_applied():
    assert to_pixel_tensor(Image.new("RGBA", (2, 2), (9, 9, 9, 0)), 3).min() == 255
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: a quarter turn
    assert decode_image(encode_image(Image.new("RGB", (5, 4)), "JPEG", exif=exif), "image").size == (4, 5)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
def test_each_orientation_is_applied_as_pillow_applies_it(image_format):
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        content = encode_image(Image.fromarray(generate_noise(4, 6, 3)), image_format, exif=exif)
        assert np.array_equal(decode_image(content, "image"), ImageOps.exif_transpose(Image.open(io.BytesIO(content))))


ROTATION_TAG, MISTYPED_RESOLUTION_TAG = struct.pack("<HHI4s", 274, 3, 1, b"\6"), struct.pack("<HHI4s", 282, 2, 3, b"72")


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("exif", "quarter_turns"),
    [
        (b"II*\0" + struct.pack("<IH", 8, 2) + ROTATION_TAG + MISTYPED_RESOLUTION_TAG + bytes(4), -1),
        (b"not a header", 0),
        (b"II*\0", 0),
        (b"II*\0" + struct.pack("<IHHHII", 8, 1, 274, 3, 5000, 26) + bytes(4), 0),
    ],
    ids=["mistyped tag", "invalid header", "truncated header", "truncated tag"],
)
def test_faulty_exif_leaves_the_pixels_readable(image_format, exif, quarter_turns):
    image = Image.fromarray(generate_noise(20, 24, 3))
    expected = np.rot90(np.asarray(Image.open(io.BytesIO(encode_image(image, image_format)))), quarter_turns)
    content = encode_image(image, image_format, exif=b"Exif\0\0" + exif, dpi=(72, 72))
    assert np.array_equal(decode_image(content, "image"), expected)
