"""Each winner as one of MLflow's logged models: a copy of its run's artifact `model/`."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tuner.core.run import Run
from tuner.tracking.reader import TrackedStudy
from tuner.tracking.schema import SOURCE_TAGS
from tuner.tracking.store import Store

if TYPE_CHECKING:
    from mlflow import entities

# Set last, with the model's id. So a model that the user has deleted is not logged again.
LOGGED_MODEL_TAG = "logged_model"
LINKED_METRICS = ("best_val_auroc", "best_val_accuracy", "test_accuracy")


def log_winner_models(study: TrackedStudy) -> None:
    for winner in study.progress.winners.values():
        if winner.test_metrics and LOGGED_MODEL_TAG not in winner.tags:
            _log_model(study, winner)


def iterate_logged_models(store: Store, experiment_id: str) -> Iterator["entities.LoggedModel"]:
    """Those that ood-tuner created and that are not deleted."""
    page_token = None
    while True:
        page = store.client.search_logged_models([experiment_id], page_token=page_token)
        yield from (model for model in page if SOURCE_TAGS.items() <= model.tags.items())
        page_token = page.token
        if not page_token:
            return


def _log_model(study: TrackedStudy, run: Run) -> None:
    from mlflow.entities import LoggedModelOutput, LoggedModelStatus, Metric

    client, run_id = study.store.client, str(run.run_id)
    with tempfile.TemporaryDirectory() as directory:
        model_directory = study.download_artifact(run, "model", Path(directory))
        model_id = _get_or_create_model(study, run).model_id
        client.log_model_artifacts(model_id, str(model_directory))
    # A point that the run already has is only linked to the model.
    metrics = [
        Metric(point.key, point.value, point.timestamp, point.step, model_id=model_id)
        for name in LINKED_METRICS
        for point in client.get_metric_history(run_id, name)
    ]
    client.log_batch(run_id, metrics)
    outputs = client.get_run(run_id).outputs
    if not (outputs and any(each.model_id == model_id for each in outputs.model_outputs)):
        client.log_outputs(run_id, [LoggedModelOutput(model_id, run.best_epoch_number or 0)])
    client.finalize_logged_model(model_id, LoggedModelStatus.READY)
    client.set_tag(run_id, LOGGED_MODEL_TAG, model_id)


def _get_or_create_model(study: TrackedStudy, run: Run) -> "entities.LoggedModel":
    for model in iterate_logged_models(study.store, study.experiment_id):
        if model.source_run_id == run.run_id:
            return model
    return study.store.client.create_logged_model(
        study.experiment_id,
        name=re.sub(r"[^\w@-]", "_", run.name),
        source_run_id=run.run_id,
        tags=SOURCE_TAGS | {"objective": run.objective},
        params={name: str(value) for name, value in run.values.items()},
    )
