"""Winner tags, parent runs, the description, logged models and the registry, in real MLflow."""

import contextlib
import html
import json
import math
import shutil
import sqlite3
from dataclasses import replace
from urllib.parse import urlsplit

import numpy as np
import pytest
from helpers import wait_until
from report_helpers import extract_format1_archive
from search_helpers import create_completed_trial
from tracking_helpers import create_store, execute_sql, write_snapshots

from tuner import api
from tuner.config.ranges import parse_domain
from tuner.config.recipe import Recipe
from tuner.core.epoch import EpochMetrics
from tuner.core.progress import ObjectiveProgress
from tuner.core.search_spec import SearchSpec
from tuner.core.state import TrialState
from tuner.errors import BadInput
from tuner.tracking.overview import update
from tuner.tracking.overview.update import update_overview
from tuner.tracking.schema import create_parent_snapshot, create_trial_snapshot
from tuner.tracking.store import Store

EXPERIMENT_ID = "1"
NOTE_TAG = "mlflow.note.content"
MARKUP = "a|b<img src=x>[c](d)*_e"
MODEL_TABLES = ["logged_models", "logged_model_tags", "logged_model_params", "logged_model_metrics"]


@pytest.fixture
def store(tmp_path):
    return create_store(tmp_path / "store")


def write_search(store, results, metric="auroc", title="ContReg"):
    """One completed trial for each (accuracy, utility). Its `mode` is the categorical value."""
    spec = SearchSpec(
        objective="contreg@wide",
        title=title,
        trial_count=len(results),
        epoch_count=1,
        epoch_budget=len(results),
        space={"mode": parse_domain({"choices": [f"{title}{index}" for index in range(9)]})},
        score="entropy",
        min_accuracy=0.5,
        metric=metric,
    )
    snapshots = [create_parent_snapshot(ObjectiveProgress(spec, []), {"number": "0"}, "", False)]
    for number, (accuracy, utility) in enumerate(results):
        recipe = Recipe(
            name="study",
            data={"in_distribution": "cifar10", "outliers": "cifar100"},
            objective=spec.objective,
            parameters={"mode": f"{title}{number}"},
            metric=None if metric == "auroc" else metric,
        )
        tuned_utility = None if metric == "auroc" else (utility, 0.001)
        trial = create_completed_trial(
            accuracy,
            utility,
            key=f"trial-{number}",
            name=f"trial-{number}",
            role="trial",
            objective=spec.objective,
            number=number,
            recipe=recipe,
            values=recipe.values,
            end_time=100 + number,
            tuned_utility=tuned_utility,
            best_epoch=EpochMetrics(1, 0, accuracy, utility, 1, 100 + number),
        )
        snapshots.append(create_trial_snapshot(replace(trial, start_time=1 + number), {}))
    write_snapshots(store, *snapshots)
    update_overview(store, EXPERIMENT_ID)


def search_runs(store, search_filter):
    return store.client.search_runs([EXPERIMENT_ID], search_filter)


def get_winner_names(store):
    return {run.info.run_name for run in search_runs(store, "tags.is_winner = 'true'")}


def get_parent(store):
    (parent,) = search_runs(store, "tags.role = 'search'")
    return parent


def get_curve(store, metric="auroc"):
    run_id = get_parent(store).info.run_id
    history = store.client.get_metric_history(run_id, f"best_so_far_val_{metric}")
    return sorted((point.step, round(point.value, 6)) for point in history)


def get_description(store):
    return store.client.get_experiment(EXPERIMENT_ID).tags[NOTE_TAG].replace("&emsp;", "")


def count_rows(store, table):
    with contextlib.closing(sqlite3.connect(store.database_path)) as connection:
        return connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def test_the_overview_follows_a_new_winner_and_its_deletion(store):
    results = [(0.4, 0.99), (0.9, 0.7), (0.9, 0.6)]
    write_search(store, results)
    assert get_winner_names(store) == {"trial-1"}
    assert get_curve(store) == [(2, 0.7), (3, 0.7)]

    write_search(store, [*results, (0.8, 0.9)])
    assert get_winner_names(store) == {"trial-3"}
    assert get_curve(store) == [(2, 0.7), (3, 0.7), (4, 0.9)]
    parent = get_parent(store).data
    assert (parent.metrics["best_val_auroc"], parent.metrics["best_val_accuracy"]) == (0.9, 0.8)
    assert parent.tags["winner.mode"] == "ContReg3"
    assert "| 90.00% | 80.00% | mode=ContReg3 |" in get_description(store)

    (winner,) = search_runs(store, "tags.is_winner = 'true'")
    store.client.delete_run(winner.info.run_id)
    update_overview(store, EXPERIMENT_ID)
    assert get_winner_names(store) == {"trial-1"}
    assert get_curve(store)[-1] == (5, 0.7)
    assert get_parent(store).data.metrics["best_val_auroc"] == 0.7
    assert winner.info.run_id not in get_description(store)

    store.client.restore_run(winner.info.run_id)
    update_overview(store, EXPERIMENT_ID)
    assert get_winner_names(store) == {"trial-3"}


def test_a_parent_loses_the_values_of_a_winner_that_has_no_successor(store):
    write_search(store, [(0.4, 0.99), (0.9, 0.7)])
    store.client.delete_run(search_runs(store, "tags.is_winner = 'true'")[0].info.run_id)
    update_overview(store, EXPERIMENT_ID)

    parent = get_parent(store).data
    assert math.isnan(parent.metrics["best_val_auroc"])
    assert "winner.mode" not in parent.tags
    assert "no trial reaches accuracy 50.0%" in get_description(store)
    assert "Winners" not in get_description(store)
    content = store.database_path.read_bytes()
    update_overview(store, EXPERIMENT_ID)
    assert store.database_path.read_bytes() == content


def test_a_minimized_metric_sorts_ascending_and_its_curve_falls(store):
    write_search(store, [(0.9, 0.6), (0.9, 0.8)], metric="fpr95")

    assert get_curve(store, "fpr95") == [(1, 0.4), (2, 0.2)]
    tags = store.client.get_experiment(EXPERIMENT_ID).tags
    view = json.loads(json.loads(tags["mlflow.sharedViewState.ood-tuner-winners"])["state"])
    assert (view["orderByKey"], view["orderByAsc"]) == ("metrics.`best_val_fpr95`", True)
    assert "| Val FPR95 | Val AUROC |" in get_description(store)


def test_the_description_keeps_the_users_text_and_escapes_names(store):
    write_search(store, [(0.9, 0.6)], title=MARKUP)
    edited = f"My notes.\n\n{get_description(store)}\n\nMore notes."
    store.client.set_experiment_tag(EXPERIMENT_ID, NOTE_TAG, edited)
    write_search(store, [(0.9, 0.6), (0.9, 0.8)], title=MARKUP)

    description = get_description(store)
    assert description.startswith("My notes.")
    assert description.endswith("More notes.")
    (row,) = [line for line in description.splitlines() if "trial-" in line]
    title = row.split("|")[1].strip()
    assert html.unescape(title) == MARKUP
    assert not set(title) & set("<>[]*_")


def test_a_changed_recipe_keeps_its_params_and_blocks_no_update(store):
    write_search(store, [])
    recipe = Recipe(
        name="study",
        data={"in_distribution": "https://user:hunter22@host/a.npz", "outliers": "cifar100"},
        objective="contreg",
        parameters={},
    )
    trial = create_completed_trial(0.9, 0.9, key="a", name="a", role="final", objective="contreg")
    write_snapshots(store, create_trial_snapshot(replace(trial, recipe=recipe), {}))
    resources = recipe.resources.model_copy(update={"cpus": 4})
    trial.recipe = recipe.model_copy(update={"resources": resources})
    trial.state = TrialState.PRUNED
    write_snapshots(store, create_trial_snapshot(trial, {}))

    (run,) = search_runs(store, "tags.outcome = 'pruned'")
    assert run.data.params["recipe.resources.cpus"] == "1"
    assert run.data.params["recipe.data.in_distribution"] == "https://user:***@host/a.npz"
    assert len(run.inputs.dataset_inputs) == 3
    assert "hunter22" not in str(run.inputs.to_dictionary())


def test_a_running_command_updates_the_overview(store, monkeypatch):
    write_search(store, [(0.9, 0.6)])
    store.client.delete_tag(search_runs(store, "tags.role = 'trial'")[0].info.run_id, "is_winner")
    monkeypatch.setattr(update, "MIN_INTERVAL_SECONDS", 0.01)
    with update.update_overview_periodically(store, lambda: EXPERIMENT_ID):
        assert wait_until(lambda: get_winner_names(store)) == {"trial-0"}


def test_a_search_logs_its_recipe_inputs_curves_and_models(search_copy):
    import mlflow.pyfunc

    store = Store(search_copy.store)
    assert store.client.search_experiments()  # Relocates the copy's artifacts.
    winners = api.status("patterns", store=search_copy.store)[0].winners
    models = {model.name: model for model in store.client.search_logged_models([EXPERIMENT_ID])}
    assert set(models) == get_winner_names(store) == {run.name for run in winners.values()}
    for parent in search_copy.get_runs("search"):
        winner = winners[parent.data.tags["objective"]]
        assert float(parent.data.tags["winner.weight_decay"]) == winner.values["weight_decay"]
        assert parent.data.metrics["best_val_auroc"] == winner.auroc
        assert winner.test_metrics.items() <= parent.data.metrics.items()
        assert f"{winner.run_id}/model-metrics" in get_description(store)

    run = store.client.get_run(winners["contreg"].run_id)
    assert run.data.params["recipe.training.momentum"] == "0.9"
    assert run.data.params["recipe.data.validation_fraction"] == "0.3"
    assert run.data.tags["version.mlflow"] == mlflow.__version__
    assert {(each.dataset.name, each.tags[0].value) for each in run.inputs.dataset_inputs} == {
        ("inside", "training"),
        ("outliers", "outliers"),
        ("outliers", "validation"),
        ("outliers", "testing"),
        ("unseen", "testing"),
    }
    rates = [value for _, value in search_copy.get_metric_history(run, "learning_rate")]
    assert len(rates) == len(search_copy.get_metric_history(run, "val_fpr95")) == 8
    assert 0.05 > rates[0] > rates[4] > rates[7] >= 0
    set_aurocs = search_copy.get_metric_history(run, "val_auroc/outliers")
    assert set_aurocs == search_copy.get_metric_history(run, "val_auroc")
    assert len(search_copy.get_metric_history(run, "best_val_auroc")) == 1
    for trial in search_copy.get_runs("trial"):
        assert ("mlflow.runColor" in trial.data.tags) == (trial.data.tags["outcome"] == "pruned")

    model = models[run.info.run_name]
    assert model.artifact_location.startswith(store.artifact_directory.as_uri())
    assert {each.key: each.value for each in model.metrics}["best_val_auroc"] == (
        run.data.metrics["best_val_auroc"]
    )
    loaded_model = mlflow.pyfunc.load_model(model.artifact_location)
    assert loaded_model.metadata.signature.inputs.inputs[0].shape == (-1, 8, 8, 3)
    assert len(loaded_model.predict(np.zeros((2, 8, 8, 3), np.uint8))) == 2


def test_an_older_store_gains_the_overview_despite_a_failure(tmp_path, caplog):
    extract_format1_archive(tmp_path)
    store = Store(tmp_path / "ood-runs")
    results = api.results("format1", store=store.directory)
    execute_sql(
        store.database_path,
        """CREATE TRIGGER reject BEFORE INSERT ON tags WHEN NEW.key = 'logged_model'
        BEGIN SELECT RAISE(ABORT, 'rejected by the test'); END""",
    )
    update_overview(store, EXPERIMENT_ID)
    assert "rejected by the test" in caplog.text
    execute_sql(store.database_path, "DROP TRIGGER reject")
    update_overview(store, EXPERIMENT_ID)

    assert api.results("format1", store=store.directory).equals(results)
    winners = search_runs(store, "tags.is_winner = 'true'")
    assert {run.info.run_name for run in winners} == set(results[results.winner].name)
    evaluated_winners = [run for run in winners if "test_accuracy" in run.data.metrics]
    models = store.client.search_logged_models([EXPERIMENT_ID])
    assert len(models) == len(evaluated_winners) > 0
    for run in evaluated_winners:
        assert len(store.client.get_run(run.info.run_id).outputs.model_outputs) == 1

    store.client.delete_logged_model(models[0].model_id)
    update_overview(store, EXPERIMENT_ID)
    assert len(store.client.search_logged_models([EXPERIMENT_ID])) == len(models) - 1


@pytest.mark.parametrize("is_external", [False, True], ids=["own_database", "external"])
def test_a_registered_version_blocks_the_deletion_of_its_files(
    search_copy, monkeypatch, is_external
):
    directory, configs = search_copy.store, search_copy.directory / "configs"
    for _ in range(2):
        api.export("patterns", configs, register="detector", store=directory)
    directory = shutil.move(directory, search_copy.directory / "moved")
    store = Store(directory)
    client = store.client
    versions = client.search_model_versions("name = 'detector'")
    assert len(versions) == 4
    version = client.get_model_version_by_alias("detector", "contreg")
    assert version.run_id == api.status("patterns", store=directory)[0].winners["contreg"].run_id
    download_uri = client.get_model_version_download_uri("detector", version.version)
    assert download_uri.startswith(store.artifact_directory.as_uri())
    if is_external:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    else:
        client.delete_logged_model(client.search_logged_models([EXPERIMENT_ID])[0].model_id)

    with pytest.raises(BadInput, match=f"models:/detector/{version.version}"):
        api.delete("patterns", store=directory)
    model_directory = download_uri.removeprefix("file://")
    assert len(api.load_model(model_directory).predict(np.zeros((2, 8, 8, 3), np.uint8))) == 2

    client.delete_registered_model("detector")
    api.delete("patterns", store=directory)
    assert not [path for path in store.artifact_directory.rglob("*") if path.is_file()]
    assert not client.search_logged_models([EXPERIMENT_ID])
    if not is_external:
        tables = [*MODEL_TABLES, "datasets", "inputs", "input_tags", "runs"]
        assert {table: count_rows(store, table) for table in tables} == dict.fromkeys(tables, 0)


def test_the_overview_and_the_registry_work_through_a_server(search_copy, monkeypatch):
    import mlflow

    with api.ui(0, store=search_copy.store) as server:
        try:
            url = urlsplit(server.url)
            monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://{url.netloc}")
            monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", url.query.removeprefix("token="))
            store = Store(search_copy.store)
            models = store.client.search_logged_models([EXPERIMENT_ID])
            run_id = models[0].source_run_id
            store.client.delete_logged_model(models[0].model_id)
            store.client.delete_tag(run_id, "logged_model")
            update_overview(store, EXPERIMENT_ID)
            model_id = store.client.get_run(run_id).data.tags["logged_model"]
            assert store.client.get_logged_model(model_id).status == "READY"

            search_copy.run("export", "patterns", "--register", "detector")
            for uri in f"models:/{model_id}", "models:/detector@contreg":
                model = mlflow.pyfunc.load_model(uri)
                assert len(model.predict(np.zeros((2, 8, 8, 3), np.uint8))) == 2
            with pytest.raises(BadInput, match="models:/detector/4"):
                api.delete("patterns", store=search_copy.store)
        finally:
            server.terminate()


def test_an_invalid_registered_name_is_refused_before_any_file_is_written(tmp_path):
    with pytest.raises(BadInput, match="--register"):
        api.export("patterns", tmp_path / "configs", register="a/b", store=tmp_path)
    assert not (tmp_path / "configs").exists()


def test_the_description_links_to_the_latest_report(tmp_path):
    extract_format1_archive(tmp_path)
    store = Store(tmp_path / "ood-runs")
    api.report("format1", tmp_path / "report", store=store.directory)
    (run,) = search_runs(store, "tags.role = 'report'")
    assert f"{run.info.run_id}/artifacts/index.html" in get_description(store)
