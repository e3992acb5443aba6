"""Reads a study from the store's own mlflow.db without importing MLflow, which takes seconds."""

import contextlib
import sqlite3

from tuner.storage.sqlite import WaitingConnection
from tuner.tracking.experiments import is_written_run
from tuner.tracking.reader import TrackedStudy, parse_study_runs, read_study
from tuner.tracking.schema import FORMAT, FORMAT_TAG
from tuner.tracking.sql_runs import select_runs
from tuner.tracking.store import Store

EXPERIMENT_QUERY = """
    SELECT experiment_id FROM experiments JOIN experiment_tags USING (experiment_id)
    WHERE name = ? AND lifecycle_stage = 'active' AND key = ? AND value = ?"""


def read_study_directly(store: Store, name: str) -> TrackedStudy:
    """As `read_study`, which still handles another MLflow, a renamed study and every error."""
    if store.external_uri or not store.exists:
        return read_study(store, name)
    with (
        contextlib.suppress(sqlite3.Error),
        contextlib.closing(WaitingConnection(store.database_path)) as connection,
    ):
        connection.execute("BEGIN")
        row = connection.execute(EXPERIMENT_QUERY, (name, FORMAT_TAG, FORMAT)).fetchone()
        if row:
            tag_query = "SELECT key, value FROM experiment_tags WHERE experiment_id = ?"
            tags = dict(connection.execute(tag_query, row))
            runs = [run for run in select_runs(connection, row[0]) if is_written_run(run.data.tags)]
            return parse_study_runs(store, name, str(row[0]), tags, runs)
    return read_study(store, name)
