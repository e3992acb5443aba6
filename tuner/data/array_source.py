"""Arrays in memory as a study's data. They are saved as an `.npz` file, named by their content.

The study then resumes, exports and submits as any study with a file does.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tuner.atomic_io import replace_atomically
from tuner.data.dataset import compute_fingerprint
from tuner.errors import BadInput, prefix_errors, translate_output_errors


def is_array_source(value: Any) -> bool:
    """Whether `value` is inputs, a tuple `(inputs, labels)`, or a mapping of `.npz` keys."""
    if isinstance(value, tuple):
        return bool(value) and _is_array(value[0])
    if isinstance(value, Mapping):
        return "source" not in value and any(map(_is_array, value.values()))
    return _is_array(value)


def save_array_source(value: Any, directory: Path, name: str) -> Path:
    """Return the path `directory/DIGEST/NAME.npz`. `name` is the set's label in tables."""
    arrays = {}
    for key, values in _assign_keys(value).items():
        with prefix_errors(key):
            arrays[key] = _convert_to_array(values)
    keys = sorted(arrays)
    digest = compute_fingerprint(np.array(keys), *(arrays[key] for key in keys))
    path = directory.absolute() / digest / f"{name}.npz"
    if not path.exists():
        with (
            translate_output_errors(path),
            replace_atomically(path) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            np.savez(file, allow_pickle=False, **arrays)
    return path


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__")


def _assign_keys(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {str(key): values for key, values in value.items()}
    if not isinstance(value, tuple):
        return {"x": value}
    if len(value) != 2:
        raise BadInput(f"is a tuple of {len(value)} elements. Give (inputs, labels).")
    return {"x": value[0], "y": value[1]}


def _convert_to_array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        if values.dtype == torch.bfloat16:
            values = values.float()
        values = values.numpy(force=True)
    try:
        array = np.asarray(values, order="C")
    except ValueError:
        raise BadInput("has rows of unequal lengths. Give a rectangular array.") from None
    if array.dtype.kind not in "OT":
        return array
    if not all(isinstance(element, str) for element in array.flat):
        raise BadInput("holds Python objects or missing values. Give numbers, or strings.")
    return np.array(array.tolist(), str)
