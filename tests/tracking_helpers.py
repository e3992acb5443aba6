"""Empty stores, run snapshots and a writer, for tests that need MLflow but no training."""

import contextlib
import functools
import sqlite3
import tempfile
from dataclasses import replace
from pathlib import Path

from tuner.tracking.schema import MetricPoint, RunSnapshot
from tuner.tracking.store import Store
from tuner.tracking.writer import MlflowWriter

STUDY = "study"
START_TIME = 1000.0


@functools.cache
def get_empty_database():
    """Creating MLflow's tables takes seconds, so it is done once."""
    with tempfile.TemporaryDirectory() as directory:
        store = Store(directory)
        assert store.client.get_experiment("0").artifact_location == (
            (store.artifact_directory / "0").as_uri()
        )
        return store.database_path.read_bytes()


def create_store(directory):
    directory.mkdir(parents=True, exist_ok=True)
    Path(directory, "mlflow.db").write_bytes(get_empty_database())
    return Store(directory)


def create_snapshot(key="a", epoch_count=1, outcome=None, role="trial", **changes):
    tags = {"role": role, "objective": "contreg", "number": "0"}
    if outcome:
        tags["outcome"] = outcome
    snapshot = RunSnapshot(
        key=key,
        name=f"run {key}",
        status="FINISHED" if outcome else "RUNNING",
        start_time=START_TIME,
        end_time=START_TIME + epoch_count if outcome else None,
        tags=tags,
        params={"lambda": "-1.0"},
        metrics=[
            MetricPoint("epoch", step, step, START_TIME + step)
            for step in range(1, epoch_count + 1)
        ],
    )
    return replace(snapshot, **changes)


def write_snapshots(store, *snapshots, study=STUDY, owner=None):
    writer = MlflowWriter(store, study, owner)
    for snapshot in snapshots:
        writer.enqueue(snapshot)
    assert writer.close(retry_timeout=5), writer.last_error
    return writer


def execute_sql(path, script):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


@contextlib.contextmanager
def hold_read_transaction(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("BEGIN")
        connection.execute("SELECT * FROM sqlite_master").fetchall()
        yield
