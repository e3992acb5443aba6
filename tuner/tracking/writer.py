"""Writes run snapshots to MLflow from background threads, so that training never waits for it.

Every write is idempotent: a run is identified by its tag `key`, and MLflow stores a metric with
the same step and timestamp once. Whatever a crash or an outage left out is written later.

Artifacts have a thread of their own, so a slow or failing upload delays no metric.
"""

import contextlib
import json
import threading
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from tuner.errors import BadInput, Unfinished
from tuner.storage.sqlite import retry_while_locked, wait_for_readers
from tuner.tracking.artifact_check import check_artifact_storage
from tuner.tracking.experiments import (
    OWNER_TAG,
    STUDY_TAG,
    find_experiment_for_writing,
    iterate_runs,
)
from tuner.tracking.recipe_fields import DatasetReference
from tuner.tracking.retry_queue import RetryQueue
from tuner.tracking.schema import (
    FORMAT,
    FORMAT_TAG,
    REMOVABLE_TAGS,
    SOURCE_TAGS,
    RunSnapshot,
    to_milliseconds,
)
from tuner.tracking.store import Store

# The tag `revision` has this value while a run's artifacts are not all uploaded.
INCOMPLETE_REVISION = "incomplete"
# Readers take this tag to mean that the run has test results, with its model and scores.
EVALUATION_TAG = "test_ood"
# MLflow's client splits a batch of more than 1,000 entries into several requests.
MAX_METRICS_WITH_TAGS = 500
POLL_SECONDS = 0.1


@dataclass
class RemoteRun:
    """What MLflow is known to hold of a run."""

    run_id: str
    role: str
    status: str
    is_deleted: bool = False
    revision: str | None = None
    removable_tags: set[str] = field(default_factory=set)
    # MLflow rejects a change to a param, and a recipe's paths and resources may change.
    param_names: set[str] = field(default_factory=set)
    # The metric points, data sets and name-value pairs of tags that need not be sent again.
    logged_entries: set[object] = field(default_factory=set)


@dataclass
class UploadedArtifacts:
    """What this writer has uploaded to a run."""

    texts: dict[str, str] = field(default_factory=dict)
    # The revision whose artifact directory was uploaded.
    revision: str | None = None

    def is_complete(self, snapshot: RunSnapshot, revision: str) -> bool:
        has_directory = snapshot.open_artifacts is not contextlib.nullcontext
        if has_directory and self.revision != revision:
            return False
        return all(self.texts.get(name) == text for name, text in snapshot.texts.items())


def create_foreign_search_error(study: str) -> BadInput:
    return BadInput(
        f"name: MLflow has a search of '{study}' that this store has no record of. Use the "
        "--store and the name that it was started with, or start a new study with --set name=…"
    )


class MlflowWriter:
    def __init__(
        self, store: Store, study: str, owner: str | None, delivered_keys: Collection[str] = ()
    ) -> None:
        """`owner` is the id of a search's record. An experiment accepts only one.

        If an external MLflow is down, `started_offline` is set and the run thread connects later.
        It then writes only if MLflow still has the runs with `delivered_keys`.
        """
        self._store, self._study, self._owner = store, study, owner
        self._delivered_keys = set(delivered_keys)
        # Empty until MLflow is reached.
        self.experiment_id = ""
        # By key.
        self.remote_runs: dict[str, RemoteRun] = {}
        # Other processes' later changes are not seen.
        self.experiment_tags: dict[str, str] = {}
        self._connection_error: str | None = None
        try:
            self._connect()
        except Unfinished as error:
            if not store.external_uri:
                raise
            self._connection_error = str(error)
            self.remote_runs = {}
        self.started_offline = self._connection_error is not None
        # The latest snapshot of each run that is not fully delivered, by key.
        self._pending_snapshots: dict[str, RunSnapshot] = {}
        # By run id.
        self._uploads: dict[str, UploadedArtifacts] = defaultdict(UploadedArtifacts)
        self._condition = threading.Condition()
        self._are_remote_runs_stale = False
        self._run_queue = RetryQueue("mlflow-runs", self._process_run)
        self._artifact_queue = RetryQueue("mlflow-artifacts", self._upload_artifacts)

    @property
    def last_error(self) -> str | None:
        return (
            self._run_queue.last_error or self._artifact_queue.last_error or self._connection_error
        )

    def enqueue(self, snapshot: RunSnapshot) -> None:
        with self._condition:
            self._pending_snapshots[snapshot.key] = snapshot
        self._run_queue.put(snapshot.key)

    def set_experiment_tag(self, name: str, value: str) -> None:
        """Unlike `enqueue`, this blocks."""
        client = self._store.client
        self._store.call_mlflow(lambda: client.set_experiment_tag(self.experiment_id, name, value))
        self.experiment_tags[name] = value

    def close(self, retry_timeout: float, total_timeout: float | None = None) -> bool:
        """Wait for pending snapshots, and return whether all were delivered.

        Stops waiting after `retry_timeout` seconds of failures alone. A locked SQLite database is
        not a failure.
        """
        start_time = time.monotonic()
        queues = self._run_queue, self._artifact_queue
        with self._condition:
            while self._pending_snapshots:
                now = time.monotonic()
                progress_time = max(start_time, *(queue.last_success_time for queue in queues))
                if self.last_error and now - progress_time > retry_timeout:
                    break
                if total_timeout is not None and now - start_time > total_timeout:
                    break
                self._condition.wait(POLL_SECONDS)
            is_delivered = not self._pending_snapshots
        for queue in queues:
            queue.close()
        return is_delivered

    def _connect(self) -> None:
        store = self._store
        store.create_external_tables()
        self.experiment_id = store.call_mlflow(
            lambda: self._open_experiment(self._study, self._owner)
        )
        store.call_mlflow(self._load_remote_runs)
        if store.is_remote_server:
            store.call_mlflow(lambda: check_artifact_storage(store, self.experiment_id))

    def _connect_late(self) -> None:
        """A missing run was purged, or lost with its model. Only a command's start handles that."""
        self._connect()
        if self._delivered_keys - self.remote_runs.keys():
            raise Unfinished("it was down at the start, and lacks runs that were delivered earlier")
        self._connection_error = None

    def _open_experiment(self, study: str, owner: str | None) -> str:
        from mlflow.exceptions import MlflowException

        client = self._store.client
        tags = {FORMAT_TAG: FORMAT, STUDY_TAG: study}
        if owner:
            tags[OWNER_TAG] = owner
        experiment = find_experiment_for_writing(self._store, study, owner)
        if not experiment:
            location = self._store.get_artifact_location(study)
            kind_tag = {"mlflow.experimentKind": "custom_model_development"}
            try:
                return str(client.create_experiment(study, location, tags | kind_tag))
            except MlflowException:
                # Another process may have just created it.
                experiment = find_experiment_for_writing(self._store, study, owner)
                if not experiment:
                    raise
        if experiment.lifecycle_stage != "active":
            raise BadInput(
                f"name: the experiment '{study}' was deleted in MLflow, which reserves its name. "
                "Choose another with --set name=…, or restore it with "
                f"'mlflow experiments restore -x {experiment.experiment_id}'."
            )
        if owner and experiment.tags.get(OWNER_TAG, owner) != owner:
            raise create_foreign_search_error(study)
        self.experiment_tags = dict(experiment.tags)
        for name in tags.keys() - experiment.tags.keys():
            client.set_experiment_tag(experiment.experiment_id, name, tags[name])
        return str(experiment.experiment_id)

    def _load_remote_runs(self) -> None:
        remote_runs: dict[str, RemoteRun] = {}
        for run in iterate_runs(self._store, self.experiment_id):
            tags, is_deleted = run.data.tags, run.info.lifecycle_stage != "active"
            # A deleted parent run is created again, because new trials need one.
            if is_deleted and (tags["key"] in remote_runs or tags["role"] == "search"):
                continue
            remote_runs[tags["key"]] = RemoteRun(
                run_id=run.info.run_id,
                role=tags["role"],
                status=run.info.status,
                is_deleted=is_deleted,
                revision=tags.get("revision"),
                removable_tags=REMOVABLE_TAGS & set(tags),
                param_names=set(run.data.params),
            )
        self.remote_runs = remote_runs

    def _process_run(self, key: str) -> None:
        if self._connection_error:
            self._connect_late()

        def attempt_delivery() -> None:
            if self._are_remote_runs_stale:
                if not self._store.external_uri:
                    wait_for_readers(self._store.database_path)
                self._load_remote_runs()
            # A request that fails may still have been applied, or its run may have been deleted.
            self._are_remote_runs_stale = True
            self._deliver_snapshot(key)
            self._are_remote_runs_stale = False

        retry_while_locked(attempt_delivery, self._store.database_name)

    def _deliver_snapshot(self, key: str) -> None:
        snapshot = self._pending_snapshots.get(key)
        if not snapshot:
            return
        run, revision = self.remote_runs.get(key) or self._create_run(snapshot), snapshot.revision
        is_current = (run.revision, run.status) == (revision, snapshot.status)
        if not (run.is_deleted or is_current):
            if not self._uploads[run.run_id].is_complete(snapshot, revision):
                self._artifact_queue.put(key)
                self._update_run(run, snapshot, INCOMPLETE_REVISION)
                return
            self._update_run(run, snapshot, revision)
            if snapshot.end_time is not None:
                run.logged_entries = set()  # Frees memory.
        with self._condition:
            if self._pending_snapshots[key] is snapshot:
                del self._pending_snapshots[key]
            self._condition.notify_all()

    def _create_run(self, snapshot: RunSnapshot) -> RemoteRun:
        parent_snapshot = self._pending_snapshots.get(snapshot.parent_key or "")
        if parent_snapshot and parent_snapshot.key not in self.remote_runs:
            self._create_run(parent_snapshot)
        tags = {
            name: value
            for name, value in self._get_tags(snapshot).items()
            if name not in REMOVABLE_TAGS and name != EVALUATION_TAG
        }
        tags |= {"key": snapshot.key} | SOURCE_TAGS
        start_time = to_milliseconds(snapshot.start_time)
        created = self._store.client.create_run(self.experiment_id, start_time, tags, snapshot.name)
        run = RemoteRun(created.info.run_id, tags["role"], "RUNNING")
        run.logged_entries = set(tags.items())
        self.remote_runs[snapshot.key] = run
        return run

    def _update_run(self, run: RemoteRun, snapshot: RunSnapshot, revision: str) -> None:
        from mlflow.entities import Metric, Param, RunTag

        client = self._store.client
        tags = self._get_tags(snapshot) | {"revision": revision}
        if revision == INCOMPLETE_REVISION:
            tags.pop(EVALUATION_TAG, None)
        for name in run.removable_tags - set(tags):
            client.delete_tag(run.run_id, name)
        metrics = [
            Metric(point.name, point.value, point.timestamp, point.step)
            for point in snapshot.metrics
            if point not in run.logged_entries
        ]
        params = [
            Param(*item) for item in snapshot.params.items() if item[0] not in run.param_names
        ]
        self._log_datasets(
            run, [each for each in snapshot.datasets if each not in run.logged_entries]
        )
        new_tags = [RunTag(*item) for item in tags.items() if item not in run.logged_entries]
        # The tag `revision` marks the run as complete, so the tags are in the last request.
        client.log_batch(run.run_id, metrics[:-MAX_METRICS_WITH_TAGS])
        client.log_batch(run.run_id, metrics[-MAX_METRICS_WITH_TAGS:], params, new_tags)
        end_entry = "end_time", snapshot.end_time
        if snapshot.end_time is None:
            if run.status != snapshot.status:
                client.update_run(run.run_id, snapshot.status)
        elif run.status != snapshot.status or end_entry not in run.logged_entries:
            client.set_terminated(run.run_id, snapshot.status, to_milliseconds(snapshot.end_time))
        run.status, run.revision = snapshot.status, revision
        run.removable_tags = REMOVABLE_TAGS & set(tags)
        run.param_names.update(snapshot.params)
        run.logged_entries = {*snapshot.metrics, *snapshot.datasets, *tags.items(), end_entry}

    def _log_datasets(self, run: RemoteRun, references: list[DatasetReference]) -> None:
        from mlflow.entities import Dataset, DatasetInput, InputTag

        inputs = [
            DatasetInput(
                Dataset(each.name, each.digest, "local", json.dumps({"uri": each.source})),
                [InputTag("mlflow.data.context", each.context)],
            )
            for each in references
        ]
        if inputs:
            self._store.client.log_inputs(run.run_id, inputs)

    def _get_tags(self, snapshot: RunSnapshot) -> dict[str, str]:
        parent_run = self.remote_runs.get(snapshot.parent_key or "")
        if not parent_run:
            return snapshot.tags
        return snapshot.tags | {"mlflow.parentRunId": parent_run.run_id}

    def _upload_artifacts(self, key: str) -> None:
        """Upload what the run's latest snapshot lacks, then queue the run to be marked complete."""
        snapshot, run = self._pending_snapshots.get(key), self.remote_runs.get(key)
        if not (snapshot and run):
            return
        client, uploaded = self._store.client, self._uploads[run.run_id]

        def attempt_upload() -> None:
            for name, text in snapshot.texts.items() - uploaded.texts.items():
                client.log_text(run.run_id, text, name)
                uploaded.texts[name] = text
            with snapshot.open_artifacts() as directory:
                if directory:
                    client.log_artifacts(run.run_id, str(directory))

        retry_while_locked(attempt_upload, self._store.database_name)
        uploaded.revision = snapshot.revision
        self._run_queue.put(key)
