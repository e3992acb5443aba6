"""The `delete` command: a study's runs, artifacts, records and checkpoints, and nothing else."""

import contextlib
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tuner.errors import BadInput, format_choices, translate_output_errors
from tuner.search.related_studies import WINNERS_FILE
from tuner.storage.checkpoint_storage import MARKER_KEY, CheckpointStorage
from tuner.storage.layout import LOCK_FILE
from tuner.storage.trial_storage import RECORD_FILE, TrialStorage
from tuner.tracking import deletion
from tuner.tracking.experiments import (
    OWNER_TAG,
    STUDY_TAG,
    find_experiment,
    find_experiment_for_writing,
    read_search_record_id,
)
from tuner.tracking.reader import list_study_names, read_study
from tuner.tracking.schema import FORMAT_TAG
from tuner.tracking.store import Store

if TYPE_CHECKING:
    from mlflow import entities

KEY_PATTERN = re.compile(r"[0-9a-f]{32}")
WORKFLOWS = ("search", "sweep", "final", "export")
RECORD_FILES = (RECORD_FILE, f"{RECORD_FILE}-journal", "record.lock", WINNERS_FILE, LOCK_FILE)


@dataclass(frozen=True)
class Deletion:
    """`foreign_run_count` runs of the experiment were not created by ood-tuner, and are kept."""

    study: str
    run_count: int
    foreign_run_count: int


def delete_study(store: Store, name: str, confirm: Callable[[Deletion], bool]) -> Deletion | None:
    """Return None if `confirm` declines."""
    experiment = _find_own_experiment(store, name)
    original_name = experiment.tags.get(STUDY_TAG, name) if experiment else name
    study_directory = store.get_study_directory(original_name)
    if not (experiment or study_directory.exists()):
        names = list_study_names(store)
        choices = format_choices(name, names) if names else "It has none."
        raise BadInput(f"no study '{name}' in {store}. {choices}")
    if not (experiment or store.external_uri) and _read_trial_keys(store, name):
        raise BadInput(
            f"'{name}' has trials on record, but no runs in {store}, so it was not deleted. Set "
            f"MLFLOW_TRACKING_URI as it was for the search, or remove {study_directory} yourself."
        )
    owns_directory = not (experiment and _is_name_reused(store, experiment))
    with contextlib.ExitStack() as locks:
        summary = Deletion(name, 0, 0)
        if experiment:
            _check_not_running(store, experiment)
            own_runs, foreign_run_count = store.call_mlflow(
                lambda: deletion.partition_runs(store, experiment.experiment_id)
            )
            store.call_mlflow(lambda: deletion.check_not_registered(store, name, own_runs))
            summary = Deletion(name, len(own_runs), foreign_run_count)
        if not confirm(summary):
            return None
        directories = [
            locks.enter_context(store.lock_work_directory(original_name, workflow))
            for workflow in WORKFLOWS
            if owns_directory
        ]
        with translate_output_errors(store):
            # MLflow is first: without the search's record, its experiment would count as foreign.
            if experiment:
                store.call_mlflow(
                    lambda: deletion.delete_experiment(store, experiment.experiment_id)
                )
            for directory in directories:
                _delete_work_directory(directory)
            if owns_directory:
                _delete_tree(store.get_input_directory(original_name))
    deletion.remove_empty_directory(study_directory)
    return summary


def _find_own_experiment(store: Store, name: str) -> "entities.Experiment | None":
    """In a shared MLflow, another store's search is not this store's to delete."""
    if not store.exists:
        return None
    if store.external_uri:
        experiment = store.call_mlflow(lambda: find_experiment_for_writing(store, name, owner=None))
    else:
        # This does not open the record, which may be damaged.
        experiment = store.call_mlflow(lambda: find_experiment(store, name))
    if not experiment or FORMAT_TAG not in experiment.tags:
        return None
    if not store.external_uri:
        return experiment
    if OWNER_TAG not in experiment.tags:
        _check_runs_are_recorded(store, experiment)
        return experiment
    record_id = read_search_record_id(store, experiment.tags.get(STUDY_TAG, name))
    if record_id == experiment.tags[OWNER_TAG]:
        return experiment
    if record_id:
        return None  # This store began a search of that name while MLflow was down.
    raise BadInput(
        f"'{name}' in {store} was searched from another store, so it was not deleted. Give the "
        "--store that it was started with."
    )


def _read_trial_keys(store: Store, study: str) -> set[str]:
    keys: set[str] = set()
    for path in store.get_study_directory(study).glob(f"*/{RECORD_FILE}"):
        with contextlib.closing(TrialStorage(path)) as storage:
            keys |= {trial.key for trial in storage.load_trials()}
    return keys


def _check_runs_are_recorded(store: Store, experiment: "entities.Experiment") -> None:
    """An experiment with no search has no owner, and any store may have trained its runs."""
    runs, _ = store.call_mlflow(lambda: deletion.partition_runs(store, experiment.experiment_id))
    keys = {run.data.tags["key"] for run in runs if "key" in run.data.tags}
    if keys - _read_trial_keys(store, experiment.tags.get(STUDY_TAG, experiment.name)):
        raise BadInput(
            f"'{experiment.name}' in {store} has runs from another store, so it was not deleted."
        )


def _is_name_reused(store: Store, experiment: "entities.Experiment") -> bool:
    """Whether the experiment was renamed, and its original name now has another search's files."""
    original_name = experiment.tags.get(STUDY_TAG, experiment.name)
    if original_name == experiment.name:
        return False
    record_id = read_search_record_id(store, original_name)
    return bool(record_id) and record_id != experiment.tags.get(OWNER_TAG)


def _check_not_running(store: Store, experiment: "entities.Experiment") -> None:
    """The locks cover this store. Heartbeats cover a command that runs from another one."""
    if experiment.lifecycle_stage != "active":
        return
    study = read_study(store, experiment.name)
    progresses = [study.progress, *study.fixed_progress.values()]
    if not all(progress.is_abandoned for progress in progresses):
        raise BadInput(f"'{study.name}' is being run by another process. Wait for it, or stop it.")


def _delete_work_directory(directory: Path) -> None:
    """OOD_TUNER_CHECKPOINTS may hold other studies, so checkpoints are deleted by their keys."""
    own_checkpoints = directory / "checkpoints"
    checkpoints = CheckpointStorage.from_environment(directory)
    if checkpoints.root != str(own_checkpoints) and (directory / RECORD_FILE).exists():
        with contextlib.closing(TrialStorage(directory / RECORD_FILE)) as storage:
            for trial in storage.load_trials():
                checkpoints.delete_directory(trial.key)
    for path in own_checkpoints.glob("*"):
        if KEY_PATTERN.fullmatch(path.name) or path.name == MARKER_KEY:
            _delete_tree(path)
    for name in RECORD_FILES:
        (directory / name).unlink(missing_ok=True)
    deletion.remove_empty_directory(own_checkpoints)
    deletion.remove_empty_directory(directory)


def _delete_tree(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
