"""Idle workers, estimates of the time left, and `search.budget`, in simulated searches.

A simulated epoch takes one second, and so does one round of `simulate_search`.
"""

from types import SimpleNamespace

import pytest
from search_helpers import open_local_repository, simulate_search

from tuner.config.loader import load_study
from tuner.core.halving import HalvingSchedule
from tuner.core.makespan import TASK_SECONDS, Workload, estimate_makespan
from tuner.errors import BadInput
from tuner.search import budget
from tuner.search.plans import search as search_plan

EPOCH_COUNT = 32


def create_study(workspace, **search):
    training = {"batch_size": 8, "epochs": EPOCH_COUNT}
    search = {"sampler": "random"} | search
    return load_study(
        workspace.write_study(
            objectives=["contreg"],
            model={"name": "mlp-8", "dropout": 0},
            search=search,
            training=training,
        )
    )


def compute_metrics(recipe):
    strength = -recipe.parameters.get("lambda", 0)
    return 0.85 - 0.01 * strength, 0.6 + 0.1 * strength


def run_search(study, directory, worker_count, on_round):
    with open_local_repository(directory) as repository:
        return simulate_search(study, repository, compute_metrics, worker_count, on_round)


@pytest.mark.parametrize("worker_count", [1, 2, 3])
def test_workers_stay_busy_and_the_estimate_holds(workspace, tmp_path, worker_count):
    busy_counts, estimates = [], []

    def on_round(plan, requests):
        busy_counts.append(len(requests))
        objectives = plan.get_progress().objectives
        workloads = [Workload.from_spec(each.spec, 1, each.runs) for each in objectives]
        estimates.append(
            estimate_makespan(
                [each._replace(evaluation_seconds=1) for each in workloads], worker_count
            )
        )

    progress = run_search(create_study(workspace, trials=25), tmp_path, worker_count, on_round)
    round_count = len(busy_counts)
    assert sum(busy_counts) >= 0.9 * worker_count * round_count
    assert estimates[0] == pytest.approx(round_count, rel=0.2)
    assert estimates[round_count // 2] == pytest.approx(round_count / 2, rel=0.2)
    assert progress.state == "finished"


def test_single_worker_completes_the_published_values_first(workspace, tmp_path):
    winner_rounds = []

    def on_round(plan, requests):
        winner_rounds.append("contreg" in plan.get_progress().winners)

    run_search(create_study(workspace, trials=25), tmp_path, 1, on_round)
    assert winner_rounds.index(True) == 2 * EPOCH_COUNT


@pytest.mark.parametrize(("worker_count", "expected"), [(1, 230), (2, 115), (100, 100)])
def test_makespan_respects_rungs_and_workers(worker_count, expected):
    """The published trial takes 100 s; four others take 10 s each, and then one takes 90 s."""
    workload = Workload(HalvingSchedule(100, (10,)), trial_count=5, epoch_seconds=1)
    tolerance = 6 * TASK_SECONDS + (5 if worker_count == 2 else 0)
    assert estimate_makespan([workload], worker_count) == pytest.approx(
        expected, abs=tolerance + 1e-6
    )


@pytest.mark.parametrize(("seconds", "worker_count"), [(130, 1), (150, 2), (70, 4)])
def test_budget_ends_a_large_search_on_time_with_a_winner(
    workspace, tmp_path, monkeypatch, seconds, worker_count
):
    clock = SimpleNamespace(now=0)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(budget, "time", clock)
    monkeypatch.setattr(search_plan, "time", clock)

    def on_round(plan, requests):
        plan.on_tick()
        clock.now += 1

    study = create_study(workspace, trials=100_000, budget=f"{seconds}s")
    progress = run_search(study, tmp_path, worker_count, on_round)
    assert 0.8 * seconds <= clock.now <= seconds
    assert progress.state == "finished"
    assert progress.winners["contreg"].test_metrics


@pytest.mark.parametrize(("text", "expected"), [("40s", 40), ("1h30m", 5400), ("1.5 D", 129_600)])
def test_budget_has_units(workspace, text, expected):
    assert create_study(workspace, budget=text).search.budget_seconds == expected


@pytest.mark.parametrize("value", [40, "0s", "-1h", "2 weeks", "1h30", ""])
def test_invalid_budget_is_refused(workspace, value):
    with pytest.raises(BadInput, match="search.budget.*40s, 90m"):
        create_study(workspace, budget=value)
