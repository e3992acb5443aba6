"""The inputs of `score`: image files, directories, and any data set that a study can name."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tuner.config.catalog import DATASETS
from tuner.config.openood import SUITE_DATASETS
from tuner.data.dataset import ReadOptions
from tuner.data.decoding import EmbeddedImages, ImageList, decode_in_chunks, get_image_names
from tuner.data.images import Shape
from tuner.data.listing import Listing, list_directory
from tuner.data.mapped_rows import count_chunk_rows
from tuner.data.sources import parquet
from tuner.data.sources.csv_list import CSV_SUFFIX, read_csv_list
from tuner.data.sources.registry import create_reader
from tuner.errors import BadInput


class ArraySource(NamedTuple):
    """An `.npz` file, or a built-in data set."""

    source: str


type ScoreInput = Listing | EmbeddedImages | ArraySource


class InputChunk(NamedTuple):
    """`errors` is by row index. Those rows are zero."""

    names: list[str]
    rows: np.ndarray
    errors: dict[int, str]
    multi_frame_count: int


def find_score_input(path: Path) -> ScoreInput:
    """A file that is named explicitly is decoded as an image, unless it is a data set."""
    if not path.is_file() and not path.is_dir():
        if str(path) in DATASETS or str(path) in SUITE_DATASETS:
            return ArraySource(str(path))
        raise BadInput(f"{path}: no such file or directory. Check the path.")
    if parquet.is_parquet_source(path):
        return parquet.list_images(list(map(parquet.read_shard, parquet.find_shard_paths(path))))
    if path.is_dir():
        listing = list_directory(path)
        if not listing.images and not listing.errors:
            raise BadInput(f"{path}: holds no images. Give a directory of PNG or JPEG files.")
        return listing
    if path.suffix.lower() == CSV_SUFFIX:
        return Listing(images=[row.file for row in read_csv_list(path).rows])
    if path.suffix.lower() == ".npz":
        return ArraySource(str(path))
    return Listing(images=[str(path)])


def iterate_image_chunks(files: ImageList, shape: Shape) -> Iterator[InputChunk]:
    if not len(files):
        return
    names = get_image_names(files)
    for start, chunk in decode_in_chunks(files, len(files), shape):
        chunk_names = list(names[start : start + len(chunk.images)])
        multi_frame_count = int(chunk.info["has_more_frames"].sum())
        yield InputChunk(chunk_names, chunk.images, chunk.errors, multi_frame_count)


def iterate_array_chunks(source: str, shape: Shape) -> Iterator[InputChunk]:
    """A row's name is its source, array or split, and index, such as `cells.npz:x_test[7]`."""
    dataset = create_reader(source).read(ReadOptions(shape))
    for field, split in dataset.splits.items():
        prefix = f"{source}:{dataset.split_names.get(field, field)}"
        chunk_size = count_chunk_rows(split.inputs[:1].nbytes)
        for start in range(0, len(split.inputs), chunk_size):
            rows = split.inputs[start : start + chunk_size]
            names = [f"{prefix}[{index}]" for index in range(start, start + len(rows))]
            yield InputChunk(names, rows, {}, 0)
