"""Samplers for a search's first trials, from values that are known to be good elsewhere."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tuner.config.ranges import Choices, Space, get_searched_ranges
from tuner.config.values import Value
from tuner.core.trial import Trial

# The neighborhood extends this fraction of each range to either side.
NEIGHBORHOOD_RADIUS = 0.25


class NeighborhoodSampler:
    """Uniform around the first trial's values, which are the published ones."""

    name = "near_published"

    def suggest_values(
        self, space: Space, trials: Sequence[Trial], accuracy_floor: float, seed: int
    ) -> dict[str, Value]:
        rng, values = np.random.default_rng(seed), dict(trials[0].values)
        for name, bounds in get_searched_ranges(space).items():
            center = bounds.to_unit(values[name])
            low, high = max(0, center - NEIGHBORHOOD_RADIUS), min(1, center + NEIGHBORHOOD_RADIUS)
            if isinstance(bounds, Choices):
                low, high = 0, 1  # They have no order, so all are equally near.
            values[name] = bounds.from_unit(rng.uniform(low, high))
        return {name: values[name] for name in space}


@dataclass(frozen=True)
class RelatedStudySampler:
    """The values of another study's winner, clipped. Those that it lacks are the first trial's."""

    winner_values: Mapping[str, Value]
    name = "related_study"

    def suggest_values(
        self, space: Space, trials: Sequence[Trial], accuracy_floor: float, seed: int
    ) -> dict[str, Value]:
        values = {**trials[0].values, **self.winner_values}
        return {name: bounds.clip(values[name]) for name, bounds in space.items()}
