"""The value of one parameter in one trial: a number, or a string for a categorical parameter."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import PlainValidator

from tuner.errors import truncate_text

SYMBOLS = {"lambda": "λ", "lambda1": "λ1", "lambda2": "λ2", "gamma": "γ", "alpha": "α", "tau": "τ"}

# An integer is held as a float, and a boolean as "true" or "false".
type Value = float | str


def parse_value(value: Any) -> Value:
    """A string that spells a finite number becomes that number."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, int | float | str) or value == "":
        raise ValueError(f"expected a number or a string, not '{truncate_text(str(value))}'.")
    try:
        number = float(str(value))
    except ValueError:
        return str(value)
    return number if math.isfinite(number) else str(value)


ValueField = Annotated[float | str, PlainValidator(parse_value)]


def get_value_sort_key(value: Value) -> tuple[bool, Value]:
    """Numbers sort before strings."""
    return isinstance(value, str), value


def format_value(value: Value, digits: int = 3) -> str:
    if isinstance(value, str):
        return value
    if value == round(value) and abs(value) < 10**6:
        return str(round(value))
    return f"{value:.{digits}g}"


def format_values(values: Mapping[str, Value], digits: int = 3) -> str:
    return " ".join(
        f"{SYMBOLS.get(name, name.removeprefix('training.'))}={format_value(value, digits)}"
        for name, value in values.items()
    )
