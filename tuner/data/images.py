"""Arrays in the standard form: images as uint8 N×H×W×C, and feature vectors as float32 N×D."""

import math
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageOps

from tuner.core.input_spec import InputSpec
from tuner.data import pixel_ranges
from tuner.data.memory_limit import read_memory_limit
from tuner.errors import BadInput

# (height, width, channels) for images, (features,) for feature vectors.
Shape = tuple[int, ...]

CHANNEL_COUNTS = (1, 3, 4)
# A data set is in memory three times: as read, as split, and in Ray's object store.
MAX_DATASET_BYTES = read_memory_limit() // 4
MEMORY_HINT = "Lower data.image_size, or use fewer images."


def fits_in_memory(byte_count: int) -> bool:
    return byte_count <= MAX_DATASET_BYTES


def allocate_images(image_count: int, shape: Shape) -> np.ndarray:
    byte_count = image_count * math.prod(shape)
    if not fits_in_memory(byte_count):
        raise BadInput(
            f"needs {byte_count / 2**30:.1f} GiB, and the limit for an array is "
            f"{MAX_DATASET_BYTES / 2**30:.1f} GiB, a quarter of this machine's memory. "
            f"{MEMORY_HINT}"
        )
    return np.zeros((image_count, *shape), np.uint8)


def resize_image(image: Image.Image, shape: Shape) -> np.ndarray:
    """Scale `image` to cover `shape` and crop its center, which preserves the aspect ratio."""
    height, width, channel_count = shape
    mode = "L" if channel_count == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(shape)


def conform_images(array: np.ndarray, shape: Shape) -> np.ndarray:
    """Resize each row of a standard array to `shape`, independently of the other rows."""
    if array.shape[1:] == shape:
        return array
    if array.ndim == 2 or len(shape) == 1:
        raise BadInput(
            f"has rows of shape {array.shape[1:]}, but the in-distribution set has {shape}. "
            "Use data of the same kind."
        )
    if array.shape[3] == 1:
        array = array[..., 0]
    images = allocate_images(len(array), shape)
    for index, image in enumerate(array):
        images[index] = resize_image(Image.fromarray(image), shape)
    return images


def convert_image(image: np.ndarray, spec: InputSpec) -> np.ndarray:
    """Convert one H×W, H×W×C or C×H×W array to uint8 of `spec.shape`, as training did."""
    if image.ndim not in (2, 3):
        raise BadInput(f"has shape {image.shape}. An image has shape H×W, H×W×C or C×H×W.")
    batch = image[None]
    _check_values(batch)
    batch = _move_channels_last(batch)
    white_level = pixel_ranges.select_white_level(batch[0], spec.white_levels)
    batch = _remove_opaque_alpha(pixel_ranges.scale_to_uint8(batch, white_level))
    return np.asarray(conform_images(batch, spec.shape)[0])


def standardize_images(array: np.ndarray) -> np.ndarray:
    """Convert a whole data set to the standard form."""
    return standardize_array(array)[0]


def standardize_array(
    array: np.ndarray, labels: np.ndarray | None = None
) -> tuple[np.ndarray, int | None, int]:
    """Return the standard array, its one white level, and the number of nearly black images.

    Feature vectors have no white level. `labels` are the groups that are checked for a wrong one.
    """
    _check_values(array)
    if array.ndim == 2:
        return _convert_features(array), None, 0
    array = _move_channels_last(array)
    white_level = pixel_ranges.infer_white_level(array)
    is_dark = pixel_ranges.find_dark_images(array, white_level)
    subject = pixel_ranges.describe_dark_majority(is_dark, labels)
    if subject:
        raise BadInput(
            f"has pixels from {array.min():g} to {array.max():g}, and {subject} are nearly black "
            f"if read as 0…{white_level}. {pixel_ranges.RANGE_HINT}"
        )
    images = _remove_opaque_alpha(pixel_ranges.scale_to_uint8(array, white_level))
    return images, white_level, int(is_dark.sum())


def infer_chunked_white_level(chunks: Iterable[np.ndarray]) -> int:
    """Return the one white level of the images in `chunks`."""
    white_level = 1
    for chunk in chunks:
        _check_values(chunk)
        white_level = pixel_ranges.infer_white_level(chunk, white_level)
        if chunk.dtype == np.uint8 and white_level == 255:
            break
    return white_level


def standardize_chunk(chunk: np.ndarray, white_level: int) -> tuple[np.ndarray, np.ndarray]:
    """Return part of a data set in the standard form, and which rows are nearly black."""
    _check_values(chunk)
    if chunk.ndim == 2:
        return _convert_features(chunk), np.zeros(len(chunk), bool)
    chunk = _move_channels_last(chunk)
    images = _remove_opaque_alpha(pixel_ranges.scale_to_uint8(chunk, white_level))
    return images, pixel_ranges.find_dark_images(chunk, white_level)


def _check_values(array: np.ndarray) -> None:
    if array.dtype.kind not in "buif" or not 2 <= array.ndim <= 4 or not array.size:
        raise BadInput(
            f"holds {array.dtype} of shape {array.shape}. Save numbers of shape N×H×W×C, "
            "N×H×W or N×D."
        )
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise BadInput("holds NaN or infinite values. Remove those rows.")


def _convert_features(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        features = array.astype(np.float32)
    if not np.isfinite(features).all():
        raise BadInput(
            f"holds {np.abs(array).max():g}, which exceeds the float32 range. Scale the features."
        )
    return features


def _move_channels_last(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images[..., None]
    if images.shape[3] in CHANNEL_COUNTS:
        return images
    if images.shape[1] in CHANNEL_COUNTS:
        return images.transpose(0, 2, 3, 1)
    raise BadInput(f"has images of shape {images.shape[1:]}. Save them with 1 or 3 channels.")


def _remove_opaque_alpha(images: np.ndarray) -> np.ndarray:
    if images.shape[3] == 4 and images[..., 3].min() < 255:
        raise BadInput(
            "has a fourth channel, which is either transparency or a spectral band. "
            "Save 1 or 3 channels."
        )
    return np.ascontiguousarray(images[..., :3])
