"""Finds the MLflow experiment of a study, also after a user has renamed it."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tuner.errors import BadInput
from tuner.storage.sqlite import WaitingConnection
from tuner.tracking.schema import FORMAT, FORMAT_TAG
from tuner.tracking.sql_runs import select_runs
from tuner.tracking.store import Store

if TYPE_CHECKING:
    from mlflow import entities

# The id of the only `record.db` that may add search trials to the experiment.
OWNER_TAG = "ood_tuner_record"
# The name in the study file and in exported configs. Renaming the experiment does not change it.
STUDY_TAG = "ood_tuner_study"
RUN_PAGE_SIZE = 5000


def find_experiment(store: Store, name: str) -> "entities.Experiment | None":
    """The experiment that has this name, or else the newest active one that was renamed from it."""
    experiment = store.client.get_experiment_by_name(name) or _find_renamed_experiment(store, name)
    return _check_format(experiment)


def find_experiment_for_writing(
    store: Store, study: str, owner: str | None
) -> "entities.Experiment | None":
    """`owner` is the id of a search's record, and None for a sweep or final training.

    The experiment of this store's search takes priority, whatever its name is now.
    """
    named_experiment = store.client.get_experiment_by_name(study)
    record_id = owner or read_search_record_id(store, study)
    if record_id and not (named_experiment and named_experiment.tags.get(OWNER_TAG) == record_id):
        for experiment in iterate_experiments(store):
            if experiment.tags.get(OWNER_TAG) == record_id:
                return _check_format(experiment)
    if named_experiment:
        return _check_format(named_experiment)
    renamed_experiment = _find_renamed_experiment(store, study)
    if renamed_experiment and owner and OWNER_TAG in renamed_experiment.tags:
        return None  # Another store's search had this name, which is now free.
    return _check_format(renamed_experiment)


def iterate_experiments(store: Store) -> Iterator["entities.Experiment"]:
    """The active experiments that are studies, newest first."""
    page_token = None
    while True:
        page = store.client.search_experiments(
            order_by=["creation_time DESC"], page_token=page_token
        )
        yield from (experiment for experiment in page if FORMAT_TAG in experiment.tags)
        page_token = page.token
        if not page_token:
            return


def iterate_runs(store: Store, experiment_id: str) -> Iterator["entities.Run"]:
    """Every run that `MlflowWriter` created, even if deleted, with the fields of `select_runs`."""
    if store.external_uri:
        runs = list(iterate_all_runs(store, experiment_id))
    else:
        with contextlib.closing(WaitingConnection(store.database_path)) as connection:
            connection.execute("BEGIN")
            runs = select_runs(connection, experiment_id)
    return (run for run in runs if is_written_run(run.data.tags))


def is_written_run(tags: dict[str, str]) -> bool:
    return "key" in tags and "role" in tags


def iterate_all_runs(store: Store, experiment_id: str) -> Iterator["entities.Run"]:
    from mlflow.entities import ViewType

    page_token = None
    while True:
        page = store.client.search_runs(
            [experiment_id],
            run_view_type=ViewType.ALL,
            max_results=RUN_PAGE_SIZE,
            # Oldest first, so that a run which starts meanwhile does not shift the pages.
            order_by=["attributes.start_time ASC"],
            page_token=page_token,
        )
        yield from page
        page_token = page.token
        if not page_token:
            return


def _find_renamed_experiment(store: Store, study: str) -> "entities.Experiment | None":
    # Release 0.1.0 did not set `STUDY_TAG`, but derived the artifact location from the name.
    artifact_location = store.get_artifact_location(study)
    for experiment in iterate_experiments(store):
        if experiment.tags.get(STUDY_TAG) == study:
            return experiment
        if artifact_location and experiment.artifact_location == artifact_location:
            return experiment
    return None


def read_search_record_id(store: Store, study: str) -> str | None:
    # This imports Optuna, which read commands do not need.
    from tuner.storage.trial_storage import RECORD_FILE, TrialStorage

    path = store.get_work_directory(study, "search") / RECORD_FILE
    if not path.exists():
        return None
    with contextlib.closing(TrialStorage(path)) as storage:
        return str(storage.attributes["id"])


def _check_format(experiment: "entities.Experiment | None") -> "entities.Experiment | None":
    if experiment and experiment.tags.get(FORMAT_TAG, FORMAT) != FORMAT:
        raise BadInput(f"'{experiment.name}' was written by a later release. Upgrade ood-tuner.")
    return experiment
