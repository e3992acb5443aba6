"""`trials`, and the export of a trial that did not win."""

import json
from dataclasses import replace

import pandas as pd
import pytest

from tuner import api
from tuner.config.loader import load_recipe
from tuner.tracking.direct_reader import read_study_directly
from tuner.tracking.reader import read_study
from tuner.tracking.store import Store
from tuner.workflows.trials import find_trial


def test_sql_reads_what_the_mlflow_client_reads(search_copy, monkeypatch):
    search_copy.mlflow.delete_run(search_copy.get_runs("trial")[-1].info.run_id)
    store = Store(search_copy.store)
    actual = read_study_directly(store, "patterns")
    assert "client" not in vars(store)
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", store.uri)
        expected = read_study(Store(search_copy.store), "patterns")
    assert list(map(vars, read_study(store, "patterns").runs)) == list(map(vars, expected.runs))
    assert (actual.specs, actual.experiment_tags) == (expected.specs, expected.experiment_tags)
    assert list(map(vars, actual.runs)) == list(map(vars, expected.runs))

    search_copy.mlflow.rename_experiment(expected.experiment_id, "renamed")
    assert len(api.trials("patterns", store=search_copy.store)) == 31


def test_the_pareto_front_is_the_completed_trials_that_none_dominates(completed_search):
    trials = api.trials("patterns", store=completed_search.store)
    assert len(trials) == 32
    assert trials[trials.winner].pareto.all()
    for trial in trials.itertuples():
        peers = trials[(trials.objective == trial.objective) & (trials.outcome == "completed")]
        is_tied = (peers.val_auroc == trial.val_auroc) & (peers.val_accuracy == trial.val_accuracy)
        peers = peers[~is_tied | (peers.name < trial.name)]  # The first of equal trials counts.
        is_dominated = (peers.val_auroc >= trial.val_auroc) & (
            peers.val_accuracy >= trial.val_accuracy
        )
        assert trial.pareto == (trial.outcome == "completed" and not is_dominated.any())
    front = api.trials("patterns", pareto=True, store=completed_search.store)
    assert front.name.tolist() == trials[trials.pareto].name.tolist()


def test_the_command_sorts_filters_and_prints_json(completed_search):
    arguments = "trials", "patterns", "--objective", "contreg", "--sort", "-λ"
    rows = json.loads(completed_search.run(*arguments, "--json").stdout)
    runs = completed_search.get_runs("trial", "contreg")
    runs.sort(key=lambda run: -float(run.data.params["lambda"]))
    assert [row["run_id"] for row in rows] == [run.info.run_id for run in runs]
    _, *lines, _ = completed_search.run(*arguments).stdout.splitlines()
    for line, row, run in zip(lines, rows, runs, strict=True):
        assert line.split()[:2] == [run.info.run_name, run.data.tags["outcome"]]
        assert f" {run.data.metrics['best_epoch']:.0f}/{run.data.metrics['epoch']:.0f} " in line
        assert ("winner" in line) == row["winner"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"sort": "-auroc"}, "Did you mean 'val_auroc'"), ({"objective": "contrg"}, "'contreg'")],
)
def test_an_unknown_column_or_objective_is_refused(completed_search, options, message):
    with pytest.raises(api.BadInput, match=message):
        api.trials("patterns", store=completed_search.store, **options)


def test_a_trial_of_an_earlier_revision_is_refused_with_its_revision(completed_search):
    study = read_study(Store(completed_search.store), "patterns")
    trial = find_trial(study, "contreg-001")
    with pytest.raises(api.BadInput, match="belongs to revision 1 of contreg"):
        find_trial(replace(study, runs=[], superseded_runs=[trial]), trial.name)


def test_a_pruned_trial_is_trained_once_and_exported_beside_the_winners(search_copy):
    store, directory = search_copy.store, search_copy.directory / "configs"
    trials = api.trials("patterns", objective="contreg", store=store)
    trial = trials[trials.outcome == "pruned"].iloc[0]
    name = trial["name"]
    api.export("patterns", directory, store=store)
    assert "trained in full" in search_copy.run("export", "patterns", "--trial", name).stdout

    assert load_recipe(directory / f"{name}.yaml").parameters["lambda"] == trial["lambda"]
    assert api.load_model(directory / name).classes
    (run,) = search_copy.get_runs("export")
    history = search_copy.get_metric_history(run)
    assert len(history) == 8
    if run.data.tags["device"].startswith("cpu"):
        pruned_run = search_copy.mlflow.get_run(trial.run_id)
        assert history[: trial.epochs] == search_copy.get_metric_history(pruned_run)
    pd.testing.assert_frame_equal(trials, api.trials("patterns", objective="contreg", store=store))

    messages, watcher = [], api.Watcher()
    watcher.on_message = messages.append
    winner_name = trials[trials.winner].name.item()
    for each in name, None, winner_name:
        api.export("patterns", directory, trial=each, store=store, watcher=watcher)
    assert not messages  # Nothing was trained again, and nothing was backed up.
    assert {name, winner_name, "contreg"} <= {path.stem for path in directory.glob("*.yaml")}
    with pytest.raises(api.BadInput, match="no trial 'contreg-099'"):
        api.export("patterns", directory, trial="contreg-099", store=store)
