"""`delete` frees a study's name and its disk space, and touches nothing else."""

import os
import pty
import subprocess

import pytest
from helpers import COMMAND
from tracking_helpers import create_snapshot, write_snapshots

from tuner import api
from tuner.tracking.store import Store
from tuner.workflows.repository import open_repository


def list_files(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


def answer_prompt(workspace, answer):
    controller, terminal = pty.openpty()
    try:
        os.write(controller, answer)
        command = [COMMAND, "delete", "patterns"]
        return subprocess.run(
            command, cwd=workspace.directory, stdin=terminal, capture_output=True, timeout=60
        )
    finally:
        os.close(controller)
        os.close(terminal)


def assert_name_is_free(store):
    with open_repository(Store(store), "patterns", "search") as repository:
        assert not repository.trials
    assert api.results("patterns", store=store).empty


def test_the_command_asks_and_then_frees_the_name_and_the_disk(search_copy):
    database_path = search_copy.store / "mlflow.db"
    size, files = database_path.stat().st_size, list_files(search_copy.store)
    result = answer_prompt(search_copy, b"\n")
    assert b"Permanently delete 'patterns', with its 36 runs" in result.stdout
    assert result.returncode == 1
    assert list_files(search_copy.store) == files

    assert "Deleted 'patterns'" in search_copy.run("delete", "patterns", "--yes").stdout
    assert list_files(search_copy.store) <= {"mlflow.db", "mlflow.lock", "overview.lock"}
    assert not list(search_copy.store.glob("*/*"))
    assert database_path.stat().st_size < size
    with pytest.raises(api.BadInput, match="no study 'patterns'"):
        api.delete("patterns", store=search_copy.store)
    assert_name_is_free(search_copy.store)


def test_other_studies_runs_and_files_are_kept(search_copy, monkeypatch):
    store, client = Store(search_copy.store), search_copy.mlflow
    write_snapshots(store, create_snapshot(texts={"recipe.yaml": "other"}), study="other")
    experiment_id = client.get_experiment_by_name("patterns").experiment_id
    own_key = search_copy.get_runs("trial")[0].data.tags["key"]
    foreign_run = client.create_run(experiment_id)
    client.log_text(foreign_run.info.run_id, "kept", "foreign.txt")
    work_directory = store.get_work_directory("patterns", "search")
    (work_directory / "checkpoints/notes.txt").write_text("kept")
    shared_directory = search_copy.directory / "shared"
    monkeypatch.setenv("OOD_TUNER_CHECKPOINTS", str(shared_directory))
    for key in own_key, "0" * 32:
        (shared_directory / key).mkdir(parents=True)

    deletion = api.delete("patterns", store=store.directory)
    assert (deletion.run_count, deletion.foreign_run_count) == (36, 1)
    names = {path.name for path in store.directory.glob("*/**/*") if path.is_file()}
    assert names == {"recipe.yaml", "foreign.txt", "notes.txt"}
    assert [path.name for path in shared_directory.iterdir()] == ["0" * 32]
    assert [run.info.run_id for run in client.search_runs([experiment_id])] == [
        foreign_run.info.run_id
    ]
    assert [status.study for status in api.status(store=store.directory)] == ["other"]
    assert_name_is_free(store.directory)


@pytest.mark.parametrize("workflow", ["search", "final"])
def test_a_running_study_is_refused(search_copy, workflow):
    store = Store(search_copy.store)
    with store.lock_work_directory("patterns", workflow):
        files = list_files(store.directory)
        with pytest.raises(api.BadInput, match="being run by another process"):
            api.delete("patterns", store=store.directory)
    assert list_files(store.directory) >= files
    assert len(search_copy.get_runs()) == 36


def test_a_study_that_was_deleted_in_mlflow_and_has_a_damaged_record_is_deleted(search_copy):
    client, store = search_copy.mlflow, Store(search_copy.store)
    client.delete_experiment(client.get_experiment_by_name("patterns").experiment_id)
    (store.get_work_directory("patterns", "search") / "record.db").write_text("damaged")
    api.delete("patterns", store=store.directory)
    assert_name_is_free(store.directory)
