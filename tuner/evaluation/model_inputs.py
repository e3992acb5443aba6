"""Converts what a caller passes to `predict` into rows of the model's input shape.

Each image is converted separately, by the functions that convert training images.
"""

import io
import math
import os
from typing import Any

import numpy as np
from PIL import Image

from tuner.core.input_spec import InputSpec
from tuner.data.decoding import decode_files, decode_image
from tuner.data.images import (
    CHANNEL_COUNTS,
    conform_images,
    convert_image,
    standardize_images,
)
from tuner.errors import BadInput, prefix_errors

# An object of one of these types is exactly one image.
PATH_TYPES = (str, os.PathLike)
IMAGE_TYPES = (*PATH_TYPES, bytes, Image.Image)


def convert_inputs(inputs: Any, spec: InputSpec) -> np.ndarray:
    """`inputs` are one image or feature vector, or a sequence of them."""
    if len(spec.shape) != 3:
        return convert_features(inputs, spec)
    return convert_images(split_images(inputs, spec), spec)


def convert_features(inputs: Any, spec: InputSpec) -> np.ndarray:
    """`inputs` are one feature vector, or a sequence of them."""
    with prefix_errors("inputs"):
        array = np.atleast_2d(_to_array(inputs))
        return conform_images(standardize_images(array), spec.shape)


def split_images(inputs: Any, spec: InputSpec) -> list[Any]:
    """Return one element per image. `inputs` are one image, or a sequence of them."""
    if isinstance(inputs, IMAGE_TYPES):
        return [inputs]
    if isinstance(inputs, list | tuple):
        if not inputs or not all(isinstance(element, list | tuple) for element in inputs):
            return list(inputs)
        # Nested lists stay apart: in one array, an image of floats would change the others' dtype.
        row_shape = _to_array(inputs[0]).shape
        return [inputs] if _is_one_image((len(inputs), *row_shape), spec) else list(inputs)
    array = _to_array(inputs)
    if array.dtype.kind in "OSU":
        return list(array.flat)
    return [array] if _is_one_image(array.shape, spec) else list(array)


def convert_images(images: list[Any], spec: InputSpec) -> np.ndarray:
    """Each of `images` is a path, a file's bytes, a PIL image or an array."""
    if not images:
        raise BadInput("inputs: empty. Give at least one image.")
    rows = np.empty((len(images), *spec.shape), np.uint8)
    paths = {}
    for index, image in enumerate(images):
        if isinstance(image, PATH_TYPES):
            paths[index] = os.fspath(image)
        else:
            with prefix_errors(f"image {index}"):
                rows[index] = _convert_in_memory_image(image, spec)
    if paths:
        rows[list(paths)] = decode_files(list(paths.values()), spec.shape)
    return rows


def _is_one_image(shape: tuple[int, ...], spec: InputSpec) -> bool:
    """Tell H×W and H×W×C from the batches N×H×W and N×H×W×C."""
    height, width, channel_count = spec.shape
    if shape == spec.shape or shape == (height, width):
        return True
    if len(shape) == 2 and shape[1] == math.prod(spec.shape):
        raise BadInput(
            f"inputs: shape {shape} is either one grayscale image or {shape[0]} flattened images. "
            "Reshape it to N×H×W×C."
        )
    if len(shape) != 3:
        return len(shape) < 3
    if shape[2] in CHANNEL_COUNTS and shape[1:] != (height, width):
        return True
    if shape[0] == channel_count == 3:
        raise BadInput(
            f"inputs: shape {shape} is either one C×H×W image or three grayscale images. "
            "Give inputs[None] for the first, or inputs[..., None] for the second."
        )
    return False


def _convert_in_memory_image(image: Any, spec: InputSpec) -> np.ndarray:
    if isinstance(image, bytes):
        return decode_image(io.BytesIO(image), spec.shape)
    if isinstance(image, Image.Image):
        return decode_image(image, spec.shape)
    return convert_image(_to_array(image), spec)


def _to_array(values: Any) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError:
        raise BadInput("has rows of unequal lengths. Give a rectangular array.") from None
