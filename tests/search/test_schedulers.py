"""What every scheduler must do, and the decisions of successive halving."""

import numpy as np
import pytest
from search_helpers import add_epoch, create_recipe, create_trial

from tuner.config.study import Study
from tuner.core.halving import HalvingSchedule, get_bracket
from tuner.core.state import TrialState
from tuner.search.schedulers import create_schedule, create_scheduler
from tuner.search.schedulers.base import Decision

DATA = {"in_distribution": "cifar10", "outliers": "cifar100"}
RECIPE = create_recipe(16)
HALVING = HalvingSchedule(16, (1, 2, 4))
SCHEDULES = pytest.mark.parametrize(
    "schedule", [HALVING, HalvingSchedule(16)], ids=["halving", "fifo"]
)
RUNNABLE = Decision.CONTINUE, Decision.DEFER, Decision.STOP


def create_trials(count):
    return [create_trial(recipe=RECIPE) for _ in range(count)]


def simulate_scheduler(schedule, trials, get_metrics, rng, floor=0, runnable=RUNNABLE):
    """Train one epoch of a random runnable trial at a time, until none is runnable."""
    scheduler = create_scheduler(schedule)
    while True:
        active_trials = [trial for trial in trials if trial.state.is_active]
        decisions = scheduler.decide(active_trials, trials, len(trials), floor)
        candidates = [trial for trial in active_trials if decisions[trial] in runnable]
        if not candidates:
            break
        trial = candidates[rng.integers(len(candidates))]
        if decisions[trial] is Decision.STOP:
            trial.set_state(TrialState.PRUNED)
            continue
        add_epoch(trial, get_metrics(trial))
        if trial.epoch_count == trial.recipe.training.epochs:
            trial.accuracy, trial.auroc = get_metrics(trial)
            trial.set_state(TrialState.COMPLETED)
    assert all(trial.state.is_final for trial in trials)
    return [trial for trial in trials if trial.state is TrialState.COMPLETED]


def get_decisions(candidates, candidate_count, schedule=HALVING):
    peers = [create_trial(recipe=RECIPE), *candidates]
    decisions = create_scheduler(schedule).decide(candidates, peers, candidate_count + 1)
    return [decisions[trial] for trial in candidates]


@SCHEDULES
@pytest.mark.parametrize("trial_count", [1, 2, 5, 25, 50])
def test_first_and_best_trials_complete_within_the_budget_in_any_order(schedule, trial_count):
    rng = np.random.default_rng(trial_count)
    trials = create_trials(trial_count)
    aurocs = dict(zip(trials, [0, *rng.uniform(0.5, 1, trial_count - 1)], strict=True))
    completed = simulate_scheduler(schedule, trials, lambda trial: (0.5, aurocs[trial]), rng)
    assert {trials[0], max(trials, key=aurocs.get)} <= set(completed)
    assert sum(trial.epoch_count for trial in trials) == schedule.compute_epoch_budget(trial_count)


@pytest.mark.parametrize("seed", range(10))
def test_speculative_epochs_do_not_change_the_finalist(seed):
    rng = np.random.default_rng(seed)
    aurocs = rng.uniform(size=(12, 17))
    finalists = []
    for runnable in RUNNABLE, (*RUNNABLE, Decision.PAUSE):
        trials = [create_trial(recipe=RECIPE, number=number) for number in range(12)]

        def get_metrics(trial):
            return 0.5, aurocs[trial.number, trial.epoch_count]

        completed = simulate_scheduler(HALVING, trials, get_metrics, rng, runnable=runnable)
        finalists.append({trial.number for trial in completed})
    assert len(finalists[0]) == 2
    assert finalists[0] <= finalists[1]


def test_collapsed_accuracy_is_penalized_but_slightly_lower_accuracy_is_not():
    forecasts = [(0.60, 0.70), (0.58, 0.75), (0.58, 0.60), (0.45, 0.90)]
    decisions = get_decisions([create_trial(each, recipe=RECIPE) for each in forecasts], 4)
    assert decisions == [Decision.CONTINUE, Decision.CONTINUE, Decision.STOP, Decision.STOP]


def test_trial_pauses_only_while_its_rank_is_uncertain():
    trials = [create_trial((0.5, auroc), recipe=RECIPE) for auroc in (0.9, 0.8, 0.7)]
    assert get_decisions(trials, 4) == [Decision.CONTINUE, Decision.PAUSE, Decision.STOP]
    trials.append(create_trial(state=TrialState.DIVERGED, recipe=RECIPE))
    assert get_decisions(trials, 4)[1] is Decision.CONTINUE


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("floor", "expected_count"), [(0.5, 2), (0.595, 3)])
def test_one_fallback_resumes_only_if_the_finalist_misses_the_floor(seed, floor, expected_count):
    rng = np.random.default_rng(seed)
    trials = create_trials(17)
    metrics = {
        trial: (0.59 - 0.001 * index, 0.6 + 0.01 * index) for index, trial in enumerate(trials)
    }
    completed = simulate_scheduler(HALVING, trials, metrics.get, rng, floor)
    assert len(completed) == expected_count
    assert completed[-1] is trials[-1]
    assert (trials[-2] in completed) == (expected_count == 3)


def test_rungs_are_fractions_of_each_trials_own_length():
    rng = np.random.default_rng(0)
    trials = [create_trial(recipe=create_recipe(count)) for count in (16, 8, 32, 64)]
    assert create_scheduler(HALVING).get_rungs(trials[3]) == [4, 8, 16]
    completed = simulate_scheduler(
        HALVING, trials, lambda trial: (0.5, trial.recipe.training.epochs / 100), rng
    )
    assert completed == [trials[0], trials[3]]
    assert [trial.epoch_count for trial in trials] == [16, 1, 8, 64]


@pytest.mark.parametrize(
    ("image_count", "training", "expected"),
    [
        (45_000, {}, (4, 9, 18, 37, 75)),
        (45_000, {"epochs": 8}, (1, 2)),
        (13 * 128, {"epochs": 8}, (4,)),
        (45_000, {"epochs": 1}, ()),
        (5400, {"epochs": 8, "warm_start": True}, (1, 2)),
    ],
)
def test_rungs_follow_enough_steps_and_precede_the_last_epoch(image_count, training, expected):
    study = Study(name="a", data=DATA, training=training, objectives=["contreg"])
    assert create_schedule(study, "contreg", image_count).rungs == expected


@pytest.mark.parametrize("epoch_count", [100, 128, 200, 300, 1000])
def test_25_long_trials_cost_at_most_three_trainings(epoch_count):
    training = {"epochs": epoch_count}
    study = Study(name="a", data=DATA, training=training, objectives=["contreg"])
    assert create_schedule(study, "contreg", 45_000).compute_epoch_budget(25) <= 3 * epoch_count


@pytest.mark.parametrize(
    ("trial_count", "expected_sizes"), [(2, [1]), (48, [47]), (49, [32, 16]), (100, [32, 32, 35])]
)
def test_brackets_partition_the_trials_after_the_first(trial_count, expected_sizes):
    brackets = dict.fromkeys(get_bracket(index, trial_count) for index in range(trial_count))
    assert list(map(len, brackets)) == expected_sizes
    assert [index for bracket in brackets for index in bracket] == list(range(1, trial_count))
