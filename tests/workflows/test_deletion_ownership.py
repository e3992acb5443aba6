"""`delete` keeps the files and runs of a study that only shares its name."""

import shutil

import pytest
from search_helpers import create_recipe
from tracking_helpers import create_snapshot, create_store, write_snapshots

from tuner import api
from tuner.storage.trial_storage import RECORD_FILE
from tuner.tracking.store import Store
from tuner.workflows.repository import open_repository


def record_trial(store):
    """Return the path of the record."""
    with open_repository(store, "a", "search") as repository:
        trial = repository.create_trial("trial", "contreg-000", create_recipe(1), {}, {})
        repository.projection.publish_trial(trial)
    return store.get_work_directory("a", "search") / RECORD_FILE


def test_deleting_a_renamed_experiment_keeps_the_search_that_took_its_name(tmp_path):
    store = create_store(tmp_path)
    record_trial(store)
    store.client.rename_experiment(store.client.get_experiment_by_name("a").experiment_id, "old")
    shutil.rmtree(store.get_study_directory("a"))
    record_path = record_trial(store)
    api.delete("old", store=tmp_path)
    assert record_path.exists()
    assert not store.client.get_experiment_by_name("old")


def test_a_record_whose_runs_are_in_another_mlflow_is_kept(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", create_store(tmp_path / "team").uri)
        record_path = record_trial(Store(tmp_path / "mine"))
    with pytest.raises(api.BadInput, match="Set MLFLOW_TRACKING_URI"):
        api.delete("a", store=tmp_path / "mine")
    assert record_path.exists()


def test_runs_that_another_store_trained_are_kept(tmp_path, monkeypatch):
    team_store = create_store(tmp_path / "team")
    write_snapshots(team_store, create_snapshot(), study="a")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", team_store.uri)
    with pytest.raises(api.BadInput, match="runs from another store"):
        api.delete("a", store=tmp_path / "mine")
    assert team_store.client.get_experiment_by_name("a").lifecycle_stage == "active"
