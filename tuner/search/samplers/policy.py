"""Which sampler suggests an objective's next trial."""

import enum
import math
from collections.abc import Mapping, Sequence

from tuner.config.values import Value
from tuner.core.run import BASELINE
from tuner.core.search_spec import SearchSpec
from tuner.core.selection import FLOOR_FRACTION, get_best_accuracy
from tuner.core.trial import Trial
from tuner.search.samplers.accuracy_ascent import AccuracyAscentSampler
from tuner.search.samplers.base import Sampler
from tuner.search.samplers.optuna_sampler import STARTUP_TRIAL_COUNT, OptunaSampler
from tuner.search.samplers.prior import NeighborhoodSampler, RelatedStudySampler

# The tag with the name of the sampler that suggested a trial.
SAMPLER_TAG = "sampler"
# Some objectives cannot reach the floor at all, so only this many trials are spent on trying.
MAX_ASCENT_TRIAL_COUNT = 4
MAX_ASCENT_TRIAL_FRACTION = 0.25
MAX_RELATED_TRIAL_COUNT = 2
MAX_NEIGHBORHOOD_TRIAL_COUNT = 3
# Of a small search, neither of those two kinds takes more than this fraction.
MAX_PRIOR_TRIAL_FRACTION = 0.25


class FloorStatus(enum.Enum):
    REACHED = enum.auto()
    MISSED = enum.auto()
    # It depends on a trial that is still training, and that never waits for an unsampled one.
    PENDING = enum.auto()


def select_sampler(
    sampler_name: str,
    spec: SearchSpec,
    trials: Sequence[Trial],
    baseline_trials: Sequence[Trial],
    related_values: Sequence[Mapping[str, Value]] = (),
) -> Sampler | None:
    """Known values first, then Optuna's sampler, or accuracy ascent while the floor is missed.

    None means "wait": the last trials are reserved for the ascent while the status is PENDING.
    """
    if prior_sampler := _select_prior_sampler(spec, trials, related_values):
        return prior_sampler
    optuna_sampler = OptunaSampler(sampler_name, spec.schedule)
    reserved_count = _count_remaining_ascent_trials(spec, trials)
    is_reserved = spec.trial_count - len(trials) <= reserved_count
    if reserved_count <= 0 or (len(trials) < STARTUP_TRIAL_COUNT and not is_reserved):
        return optuna_sampler
    status = _get_floor_status(spec, bool(spec.rungs), trials, baseline_trials)
    if status is FloorStatus.MISSED:
        return AccuracyAscentSampler()
    if status is FloorStatus.PENDING and is_reserved:
        return None
    return optuna_sampler


def _select_prior_sampler(
    spec: SearchSpec, trials: Sequence[Trial], related_values: Sequence[Mapping[str, Value]]
) -> Sampler | None:
    if len(trials) >= STARTUP_TRIAL_COUNT:
        return None
    limit = math.floor(MAX_PRIOR_TRIAL_FRACTION * spec.trial_count)
    if _count_suggestions(RelatedStudySampler.name, trials) < min(limit, MAX_RELATED_TRIAL_COUNT):
        tried_values = [{name: trial.values[name] for name in spec.space} for trial in trials]
        for sampler in map(RelatedStudySampler, related_values):
            if sampler.suggest_values(spec.space, trials, 0, 0) not in tried_values:
                return sampler
    neighborhood_count = _count_suggestions(NeighborhoodSampler.name, trials)
    if neighborhood_count < min(limit, MAX_NEIGHBORHOOD_TRIAL_COUNT):
        return NeighborhoodSampler()
    return None


def _count_suggestions(sampler_name: str, trials: Sequence[Trial]) -> int:
    return sum(trial.tags.get(SAMPLER_TAG) == sampler_name for trial in trials)


def _count_remaining_ascent_trials(spec: SearchSpec, trials: Sequence[Trial]) -> int:
    if spec.min_accuracy == 0 or (spec.min_accuracy is None and spec.objective == BASELINE):
        return 0
    budget = min(MAX_ASCENT_TRIAL_COUNT, math.ceil(MAX_ASCENT_TRIAL_FRACTION * spec.trial_count))
    return budget - _count_suggestions(AccuracyAscentSampler.name, trials)


def _get_floor_status(
    spec: SearchSpec, has_rungs: bool, trials: Sequence[Trial], baseline_trials: Sequence[Trial]
) -> FloorStatus:
    floor, baseline_accuracy = spec.min_accuracy, get_best_accuracy(baseline_trials)
    if floor is None and baseline_accuracy is not None:
        floor = FLOOR_FRACTION * baseline_accuracy
    best_accuracy = get_best_accuracy(trials)
    if floor is not None and best_accuracy is not None and best_accuracy >= floor:
        return FloorStatus.REACHED

    active_trials = [trial for trial in trials if trial.state.is_active]
    if not has_rungs:
        is_pending = bool(active_trials) or (floor is None and _is_first_active(baseline_trials))
    elif spec.min_accuracy is not None:
        has_active_published = any(trial.is_published for trial in active_trials)
        is_pending = has_active_published or _has_pending_forecast(trials)
    else:
        return _compare_forecasts(active_trials, baseline_trials)
    return FloorStatus.PENDING if is_pending else FloorStatus.MISSED


def _compare_forecasts(
    active_trials: Sequence[Trial], baseline_trials: Sequence[Trial]
) -> FloorStatus:
    """Apply the floor at the first rung, to the trials that can still complete."""
    baseline_forecast = _get_best_forecast(baseline_trials)
    if baseline_forecast is None:
        is_pending = _has_pending_forecast(baseline_trials)
        return FloorStatus.PENDING if is_pending else FloorStatus.REACHED
    forecast = _get_best_forecast(active_trials)
    if forecast is not None and forecast >= FLOOR_FRACTION * baseline_forecast:
        return FloorStatus.REACHED
    return FloorStatus.PENDING if _has_pending_forecast(active_trials) else FloorStatus.MISSED


def _get_best_forecast(trials: Sequence[Trial]) -> float | None:
    forecasts = [trial.first_rung_metrics for trial in trials]
    return max((forecast[0] for forecast in forecasts if forecast), default=None)


def _has_pending_forecast(trials: Sequence[Trial]) -> bool:
    return any(trial.state.is_active and not trial.first_rung_metrics for trial in trials)


def _is_first_active(trials: Sequence[Trial]) -> bool:
    return bool(trials) and trials[0].state.is_active
