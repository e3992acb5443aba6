"""Grids, repeats, revisions and Optuna's view of the record, in simulated searches."""

import pytest
from optuna_helpers import get_dashboard_name, load_optuna_study, read_dashboard_study
from search_helpers import open_local_repository, simulate_search

from tuner.config.loader import load_study
from tuner.core.selection import get_completed
from tuner.core.state import TrialState
from tuner.errors import BadInput, Unfinished

PLUGIN = """
from objectives.contreg import ContReg

class Mine(ContReg):
    def loss(self, model, batch):
        return {factor} * super().loss(model, batch)
"""


def compute_linear_metrics(recipe):
    return 0.9, 0.8 + 0.05 * recipe.values.get("lambda", 0)


@pytest.fixture
def search(workspace):
    """Runs or continues one study, and returns its progress by objective and all stored runs."""

    def run(objectives, compute_metrics=compute_linear_metrics, code=None, **settings):
        study = load_study(workspace.write_study(objectives=objectives, search=settings, code=code))
        with open_local_repository(workspace.directory) as repository:
            progress = simulate_search(study, repository, compute_metrics)
        return {each.spec.objective: each for each in progress.objectives}, repository.trials

    return run


@pytest.mark.parametrize("sampler", ["grid", "tpe", "random"])
def test_each_point_of_a_finite_space_is_tried_once_even_after_new_choices(
    search, tmp_path, sampler
):
    space = {"lambda": [-1, 0], "weight_decay": 0, "training.optimizer": ["sgd", "adamw"]}
    search({"contreg": space}, sampler=sampler)
    progress, _ = search({"contreg": space | {"lambda": [-2, -1, 0]}}, sampler=sampler)
    runs = progress["contreg"].runs
    points = [(run.values["lambda"], run.recipe.training.optimizer) for run in runs]
    assert sorted(points) == [(value, name) for value in (-2, -1, 0) for name in ("adamw", "sgd")]
    stored = load_optuna_study(tmp_path / "record.db", "contreg").trials
    assert [(each.params["lambda"], each.params["training.optimizer"]) for each in stored] == points
    with pytest.raises(BadInput, match=r"earlier trials were drawn from \[-2, -1, 0\]"):
        search({"contreg": space}, sampler=sampler)


def test_searched_epochs_scale_the_rungs_and_survive_their_removal_from_the_file(search):
    search({"contreg": {"training.epochs": {"low": 1, "high": 16}}}, trials=8)
    progress, _ = search({"contreg": {}}, trials=12)
    runs = progress["contreg"].runs
    assert len(runs) == 12
    assert len({run.values["training.epochs"] for run in runs[8:]}) > 1
    assert all(run.state.is_final for run in runs)
    assert any(run.state is TrialState.PRUNED for run in runs)
    assert all(run.epoch_count == run.values["training.epochs"] for run in get_completed(runs))


def compute_seed_dependent_metrics(recipe):
    """λ = -2 is the best with the search's seed, and λ = -1 with any other."""
    aurocs = {-2: 0.95, -1: 0.9, -0.5: 0.85} if recipe.seed == 0 else {-2: 0.7, -1: 0.9, -0.5: 0.8}
    return 0.9, aurocs.get(recipe.values.get("lambda"), 0.6)


def test_repeats_replace_a_winner_that_only_its_seed_favored(search):
    objectives = {"contreg": {"lambda": [-3, -2, -1, -0.5, 0]}}
    arguments = objectives, compute_seed_dependent_metrics
    progress, _ = search(*arguments, sampler="grid")
    assert progress["contreg"].winner.values["lambda"] == -2

    progress, runs = search(*arguments, sampler="grid", repeats={"top": 2, "seeds": 2})
    selection = progress["contreg"].selection
    assert selection.winner.values["lambda"] == -1
    assert selection.winner.test_metrics
    means = sorted(mean.utility for mean in selection.seed_means.values())
    assert means == pytest.approx([(0.95 + 0.7 + 0.7) / 3, 0.9])
    assert sorted(run.seed for run in runs if run.role == "repeat") == [10000, 10000, 10001, 10001]

    objectives["contreg"]["lambda"].append(-4)
    progress, later_runs = search(*arguments, sampler="grid", repeats={"top": 2, "seeds": 2})
    assert [run.name for run in later_runs if run.key not in {each.key for each in runs}] == [
        "contreg-005"
    ]
    assert progress["contreg"].winner.values["lambda"] == -1


def test_early_stopping_completes_enough_trials_to_repeat_and_only_the_winner_is_evaluated(search):
    progress, runs = search(["contreg"], trials=10, repeats={"top": 3, "seeds": 1})
    contreg = progress["contreg"]
    assert contreg.state_counts[TrialState.PRUNED] == 6
    assert len(contreg.selection.seed_means) == 3
    evaluated = [run for run in runs if run.test_metrics and not run.is_published]
    assert evaluated == [contreg.winner]


def test_failed_repeat_leaves_the_comparison_to_the_common_seeds_until_it_is_retried(search):
    def fail_once(recipe):
        is_failing = recipe.seed == 10001 and recipe.values["lambda"] == -1
        return None if is_failing else compute_seed_dependent_metrics(recipe)

    objectives, settings = {"contreg": {"lambda": [-2, -1]}}, {"sampler": "grid", "repeats": {}}
    progress, _ = search(objectives, fail_once, **settings)
    assert progress["contreg"].selection.seed_count == 2
    progress, runs = search(objectives, compute_seed_dependent_metrics, **settings)
    assert progress["contreg"].selection.seed_count == 3
    assert sum(run.role == "repeat" for run in runs) == 4


def test_edited_loss_starts_a_revision_and_restored_code_resumes_its_own(search, tmp_path):
    def search_with(factor):
        (tmp_path / "mine.py").write_text(PLUGIN.format(factor=factor))
        progress, runs = search(["contreg", "mine"], code="mine.py", trials=2)
        names = [run.name for each in progress.values() for run in each.runs]
        return names[1:], progress["mine"].spec.revision, len(runs)

    contreg_names = ["contreg-000", "contreg-001"]
    assert search_with("1") == ([*contreg_names, "mine-000", "mine-001"], 1, 5)
    assert search_with("1  *  2") == ([*contreg_names, "mine-002", "mine-003"], 2, 7)
    assert search_with("1 * 2") == ([*contreg_names, "mine-002", "mine-003"], 2, 7)
    assert search_with("1") == ([*contreg_names, "mine-000", "mine-001"], 1, 7)
    assert search_with("3") == ([*contreg_names, "mine-004", "mine-005"], 3, 9)
    assert len(load_optuna_study(tmp_path / "record.db", "mine (revision 2)").trials) == 2


def test_corrected_loss_retries_the_trials_that_never_trained(search, tmp_path):
    def fail_one(recipe):
        return None if recipe.objective == "mine" else compute_linear_metrics(recipe)

    (tmp_path / "mine.py").write_text(PLUGIN.format(factor="undefined"))
    with pytest.raises(Unfinished):
        search(["mine"], fail_one, code="mine.py", trials=1)
    (tmp_path / "mine.py").write_text(PLUGIN.format(factor="1"))
    progress, _ = search(["mine"], code="mine.py", trials=1)
    assert (progress["mine"].spec.revision, progress["mine"].winner.name) == (1, "mine-000")


def test_changed_metric_is_refused(search):
    search(["contreg"], trials=1)
    with pytest.raises(BadInput, match=r"search\.metric: is aupr, but was auroc"):
        search(["contreg"], trials=1, metric="aupr")


def test_best_trial_in_optuna_and_its_dashboard_follows_the_floor_and_the_tie_rule(
    search, tmp_path
):
    # By λ: infeasible at the higher floor; the best feasible AUROC; tied with it and more accurate.
    metrics = {-2: (0.6, 0.99), -1: (0.85, 0.9005), 0: (0.9, 0.9)}
    objectives, path = {"contreg": {"lambda": list(metrics)}}, tmp_path / "record.db"
    for floor, expected_lambda in (0.8, 0), (0.5, -2), (0.8, 0):
        progress, _ = search(
            objectives,
            lambda recipe: metrics[recipe.values["lambda"]],
            sampler="grid",
            early_stopping=False,
            min_accuracy=floor,
        )
        winner, study = progress["contreg"].winner, load_optuna_study(path, "contreg")
        assert winner.values["lambda"] == expected_lambda
        assert study.best_trial.user_attrs["name"] == winner.name
        dashboard = read_dashboard_study(path, "contreg")
        assert list(map(get_dashboard_name, dashboard["best_trials"])) == [winner.name]
        for trial, shown in zip(study.trials, dashboard["trials"], strict=True):
            accuracy, auroc = metrics[trial.params["lambda"]]
            assert (trial.user_attrs["val_accuracy"], trial.value) == (accuracy, auroc)
            assert list(trial.constraints.values()) == shown["constraints"] == [floor - accuracy]
