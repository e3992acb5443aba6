"""Rows of a file that is too large for memory. Pages are mapped only while they are copied."""

import math
import mmap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tuner.data.cache_directory import CACHE_VARIABLE
from tuner.errors import Unfinished

# A pass over a whole data set holds this much at a time.
CHUNK_BYTES = 2**24
# The pages of this many rows are resident at a time.
RESIDENT_ROW_COUNT = 64


@dataclass(frozen=True, eq=False)
class MappedRows:
    """The rows `indices` of a raw array file. It is pickled as a reference to `path`.

    Indexing reads rows into an array, and `select_rows` selects them without reading.
    """

    path: Path
    row_shape: tuple[int, ...]
    dtype: np.dtype
    indices: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.row_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return len(self) * self.row_bytes

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, selection: slice | np.ndarray) -> np.ndarray:
        indices = self.indices[selection]
        mapping = self._map_file()
        if not isinstance(selection, slice):
            self._request_pages(mapping, indices)
        source = np.frombuffer(mapping, self.dtype).reshape(-1, *self.row_shape)
        rows = np.empty((len(indices), *self.row_shape), self.dtype)
        for start in range(0, len(indices), RESIDENT_ROW_COUNT):
            group = slice(start, start + RESIDENT_ROW_COUNT)
            # The default mode would copy through a buffer.
            np.take(source, indices[group], axis=0, out=rows[group], mode="clip")
            mapping.madvise(mmap.MADV_DONTNEED)
        return rows

    def _map_file(self) -> mmap.mmap:
        try:
            with self.path.open("rb") as file:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise Unfinished(
                f"{self.path} cannot be read ({error.strerror}). It holds a data set that is too "
                f"large for memory: on a cluster, set {CACHE_VARIABLE} to a directory that all "
                "nodes share. If it was deleted, run the command again."
            ) from None

    def _request_pages(self, mapping: mmap.mmap, indices: np.ndarray) -> None:
        """Start all reads at once. Page faults would be serial, and read far around each row."""
        row_bytes = self.row_bytes
        for offset in (indices * row_bytes).tolist():
            margin = offset % mmap.PAGESIZE
            mapping.madvise(mmap.MADV_WILLNEED, offset - margin, row_bytes + margin)


# A standard array, in memory or on disk.
type Rows = np.ndarray | MappedRows


def select_rows(rows: Rows, selection: slice | np.ndarray) -> Rows:
    """Index `rows` without reading a file."""
    if isinstance(rows, MappedRows):
        return replace(rows, indices=rows.indices[selection])
    return rows[selection]


def count_chunk_rows(row_bytes: int) -> int:
    return max(1, CHUNK_BYTES // row_bytes)


def iterate_chunks(rows: Rows) -> Iterator[np.ndarray]:
    """Yield consecutive parts of `rows`. An array in memory is one part."""
    if not isinstance(rows, MappedRows):
        yield rows
        return
    chunk_size = count_chunk_rows(rows.row_bytes)
    for start in range(0, len(rows), chunk_size):
        yield rows[start : start + chunk_size]


def count_resident_bytes(rows: Rows) -> int:
    return rows.indices.nbytes if isinstance(rows, MappedRows) else rows.nbytes
