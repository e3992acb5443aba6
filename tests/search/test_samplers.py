"""What every sampler must do, and where each one searches."""

import numpy as np
import pytest
from search_helpers import create_completed_trial, create_recipe, create_trial

from tuner.config.ranges import Range
from tuner.core.halving import HalvingSchedule
from tuner.core.state import TrialState
from tuner.search.samplers.accuracy_ascent import AccuracyAscentSampler
from tuner.search.samplers.optuna_sampler import SAMPLER_FACTORIES, OptunaSampler, rank_trials
from tuner.search.samplers.prior import NeighborhoodSampler, RelatedStudySampler

SPACE = {
    "linear": Range(low=-8, high=0),
    "log": Range(low=1e-4, high=1e-1, log=True),
    "integer": Range(low=1, high=9, integer=True),
    "fixed": Range(low=3, high=3),
}
RECIPE = create_recipe(8)
SCHEDULE = HalvingSchedule(8, (1, 2))
SAMPLERS = [
    *(OptunaSampler(name, SCHEDULE) for name in SAMPLER_FACTORIES),
    AccuracyAscentSampler(),
    NeighborhoodSampler(),
]


@pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: sampler.name)
def test_suggestions_lie_in_the_space_and_depend_on_the_seed(sampler):
    rng = np.random.default_rng(0)
    published = {"linear": -1, "log": 0.1, "integer": 5, "fixed": 3}
    trials = [create_trial(values=published, recipe=RECIPE)]
    for seed, state in enumerate([*TrialState, *3 * [TrialState.PRUNED], TrialState.COMPLETED]):
        values = sampler.suggest_values(SPACE, trials, 0.5, seed)
        assert values.keys() == SPACE.keys()
        assert all(bounds.low <= values[name] <= bounds.high for name, bounds in SPACE.items())
        assert values["integer"] % 1 == 0
        forecasts = [] if state is TrialState.FAILED else [tuple(rng.uniform(size=2))]
        trials.append(
            create_trial(
                *forecasts, values=values, recipe=RECIPE, state=state, accuracy=rng.uniform()
            )
        )
    first, repeated, other = (sampler.suggest_values(SPACE, trials, 0.5, s) for s in (1, 1, 2))
    assert first == repeated != other


@pytest.mark.parametrize(("accuracy_floor", "expected"), [(0.0, 1.0), (0.7, 0.3)])
def test_tpe_follows_the_current_accuracy_floor(accuracy_floor, expected):
    space = {"x": Range(low=0, high=1)}
    positions = np.random.default_rng(0).uniform(size=40)
    trials = [create_completed_trial(1 - x, x, values={"x": x}) for x in positions]
    suggestions = [
        OptunaSampler("tpe", HalvingSchedule(8)).suggest_values(
            space, trials, accuracy_floor, seed
        )["x"]
        for seed in range(15)
    ]
    assert np.median(suggestions) == pytest.approx(expected, abs=0.12)


@pytest.mark.parametrize("direction", [-1, 1])
def test_accuracy_ascent_extrapolates_along_the_influential_parameter(direction):
    space = {"x": Range(low=0, high=1), "noise": Range(low=0, high=1)}
    points = np.random.default_rng(0).uniform(0.3, 0.7, (8, 2))
    trials = [
        create_trial((0.5 + 0.2 * direction * x, 0.5), values={"x": x, "noise": noise})
        for x, noise in points
    ]
    values = AccuracyAscentSampler().suggest_values(space, trials, 0.9, seed=0)
    assert direction * (values["x"] - 0.5) > 0.35
    assert 0.2 < values["noise"] < 0.8


def test_tpe_learns_from_pruned_trials():
    space = {"x": Range(low=0, high=1)}
    trials = [
        create_trial(
            (0.9, 1 - abs(x - 0.2)), values={"x": x}, recipe=RECIPE, state=TrialState.PRUNED
        )
        for x in np.linspace(0, 1, 20)
    ]
    sampler = OptunaSampler("tpe", SCHEDULE)
    suggestions = [sampler.suggest_values(space, trials, 0.5, seed)["x"] for seed in range(15)]
    assert np.median(suggestions) == pytest.approx(0.2, abs=0.1)


def test_ranking_prefers_later_rungs_except_for_published_and_infeasible_trials():
    def create(*aurocs, **fields):
        return create_trial(*[(0.9, auroc) for auroc in aurocs], recipe=RECIPE, **fields)

    completed = {"state": TrialState.COMPLETED, "accuracy": 0.9}
    expected = [
        create(0.9, state=TrialState.DIVERGED),
        create(0.9, 0.9, state=TrialState.COMPLETED, accuracy=0.3, auroc=0.99),
        create(0.5, 0.9, tags={"published": "true"}, auroc=0.95, **completed),
        create(0.8, state=TrialState.PRUNED),
        create(0.6, 0.7),
        create(0.6, 0.6, auroc=0.5, **completed),
    ]
    assert rank_trials([create(), *reversed(expected)], SCHEDULE, 0.8) == expected


def test_neighborhood_surrounds_the_published_values_within_the_range():
    space = {"x": Range(low=0, high=8)}
    trials = [create_trial(values={"x": 1})]
    values = [NeighborhoodSampler().suggest_values(space, trials, 0, s)["x"] for s in range(200)]
    assert (min(values), max(values)) == pytest.approx((0, 3), abs=0.1)


def test_related_values_are_clipped_and_completed():
    published = {"linear": -1, "log": 0.1, "integer": 5, "fixed": 3}
    sampler = RelatedStudySampler({"linear": -20, "integer": 2, "fixed": 7, "removed": 1})
    values = sampler.suggest_values(SPACE, [create_trial(values=published)], 0, 0)
    assert values == {"linear": -8, "log": 0.1, "integer": 2, "fixed": 3}
