"""A data set as read from its source, and the interface of the readers."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import PIL

from tuner.core.input_spec import WhiteLevels
from tuner.data.images import Shape, conform_images, fits_in_memory
from tuner.data.mapped_cache import Chunk, map_rows
from tuner.data.mapped_rows import MappedRows, Rows, count_chunk_rows, iterate_chunks, select_rows

# A subset of a mapped set is read into memory if this many of its size would fit.
MIN_FITTING_SUBSET_COUNT = 8


@dataclass(frozen=True)
class Split:
    """`inputs` is a standard array. `labels` has a string for each row, or is None."""

    inputs: Rows
    labels: np.ndarray | None = None
    # Each row's file, relative to the source's directory. None if the rows are not files.
    file_names: Sequence[str] | None = None

    @cached_property
    def row_hashes(self) -> np.ndarray:
        """A 64-bit hash of each row's bytes, equal in every process and on every machine."""
        digests = b"".join(
            hashlib.sha1(row, usedforsecurity=False).digest()[:8]
            for chunk in iterate_chunks(self.inputs)
            for row in np.ascontiguousarray(chunk)
        )
        return np.frombuffer(digests, "<i8")


@dataclass(frozen=True)
class Subset:
    """Some rows of a split. No image is copied until `inputs` is read."""

    split: Split
    rows: np.ndarray

    @classmethod
    def from_split(cls, split: Split) -> "Subset":
        return cls(split, np.arange(len(split.inputs)))

    @cached_property
    def inputs(self) -> Rows:
        source = self.split.inputs
        if not isinstance(source, MappedRows):
            return np.take(source, self.rows, axis=0)
        selected = select_rows(source, self.rows)
        if fits_in_memory(MIN_FITTING_SUBSET_COUNT * selected.nbytes):
            return selected[:]
        return selected

    @property
    def labels(self) -> np.ndarray | None:
        return None if self.split.labels is None else self.split.labels[self.rows]

    @property
    def row_hashes(self) -> np.ndarray:
        return np.take(self.split.row_hashes, self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: np.ndarray) -> "Subset":
        return Subset(self.split, self.rows[rows])


@dataclass(frozen=True)
class Dataset:
    """The splits that a source defines itself. A study derives the missing ones from `train`."""

    train: Split
    validation: Split | None = None
    test: Split | None = None
    # The display name of each label that has one.
    class_names: dict[str, str] = field(default_factory=dict)
    # The published data set that the images come from, in whatever encoding.
    origin: str | None = None
    white_levels: WhiteLevels = WhiteLevels()
    # Each file, directory or array of the source that is in no split, with the reason.
    left_out: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # The source's own name for each split, where it differs.
    split_names: dict[str, str] = field(default_factory=dict)

    @property
    def splits(self) -> dict[str, Split]:
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in splits.items() if split is not None}


@dataclass(frozen=True)
class ReadOptions:
    """`shape` is that of the in-distribution set, or None while that set itself is read."""

    shape: Shape | None = None
    image_size: int | None = None
    # If true, `image_size` is an upper bound, and smaller images keep their size.
    keep_smaller: bool = False

    @property
    def is_in_distribution(self) -> bool:
        return self.shape is None

    def select_shape(self, source_shape: Shape) -> Shape:
        """Return the shape that rows of `source_shape` are resized to."""
        if self.shape:
            return self.shape
        if not self.image_size or len(source_shape) != 3:
            return source_shape
        if self.keep_smaller and max(source_shape[:2]) <= self.image_size:
            return source_shape
        return self.image_size, self.image_size, source_shape[2]


class DatasetReader(Protocol):
    def read(self, options: ReadOptions) -> Dataset:
        """Return the same standard arrays on every call, or raise `BadInput`.

        All rows have `options.shape`, or else one shape with the side `options.image_size`.
        """


def conform_dataset(dataset: Dataset, options: ReadOptions) -> Dataset:
    """Resize every split to the shape that `options` requires."""
    shape = options.select_shape(dataset.train.inputs.shape[1:])

    def conform_split(split: Split) -> Split:
        return replace(split, inputs=_conform_rows(split.inputs, shape))

    return replace(
        dataset,
        train=conform_split(dataset.train),
        validation=dataset.validation and conform_split(dataset.validation),
        test=dataset.test and conform_split(dataset.test),
    )


def _conform_rows(rows: Rows, shape: Shape) -> Rows:
    """The result is mapped from the cache if it does not fit in memory."""
    if rows.shape[1:] == shape:
        return rows
    row_bytes = math.prod(shape)
    if rows.ndim == 2 or len(shape) == 1 or fits_in_memory(len(rows) * row_bytes):
        return conform_images(rows[:], shape)

    def resize_chunks() -> Iterator[Chunk]:
        chunk_size = count_chunk_rows(row_bytes)
        for start in range(0, len(rows), chunk_size):
            images = conform_images(rows[start : start + chunk_size], shape)
            yield images, np.zeros(len(images), bool)

    source = ["resized", compute_fingerprint(rows)]
    return map_rows(source, PIL.__version__, (len(rows), *shape), np.uint8, resize_chunks())[0]


def compute_fingerprint(*arrays: Rows) -> str:
    """Stores contain this digest, so it must not change."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr((array.shape, array.dtype.str)).encode())
        for chunk in iterate_chunks(array):
            digest.update(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]
