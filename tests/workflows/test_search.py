"""End-to-end searches on real Ray, Optuna and MLflow."""

import re
import shutil
from collections import Counter

import numpy as np
import optuna
import pytest
import yaml
from tracking_helpers import create_store

from tuner import api
from tuner.config.loader import load_recipe
from tuner.tracking.reader import list_study_names, read_study
from tuner.tracking.store import Store

OBJECTIVES = ["cross_entropy", "ce_l1", "contreg", "contrank"]
TRIAL_COUNT = 8
EPOCH_COUNT = 8


def get_completed(runs):
    return [run for run in runs if run.data.tags["outcome"] == "completed"]


def get_accuracy(run):
    return run.data.metrics["best_val_accuracy"]


def get_auroc(run):
    return run.data.metrics["best_val_auroc"]


def test_each_objective_has_its_trials_nested_under_one_parent(completed_search):
    for objective in OBJECTIVES:
        (parent,) = completed_search.get_runs("search", objective)
        trials = completed_search.get_runs("trial", objective)
        expected_names = [f"{objective}-{number:03}" for number in range(TRIAL_COUNT)]
        assert [run.info.run_name for run in trials] == expected_names
        assert {run.data.tags["mlflow.parentRunId"] for run in trials} == {parent.info.run_id}
    assert {run.info.status for run in completed_search.get_runs()} == {"FINISHED"}


def test_trials_have_learning_curves_and_the_metrics_of_their_best_epoch(completed_search):
    trials = completed_search.get_runs("trial")
    for run in trials:
        aurocs = dict(completed_search.get_metric_history(run))
        accuracies = dict(completed_search.get_metric_history(run, "val_accuracy"))
        assert list(aurocs) == list(range(1, len(aurocs) + 1))
        assert (len(aurocs) == EPOCH_COUNT) == (run.data.tags["outcome"] == "completed")
        best_epoch = run.data.metrics["best_epoch"]
        best_aurocs = completed_search.get_metric_history(run, "best_val_auroc")
        assert best_aurocs == [(best_epoch, aurocs[best_epoch])]
        assert get_accuracy(run) == accuracies[best_epoch]
        assert 0 < run.data.metrics["best_val_auroc_standard_error"] < 0.1
    assert Counter(run.data.tags["outcome"] for run in trials)["pruned"] >= 4


@pytest.mark.parametrize(
    ("objective", "expected_values", "expected_tag"),
    [
        # The published γ is 1, which is above its default range.
        ("contrank", {"gamma": 0, "lambda1": 0.005, "lambda2": 0.007, "alpha": 0.9954}, "clipped"),
        ("contreg", {"lambda": -1}, "true"),
    ],
)
def test_the_first_trial_has_the_published_values_and_completes(
    completed_search, objective, expected_values, expected_tag
):
    run, *other_runs = completed_search.get_runs("trial", objective)
    assert {name: float(run.data.params[name]) for name in expected_values} == expected_values
    assert (run.data.tags["published"], run.data.tags["outcome"]) == (expected_tag, "completed")
    assert not any("published" in other_run.data.tags for other_run in other_runs)


def test_optuna_has_one_study_for_each_objective(completed_search):
    (record_path,) = completed_search.store.glob("studies/*/search/record.db")
    study = optuna.load_study(study_name="contreg", storage=f"sqlite:///{record_path}")
    runs = completed_search.get_runs("trial", "contreg")
    expected_values = [float(run.data.params["lambda"]) for run in runs]
    assert [trial.params["lambda"] for trial in study.trials] == expected_values
    assert {trial.state.name for trial in study.trials} <= {"COMPLETE", "PRUNED"}


def test_status_export_and_test_evaluation_follow_the_selection_rule(completed_search, tmp_path):
    (progress,) = api.status("patterns", store=completed_search.store)
    config_paths = api.export("patterns", tmp_path / "configs", store=completed_search.store)
    baseline_trials = get_completed(completed_search.get_runs("trial", "cross_entropy"))
    accuracy_floor = 0.95 * max(map(get_accuracy, baseline_trials))
    for objective in OBJECTIVES:
        trials = completed_search.get_runs("trial", objective)
        feasible = [run for run in get_completed(trials) if get_accuracy(run) >= accuracy_floor]
        leader = max(feasible, key=get_auroc)
        min_auroc = get_auroc(leader) - leader.data.metrics["best_val_auroc_standard_error"]
        tied = [run for run in feasible if get_auroc(run) >= min_auroc]
        winner = max(tied, key=lambda run: (get_accuracy(run), get_auroc(run)))

        recipe = load_recipe(config_paths[objective])
        assert recipe.source_run == progress.winners[objective].run_id == winner.info.run_id
        assert recipe.values == {name: float(winner.data.params[name]) for name in recipe.values}
        evaluated_ids = {run.info.run_id for run in trials if "test_accuracy" in run.data.metrics}
        assert evaluated_ids == {winner.info.run_id, trials[0].info.run_id}


def test_the_output_has_one_line_per_trial_no_library_logs_and_the_next_command(completed_search):
    output = completed_search.output
    logged_outcomes = re.findall(r"^(\w+-\d{3}) (completed|pruned) ", output, re.MULTILINE)
    trials = completed_search.get_runs("trial")
    expected_outcomes = [(run.info.run_name, run.data.tags["outcome"]) for run in trials]
    assert sorted(logged_outcomes) == sorted(expected_outcomes)
    assert not re.search(
        r"\x1b|\b(DEBUG|INFO|WARNING|ERROR)\b|Warning:|pid=\d|Trial status", output
    )
    assert "ood-tuner export patterns -o configs" in output.partition("Next:")[2]


def test_only_the_checkpoints_of_possible_winners_and_published_values_remain(completed_search):
    checkpoint_paths = completed_search.store.glob("studies/*/*/*/*/*.safetensors")
    expected_keys = set()
    for objective in OBJECTIVES:
        trials = get_completed(completed_search.get_runs("trial", objective))
        for index, run in enumerate(trials):
            rank = get_auroc(run), get_accuracy(run), -index
            is_dominated = any(
                (get_auroc(other), get_accuracy(other), -other_index) > rank
                and get_accuracy(other) >= get_accuracy(run)
                for other_index, other in enumerate(trials)
            )
            if "published" in run.data.tags or not is_dominated:
                expected_keys.add(run.data.tags["key"])
    assert {path.parent.name for path in checkpoint_paths} == expected_keys


def test_a_collapsed_classifier_never_wins(workspace):
    """The outliers overlap two of three classes, so a strong λ trades those classes for AUROC."""
    rng, centers = np.random.default_rng(0), np.array([[0, 0], [4, 2], [4, -2]])
    labels = np.repeat([0, 1, 2], [300, 150, 150])
    inputs = rng.normal(centers[labels], 0.4)
    np.savez(workspace.directory / "inside", x_train=inputs, y_train=labels)
    for name, distance in ("outliers", 1), ("far", 2):
        points = rng.normal(distance * centers[rng.integers(1, 3, 600)], 0.4)
        np.savez(workspace.directory / name, x_train=points)
    files = {"in_distribution": "inside.npz", "outliers": "outliers.npz"}
    study = workspace.write_study(
        data=files | {"validation_ood": "far.npz", "test_ood": None},
        model={"dropout": 0},
        objectives={"contreg": {"lambda": {"low": -8, "high": 0}}},
        search={"trials": 14, "early_stopping": False},
    )
    create_store(workspace.store)
    api.search(study, store=workspace.store)
    (baseline,) = workspace.get_runs("trial", "cross_entropy")
    auroc_leader = max(workspace.get_runs("trial", "contreg"), key=get_auroc)
    assert get_accuracy(auroc_leader) < 0.75 * get_accuracy(baseline)
    (progress,) = api.status(store=workspace.store)
    assert progress.winners["contreg"].accuracy > 0.9


def test_more_trials_a_wider_range_and_a_new_test_set_extend_a_study(search_copy):
    earlier_ids = {run.info.run_id for run in search_copy.get_runs()}
    study = search_copy.write_study(data={"test_ood": [{"source": "digits", "limit": 50}]})
    overrides = ["search.trials=9", "objectives.contreg.lambda={low: -3, high: 0}"]
    messages, watcher = [], api.Watcher()
    watcher.on_message = messages.append
    api.search(study, overrides, store=search_copy.store, watcher=watcher)

    assert "lambda changed from -2 … 0 to -3 … 0" in "\n".join(messages)
    assert earlier_ids < {run.info.run_id for run in search_copy.get_runs()}
    assert len({run.data.params["lambda"] for run in search_copy.get_runs("trial", "contreg")}) == 9
    (progress,) = api.status(store=search_copy.store)
    assert list(progress.winners) == OBJECTIVES
    for winner in progress.winners.values():
        assert {name.split("/")[1] for name in winner.test_metrics if "/" in name} == {"digits"}


@pytest.mark.parametrize("experiment_name", ["patterns", "renamed"])
def test_repeating_a_search_changes_nothing(search_copy, experiment_name):
    def get_metrics(name):
        return {run.info.run_id: run.data.metrics for run in search_copy.get_runs(name=name)}

    expected_metrics = get_metrics("patterns")
    search_copy.mlflow.rename_experiment("1", experiment_name)
    trials = api.search(search_copy.write_study(), store=search_copy.store)
    assert get_metrics(experiment_name) == expected_metrics
    tracked_trials = search_copy.get_runs("trial", name=experiment_name)
    assert set(trials.run_id) == {run.info.run_id for run in tracked_trials}


def test_train_shows_as_running_and_its_runs_follow_a_renamed_experiment(search_copy):
    store = Store(search_copy.store)
    search_copy.mlflow.rename_experiment("1", "paper")
    config_path = api.export("paper", search_copy.directory, store=store.directory)["contreg"]
    observed_progress, watcher = [], api.Watcher()
    watcher.on_trial_end = lambda _: observed_progress.append(
        read_study(store, "paper").fixed_progress["final"]
    )
    api.train(config_path, seeds=2, store=store.directory, watcher=watcher)

    assert [progress.state for progress in observed_progress] == ["running"] * 2
    assert observed_progress[0].objectives[0].spec.trial_count == 2
    assert list_study_names(store) == ["paper"]
    study = read_study(store, "paper")
    assert len(study.get_runs("final")) == 2
    assert not study.fixed_progress


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.epochs=9", "training.epochs: is 9, but was 8"),
        ("search.score=confidence", "search.score: is confidence"),
        ("data.validation_fraction=0.2", "data: the training or validation images"),
        ("objectives.contreg.lambda=-1", "objectives.contreg.lambda: is -1, but earlier trials"),
    ],
)
def test_a_changed_study_is_not_mixed_with_its_earlier_trials(search_copy, override, message):
    with pytest.raises(api.BadInput, match=re.escape(message)):
        api.search(search_copy.write_study(), [override], store=search_copy.store)
    assert len(search_copy.get_runs("trial")) == len(OBJECTIVES) * TRIAL_COUNT


def test_a_search_is_refused_if_the_store_has_no_record_of_its_trials(search_copy):
    shutil.rmtree(search_copy.store / "studies")
    with pytest.raises(api.BadInput, match="no record of"):
        api.search(search_copy.write_study(), store=search_copy.store)


def test_a_new_export_backs_up_an_edited_config(completed_search, tmp_path):
    config_path = api.export("patterns", tmp_path, store=completed_search.store)["contreg"]
    edited_text = config_path.read_text().replace("epochs: 8", "epochs: 80")
    config_path.write_text(edited_text)
    api.export("patterns", tmp_path, store=completed_search.store)
    assert yaml.safe_load(config_path.read_text())["training"]["epochs"] == EPOCH_COUNT
    assert [path.read_text() for path in tmp_path.glob("*.yaml.*.bak")] == [edited_text]


def test_a_new_export_leaves_no_model_of_an_earlier_winner(search_copy):
    directory = search_copy.directory / "configs"
    api.export("patterns", directory, store=search_copy.store)
    for run in search_copy.get_runs("trial", "contreg"):
        if "test_accuracy" in run.data.metrics:
            search_copy.mlflow.delete_run(run.info.run_id)
    api.export("patterns", directory, store=search_copy.store)
    assert not (directory / "contreg").exists()
    assert (directory / "contreg.1.bak/MLmodel").exists()


def test_a_copied_store_exports_from_a_path_with_uri_characters(completed_search, tmp_path):
    store = shutil.copytree(completed_search.store, tmp_path / "é 100%41?")
    assert list(api.export("patterns", tmp_path / "configs", store=store)) == OBJECTIVES


def test_every_page_of_runs_is_read(completed_search, monkeypatch):
    monkeypatch.setattr("tuner.tracking.experiments.RUN_PAGE_SIZE", 5)
    runs = api.results("patterns", store=completed_search.store)
    assert runs.run_id.nunique() == len(OBJECTIVES) * TRIAL_COUNT


def test_an_unknown_study_is_refused_with_the_known_names(completed_search, workspace):
    with pytest.raises(api.BadInput, match=r"Choose from: patterns\."):
        api.status("other", store=completed_search.store)
    with pytest.raises(api.BadInput, match="none yet"):
        api.export("other", workspace.directory / "configs", store=workspace.store)
    assert not workspace.store.exists()


def test_list_shows_the_shipped_studies_objectives_and_data_sets(workspace):
    output = workspace.run("list").stdout
    assert all(name in output for name in ("gaussians", "contrank", "lsun-crop"))
