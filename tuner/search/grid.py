"""The sampler for a finite search space."""

import random
from collections.abc import Mapping, Sequence

from tuner.config.ranges import Space, count_grid_points, get_grid_point
from tuner.config.search import GRID_SAMPLER
from tuner.config.values import Value
from tuner.core.trial import Trial


class GridSampler:
    """A random untried point, so that a search that stops early covers the grid evenly."""

    name = GRID_SAMPLER

    def suggest_values(
        self, space: Space, trials: Sequence[Trial], accuracy_floor: float, seed: int
    ) -> dict[str, Value]:
        point_count = count_grid_points(space)
        assert point_count
        assert len(trials) < point_count
        tried_points = {_get_point(trial.values, space) for trial in trials}
        rng = random.Random(seed)
        while True:
            values = get_grid_point(space, rng.randrange(point_count))
            if _get_point(values, space) not in tried_points:
                return values


def is_tried_grid_point(values: Mapping[str, Value], space: Space, trials: Sequence[Trial]) -> bool:
    """Training is deterministic, so a second trial at one point would repeat the first."""
    if not count_grid_points(space):
        return False
    point = _get_point(values, space)
    return any(_get_point(trial.values, space) == point for trial in trials)


def _get_point(values: Mapping[str, Value], space: Space) -> tuple[Value, ...]:
    return tuple(values[name] for name in space)
