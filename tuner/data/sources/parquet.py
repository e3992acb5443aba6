"""A data set from Parquet files with embedded images, as Hugging Face data sets ship them."""

import contextlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tuner.data.dataset import Dataset, ReadOptions
from tuner.data.decode_cache import compute_signature
from tuner.data.decoding import EmbeddedImages, EncodedImage
from tuner.data.formatting import format_names
from tuner.data.sources.column_names import LABEL_COLUMNS, find_column
from tuner.data.sources.image_lists import ListedSplit, check_images_expected, decode_dataset
from tuner.data.sources.split_names import SPLITS_BY_NAME, assign_splits
from tuner.errors import BadInput, prefix_errors
from tuner.redaction import format_one_line

PARQUET_SUFFIX = ".parquet"
PARQUET_SIGNATURE = b"PAR1"
# Annotations that accompany a directory of image files.
METADATA_FILENAME = "metadata.parquet"
IMAGE_COLUMNS = ("image", "img")
# The `ClassLabel` of a row that has none, as in a test split whose labels are withheld.
MISSING_LABEL = -1
READ_BATCH_SIZE = 64
READ_BUFFER_BYTES = 2**20


@dataclass(frozen=True)
class Shard:
    """One file. `class_names` are those of its label column, if that is a `ClassLabel`."""

    path: Path
    row_count: int
    image_column: str
    label_column: str | None
    class_names: list[str]
    unused_columns: list[str]


@dataclass(frozen=True)
class ParquetReader:
    """`path` is one file, or a directory with the shards of each split."""

    path: Path

    def read(self, options: ReadOptions) -> Dataset:
        check_images_expected(self.path, options)
        paths_by_split, left_out = _group_by_split(self.path)
        shards = {split: list(map(read_shard, paths)) for split, paths in paths_by_split.items()}
        shards = {split: each for split, each in shards.items() if _count_rows(each)}
        if not shards:
            raise BadInput(f"{self.path} has no rows. Give a data set with images.")
        labels = {split: _read_labels(each, options) for split, each in shards.items()}
        if options.is_in_distribution and labels.get("train") and not labels.get("test", True):
            left_out["the test split"] = "no labels"
            del shards["test"]

        used_shards, splits = [], {}
        for field, split in assign_splits(shards).items():
            if options.is_in_distribution and not labels[split]:
                raise BadInput(
                    f"{self.path}: its {split} split has no labels. Name their column 'label'."
                )
            used_shards += shards[split]
            splits[field] = ListedSplit(_count_rows(shards[split]), labels[split])
        for shard in used_shards:
            left_out |= dict.fromkeys(shard.unused_columns, "not the image or label column")
        class_names = _merge_class_names(used_shards)
        dataset = decode_dataset(self.path, list_images(used_shards), splits, options)
        return replace(dataset, class_names=class_names, left_out=left_out)


def is_parquet_source(path: Path) -> bool:
    """A directory of image files stays one if its Parquet files are only annotations."""
    if not path.is_dir():
        return path.suffix.lower() == PARQUET_SUFFIX or _has_signature(path)
    paths = find_shard_paths(path)
    try:
        return any(_list_image_columns(pq.read_schema(shard_path)) for shard_path in paths)
    except (OSError, pa.ArrowException):
        return True  # Reading it names the damaged file.


def find_shard_paths(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    paths = []
    for directory, subdirectories, filenames in os.walk(path):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        for name in filenames:
            is_shard = name.endswith(PARQUET_SUFFIX) and name != METADATA_FILENAME
            if is_shard and not name.startswith("."):
                paths.append(Path(directory, name))
    return sorted(paths)


def read_shard(path: Path) -> Shard:
    with _open_shard(path) as file:
        schema = file.schema_arrow
        image_column = _select_image_column(schema)
        class_labels = _read_class_labels(schema)
        label_column = find_column(schema.names, LABEL_COLUMNS)
        if not label_column and len(class_labels) == 1:
            (label_column,) = class_labels
        return Shard(
            path,
            file.metadata.num_rows,
            image_column,
            label_column,
            class_labels.get(label_column or "", []),
            [name for name in schema.names if name not in (image_column, label_column)],
        )


def list_images(shards: Sequence[Shard]) -> EmbeddedImages:
    """An image's name is its file's path and its row index, such as `train.parquet[7]`."""
    names = [f"{shard.path}[{row}]" for shard in shards for row in range(shard.row_count)]
    signatures = [
        np.arange(shard.row_count, dtype=np.uint64) + np.uint64(compute_signature(str(shard.path)))
        for shard in shards
    ]

    def read_images() -> Iterator[EncodedImage]:
        contents = (content for shard in shards for content in _read_contents(shard))
        for name, content in zip(names, contents, strict=True):
            yield EncodedImage(name, content)

    return EmbeddedImages(names, np.concatenate(signatures), read_images)


def _has_signature(path: Path) -> bool:
    """A file in the Hugging Face cache is a link, whose target has no suffix."""
    try:
        with path.open("rb") as file:
            return file.read(len(PARQUET_SIGNATURE)) == PARQUET_SIGNATURE
    except OSError:
        return False


@contextlib.contextmanager
def _open_shard(path: Path) -> Iterator[pq.ParquetFile]:
    with prefix_errors(path):
        try:
            # Without a buffer size, a whole row group would be read at once.
            with pq.ParquetFile(path, buffer_size=READ_BUFFER_BYTES, pre_buffer=False) as file:
                yield file
        except (OSError, pa.ArrowException) as error:
            raise BadInput(
                f"is not a readable Parquet file ({format_one_line(error, 200)}). "
                "Download or copy it again."
            ) from None


def _read_contents(shard: Shard) -> Iterator[bytes]:
    """A row without bytes is an empty file, which decoding reports."""
    with _open_shard(shard.path) as file:
        for batch in file.iter_batches(READ_BATCH_SIZE, columns=[shard.image_column]):
            for value in batch.column(0).to_pylist():
                content = value["bytes"] if isinstance(value, dict) else value
                yield content or b""


def _list_image_columns(schema: pa.Schema) -> list[str]:
    """Hugging Face's `Image` is a struct of `bytes` and `path`."""
    columns = []
    for field in schema:
        is_struct = pa.types.is_struct(field.type) and "bytes" in field.type.names
        if is_struct or field.type in (pa.binary(), pa.large_binary()):
            columns.append(field.name)
    return columns


def _select_image_column(schema: pa.Schema) -> str:
    columns = _list_image_columns(schema)
    if len(columns) == 1:
        return columns[0]
    if not columns:
        raise BadInput(
            f"has no column of image bytes, only: {format_names(schema.names)}. Save image paths "
            "as a CSV file, and feature vectors as an .npz file."
        )
    column = find_column(columns, IMAGE_COLUMNS)
    if not column:
        raise BadInput(
            f"has the image columns {format_names(columns)}. Name the right one 'image'."
        )
    return column


def _read_class_labels(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names of each `ClassLabel` column."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features: dict[str, Any] = metadata.get("info", {}).get("features", {})
    return {
        column: feature.get("names", [])
        for column, feature in features.items()
        if column in schema.names
        and isinstance(feature, dict)
        and feature.get("_type") == "ClassLabel"
    }


def _merge_class_names(shards: Sequence[Shard]) -> dict[str, str]:
    for shard in shards:
        if shard.class_names != shards[0].class_names:
            raise BadInput(
                f"{shard.path} has other class names than {shards[0].path}. "
                "Give the files of one data set."
            )
    return {str(index): name for index, name in enumerate(shards[0].class_names)}


def _count_rows(shards: Sequence[Shard]) -> int:
    return sum(shard.row_count for shard in shards)


def _read_labels(shards: Sequence[Shard], options: ReadOptions) -> list[str] | None:
    """An OOD set needs no labels, so with any missing it has none."""
    values = []
    for shard in shards:
        if not shard.label_column:
            return None
        with _open_shard(shard.path) as file:
            for value in file.read([shard.label_column]).column(0).to_pylist():
                is_withheld = shard.class_names and value == MISSING_LABEL
                values.append(None if is_withheld else value)
    labels = [str(value) for value in values if isinstance(value, int | str)]
    if len(labels) == len(values):
        return labels
    if options.is_in_distribution and any(value is not None for value in values):
        raise BadInput(
            f"{shards[0].path}: {len(values) - len(labels)} rows of its split have no integer or "
            f"string in '{shards[0].label_column}'. Give one label for each row."
        )
    return None


def _group_by_split(root: Path) -> tuple[dict[str, list[Path]], dict[str, str]]:
    """Return each split's files, and those left out. Without split names, all are `train`."""
    paths_by_split, other_paths, configurations = defaultdict(list), [], set()
    for path in find_shard_paths(root):
        directories = path.relative_to(root).parts[:-1]
        words = re.split(r"[-_./ ]", "/".join([*directories, path.name]).lower())
        splits = [SPLITS_BY_NAME[word] for word in words if word in SPLITS_BY_NAME]
        if splits:
            paths_by_split[splits[-1]].append(path)
            configurations.add(
                Path(*(name for name in directories if name.lower() not in SPLITS_BY_NAME))
            )
        else:
            other_paths.append(path)
    if len(configurations) > 1:
        raise BadInput(
            f"{root} has several configurations: {format_names(sorted(map(str, configurations)))}. "
            "Give the directory of one."
        )
    if not paths_by_split:
        return {"train": other_paths}, {}
    reason = "not a train, validation or test split"
    return paths_by_split, {str(path.relative_to(root)): reason for path in other_paths}
