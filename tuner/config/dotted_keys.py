"""Reading and replacing the fields of nested config sections by keys such as `training.lr`."""

import functools
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel


def get_field(section: BaseModel, key: str) -> Any:
    return functools.reduce(getattr, key.split("."), section)


def replace_fields[S: BaseModel](section: S, values: Mapping[str, Any]) -> S:
    """Return a validated copy, in which the strings and floats of `values` have their types."""
    if not values:
        return section
    content = section.model_dump()
    for key, value in values.items():
        *parent_names, name = key.split(".")
        parent = content
        for parent_name in parent_names:
            parent = parent[parent_name]
        parent[name] = value
    return section.model_validate(content)
