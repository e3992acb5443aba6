"""A study or overrides with Python objects in them, as the plain values that YAML holds."""

import os
from collections.abc import Mapping
from typing import Any

from tuner.config.yaml_io import MAX_DEPTH
from tuner.errors import BadInput


def convert_to_plain(value: Any, key: str = "") -> Any:
    """`key` is the dotted key of `value`, for errors."""
    if key.count(".") > MAX_DEPTH:
        raise BadInput(f"{key}: nested more than {MAX_DEPTH} deep. Does it contain itself?")
    if isinstance(value, Mapping):
        return {
            str(name): convert_to_plain(item, f"{key}.{name}".lstrip("."))
            for name, item in value.items()
        }
    if isinstance(value, list | tuple | range):
        return [convert_to_plain(item, f"{key}.{index}") for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist") and getattr(value, "ndim", 0) <= 1:
        return convert_to_plain(value.tolist(), key)  # A NumPy or torch scalar or vector.
    if value is None or type(value) in (str, bool, int, float):
        return value
    raise BadInput(
        f"{key}: a {type(value).__name__} is not valid here. Give a string, a number, a list or a "
        "dict."
    )
