"""A step toward higher accuracy, for an objective none of whose trials reaches the floor.

TPE only resamples near its best observations. This extrapolates beyond them, to the end of a range
where a regularizer is weakest.
"""

from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata

from tuner.config.ranges import Space, get_searched_ranges
from tuner.config.values import Value
from tuner.core.selection import get_completed
from tuner.core.trial import Trial

# Keeps the regression determined with fewer trials than parameters.
RIDGE_PENALTY = 0.05
# The most influential parameter moves this fraction of the way to the end of its range.
STEP_FRACTION_RANGE = 0.6, 0.9


class AccuracyAscentSampler:
    """Regresses accuracy ranks on the parameters, and steps uphill from the most accurate trial."""

    name = "accuracy_ascent"

    def suggest_values(
        self, space: Space, trials: Sequence[Trial], accuracy_floor: float, seed: int
    ) -> dict[str, Value]:
        rng, ranges = np.random.default_rng(seed), get_searched_ranges(space)
        accuracies = _get_comparable_accuracies(trials)
        point = rng.uniform(size=len(ranges))
        if len(set(accuracies.values())) > 1:
            points = np.array(
                [
                    [bounds.to_unit(trial.values[name]) for name, bounds in ranges.items()]
                    for trial in accuracies
                ]
            )
            point = _step_uphill(points, rankdata(list(accuracies.values())), rng)
        values = {name: bounds.get_value(0) for name, bounds in space.items()}
        for (name, bounds), position in zip(ranges.items(), point, strict=True):
            values[name] = bounds.from_unit(float(position))
        return values


def _get_comparable_accuracies(trials: Sequence[Trial]) -> dict[Trial, float]:
    """First-rung forecasts, or without early stopping, the accuracies of completed trials."""
    forecasts = {trial: trial.first_rung_metrics[0] for trial in trials if trial.first_rung_metrics}
    return forecasts or {trial: trial.accuracy for trial in get_completed(trials)}


def _step_uphill(points: np.ndarray, ranks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    centered = points - points.mean(0)
    gram = centered.T @ centered + RIDGE_PENALTY * np.eye(points.shape[1])
    slopes = np.linalg.solve(gram, centered.T @ ranks)
    influence = np.abs(slopes) / (np.abs(slopes).max() or 1)
    start, end = points[ranks.argmax()], np.where(slopes > 0, 1.0, 0.0)
    return np.asarray(start + rng.uniform(*STEP_FRACTION_RANGE) * influence * (end - start))
