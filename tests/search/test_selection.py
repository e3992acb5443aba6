"""The selection of a run's best epoch, and of an objective's winner."""

import numpy as np
import pytest
from search_helpers import create_completed_trial, create_recipe, create_trial

from tuner.core.epoch import EpochMetrics
from tuner.core.progress import ObjectiveProgress, Progress
from tuner.core.search_spec import SearchSpec
from tuner.core.selection import get_pareto_front, select_best_epoch, select_winner
from tuner.core.state import TrialState
from tuner.search.specs import compute_chance_accuracy


def create_trials(*metrics, **fields):
    return [create_completed_trial(accuracy, auroc, **fields) for accuracy, auroc in metrics]


def create_history(accuracies, aurocs, standard_error):
    return [
        EpochMetrics(index + 1, 0, accuracy, auroc, 0, 0, auroc_standard_error=standard_error)
        for index, (accuracy, auroc) in enumerate(zip(accuracies, aurocs, strict=True))
    ]


@pytest.mark.parametrize(
    ("uses_outliers", "standard_error", "expected_number"),
    [
        pytest.param(False, 0.01, 5, id="no outliers: accuracy alone"),
        pytest.param(True, 0.1, 5, id="AUROC gain within noise"),
        pytest.param(True, 0.01, 2, id="significant AUROC gain"),
        pytest.param(False, None, 2, id="format 1 history"),
    ],
)
def test_best_epoch_trades_accuracy_only_for_a_significant_gain(
    uses_outliers, standard_error, expected_number
):
    accuracies, aurocs = [0.4, 0.6, 0.62, 0.65, 0.67, 0.66], [0.5, 0.7, 0.52, 0.55, 0.53, 0.54]
    history = create_history(accuracies, aurocs, standard_error)
    assert select_best_epoch(history, uses_outliers).number == expected_number


def test_best_epoch_is_not_selected_by_auroc_alone():
    history = create_history([0.2, 0.9, 0.8], [0.9, 0.8, 0.8], 0.001)
    assert select_best_epoch(history, uses_outliers=True).number == 2


def test_tied_epochs_select_the_latest():
    history = create_history([0.9, 0.9, 0.9], [0.81, 0.8, 0.8], 0.01)
    assert select_best_epoch(history, uses_outliers=True).number == 3


def test_best_auroc_above_the_floor_wins():
    trials = create_trials((0.30, 0.99), (0.77, 0.90), (0.80, 0.85), (0.75, 0.95))
    selection = select_winner(trials, baseline_accuracy=0.80, min_accuracy=None)
    assert (selection.winner, selection.caveat) == (trials[1], "")
    assert selection.accuracy_floor == pytest.approx(0.76)


def test_most_accurate_trial_wins_among_those_within_one_standard_error():
    metrics = (0.890, 0.99995), (0.925, 0.99990), (0.930, 0.99900)
    trials = create_trials(*metrics, auroc_standard_error=2e-4)
    assert select_winner(trials, 0.93, None).winner is trials[1]


@pytest.mark.parametrize("state", sorted(set(TrialState) - {TrialState.COMPLETED}))
def test_only_completed_trials_win(state):
    trials = [create_trial(accuracy=0.9, auroc=0.99, state=state), create_completed_trial(0.8, 0.6)]
    assert select_winner(trials, 0.8, None).winner is trials[1]


def test_objective_that_misses_the_floor_gets_its_own_and_is_marked():
    trials = create_trials((0.70, 0.80), (0.67, 0.90), (0.65, 0.99))
    selection = select_winner(trials, 0.80, None)
    assert (selection.winner, selection.caveat) == (trials[1], "below the baseline's floor")


def test_no_trial_wins_below_three_quarters_of_the_baseline():
    trials = create_trials((0.61, 0.7), (0.59, 0.9))
    assert select_winner(trials, 0.80, None).winner is trials[0]
    assert select_winner(trials[1:], 0.80, None).winner is None


def test_min_accuracy_replaces_the_floor():
    trials = create_trials((0.70, 0.80), (0.40, 0.90))
    assert select_winner(trials, 0.80, 0.3).winner is trials[1]
    assert select_winner(trials, None, 0.71).winner is None


def test_no_trial_wins_without_a_floor():
    assert select_winner(create_trials((0.1, 0.99)), None, None).winner is None


@pytest.mark.parametrize(("accuracy", "expected"), [(0.25, "at chance accuracy"), (0.5, "")])
def test_winner_at_chance_is_marked(accuracy, expected):
    chance_accuracy = compute_chance_accuracy(np.repeat(range(4), [900, 30, 30, 30]))
    selection = select_winner(create_trials((accuracy, 0.9)), accuracy, None, chance_accuracy)
    assert selection.caveat == expected


def test_search_is_finished_only_once_its_winners_are_evaluated():
    runs = create_trials((0.8, 0.9), (0.8, 0.7))
    spec = SearchSpec("contreg", "ContReg", 2, 1, 2, {}, "entropy", 0.5)
    objectives = [ObjectiveProgress(spec, runs, select_winner(runs, None, 0.5))]
    assert Progress("study", objectives).state == "scoring"
    assert Progress("study", objectives, is_abandoned=True).state == "stopped"
    runs[0].test_metrics = {"test_accuracy": 0.8}
    assert Progress("study", objectives, is_abandoned=True).state == "finished"


@pytest.mark.parametrize("standard_error", [None, 0.1])
def test_pareto_front_holds_the_winner_under_every_floor(standard_error):
    points = np.random.default_rng(0).integers(0, 12, (60, 2)) / 12
    trials = [
        create_completed_trial(x, 1 - x + y / 3, number=number, auroc_standard_error=standard_error)
        for number, (x, y) in enumerate(points)
    ]
    winners = {select_winner(trials, None, trial.accuracy).winner for trial in trials}
    assert winners <= set(get_pareto_front(trials))
    if standard_error is None:
        assert winners == set(get_pareto_front(trials))


def test_a_new_leader_wins_over_repeated_trials():
    trials = [create_completed_trial(0.9, auroc) for auroc in (0.70, 0.71, 0.99)]
    for trial in trials[:2]:
        trial.repeats = [create_completed_trial(0.9, trial.auroc, recipe=create_recipe(1))]
    assert select_winner(trials, 0.9, None).winner is trials[2]
