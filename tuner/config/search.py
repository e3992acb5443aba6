"""The `search` section of a study file."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, TypeAdapter

from tuner.config.duration import Duration, parse_seconds
from tuner.config.fields import Count, NonNegativeInt, Number, Section
from tuner.config.metrics import DEFAULT_METRIC, MetricName
from tuner.config.spaces import SpaceField

DEFAULT_TRIAL_COUNT = 25
# In `search.trials`, the key for the objectives that it does not name.
DEFAULT_KEY = "default"
GRID_SAMPLER = "grid"
COUNT_ADAPTER = TypeAdapter(Count)
COUNTS_ADAPTER = TypeAdapter(dict[str, Count])


def _parse_trial_counts(value: Any) -> int | dict[str, int]:
    """A union would add the name of its failing member to the key in an error."""
    if isinstance(value, dict):
        return COUNTS_ADAPTER.validate_python(value)
    return COUNT_ADAPTER.validate_python(value)


class Repeats(Section):
    """Each objective's `top` trials are trained with `seeds` further seeds."""

    top: Annotated[Count, Field(ge=2, le=32)] = 3
    seeds: Annotated[Count, Field(le=100)] = 2


class Search(Section):
    trials: Annotated[int | dict[str, int], PlainValidator(_parse_trial_counts)] = (
        DEFAULT_TRIAL_COUNT
    )
    seed: NonNegativeInt = 0
    # The domains for every objective that has the parameter and gives it no domain of its own.
    space: SpaceField | None = None
    # One score for all objectives, or scores by objective. The default is each objective's own.
    score: str | dict[str, str] | None = None
    metric: MetricName = DEFAULT_METRIC
    min_accuracy: Annotated[Number, Field(ge=0, le=1)] | None = None
    repeats: Repeats | None = None
    early_stopping: bool = True
    sampler: Literal["tpe", "gp", "random", "grid"] = "tpe"
    # Whether the winners of the store's other studies are among the first trials.
    related_studies: bool = True
    # The wall time of one `search` command.
    budget: Duration | None = None

    @property
    def budget_seconds(self) -> float | None:
        return parse_seconds(self.budget) if self.budget else None

    def get_requested_trial_count(self, objective: str) -> int:
        if isinstance(self.trials, int):
            return self.trials
        return self.trials.get(objective, self.trials.get(DEFAULT_KEY, DEFAULT_TRIAL_COUNT))
