"""A data set from an `.npz` file."""

import contextlib
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from tuner.core.input_spec import WhiteLevels
from tuner.data.dataset import Dataset, ReadOptions, Split, conform_dataset
from tuner.data.formatting import format_names
from tuner.data.images import fits_in_memory, standardize_array
from tuner.data.sources.npz_streaming import StoredArray, map_array
from tuner.data.sources.split_names import SPLITS_BY_NAME, assign_splits
from tuner.errors import BadInput, prefix_errors
from tuner.redaction import format_one_line

ZIP_SIGNATURE = b"PK"
INPUT_NAMES = ("x", "images", "data", "features", "inputs")
LABEL_NAMES = ("y", "labels", "targets")
CLASS_NAMES_KEY = "class_names"
KEY_HINT = "Name the arrays x_train, y_train, x_test and y_test."


@dataclass(frozen=True)
class NpzReader:
    path: Path

    def read(self, options: ReadOptions) -> Dataset:
        with prefix_errors(self.path):
            with _open_npz(self.path) as file:
                dataset = _read_dataset(self.path, file, options)
            return conform_dataset(dataset, options)


@contextlib.contextmanager
def _open_npz(path: Path) -> Iterator[NpzFile]:
    try:
        with path.open("rb") as stream:
            if not ZIP_SIGNATURE.startswith(stream.read(len(ZIP_SIGNATURE))):
                raise BadInput(
                    "is neither a directory nor an .npz file. Give a directory of images, a .csv "
                    "or .parquet file, or save arrays with numpy.savez(path, x_train=…, y_train=…)."
                )
            with NpzFile(stream) as file:
                yield file
    except FileNotFoundError:
        raise BadInput("does not exist. Restore it, or give its new path.") from None
    except OSError as error:
        raise BadInput(f"cannot be read ({error.strerror or error}).") from None
    except (EOFError, zipfile.BadZipFile, zlib.error):
        raise BadInput("is damaged or incomplete. Download or copy it again.") from None


def _read_dataset(path: Path, file: NpzFile, options: ReadOptions) -> Dataset:
    input_keys, label_keys = _find_keys(file, INPUT_NAMES), _find_keys(file, LABEL_NAMES)
    if not input_keys:
        raise BadInput(
            f"has no x_train or x_test, only: {format_names(file.files)}. {KEY_HINT} "
            "If it is an archive of images, extract it."
        )
    for split, key in label_keys.items():
        if split not in input_keys:
            raise BadInput(
                f"has the labels {key}, but no inputs for them among: {', '.join(file)}. {KEY_HINT}"
            )
    used_keys = {*input_keys.values(), *label_keys.values()}
    assert file.zip
    entries = [entry for entry in file.zip.infolist() if entry.filename[:-4] in used_keys]
    is_mapped = not fits_in_memory(sum(entry.file_size for entry in entries))

    splits, white_levels, warnings = {}, {}, []
    split_names = {}
    for field, split in assign_splits(input_keys).items():
        split_names[field] = input_keys[split]
        keys = input_keys[split], label_keys.get(split)
        if is_mapped:
            splits[field], white_levels[field], dark_count = _map_split(path, file, *keys, options)
            options = ReadOptions(splits["train"].inputs.shape[1:])
        else:
            splits[field], white_levels[field], dark_count = _read_split(file, *keys)
        if dark_count:
            warnings.append(
                f"{dark_count} images of {input_keys[split]} are nearly black in 8 bits."
            )
    class_names = _read_class_names(file, splits["train"].labels)
    if class_names:
        used_keys.add(CLASS_NAMES_KEY)
    return Dataset(
        splits["train"],
        splits.get("validation"),
        splits.get("test"),
        class_names,
        white_levels=white_levels["train"],
        left_out={
            key: "not the inputs or labels of a split" for key in file if key not in used_keys
        },
        warnings=warnings,
        split_names=split_names,
    )


def _find_keys(file: NpzFile, array_names: tuple[str, ...]) -> dict[str, str]:
    """Return the key of each split's array, such as `x_test`, `X_test` or `test_images`."""
    candidates = defaultdict(list)
    for key in file:
        words = re.sub(r"[-_ ]", "", key.lower())
        for split_name, split in SPLITS_BY_NAME.items():
            if any(words in (name + split_name, split_name + name) for name in array_names):
                candidates[split].append(key)
    unsplit_keys = [key for key in file if key.lower() in array_names]
    if unsplit_keys and not any(_is_training_key(key) for key in file):
        candidates["train"] = unsplit_keys

    keys = {}
    for split, names in candidates.items():
        standard_key = f"{array_names[0]}_{split}"
        if standard_key in names:
            keys[split] = standard_key
        elif len(names) == 1:
            keys[split] = names[0]
        else:
            raise BadInput(
                f"has {' and '.join(names)}, and each could be {standard_key}. "
                f"Rename the right one to {standard_key}."
            )
    return keys


def _is_training_key(key: str) -> bool:
    return "train" in key.lower()


def _read_split(
    file: NpzFile, input_key: str, label_key: str | None
) -> tuple[Split, WhiteLevels, int]:
    """Also return the white levels of the array, and its number of nearly black images."""
    array = _load_array(file, input_key)
    labels = None
    if label_key and array.ndim:
        labels = _read_labels(file, label_key, len(array))
    with prefix_errors(input_key):
        inputs, white_level, dark_count = standardize_array(array, labels)
    return Split(inputs, labels), _create_white_levels(array.dtype, white_level), dark_count


def _map_split(
    path: Path, file: NpzFile, input_key: str, label_key: str | None, options: ReadOptions
) -> tuple[Split, WhiteLevels, int]:
    """As `_read_split`, for an array that does not fit in memory."""
    assert file.zip
    with prefix_errors(input_key):
        array = StoredArray(path, file.zip, input_key)
    labels = _read_labels(file, label_key, array.shape[0]) if label_key else None
    with prefix_errors(input_key):
        inputs, white_level, dark_count = map_array(array, labels, options)
    return Split(inputs, labels), _create_white_levels(array.dtype, white_level), dark_count


def _create_white_levels(dtype: np.dtype, white_level: int | None) -> WhiteLevels:
    if white_level and dtype.kind == "f":
        return WhiteLevels(floating=white_level)
    if white_level and dtype.kind in "iu":
        return WhiteLevels(integer=white_level)
    return WhiteLevels()


def _load_array(file: NpzFile, key: str) -> np.ndarray:
    try:
        return np.asarray(file[key])
    except ValueError as error:
        raise BadInput(
            f"{key} is not a plain array ({format_one_line(error)}). Save numbers, and convert an "
            "array of Python strings with .astype(str)."
        ) from None


def _read_labels(file: NpzFile, key: str, row_count: int) -> np.ndarray:
    labels = _load_array(file, key)
    if labels.size != row_count:
        raise BadInput(
            f"{key} has shape {labels.shape}, for {row_count} rows. Give one label for each row; "
            "for one-hot labels, save their argmax."
        )
    if labels.dtype.kind == "f":
        if not (np.isfinite(labels).all() and (labels == labels.round()).all()):
            raise BadInput(f"{key} holds fractions or NaN. Save integers or names.")
        labels = labels.astype(int)
    return _convert_to_strings(labels)


def _read_class_names(file: NpzFile, labels: np.ndarray | None) -> dict[str, str]:
    """Names are indexed by label or, if a label is out of that range, in the labels' order."""
    if CLASS_NAMES_KEY not in file or labels is None:
        return {}
    names = _convert_to_strings(_load_array(file, CLASS_NAMES_KEY)).tolist()
    classes = np.unique(labels).tolist()
    if not all(label.removeprefix("-").isdecimal() for label in classes):
        return {}
    names_by_index = {str(index): name for index, name in enumerate(names)}
    if set(classes) <= set(names_by_index):
        return names_by_index
    if len(classes) != len(names):
        raise BadInput(
            f"has {len(names)} class_names for {len(classes)} labels. Give one for each."
        )
    return dict(zip(sorted(classes, key=int), names, strict=True))


def _convert_to_strings(array: np.ndarray) -> np.ndarray:
    values = array.reshape(-1)
    if values.dtype.kind == "S":
        return np.char.decode(values, errors="backslashreplace")
    return values.astype(str)
