"""Reads runs from the store's own mlflow.db with SQL, without importing MLflow.

MLflow's client takes several seconds to build its objects for thousands of runs.
"""

import sqlite3
from types import SimpleNamespace
from typing import Any

RUN_QUERY = """
    SELECT run_uuid, name, status, start_time, end_time, lifecycle_stage FROM runs
    WHERE experiment_id = ? ORDER BY start_time, run_uuid"""
INFO_FIELDS = ("run_id", "run_name", "status", "start_time", "end_time", "lifecycle_stage")
# For each field of `mlflow.entities.RunData`, its table and the expression of its values.
DATA_COLUMNS = {
    "tags": ("tags", "value"),
    "params": ("params", "value"),
    "metrics": ("latest_metrics", "CASE WHEN is_nan THEN NULL ELSE value END"),
}


def select_runs(connection: sqlite3.Connection, experiment_id: str) -> list[Any]:
    """The results have `INFO_FIELDS` and `DATA_COLUMNS` as `mlflow.entities.Run` has them.

    Call it in a transaction, so that all queries see one state of a running search.
    """
    runs = {}
    for row in connection.execute(RUN_QUERY, [experiment_id]):
        info = SimpleNamespace(**dict(zip(INFO_FIELDS, row, strict=True)))
        data = SimpleNamespace(tags={}, params={}, metrics={})
        runs[info.run_id] = SimpleNamespace(info=info, data=data)
    for field, (table, value_expression) in DATA_COLUMNS.items():
        values_by_run = {run_id: getattr(run.data, field) for run_id, run in runs.items()}
        query = f"""
            SELECT run_uuid, key, {value_expression} FROM {table} JOIN runs USING (run_uuid)
            WHERE experiment_id = ?"""
        for run_id, key, value in connection.execute(query, [experiment_id]):
            if value is not None:
                values_by_run[run_id][key] = value
    return list(runs.values())
