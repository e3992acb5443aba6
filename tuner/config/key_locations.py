"""Where a key belongs, for the error about a key that is in another section."""

from collections.abc import Iterator
from typing import Any, get_args

from objectives import get_builtin_objectives
from tuner.config.fields import Section
from tuner.errors import BadInput

RANGE_KEYS = {"low", "high", "choices"}
SEARCHABLE_SECTIONS = ("training", "model")


def find_key_locations(schema: type[Section], name: str) -> list[str]:
    """Return the least deeply nested dotted keys of `schema` that end with `name`."""
    keys = [key for key in _iterate_keys(schema) if f".{key}".endswith(f".{name}")]
    min_depth = min((key.count(".") for key in keys), default=0)
    return [key for key in keys if key.count(".") == min_depth]


def describe_locations(keys: list[str]) -> str:
    names = [key if "." in key else f"{key}, at the top level" for key in keys]
    return f"It belongs at {' or '.join(names)}."


def check_key_locations(schema: type[Section], content: dict[str, Any]) -> None:
    """Raise `BadInput` for a key of `content` that is valid only in another section."""
    is_study = "objectives" in schema.model_fields
    for prefix, section, name, value in _iterate_entries(schema, content):
        key = prefix + name
        if name not in section.model_fields:
            hint = _get_location_hint(schema, name, is_study)
            if hint:
                raise BadInput(f"{key}: unknown key here. {hint}")
        elif is_study and prefix.startswith(SEARCHABLE_SECTIONS) and _is_domain(value):
            raise BadInput(
                f"{key}: takes one value. To search it, write '{key}: …' under objectives.NAME, "
                "or under search.space for all objectives."
            )


def _get_location_hint(schema: type[Section], name: str, is_study: bool) -> str | None:
    locations = find_key_locations(schema, name)
    if locations == [name] and "." in name:
        section_name, _, nested_key = name.partition(".")
        return f"Nest it: write '{nested_key}' under '{section_name}:'."
    if locations:
        return describe_locations(locations)
    builtins = get_builtin_objectives()
    if is_study and name in builtins:
        return describe_locations([f"objectives.{name}"])
    if name != "weight_decay" and not any(name in each.parameters for each in builtins.values()):
        return None
    if is_study:
        return describe_locations([f"objectives.NAME.{name}", f"search.space.{name}"])
    return describe_locations([f"parameters.{name}"])


def _is_domain(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, dict) and bool(RANGE_KEYS & set(value)))


def _get_subsections(schema: type[Section]) -> dict[str, type[Section]]:
    """The fields that hold one section, which may be optional."""
    return {
        name: annotation
        for name, field in schema.model_fields.items()
        for annotation in (field.annotation, *get_args(field.annotation))
        if isinstance(annotation, type) and issubclass(annotation, Section)
    }


def _iterate_keys(schema: type[Section]) -> Iterator[str]:
    yield from schema.model_fields
    for name, subsection in _get_subsections(schema).items():
        for key in _iterate_keys(subsection):
            yield f"{name}.{key}"


def _iterate_entries(
    section: type[Section], content: dict[str, Any], prefix: str = ""
) -> Iterator[tuple[str, type[Section], str, Any]]:
    """Yield the dotted prefix, the section, the name and the value of each entry."""
    subsections = _get_subsections(section)
    for name, value in content.items():
        yield prefix, section, str(name), value
        if name in subsections and isinstance(value, dict):
            yield from _iterate_entries(subsections[name], value, f"{prefix}{name}.")
