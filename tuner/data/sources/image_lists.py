"""A data set from a list of encoded images, as directories, CSV and Parquet files give them."""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tuner.data.dataset import Dataset, ReadOptions, Split
from tuner.data.decode_cache import decode_image_list
from tuner.data.decoding import (
    TIMED_FILE_COUNT,
    EmbeddedImages,
    ImageFile,
    ImageList,
    decode_in_chunks,
    get_image_names,
)
from tuner.data.formatting import format_names
from tuner.data.images import Shape
from tuner.data.mapped_rows import Rows, select_rows
from tuner.data.pixel_ranges import find_dark_group
from tuner.errors import BadInput, prefix_errors

DEFAULT_SIDE = 32
# Images of one size keep it, up to this side.
MAX_PRESERVED_SIDE = 64


class ListedSplit(NamedTuple):
    image_count: int
    labels: Sequence[str] | None


def check_images_expected(path: Path, options: ReadOptions) -> None:
    if options.shape and len(options.shape) != 3:
        raise BadInput(f"{path} holds images, but the in-distribution set is not images.")


def decode_dataset(
    path: Path, files: ImageList, splits: Mapping[str, ListedSplit], options: ReadOptions
) -> Dataset:
    """`files` has the images of each of `splits` in turn, and the first of those is `train`."""
    with prefix_errors(path):
        images, info = _decode_images(path, files, splits["train"].image_count, options)
    names = get_image_names(files)
    _check_not_dark(names, info["is_dark"])

    directory = path if path.is_dir() else path.parent
    decoded_splits, start = {}, 0
    for name, split in splits.items():
        end = start + split.image_count
        labels = None if split.labels is None else np.array(split.labels)
        file_names = list_relative_names(names[start:end], directory)
        decoded_splits[name] = Split(select_rows(images, slice(start, end)), labels, file_names)
        start = end
    return Dataset(
        decoded_splits["train"],
        decoded_splits.get("validation"),
        decoded_splits.get("test"),
        warnings=_create_warnings(directory, names, info),
    )


def list_relative_names(files: Sequence[str], directory: Path) -> list[str]:
    """A file outside `directory` keeps its absolute path."""
    prefix = f"{directory}{os.sep}"
    return [file.removeprefix(prefix) for file in files]


def _decode_images(
    path: Path, files: ImageList, training_count: int, options: ReadOptions
) -> tuple[Rows, np.ndarray]:
    """Without `options.shape`, the first `training_count` files determine the shape."""
    shape = options.shape or _estimate_shape(files, training_count, options)
    directory, list_name = (path, "") if path.is_dir() else (path.parent, path.name)
    images, info = decode_image_list(directory, files, shape, list_name=list_name)
    exact_shape = options.shape or _select_shape(info[:training_count], options)
    if exact_shape == shape:
        return images, info
    return _decode_images(path, files, training_count, ReadOptions(exact_shape))


def _create_warnings(directory: Path, files: Sequence[str], info: np.ndarray) -> list[str]:
    templates = {
        "is_dark": "nearly black in 8 bits: {}.",
        "has_more_frames": "only the first frame is used of {}.",
    }
    warnings = []
    for flag, template in templates.items():
        flagged_files = itertools.compress(files, info[flag])
        names = [os.path.relpath(file, directory) for file in flagged_files]
        if names:
            warnings.append(template.format(format_names(names)))
    return warnings


def _check_not_dark(files: Sequence[str], is_dark: np.ndarray) -> None:
    if not is_dark.any():
        return
    parents = np.array([file.rpartition(os.sep)[0] for file in files])
    if parent := find_dark_group(is_dark.astype(bool), parents):
        raise BadInput(
            f"{parent}: most images use under 1/16 of their value range, so they are either nearly "
            "black or have fewer bits than their format. Convert them to 8 bits."
        )


def _estimate_shape(files: ImageList, training_count: int, options: ReadOptions) -> Shape:
    """Select the shape from a sample of `files`, so that they are rarely decoded twice."""
    step = 1 if isinstance(files, EmbeddedImages) else training_count // TIMED_FILE_COUNT + 1
    stop = min(training_count, step * TIMED_FILE_COUNT)
    sample: list[ImageFile] = list(itertools.islice(files, 0, stop, step))
    shape = DEFAULT_SIDE, DEFAULT_SIDE, 3
    ((_, decoded),) = decode_in_chunks(sample, len(sample), shape, allow_dark=True)
    return _select_shape(decoded.info, options)


def _select_shape(info: np.ndarray, options: ReadOptions) -> Shape:
    """Small images of one size keep it. The set is grayscale only if every image is."""
    channel_count = max(1, int(info["channel_count"].max()))
    height, width = int(info["height"][0]), int(info["width"][0])
    has_one_size = (info["height"] == height).all() and (info["width"] == width).all()
    side = max(height, width)
    if has_one_size and side > 0 and (options.image_size or side <= MAX_PRESERVED_SIDE):
        return options.select_shape((height, width, channel_count))
    side = options.image_size or DEFAULT_SIDE
    return side, side, channel_count
