"""Field types, and the base class of all config sections."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tuner.config.characters import describe_character
from tuner.config.yaml_io import dump_yaml
from tuner.errors import format_choices, truncate_text

MAX_NAME_LENGTH = 100
# Control characters, line separators and surrogates.
UNPRINTABLE_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def parse_boolean(value: Any) -> Any:
    """For a key that takes a boolean or another type. Returns any other `value` unchanged."""
    return BOOLEANS.get(value.lower(), value) if isinstance(value, str) else value


def wrap_in_list(value: Any) -> Any:
    """A single entry is short for a list of it. An empty value becomes None."""
    if isinstance(value, str | dict):
        return [value]
    return value or None


def _reject_boolean(value: Any) -> Any:
    if isinstance(parse_boolean(value), bool):
        raise ValueError(f"expected a number, not the boolean '{value}'.")
    return value


def _reject_unprintable(name: str) -> str:
    match = UNPRINTABLE_PATTERN.search(name)
    if match:
        raise ValueError(f"contains {describe_character(match[0])}. Delete it.")
    return name


Number = Annotated[float, BeforeValidator(_reject_boolean)]
NonNegativeInt = Annotated[int, BeforeValidator(_reject_boolean), Field(ge=0)]
Count = Annotated[NonNegativeInt, Field(ge=1, le=10**6)]
Name = Annotated[
    str, Field(min_length=1, max_length=MAX_NAME_LENGTH), AfterValidator(_reject_unprintable)
]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, value: Any) -> Any:
        if value is None:
            return {}
        if not isinstance(value, dict):
            return value
        for key in map(str, value):
            if key not in cls.model_fields:
                choices = format_choices(key, cls.model_fields)
                raise ValueError(f"unknown key '{truncate_text(key)}'. {choices}")
        return value

    def to_yaml(self) -> str:
        return dump_yaml(self.model_dump(mode="json", exclude_none=True))
