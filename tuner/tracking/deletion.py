"""Deletes a study's runs and artifacts from MLflow, and frees its experiment's name."""

import contextlib
import shutil
import time
from pathlib import Path
from typing import TYPE_CHECKING

from tuner.errors import BadInput
from tuner.storage.layout import slugify
from tuner.tracking.artifact_check import CHECK_ROLE
from tuner.tracking.experiments import OWNER_TAG, STUDY_TAG, iterate_all_runs
from tuner.tracking.overview.description import remove_standings
from tuner.tracking.overview.logged_models import iterate_logged_models
from tuner.tracking.overview.views import VIEW_TAG_PREFIX
from tuner.tracking.registry import list_model_versions
from tuner.tracking.schema import FORMAT_TAG, SOURCE_TAGS
from tuner.tracking.store import Store

if TYPE_CHECKING:
    from mlflow import entities


def partition_runs(store: Store, experiment_id: str) -> tuple[list["entities.Run"], int]:
    """Return the runs that ood-tuner created, and the number of other runs."""
    runs = list(iterate_all_runs(store, experiment_id))
    own_runs = [run for run in runs if _is_own_run(run)]
    return own_runs, len(runs) - len(own_runs)


def check_not_registered(store: Store, study: str, runs: list["entities.Run"]) -> None:
    """A registered model version has no files of its own: it refers to those of its run."""
    versions = list_model_versions(store, [run.info.run_id for run in runs])
    if versions:
        uris = ", ".join(sorted(f"models:/{each.name}/{each.version}" for each in versions))
        raise BadInput(
            f"'{study}' was not deleted, because its runs hold the files of the registered model "
            f"versions {uris}. Delete those versions in MLflow's model registry first."
        )


def delete_experiment(store: Store, experiment_id: str) -> None:
    """Idempotent. The name is freed last, so that an interrupted deletion can be repeated.

    MLflow reserves the name of a deleted experiment, so the experiment is renamed. It stays active
    if it holds runs that ood-tuner did not create.
    """
    from mlflow.artifacts import get_artifact_repository

    client = store.client
    experiment = client.get_experiment(experiment_id)
    original_name = experiment.tags.get(STUDY_TAG, experiment.name)
    was_deleted = experiment.lifecycle_stage != "active"
    own_runs, foreign_run_count = partition_runs(store, experiment_id)
    for run in own_runs:
        get_artifact_repository(run.info.artifact_uri, store.uri).delete_artifacts()
    if store.external_uri:
        for model in list(iterate_logged_models(store, experiment_id)):
            get_artifact_repository(model.artifact_location, store.uri).delete_artifacts()
            client.delete_logged_model(model.model_id)
    else:
        _purge_runs(store, original_name, experiment_id, own_runs)
    if was_deleted:
        client.restore_experiment(experiment_id)  # MLflow cannot rename a deleted experiment.
    is_kept = foreign_run_count > 0 and not was_deleted
    if is_kept and store.external_uri:
        for run in own_runs:
            client.delete_run(run.info.run_id)
    timestamp = time.strftime("%Y-%m-%d %H:%M:%S")
    client.rename_experiment(
        experiment_id, f"{original_name} (#{experiment_id}, deleted {timestamp})"
    )
    if not is_kept:
        client.delete_experiment(experiment_id)
        return
    remove_standings(store, experiment)
    for name in experiment.tags:
        if name in (FORMAT_TAG, OWNER_TAG, STUDY_TAG) or name.startswith(VIEW_TAG_PREFIX):
            client.delete_experiment_tag(experiment_id, name)


def remove_empty_directory(path: Path) -> None:
    with contextlib.suppress(OSError):  # It is missing, or holds a user's files.
        path.rmdir()


def _is_own_run(run: "entities.Run") -> bool:
    tags = run.data.tags
    return SOURCE_TAGS.items() <= tags.items() or tags.get("role") == CHECK_ROLE


def _purge_runs(store: Store, study: str, experiment_id: str, runs: list["entities.Run"]) -> None:
    from tuner.tracking.database import list_logged_model_ids, purge_runs

    run_ids = [run.info.run_id for run in runs]
    model_ids = list_logged_model_ids(store.database_path, experiment_id)
    directory = store.artifact_directory / slugify(study)
    for model_id in model_ids:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(directory / "models" / model_id)
    remove_empty_directory(directory / "models")
    purge_runs(store.database_path, experiment_id, run_ids, model_ids)
    for run_id in run_ids:
        remove_empty_directory(directory / run_id / "artifacts")
        remove_empty_directory(directory / run_id)
    remove_empty_directory(directory)
