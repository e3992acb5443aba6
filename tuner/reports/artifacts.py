"""A study's latest report in MLflow: one run, `report`, whose artifacts are the report's files."""

import posixpath
from collections.abc import Sequence
from pathlib import Path

from tuner.errors import Unfinished
from tuner.tracking.reader import TrackedStudy
from tuner.tracking.store import translate_mlflow_errors

RUN_TAGS = {"role": "report", "mlflow.source.name": "ood-tuner"}
RUN_FILTER = " and ".join(f"tags.`{key}` = '{value}'" for key, value in RUN_TAGS.items())
ARTIFACT_PATHS = ("index.html", "tables", "figures")


def log_report(study: TrackedStudy, directory: Path, file_names: Sequence[str]) -> None:
    """Log `file_names`, which are relative to `directory`, then delete the earlier reports."""
    try:
        with translate_mlflow_errors(study.store):
            run_id = _create_report_run(study, directory, file_names)
            _delete_earlier_reports(study, run_id)
    except OSError as error:
        raise Unfinished(
            f"the report is in {directory}, but cannot be logged to MLflow at {study.store} "
            f"({error.strerror or error})."
        ) from None


def _create_report_run(study: TrackedStudy, directory: Path, file_names: Sequence[str]) -> str:
    client = study.store.client
    run = client.create_run(study.experiment_id, tags=RUN_TAGS, run_name="report")
    run_id: str = run.info.run_id
    status = "FAILED"
    try:
        for name in file_names:
            client.log_artifact(run_id, str(directory / name), posixpath.dirname(name) or None)
        status = "FINISHED"
    finally:
        client.set_terminated(run_id, status)
    return run_id


def _delete_earlier_reports(study: TrackedStudy, current_run_id: str) -> None:
    """MLflow keeps a deleted run's artifacts, so they are deleted here, as `mlflow gc` does."""
    from mlflow.artifacts import get_artifact_repository
    from mlflow.entities import ViewType

    client = study.store.client
    for run in client.search_runs([study.experiment_id], RUN_FILTER, ViewType.ALL):
        if run.info.run_id == current_run_id:
            continue
        repository = get_artifact_repository(run.info.artifact_uri, study.store.uri)
        for artifact in repository.list_artifacts():
            if artifact.path in ARTIFACT_PATHS:
                repository.delete_artifacts(artifact.path)
        if run.info.lifecycle_stage == "active":
            client.delete_run(run.info.run_id)
