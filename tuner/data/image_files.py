"""Conversion of one image file to 8-bit grayscale or RGB. Training and scoring share it."""

import re
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from tuner.core.input_spec import WhiteLevels
from tuner.data import pixel_ranges
from tuner.data.pixel_ranges import UINT16_WHITE_LEVEL
from tuner.errors import BadInput, prefix_errors


class ImageInfo(NamedTuple):
    """The size and channel count in the file. `is_dark` is as in `find_dark_images`."""

    height: int
    width: int
    channel_count: int
    is_dark: bool
    has_more_frames: bool


def open_image(
    file: Path | BinaryIO, target_side: int | None = None
) -> tuple[Image.Image, ImageInfo]:
    """Decode `file` as a viewer shows it. A JPEG may be reduced to twice `target_side`."""
    name = file if isinstance(file, Path) else "the file"
    try:
        with Image.open(file) as image:
            original_long_side = max(image.size)
            has_16_bits = re.search(r";16[BLN]", str(image.tile)) is not None
            # The second frame of an MPO file is a camera's preview or depth map.
            has_more_frames = image.format != "MPO" and getattr(image, "is_animated", False)
            if target_side:
                image.draft(None, (2 * target_side, 2 * target_side))
            # Parse the EXIF data and drop its bytes. Otherwise exif_transpose serializes it again,
            # which fails on a tag of the wrong type.
            image.getexif()
            image.info.pop("exif", None)
            ImageOps.exif_transpose(image, in_place=True)
    except Image.DecompressionBombError:
        max_pixel_count = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise BadInput(f"{name} has over {max_pixel_count:,} pixels. Scale it down.") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise BadInput(f"{name} is not a readable image ({error}). Convert or remove it.") from None

    with prefix_errors(name):
        converted, is_dark = convert_to_8_bits(image, has_16_bits)
    width, height = (round(side * original_long_side / max(image.size)) for side in image.size)
    return converted, ImageInfo(height, width, len(converted.getbands()), is_dark, has_more_frames)


def convert_to_8_bits(image: Image.Image, has_16_bits: bool = False) -> tuple[Image.Image, bool]:
    """Return `image` in mode L or RGB, and whether the conversion made it nearly black.

    `has_16_bits` describes the file: of 16-bit color, Pillow keeps only the upper 8 bits.
    """
    if image.mode.startswith(("I", "F")):
        return _scale_grayscale(np.asarray(image))
    is_dark = False
    if has_16_bits:
        is_dark = bool(np.asarray(image.convert("RGB")).max() < 256 * pixel_ranges.DARK_FRACTION)
    is_grayscale = Image.getmodebase(image.mode) == "L" and image.mode != "P"
    if image.has_transparency_data:
        # The color of a transparent pixel is arbitrary, and often equals that of the foreground.
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    mode = "L" if is_grayscale else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    return image, is_dark


def _scale_grayscale(pixels: np.ndarray) -> tuple[Image.Image, bool]:
    """Pillow's own conversion of these modes would clip at 255."""
    if pixels.dtype.kind != "f":
        white_level = pixel_ranges.infer_white_level(pixels, UINT16_WHITE_LEVEL)
    elif np.isfinite(pixels).all():
        white_level = pixel_ranges.select_white_level(pixels, WhiteLevels())
    else:
        raise BadInput("holds NaN or infinite values. Convert or remove it.")
    is_dark = bool(pixel_ranges.find_dark_images(pixels[None], white_level)[0])
    return Image.fromarray(pixel_ranges.scale_to_uint8(pixels, white_level)), is_dark
