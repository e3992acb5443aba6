"""The runs from which a parameter's effect is estimated: equally trained trials, or a sweep."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from scipy.stats import spearmanr

from tuner.config.ranges import Range, Space
from tuner.config.values import Value, get_value_sort_key
from tuner.core.run import Run
from tuner.core.state import TrialState
from tuner.reports.analysis.sample import Sample
from tuner.reports.analysis.shapes import Curve, assign_bins, estimate_curve

# The regression's memory is quadratic in the number of trials.
MAX_TRIAL_COUNT = 1000
# From this rank correlation between two parameters, regression no longer separates their effects.
CONFOUNDER_CORRELATION = 0.7

# The validation accuracy and utility of each run, as fractions.
RunMetrics = Mapping[Run, tuple[float, float]]


class Source(StrEnum):
    COMPLETED = "completed trials"
    FIRST_RUNG = "trials at the first rung"
    SWEEP = "sweep runs"


class Interval(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True)
class Effect:
    """What one source shows about one parameter. Without curves, it shows nothing."""

    source: Source
    run_count: int
    # The parameter's values in each level, in order of increasing strength.
    levels: Sequence[Interval]
    accuracy: Curve | None = None
    utility: Curve | None = None
    confounders: Sequence[str] = ()

    def get_interval(self, start: int, end: int) -> Interval:
        """Return the values that the levels from `start` to `end` span."""
        levels = self.levels[start : end + 1]
        return Interval(min(level.low for level in levels), max(level.high for level in levels))

    @property
    def span(self) -> Interval:
        return self.get_interval(0, len(self.levels) - 1)


@dataclass(frozen=True)
class SweepPoint:
    value: Value
    # With the diverged runs, which the samples omit.
    runs: Sequence[Run]
    utility: Sample
    accuracy: Sample

    @property
    def diverged_count(self) -> int:
        return len(self.runs) - len(self.utility)


def collect_trial_metrics(trials: Sequence[Run]) -> dict[Source, RunMetrics]:
    """Completed trials are fully trained, but early stopping confines them to the best values.

    The first rung has the other values too. The two sources are never pooled.
    """
    trials = sorted(trials, key=lambda trial: trial.number)
    completed = [trial for trial in trials if trial.state is TrialState.COMPLETED]
    forecast = [trial for trial in trials if trial.first_rung_metrics]
    return {
        Source.COMPLETED: {
            trial: (trial.accuracy, trial.utility)
            for trial in subsample(completed, MAX_TRIAL_COUNT)
        },
        Source.FIRST_RUNG: {
            trial: trial.first_rung_metrics
            for trial in subsample(forecast, MAX_TRIAL_COUNT)
            if trial.first_rung_metrics
        },
    }


def subsample(runs: Sequence[Run], max_count: int) -> Sequence[Run]:
    return runs[:: len(runs) // (max_count + 1) + 1]


def encode_parameters(runs: Sequence[Run], space: Space) -> list[tuple[str, np.ndarray]]:
    """Return named regression columns: one for a range, and an indicator for each choice."""
    columns = []
    for name, domain in space.items():
        values = [run.values[name] for run in runs]
        distinct_values = list(dict.fromkeys(values))
        if len(distinct_values) < 2:
            continue
        if isinstance(domain, Range):
            columns.append((name, np.log(np.array(values)) if domain.log else np.array(values)))
            continue
        for choice in distinct_values:
            columns.append((name, np.array([float(value == choice) for value in values])))
    return columns


def estimate_search_effect(
    source: Source, metrics: RunMetrics, parameter: str, space: Space
) -> Effect | None:
    """Adjust for the other parameters. Return None if the numeric `parameter` does not vary."""
    columns = encode_parameters(list(metrics), space)
    own_positions = dict(columns).get(parameter)
    if own_positions is None:
        return None
    covariates = [(name, column) for name, column in columns if name != parameter]
    values = np.array([run.values[parameter] for run in metrics])
    levels = assign_bins(_get_strength_sign(values) * own_positions)
    intervals = _get_level_intervals(values, levels)
    if len(intervals) < 2:
        return Effect(source, len(metrics), intervals)
    confounders = [
        name
        for name, other_positions in covariates
        if abs(spearmanr(own_positions, other_positions).statistic) >= CONFOUNDER_CORRELATION
    ]
    if confounders:
        return Effect(source, len(metrics), intervals, confounders=list(dict.fromkeys(confounders)))
    accuracy, utility = (
        estimate_curve(levels, metric, [column for _, column in covariates])
        for metric in np.array(list(metrics.values())).T
    )
    return Effect(source, len(metrics), intervals, accuracy, utility)


def estimate_sweep_effect(points: Sequence[SweepPoint]) -> Effect | None:
    """Return None if fewer than two values have a completed run."""
    runs = [(point.value, run) for point in points for run in point.utility.runs]
    values = np.array([value for value, _ in runs])
    if len(set(values)) < 2:
        return None
    _, levels = np.unique(_get_strength_sign(values) * values, return_inverse=True)
    accuracy = estimate_curve(levels, np.array([run.accuracy for _, run in runs]))
    utility = estimate_curve(levels, np.array([run.utility for _, run in runs]))
    return Effect(Source.SWEEP, len(runs), _get_level_intervals(values, levels), accuracy, utility)


def collect_sweep_points(
    sweep_runs: Sequence[Run], parameter: str, winner: Run | None
) -> list[SweepPoint]:
    """Use one source run's sweeps only: the winner's if it has any, and otherwise the latest."""
    runs = [
        run
        for run in sweep_runs
        if run.tags["sweep"] == parameter
        and run.state in (TrialState.COMPLETED, TrialState.DIVERGED)
    ]
    if not runs:
        return []
    winner_id = winner.run_id if winner else None
    reference = max(runs, key=lambda run: (run.tags["source_run"] == winner_id, run.start_time))
    runs_by_value: dict[Value, dict[int, Run]] = defaultdict(dict)
    for run in runs:
        if run.tags["source_run"] == reference.tags["source_run"]:
            runs_by_value[run.values[parameter]][run.seed] = run
    points = []
    for value in sorted(runs_by_value, key=get_value_sort_key):
        runs_by_seed = runs_by_value[value]
        completed = [run for run in runs_by_seed.values() if run.state is TrialState.COMPLETED]
        utility = Sample.from_fractions((run.utility, run) for run in completed)
        accuracy = Sample.from_fractions((run.accuracy, run) for run in completed)
        points.append(SweepPoint(value, list(runs_by_seed.values()), utility, accuracy))
    return points


def _get_strength_sign(values: np.ndarray) -> int:
    """A negative weight, such as ContReg's λ, is stronger the lower it is."""
    return -1 if values.max() <= 0 else 1


def _get_level_intervals(values: np.ndarray, levels: np.ndarray) -> list[Interval]:
    groups = [values[levels == level] for level in range(levels.max() + 1)]
    return [Interval(float(group.min()), float(group.max())) for group in groups]
