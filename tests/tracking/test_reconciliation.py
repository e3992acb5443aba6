"""What flows back from a real MLflow to `record.db`: deletions, and nothing else."""

import contextlib
import shutil
import subprocess
import sys

from tuner import api
from tuner.tracking.store import Store
from tuner.workflows.repository import open_repository


def list_trial_names(workspace):
    with open_repository(Store(workspace.store), "patterns", "search") as repository:
        return {trial.name for trial in repository.trials}


def delete_winner(workspace):
    (progress,) = api.status("patterns", store=workspace.store)
    winner = progress.winners["contreg"]
    workspace.mlflow.delete_run(winner.run_id)
    return winner


def purge_deleted_runs(workspace):
    uri = Store(workspace.store).uri
    command = [sys.executable, "-m", "mlflow", "gc", "--backend-store-uri", uri]
    output = subprocess.check_output([*command, "--tracking-uri", uri], text=True)
    assert "permanently deleted" in output


def test_trials_stay_deleted_after_mlflow_gc(search_copy):
    """A command sees the first deletion before the run is purged, and none sees the second."""
    names = list_trial_names(search_copy)
    names.remove(delete_winner(search_copy).name)
    assert list_trial_names(search_copy) == names
    names.remove(delete_winner(search_copy).name)
    purge_deleted_runs(search_copy)
    for _ in range(2):
        assert list_trial_names(search_copy) == names


def test_restored_run_is_a_trial_again(search_copy):
    winner = delete_winner(search_copy)
    assert winner.name not in list_trial_names(search_copy)
    search_copy.mlflow.restore_run(winner.run_id)
    assert winner.name in list_trial_names(search_copy)


def test_run_that_an_mlflow_backup_lacks_is_not_taken_as_deleted(search_copy, tmp_path):
    database_path = search_copy.store / "mlflow.db"
    backup_path = shutil.copy(database_path, tmp_path / "backup.db")
    with open_repository(Store(search_copy.store), "patterns", "search") as repository:
        recipe = repository.trials[0].recipe
        trial = repository.create_trial("trial", "after the backup", recipe, {}, {})
        repository.projection.publish_trial(trial)
    shutil.copy(backup_path, database_path)
    assert "after the backup" in list_trial_names(search_copy)


def test_runs_of_an_interrupted_command_count_as_delivered(search_copy):
    store = Store(search_copy.store)
    with (
        contextlib.suppress(KeyboardInterrupt),
        open_repository(store, "patterns", "search") as repository,
    ):
        trial = repository.create_trial("trial", "new", repository.trials[0].recipe, {}, {})
        repository.projection.publish_trial(trial)
        raise KeyboardInterrupt
    search_copy.mlflow.delete_run(search_copy.get_runs("trial")[-1].info.run_id)
    purge_deleted_runs(search_copy)
    assert "new" not in list_trial_names(search_copy)


def test_evaluation_stays_due_until_the_new_mlflow_has_it(search_copy):
    (search_copy.store / "mlflow.db").unlink()
    for _ in range(2):
        with open_repository(Store(search_copy.store), "patterns", "search") as repository:
            assert not any(trial.evaluation or trial.test_sets for trial in repository.trials)
            for trial in repository.trials:
                repository.projection.publish_trial(trial)
