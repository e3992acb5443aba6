"""Checks, before any training, that an MLflow server can store and return an artifact."""

import tempfile

from tuner.errors import BadInput
from tuner.redaction import format_one_line
from tuner.tracking.store import Store

CHECK_ROLE = "artifact_check"
CHECK_ARTIFACT = "check.txt"


def check_artifact_storage(store: Store, experiment_id: str) -> None:
    """An artifact needs a run. Each experiment has one for this check, which stays deleted."""
    from mlflow.entities import ViewType

    client = store.client
    runs = client.search_runs([experiment_id], f"tags.role = '{CHECK_ROLE}'", ViewType.ALL, 1)
    if runs:
        (run,) = runs
        if run.info.lifecycle_stage != "active":
            client.restore_run(run.info.run_id)
    else:
        run = client.create_run(experiment_id, tags={"role": CHECK_ROLE}, run_name=CHECK_ROLE)
    try:
        client.log_text(run.info.run_id, CHECK_ROLE, CHECK_ARTIFACT)
        with tempfile.TemporaryDirectory() as directory:
            client.download_artifacts(run.info.run_id, CHECK_ARTIFACT, directory)
    except Exception as error:  # Each artifact backend has its own error types.
        location = client.get_experiment(experiment_id).artifact_location
        raise BadInput(
            f"MLflow at {store} cannot store artifacts at {location}, so models would be lost: "
            f"{format_one_line(error)}. Fix the server's artifact storage, or your access to it. "
            "An experiment keeps its artifact location, so a new location needs --set name=…"
        ) from None
    finally:
        client.delete_run(run.info.run_id)
