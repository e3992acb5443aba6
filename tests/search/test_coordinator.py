"""Searches simulated through the real coordinator, plan, repository and `record.db`."""

import math

import pytest
from search_helpers import (
    create_coordinator,
    create_trial,
    open_local_repository,
    simulate_epoch,
    simulate_search,
)

from tuner.config.loader import load_study
from tuner.config.ranges import Range
from tuner.core.state import TrialState
from tuner.errors import BadInput, Unfinished
from tuner.search.compatibility import check_space
from tuner.search.coordinator import MAX_WORKER_LOSSES
from tuner.search.messages import WorkerStatus
from tuner.storage.trial_storage import TrialStorage

BASELINE_ACCURACY = 0.85


@pytest.fixture
def repository(tmp_path):
    with open_local_repository(tmp_path) as repository:
        yield repository


def create_study(workspace, low=-2, **search):
    objectives = {"contreg": {"lambda": {"low": low, "high": 0}}}
    training = {"batch_size": 8}  # Enough steps for a rung after the first epoch.
    return load_study(
        workspace.write_study(objectives=objectives, search=search, training=training)
    )


def create_response(accuracy_cost):
    """AUROC rises with -λ, and accuracy falls by up to `accuracy_cost`."""

    def compute_metrics(recipe):
        strength = -recipe.parameters.get("lambda", 0)
        accuracy = BASELINE_ACCURACY - accuracy_cost * math.tanh(strength)
        return accuracy, 0.6 + 0.3 * math.tanh(strength / 2)

    return compute_metrics


def start_worker(coordinator, worker_id):
    assert coordinator.request_worker(worker_id)
    (request,) = coordinator.handle_status(worker_id, WorkerStatus()).new_trials
    return request


@pytest.mark.parametrize("source", list(TrialState))
@pytest.mark.parametrize("target", list(TrialState))
def test_state_transitions(source, target):
    retries = {("failed", "waiting"), ("failed", "running")}
    retries |= {("interrupted", "waiting"), ("interrupted", "running")}
    trial = create_trial(state=source)
    if source in ("waiting", "running") or (source, target) in retries:
        trial.set_state(target)
        assert trial.state is target
        assert (trial.end_time is None) == (target in ("waiting", "running"))
    else:
        with pytest.raises(ValueError, match=f"from {source} to {target}"):
            trial.set_state(target)


def test_epoch_is_recorded_once_and_published(workspace, repository, tmp_path):
    _, coordinator = create_coordinator(create_study(workspace, trials=1), repository)
    request = start_worker(coordinator, "worker")
    for accuracy in 0.5, 0.9:  # The second is the same epoch again, as after a resume.
        coordinator.handle_status("worker", WorkerStatus([simulate_epoch(request, 1, accuracy, 1)]))
    assert repository.projection.published[-1] == ("cross_entropy-000", TrialState.RUNNING, 1)
    with open_local_repository(tmp_path) as reopened:
        (trial,) = reopened.trials
    assert [epoch.accuracy for epoch in trial.history] == [0.5]
    assert trial.state is TrialState.INTERRUPTED


def test_trial_is_retried_after_worker_loss_and_fails_with_the_cause(workspace, repository):
    study = create_study(workspace, trials=1, min_accuracy=0)
    _, coordinator = create_coordinator(study, repository)
    for worker_id in range(MAX_WORKER_LOSSES):
        start_worker(coordinator, worker_id)
        coordinator.handle_worker_loss(worker_id, "killed by SIGKILL")
    (trial,) = repository.trials
    assert trial.state is TrialState.FAILED
    with pytest.raises(Unfinished, match="contreg-000: .* killed by SIGKILL"):
        coordinator.report_failures()


@pytest.mark.parametrize(
    ("worker_count", "search"),
    [
        (2, {"seed": 0}),
        (12, {"seed": 1}),
        (5, {"early_stopping": False}),
        (5, {"min_accuracy": 0.81}),
        (12, {"min_accuracy": 0.81, "early_stopping": False}),
    ],
)
def test_search_moves_toward_accuracy_before_it_lowers_the_floor(
    workspace, repository, worker_count, search
):
    """Only λ above -0.29, which is 4% of the range, reaches the floor."""
    study = create_study(workspace, low=-8, trials=10, **search)
    progress = simulate_search(study, repository, create_response(0.15), worker_count)
    assert progress.winners["contreg"].accuracy >= 0.95 * BASELINE_ACCURACY


def test_trials_that_fail_again_do_not_stop_an_extension(workspace, tmp_path):
    failing_values = set()

    def compute_metrics(recipe):
        return None if recipe.values.get("lambda") in failing_values else (0.8, 0.9)

    with open_local_repository(tmp_path) as repository:
        study = create_study(workspace, trials=1)
        simulate_search(study, repository, compute_metrics)
        for index in range(6):
            recipe = study.create_recipe("contreg", {"lambda": -0.1 * index, "weight_decay": 4e-4})
            trial = repository.create_trial("trial", "failed", recipe, {}, {})
            repository.set_state(trial, TrialState.FAILED)
            failing_values.add(trial.values["lambda"])
    with open_local_repository(tmp_path) as repository:
        study = create_study(workspace, trials=10, early_stopping=False)
        progress = simulate_search(study, repository, compute_metrics)
    assert progress.objectives[1].state_counts == {"completed": 4, "failed": 6}


def test_removed_objective_keeps_its_score(workspace, tmp_path):
    for objective, score in ("contreg", {"contreg": "energy"}), ("ce_l1", None):
        path = workspace.write_study(objectives=[objective], search={"trials": 1, "score": score})
        with open_local_repository(tmp_path) as repository:
            progress = simulate_search(load_study(path), repository, create_response(0))
    assert progress.winners["contreg"].recipe.score == "energy"


def test_parameter_that_stored_trials_lack_is_refused():
    stored = {"lambda": Range(low=-2, high=0)}
    with pytest.raises(BadInput, match="jem.warmup_steps: the earlier trials have no such"):
        check_space("jem", stored, stored | {"warmup_steps": Range(low=500, high=500)})


def test_floor_is_lowered_where_no_value_reaches_it(workspace, repository):
    def compute_metrics(recipe):
        accuracy, auroc = create_response(accuracy_cost=0.01)(recipe)
        return (accuracy - 0.1 if recipe.objective == "contreg" else accuracy), auroc

    progress = simulate_search(create_study(workspace, trials=8), repository, compute_metrics)
    assert progress.state == "finished"
    assert progress.objectives[1].selection.is_below_baseline
    assert progress.winners["contreg"].values["lambda"] < -1


def test_fallback_resumes_when_the_finalists_miss_the_floor(workspace, repository):
    def compute_metrics(recipe):
        is_accurate = recipe.values == repository.trials[min(2, len(repository.trials) - 1)].values
        is_accurate = is_accurate and len(repository.trials) > 2
        return (0.95, 0.5) if is_accurate else (0.9, 0.9)

    study = create_study(workspace, trials=6, min_accuracy=0.94)
    progress = simulate_search(study, repository, compute_metrics, worker_count=1)
    assert progress.winners["contreg"].name == "contreg-002"
    assert progress.objectives[0].state_counts == {"completed": 3, "pruned": 3}


def test_published_values_complete_and_are_evaluated_beside_the_winner(workspace, repository):
    study = create_study(workspace, low=-4, trials=12)
    progress = simulate_search(study, repository, create_response(accuracy_cost=0))
    published, *sampled = progress.objectives[1].runs
    assert (published.values["lambda"], published.tags["published"]) == (-1, "true")
    assert sum(trial.auroc > published.auroc for trial in sampled) > 4
    assert published.state is TrialState.COMPLETED
    assert [trial for trial in sampled if trial.test_metrics] == [progress.winners["contreg"]]
    assert published.test_metrics


def test_widened_range_counts_as_searched_only_once_it_has_a_trial(workspace, tmp_path):
    searched_lows = []
    for low, trial_count in (-2, 2), (-5, 2), (-5, 3):
        study = create_study(workspace, low=low, trials=trial_count)
        with open_local_repository(tmp_path) as repository:
            progress = simulate_search(study, repository, create_response(accuracy_cost=0))
        searched_lows.append(progress.objectives[1].spec.searched_space["lambda"].low)
    assert searched_lows == [-2, -2, -5]


def test_stored_range_keeps_its_scale_and_outlives_its_key(workspace, tmp_path):
    def run_search(parameters, trial_count):
        search = {"trials": trial_count}
        study = load_study(workspace.write_study(objectives={"contreg": parameters}, search=search))
        with open_local_repository(tmp_path) as repository:
            return simulate_search(study, repository, create_response(0)).objectives[1]

    run_search({"weight_decay": {"low": 1e-4, "high": 1e-3}}, 2)
    with pytest.raises(BadInput, match=r"weight_decay: is .*\(log\), but earlier trials"):
        run_search({"weight_decay": {"low": 1e-5, "high": 1e-3, "log": True}}, 3)
    progress = run_search({}, 3)
    assert (len(progress.runs), progress.spec.space["weight_decay"].low) == (3, 1e-4)


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.9])
def test_truncated_record_is_named_and_left_as_it_is(workspace, tmp_path, fraction):
    with open_local_repository(tmp_path) as repository:
        simulate_search(create_study(workspace, trials=1), repository, create_response(0))
    path = tmp_path / "record.db"
    content = path.read_bytes()[: int(fraction * path.stat().st_size)]
    path.write_bytes(content)
    with pytest.raises(BadInput, match=f"{path} is damaged"):
        TrialStorage(path)
    assert path.read_bytes() == content
