"""The mean and standard deviation by which inputs are normalized."""

import math

import numpy as np
from PIL import Image

from tuner.data.mapped_rows import Rows, iterate_chunks

HISTOGRAM_BLOCK_BYTES = 2**24


def compute_statistics(inputs: Rows) -> tuple[list[float], list[float]]:
    """Return the mean and deviation of each channel or feature. A deviation of 0 becomes 1."""
    if inputs.ndim == 2:
        sums = [chunk.sum(0, dtype=np.float64) for chunk in iterate_chunks(inputs)]
        mean = np.sum(sums, axis=0) / len(inputs)
        squares = [np.square(chunk - mean).sum(0) for chunk in iterate_chunks(inputs)]
        std = np.sqrt(np.sum(squares, axis=0) / len(inputs))
    else:
        # Histograms are exact, and need no floating-point copy of the images.
        counts = sum(map(_count_pixel_values, iterate_chunks(inputs)))
        frequencies = np.divide(counts, math.prod(inputs.shape[:3]))
        values = np.arange(256)
        mean = frequencies @ values
        std = np.sqrt((frequencies * (values - mean[:, None]) ** 2).sum(1))
    return mean.tolist(), np.where(std > 0, std, 1).tolist()


def _count_pixel_values(images: np.ndarray) -> np.ndarray:
    """Return a C×256 histogram."""
    channel_count = images.shape[3]
    pixel_row = images.reshape(1, -1, channel_count)
    if channel_count == 1:
        pixel_row = pixel_row[..., 0]
    blocks = np.array_split(pixel_row, images.size // HISTOGRAM_BLOCK_BYTES + 1, axis=1)
    counts = np.sum([Image.fromarray(block).histogram() for block in blocks], axis=0)
    return np.asarray(counts).reshape(channel_count, 256)
