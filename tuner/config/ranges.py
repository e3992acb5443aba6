"""The domain of one parameter, which is a numeric range or a list of choices."""

import math
from collections.abc import Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, PlainValidator, SerializeAsAny, field_validator, model_validator

from tuner.config.fields import Number, Section
from tuner.config.values import Value, ValueField, format_value, parse_value

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

# The significant digits with which a domain prints its values.
DOMAIN_DIGITS = 6


class Range(Section):
    """A closed interval. With `step` or `integer`, it is discrete."""

    low: Number
    high: Number
    log: bool = False
    integer: bool = False
    step: Annotated[Number, Field(gt=0)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _rename_stored_key(cls, value: Any) -> Any:
        """Format 1 stores `integer` as `whole`."""
        if not isinstance(value, dict):
            return value
        return {"integer" if key == "whole" else key: item for key, item in value.items()}

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"low ({self.low:g}) is above high ({self.high:g}). Swap them.")
        if self.log and self.low <= 0:
            raise ValueError(
                f"a log range must be positive, and low is {self.low:g}. "
                "Raise low, or remove 'log: true'."
            )
        if self.log and self.step:
            raise ValueError("'log' and 'step' exclude each other. Remove one, or list the values.")
        if self.integer and not self.is_integer_compatible:
            raise ValueError("'integer' needs integers for low, high and step.")
        if self.step and self._to_index(self.high) != round(self._to_index(self.high)):
            raise ValueError(
                f"high ({self.high:g}) is not low ({self.low:g}) plus a multiple of step "
                f"({self.step:g}). Change one of the three."
            )
        return self

    @property
    def is_integer_compatible(self) -> bool:
        return all(number.is_integer() for number in (self.low, self.high, self.step or 1.0))

    @property
    def is_fixed(self) -> bool:
        return self.low == self.high

    @property
    def value_count(self) -> int | None:
        """None if the range is continuous."""
        if self.is_fixed or self.step or self.integer:
            return round(self._to_index(self.high)) + 1
        return None

    @property
    def boundary_values(self) -> tuple[Value, ...]:
        """If these values are valid for a parameter, the whole domain is."""
        return self.low, self.high

    def get_value(self, index: int) -> float:
        """Decimal arithmetic makes the third step of 0.1 equal to 0.3."""
        return float(_to_decimal(self.low) + index * _to_decimal(self.step or 1))

    def clip(self, value: Value) -> float:
        """Return the nearest value of the domain."""
        if isinstance(value, str):
            return self.low
        clipped = float(min(max(value, self.low), self.high))
        return self.get_value(round(self._to_index(clipped))) if self.value_count else clipped

    def contains(self, other: "Domain") -> bool:
        values = list(other.boundary_values)
        if isinstance(other, Range) and self.value_count and not other.is_fixed:
            if not other.value_count:
                return False
            values.append(other.get_value(1))
        return all(self.clip(value) == value for value in values)

    def to_unit(self, value: Value) -> float:
        """Return the position of `value`, from 0 to 1, on the range's own scale."""
        if self.log:
            return math.log(float(value) / self.low) / math.log(self.high / self.low)
        return (float(value) - self.low) / (self.high - self.low)

    def from_unit(self, position: float) -> float:
        if self.log:
            return self.clip(self.low * math.pow(self.high / self.low, position))
        return self.clip(self.low + position * (self.high - self.low))

    def to_optuna_distribution(self) -> "BaseDistribution":
        from optuna.distributions import FloatDistribution, IntDistribution

        if self.integer:
            step = int(self.step or 1)
            return IntDistribution(int(self.low), int(self.high), log=self.log, step=step)
        return FloatDistribution(self.low, self.high, log=self.log, step=self.step)

    def __str__(self) -> str:
        if self.is_fixed:
            return f"{self.low:g}"
        interval = f"{self.low:g} … {self.high:g}"
        if self.step:
            return f"{interval} (step {self.step:g})"
        return f"{interval} (log)" if self.log else interval

    def _to_index(self, value: float) -> Decimal:
        return (_to_decimal(value) - _to_decimal(self.low)) / _to_decimal(self.step or 1)


class Choices(Section):
    """A categorical domain. Its methods mean what those of `Range` do."""

    choices: tuple[ValueField, ...]

    @field_validator("choices")
    @classmethod
    def _check_choices(cls, choices: tuple[Value, ...]) -> tuple[Value, ...]:
        if not choices:
            raise ValueError("the list is empty. Give at least one value.")
        if len(set(choices)) < len(choices):
            repeated = next(choice for choice in choices if choices.count(choice) > 1)
            raise ValueError(f"{format_value(repeated)} is listed twice. Remove one.")
        return choices

    @property
    def is_integer_compatible(self) -> bool:
        return all(isinstance(each, float) and each.is_integer() for each in self.choices)

    @property
    def is_fixed(self) -> bool:
        return len(self.choices) == 1

    @property
    def value_count(self) -> int:
        return len(self.choices)

    @property
    def boundary_values(self) -> tuple[Value, ...]:
        return self.choices

    def get_value(self, index: int) -> Value:
        return self.choices[index]

    def clip(self, value: Value) -> Value:
        numbers = [choice for choice in self.choices if isinstance(choice, float)]
        if isinstance(value, str) or not numbers:
            return value if value in self.choices else self.choices[0]
        return min(numbers, key=lambda number: abs(number - value))

    def contains(self, other: "Domain") -> bool:
        is_listed = isinstance(other, Choices) or other.is_fixed
        return is_listed and set(other.boundary_values) <= set(self.choices)

    def to_unit(self, value: Value) -> float:
        return (self.choices.index(value) + 0.5) / len(self.choices)

    def from_unit(self, position: float) -> Value:
        return self.choices[min(int(position * len(self.choices)), len(self.choices) - 1)]

    def to_optuna_distribution(self) -> "BaseDistribution":
        from optuna.distributions import CategoricalDistribution

        return CategoricalDistribution(self.choices)

    def __str__(self) -> str:
        text = ", ".join(format_value(choice, DOMAIN_DIGITS) for choice in self.choices)
        return text if self.is_fixed else f"[{text}]"


type Domain = Range | Choices
Space = dict[str, Domain]


def parse_domain(value: Any) -> Domain:
    """A list is short for `{choices: LIST}`, and a single value for a domain with only that."""
    if isinstance(value, Range | Choices):
        return value
    if value is None:
        raise ValueError("write one value, a list of choices, or {low: …, high: …}.")
    if isinstance(value, list):
        return Choices(choices=tuple(value))
    if isinstance(value, dict):
        return Choices.model_validate(value) if "choices" in value else Range.model_validate(value)
    fixed = parse_value(value)
    return Choices(choices=(fixed,)) if isinstance(fixed, str) else Range(low=fixed, high=fixed)


DomainField = SerializeAsAny[Annotated[Range | Choices, PlainValidator(parse_domain)]]


def get_searched_ranges(space: Space) -> Space:
    return {name: domain for name, domain in space.items() if not domain.is_fixed}


def count_grid_points(space: Space) -> int | None:
    """None if a range is continuous."""
    return math.prod(domain.value_count or 0 for domain in space.values()) or None


def get_grid_point(space: Space, index: int) -> dict[str, Value]:
    """`index` is below `count_grid_points(space)`."""
    values = {}
    for name, domain in space.items():
        assert domain.value_count
        index, value_index = divmod(index, domain.value_count)
        values[name] = domain.get_value(value_index)
    return values


def to_optuna_distributions(space: Space) -> dict[str, "BaseDistribution"]:
    """Fixed parameters are omitted."""
    searched = get_searched_ranges(space)
    return {name: domain.to_optuna_distribution() for name, domain in searched.items()}


def from_optuna_params(space: Space, params: Mapping[str, Value]) -> dict[str, Value]:
    """Return a value for every parameter of `space`, the fixed ones included."""
    return {
        name: domain.get_value(0) if domain.is_fixed else domain.clip(params[name])
        for name, domain in space.items()
    }


def _to_decimal(number: float) -> Decimal:
    return Decimal(str(number))
