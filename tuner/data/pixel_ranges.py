"""Conversion of pixel values to uint8. The white level is the value that becomes 255."""

import numpy as np

from tuner.core.input_spec import WhiteLevels
from tuner.errors import BadInput

UINT16_WHITE_LEVEL = 2**16 - 1
# Resampling leaves floats outside their range by up to this fraction of the white level.
MAX_OVERSHOOT = 0.15
# An image whose maximum is below this fraction of the white level keeps at most 4 of 8 bits.
DARK_FRACTION = 1 / 16
# Rounding errors below this fraction of an image's maximum are floating-point noise.
ROUNDING_TOLERANCE = 1e-3
CONVERSION_BATCH_SIZE = 1024
RANGE_HINT = "Save the pixels as 0…255 or 0…1, without mean and deviation normalization."


def infer_white_level(pixels: np.ndarray, minimum_level: int = 1) -> int:
    """Return the lowest white level, from `minimum_level` up, whose range contains `pixels`."""
    minimum, maximum = float(pixels.min()), float(pixels.max())
    overshoot = MAX_OVERSHOOT if pixels.dtype.kind == "f" else 0
    levels = [1, 255]
    if _is_uint16(pixels) or minimum_level == UINT16_WHITE_LEVEL:
        levels.append(UINT16_WHITE_LEVEL)
    for level in levels:
        if level < minimum_level or maximum > level * (1 + overshoot):
            continue
        if minimum >= -level * overshoot and not (minimum < 0 and _is_centered(pixels)):
            return level
        break
    raise BadInput(f"has pixels from {minimum:g} to {maximum:g}. {RANGE_HINT}")


def _is_uint16(pixels: np.ndarray) -> bool:
    return pixels.dtype.kind == "u" and pixels.dtype.itemsize == 2


def _is_centered(pixels: np.ndarray) -> bool:
    """Whether negative values outweigh any overshoot, as they do after a mean is subtracted."""
    positive_sum = pixels.sum(where=pixels > 0, dtype=np.float64)
    return bool(pixels.sum(dtype=np.float64) < positive_sum / 2)


def scale_to_uint8(images: np.ndarray, white_level: int) -> np.ndarray:
    if images.dtype == np.uint8 and white_level == 255:
        return images
    scaled = np.empty(images.shape, np.uint8)
    for start in range(0, len(images), CONVERSION_BATCH_SIZE):
        rows = slice(start, start + CONVERSION_BATCH_SIZE)
        scaled[rows] = np.rint(images[rows] * (255 / white_level)).clip(0, 255)
    return scaled


def find_dark_images(images: np.ndarray, white_level: int) -> np.ndarray:
    """Flag each image that `scale_to_uint8` makes nearly black, losing values in rounding."""
    is_dark = np.zeros(len(images), bool)
    if images.dtype.kind != "f" and white_level <= 255:
        return is_dark
    maxima = images.max(axis=tuple(range(1, images.ndim)))
    for index in np.flatnonzero((maxima > 0) & (maxima < white_level * DARK_FRACTION)):
        scaled = images[index].astype(np.float64) * (255 / white_level)
        rounding_error = np.abs(scaled - np.rint(scaled)).max()
        is_dark[index] = rounding_error > ROUNDING_TOLERANCE * scaled.max()
    return is_dark


def find_dark_group(is_dark: np.ndarray, groups: np.ndarray) -> str | None:
    """Return a group in which most images are dark, which indicates a wrong white level."""
    for group in np.unique(groups[is_dark]):
        if is_dark[groups == group].mean() > 0.5:
            return str(group)
    return None


def describe_dark_majority(is_dark: np.ndarray, labels: np.ndarray | None) -> str | None:
    """Name the images of which most are dark, if the whole set or a class is such."""
    if is_dark.mean() > 0.5:
        return "most images"
    label = None if labels is None else find_dark_group(is_dark, labels)
    return f"most images of class '{label}'" if label else None


def select_white_level(image: np.ndarray, white_levels: WhiteLevels) -> int:
    """Return the white level of one image: that of `white_levels`, unless the image exceeds it."""
    if image.dtype.kind == "b":
        return 1
    if image.dtype.kind == "f":
        expected_level = white_levels.floating
    elif image.dtype.itemsize == 1:
        expected_level = min(white_levels.integer, 255)
    else:
        expected_level = white_levels.integer
    level = infer_white_level(image, expected_level)
    is_dark = level > 1 and find_dark_images(image[None], level)[0]
    if is_dark or (level > expected_level and _has_mostly_fractions(image)):
        raise BadInput(
            f"has pixels from {image.min():g} to {image.max():g}, which are nearly black if read "
            f"as 0…{level}. Convert the image to uint8 in 0…255, without normalization."
        )
    return level


def _has_mostly_fractions(image: np.ndarray) -> bool:
    """Whether the image is in 0…1 apart from a few outlying pixels."""
    fraction_count = np.count_nonzero((image > 0) & (image < 1))
    return bool(fraction_count > 0.9 * np.count_nonzero(image))
