"""An array of an `.npz` file that does not fit in memory, converted one chunk at a time."""

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy_format

from tuner.data import pixel_ranges
from tuner.data.dataset import ReadOptions
from tuner.data.decode_cache import DECODER_VERSION, compute_signature
from tuner.data.images import conform_images, infer_chunked_white_level, standardize_chunk
from tuner.data.mapped_cache import Chunk, map_rows
from tuner.data.mapped_rows import MappedRows, count_chunk_rows
from tuner.errors import BadInput

INFO_DTYPE = np.dtype([("is_dark", bool), ("white_level", np.uint16)])


class StoredArray:
    """The member `key` of an open `.npz` file, compressed or not."""

    def __init__(self, path: Path, archive: zipfile.ZipFile, key: str) -> None:
        self.path, self.key, self._archive = path, key, archive
        try:
            with archive.open(f"{key}.npy") as stream:
                if npy_format.read_magic(stream) == (1, 0):
                    header = npy_format.read_array_header_1_0(stream)
                else:
                    header = npy_format.read_array_header_2_0(stream)
                self._data_offset = stream.tell()
        except (KeyError, ValueError):
            raise BadInput("is not a NumPy array. Save it with numpy.savez.") from None
        self.shape, is_fortran_order, self.dtype = header
        if self.dtype.kind not in "buif" or len(self.shape) < 2 or 0 in self.shape:
            raise BadInput(
                f"holds {self.dtype} of shape {self.shape}. Save numbers of shape N×H×W×C, "
                "N×H×W or N×D."
            )
        if is_fortran_order:
            raise BadInput(
                "is too large for memory, and is in Fortran order, so its rows cannot be read "
                "separately. Save numpy.ascontiguousarray of it."
            )
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize

    def iterate_chunks(self, chunk_size: int) -> Iterator[np.ndarray]:
        with self._archive.open(f"{self.key}.npy") as stream:
            stream.read(self._data_offset)
            for start in range(0, self.shape[0], chunk_size):
                byte_count = min(chunk_size, self.shape[0] - start) * self.row_bytes
                content = stream.read(byte_count)
                if len(content) < byte_count:
                    raise EOFError
                yield np.frombuffer(content, self.dtype).reshape(-1, *self.shape[1:])


def map_array(
    array: StoredArray, labels: np.ndarray | None, options: ReadOptions
) -> tuple[MappedRows, int | None, int]:
    """Return what `standardize_array` does, with the rows resized as `options` requires."""
    has_images = len(array.shape) > 2
    # One row gives the standard shape, at any white level.
    first_row, _ = standardize_chunk(next(array.iterate_chunks(1)), white_level=255)
    shape = options.select_shape(first_row.shape[1:])
    chunk_size = count_chunk_rows(max(array.row_bytes, math.prod(shape)))

    def convert_chunks() -> Iterator[Chunk]:
        white_level = 0
        if has_images:
            white_level = infer_chunked_white_level(array.iterate_chunks(chunk_size))
        for chunk in array.iterate_chunks(chunk_size):
            info = np.empty(len(chunk), INFO_DTYPE)
            rows, info["is_dark"] = standardize_chunk(chunk, white_level)
            info["white_level"] = white_level
            yield conform_images(rows, shape), info

    source = [str(array.path), array.key]
    version = [compute_signature(str(array.path)), DECODER_VERSION]
    full_shape = array.shape[0], *shape
    rows, info = map_rows(source, version, full_shape, first_row.dtype, convert_chunks())
    white_level = int(info["white_level"][0])
    subject = pixel_ranges.describe_dark_majority(info["is_dark"], labels)
    if subject:
        raise BadInput(
            f"{subject} are nearly black if read as 0…{white_level}. {pixel_ranges.RANGE_HINT}"
        )
    return rows, white_level or None, int(info["is_dark"].sum())
