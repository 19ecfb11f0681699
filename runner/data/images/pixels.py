"""Decodes images, and converts any image to a (channels, height, width) tensor."""

import struct
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from runner.errors import UserError

AnyImage = Image.Image | np.ndarray | Tensor

# Noise, interpolation and standardisation leave [0, 1] by a few units at most. A larger value means another scale.
MAX_FLOAT_PIXEL = 16
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(source: Path | bytes, name: str) -> Image.Image:
    """Decode a file or its content, and apply its EXIF orientation. `name` identifies it in error messages."""
    try:
        with Image.open(BytesIO(source) if isinstance(source, bytes) else source) as image:
            image.load()  # reads the pixels before the file is closed
            upright_image = _apply_orientation(image)
            _check_pixel_range(upright_image, name)
            return upright_image
    except Image.UnidentifiedImageError:
        raise UserError(f"Cannot read the image {name}: it is empty or in no known format.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:  # Pillow raises all four
        raise UserError(f"Cannot read the image {name}: {error}") from error


def _apply_orientation(image: Image.Image) -> Image.Image:
    """Read only the orientation tag. `ImageOps.exif_transpose` also rewrites all tags, and fails on a mistyped one."""
    orientation = 1
    with suppress(SyntaxError, ValueError, IndexError, struct.error):  # unparsable EXIF gives no orientation
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    method = TRANSPOSE_BY_ORIENTATION.get(orientation)
    return image if method is None else image.transpose(method)


def check_float_range(pixels: Tensor) -> None:
    """Raise `UserError` if `pixels` are floats on a scale other than 0 to 1, such as 0 to 255."""
    if pixels.is_floating_point() and not pixels.max() <= MAX_FLOAT_PIXEL:
        raise UserError(
            f"Expected float pixels from 0 to 1, not from {pixels.min():g} to {pixels.max():g}."
            " Divide the images by their white level, such as 255, or convert them to uint8."
        )


def to_pixel_tensor(image: AnyImage, channels: int) -> Tensor:
    """Return uint8, or floats from 0 to 1. As in torchvision, arrays have channels last and tensors channels first."""
    if isinstance(image, Image.Image):
        _check_pixel_range(image, "in this data set")
        image = np.asarray(convert_image_mode(image, channels))
    if isinstance(image, np.ndarray):
        image = torch.from_numpy(np.atleast_3d(image).copy()).permute(2, 0, 1)
    if image.ndim == 2:
        image = image[None]
    if image.ndim != 3 or len(image) != channels or not (image.dtype == torch.uint8 or image.is_floating_point()):
        raise UserError(
            f"Expected a uint8 or float image of shape ({channels}, height, width), "
            f"not {image.dtype} of shape {tuple(image.shape)}."
        )
    check_float_range(image)
    return image


def convert_image_mode(image: Image.Image, channels: int) -> Image.Image:
    """Return `image` with 8 bits, without transparency, and in greyscale or RGB for 1 or 3 `channels`."""
    mode, image = {1: "L", 3: "RGB"}.get(channels, image.mode), _to_opaque_8_bit(image)
    return image if image.mode == mode else image.convert(mode)


def is_high_bit_depth(image: Image.Image) -> bool:
    """Return True if the pixels are 16- or 32-bit integers. Both are read from 0 to 65,535."""
    return image.mode.startswith("I")


def _check_pixel_range(image: Image.Image, name: str) -> None:
    if is_high_bit_depth(image) or image.mode == "F":
        type_name, white_level = ("integer", 65535) if is_high_bit_depth(image) else ("float", 1)
        values, tolerance = np.asarray(image), white_level / 510  # half of an 8-bit level
        low, high = values.min(), values.max()
        if not -tolerance <= low <= high <= white_level + tolerance:
            raise UserError(
                f"The image {name} has {type_name} pixels from {low:g} to {high:g}, and such pixels are read from 0 to"
                f" {white_level}. Scale the images to that range, or save them with 8 bits."
            )


def _to_opaque_8_bit(image: Image.Image) -> Image.Image:
    if is_high_bit_depth(image):  # `convert` would clip it to white
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "F":
        return Image.fromarray((np.asarray(image).clip(0, 1) * 255).round().astype(np.uint8))
    if image.has_transparency_data:  # dropping alpha would expose the arbitrary colours of transparent pixels
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
