"""MLflow as a projection of `record.db`. Deletions are all that flows back from it."""

import contextlib
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tuner.config import plugins
from tuner.core.progress import Progress
from tuner.core.trial import Trial
from tuner.storage.checkpoint_storage import CheckpointStorage
from tuner.storage.trial_storage import TrialStorage
from tuner.tracking import pyfunc, schema
from tuner.tracking.writer import MlflowWriter, create_foreign_search_error


class MlflowProjection:
    def __init__(self, writer: MlflowWriter, checkpoints: CheckpointStorage) -> None:
        self._writer, self._checkpoints = writer, checkpoints

    @property
    def last_error(self) -> str | None:
        return self._writer.last_error

    def publish_trial(self, trial: Trial) -> None:
        plugin, plugin_sources = plugins.find_plugin(trial.objective), {}
        if plugin and trial.tags.get("code") == plugin.fingerprint:
            plugin_sources = plugin.sources
        snapshot = schema.create_trial_snapshot(trial, plugin_sources)
        if trial.evaluation:
            snapshot = replace(snapshot, open_artifacts=lambda: self._open_artifacts(trial.key))
        self._writer.enqueue(snapshot)

    def publish_search(
        self, progress: Progress, tags: dict[str, str], study_yaml: str, is_running: bool
    ) -> None:
        for index, objective in enumerate(progress.objectives):
            parent_tags = tags | {"number": str(index)}
            self._writer.enqueue(
                schema.create_parent_snapshot(objective, parent_tags, study_yaml, is_running)
            )

    @contextlib.contextmanager
    def _open_artifacts(self, key: str) -> Iterator[Path | None]:
        with self._checkpoints.consume_results(key) as directory:
            if directory and (directory / "model").exists():
                pyfunc.write_mlmodel(directory / "model")
            yield directory


def reconcile_with_mlflow(
    storage: TrialStorage, trials: Sequence[Trial], writer: MlflowWriter, study: str, workflow: str
) -> set[str]:
    """Record which of `trials` the user has deleted in MLflow, and return their keys.

    A run that is absent from MLflow was either purged by `mlflow gc`, or never arrived in this
    database, which may be new or restored from a backup. `record_delivery` tells the two apart.
    """
    earlier_deleted_keys = set(storage.attributes.get("deleted", []))
    if writer.started_offline:
        return earlier_deleted_keys
    remote_runs = writer.remote_runs
    live_trial_keys = {
        key for key, run in remote_runs.items() if run.role == "trial" and not run.is_deleted
    }
    if workflow == "search" and live_trial_keys - {trial.key for trial in trials}:
        raise create_foreign_search_error(study)

    deleted_keys = earlier_deleted_keys | _get_delivered_keys(storage, writer, workflow)
    for trial in trials:
        run = remote_runs.get(trial.key)
        if run and run.is_deleted:
            deleted_keys.add(trial.key)
        elif run:
            deleted_keys.discard(trial.key)
        elif trial.evaluation and trial.key not in deleted_keys:
            # Its model and scores were uploaded to another MLflow, so it is evaluated again.
            storage.invalidate_evaluation(trial)
    if deleted_keys != earlier_deleted_keys:
        storage.set_attribute("deleted", sorted(deleted_keys))
    return deleted_keys


def list_expected_keys(storage: TrialStorage) -> set[str]:
    """The keys of the trials that were delivered, and are not known to be deleted."""
    delivered_keys = storage.attributes.get("delivery", {}).get("keys", [])
    return set(delivered_keys) - set(storage.attributes.get("deleted", []))


def record_delivery(storage: TrialStorage, writer: MlflowWriter, workflow: str) -> None:
    """Record which trials MLflow holds, under a token that is also a tag of the experiment."""
    keys = storage.get_trial_keys() & writer.remote_runs.keys()
    if keys <= _get_delivered_keys(storage, writer, workflow):
        return
    token = uuid.uuid4().hex
    writer.set_experiment_tag(_get_delivery_tag(workflow), token)
    storage.set_attribute("delivery", {"token": token, "keys": sorted(keys)})


def _get_delivered_keys(storage: TrialStorage, writer: MlflowWriter, workflow: str) -> set[str]:
    delivery = storage.attributes.get("delivery")
    if delivery and delivery["token"] == writer.experiment_tags.get(_get_delivery_tag(workflow)):
        return set(delivery["keys"])
    return set()


def _get_delivery_tag(workflow: str) -> str:
    return f"ood_tuner_delivery_{workflow}"
