"""Small copies of test images, for the report's gallery of failures."""

import math

import numpy as np

from tuner.data.arrays import TestData
from tuner.data.images import conform_images
from tuner.data.mapped_rows import Rows, iterate_chunks

MAX_SIDE = 64
# The thumbnails of all test sets together. Their side is reduced until they fit.
MAX_TOTAL_BYTES = 2**28


def create_thumbnails(images: Rows, max_side: int = MAX_SIDE) -> np.ndarray:
    """Preserves the aspect ratio, and enlarges nothing."""
    _, height, width, channel_count = images.shape
    scale = min(1, max_side / max(height, width))
    shape = math.ceil(scale * height), math.ceil(scale * width), channel_count
    return np.concatenate([conform_images(chunk, shape) for chunk in iterate_chunks(images)])


def create_test_thumbnails(test_data: TestData) -> dict[str, np.ndarray]:
    """Return `TestData.thumbnails`, which is empty if the inputs are not images."""
    if test_data.inputs.ndim != 4:
        return {}
    image_count = sum(map(len, test_data.sets.values()))
    pixel_count = MAX_TOTAL_BYTES // (image_count * test_data.inputs.shape[3])
    max_side = min(MAX_SIDE, math.isqrt(pixel_count))
    return {key: create_thumbnails(images, max_side) for key, images in test_data.sets.items()}
