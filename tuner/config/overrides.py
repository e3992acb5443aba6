"""`--set KEY=VALUE` overrides, applied to a parsed file before it is validated."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tuner.config.python_values import convert_to_plain
from tuner.config.yaml_io import MAX_DEPTH, MAX_SCALAR_LENGTH, parse_yaml
from tuner.errors import BadInput, prefix_errors, truncate_text

# The keys at which a string is short for `{source: STRING}`.
SOURCE_KEYS = ("in_distribution", "outliers")

# `KEY=VALUE` strings, or values by dotted key.
type Overrides = Sequence[str] | Mapping[str, Any]


def format_overrides(overrides: Overrides) -> Sequence[str]:
    """Return them as `KEY=VALUE` strings."""
    if not isinstance(overrides, Mapping):
        return overrides
    # JSON is valid YAML. A name is taken as it is, so it must not be quoted.
    return [
        f"{key}={value if key == 'name' else json.dumps(value, ensure_ascii=False)}"
        for key, value in convert_to_plain(overrides).items()
    ]


def apply_overrides(content: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        for dotted_key, value in overrides.items():
            content = _set_nested_value(content, str(dotted_key).split(".", MAX_DEPTH), value)
        return content
    for override in overrides:
        with prefix_errors(f"--set {truncate_text(override)}"):
            keys, value = parse_override(override)
        content = _set_nested_value(content, keys, value)
    return content


def parse_override(override: str) -> tuple[list[str], Any]:
    """Return the components of the dotted key, and the value."""
    dotted_key, separator, text = override.partition("=")
    if not separator or not dotted_key.strip():
        raise BadInput("write it as key=value, such as training.epochs=10.")
    if len(dotted_key) > MAX_SCALAR_LENGTH:
        raise BadInput(f"the key is longer than {MAX_SCALAR_LENGTH:,} characters.")
    keys = dotted_key.strip().split(".", MAX_DEPTH)
    if keys == ["name"]:
        return keys, text
    value = parse_yaml(text)
    is_quoted = text.lstrip().startswith(("'", '"'))
    if isinstance(value, str) and not is_quoted:
        return keys, text.strip()  # YAML would drop the ` #2` of `photos #2` as a comment.
    return keys, value


def _set_nested_value(node: Any, keys: list[str], value: Any) -> dict[str, Any]:
    """Return a modified copy, because a YAML anchor may share `node` with another key."""
    mapping: dict[str, Any] = {}
    if isinstance(node, dict):
        mapping = node
    elif isinstance(node, list) and all(isinstance(item, str | type) for item in node):
        mapping = dict.fromkeys(node)  # `objectives: [contreg]` is short for `{contreg: {}}`.
    key, *nested_keys = keys
    if nested_keys:
        child = mapping.get(key)
        if key in SOURCE_KEYS and isinstance(child, str):
            child = {"source": child}
        value = _set_nested_value(child, nested_keys, value)
    return mapping | {key: value}
