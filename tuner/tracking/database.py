"""All that bypasses MLflow's client: its schema, its migrations, and SQL on its tables.

When MLflow connects to a database that lacks a table, it migrates the database in place. So the
schema is checked here first. Importing this module imports MLflow.
"""

import contextlib
import enum
import functools
import json
import logging
import sqlite3
import tempfile
from pathlib import Path

import mlflow.db
import sqlalchemy
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from mlflow.store import db_migrations
from mlflow.store.db.base_sql_model import Base
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

from tuner.atomic_io import replace_atomically
from tuner.storage.sqlite import WaitingConnection, create_database_atomically, get_sqlite_uri
from tuner.tracking.schema import FORMAT_TAG, SOURCE_TAGS

OWN_EXPERIMENT_IDS = f"SELECT experiment_id FROM experiment_tags WHERE key = '{FORMAT_TAG}'"
IN_EXPERIMENT = "experiment_id = :id"
FROM_EXPERIMENT_RUN = f"run_id IN (SELECT run_uuid FROM runs WHERE {IN_EXPERIMENT})"
# Each table and column that has artifact paths, with the condition for one experiment's rows.
ARTIFACT_COLUMNS = (
    ("experiments", "artifact_location", IN_EXPERIMENT),
    ("runs", "artifact_uri", IN_EXPERIMENT),
    ("logged_models", "artifact_location", IN_EXPERIMENT),
    ("model_versions", "source", FROM_EXPERIMENT_RUN),
    ("model_versions", "storage_location", FROM_EXPERIMENT_RUN),
)
PURGED_RUNS = "(SELECT value FROM json_each(:runs))"
PURGED_MODELS = "(SELECT value FROM json_each(:models))"
PURGED_INPUTS = f"destination_id IN {PURGED_RUNS} OR source_id IN {PURGED_RUNS}"
# Each table with the condition for its rows to delete. A row precedes those that it refers to.
PURGED_ROWS = {
    "input_tags": f"input_uuid IN (SELECT input_uuid FROM inputs WHERE {PURGED_INPUTS})",
    "inputs": PURGED_INPUTS,
    "datasets": f"{IN_EXPERIMENT} AND dataset_uuid NOT IN (SELECT source_id FROM inputs)",
    "logged_model_metrics": f"model_id IN {PURGED_MODELS} OR run_id IN {PURGED_RUNS}",
    "logged_model_params": f"model_id IN {PURGED_MODELS}",
    "logged_model_tags": f"model_id IN {PURGED_MODELS}",
    "logged_models": f"model_id IN {PURGED_MODELS}",
    **dict.fromkeys(
        ["metrics", "latest_metrics", "params", "tags", "runs"], f"run_uuid IN {PURGED_RUNS}"
    ),
}

logger = logging.getLogger(__name__)


class SchemaState(enum.Enum):
    EMPTY = enum.auto()
    CURRENT = enum.auto()
    OLDER = enum.auto()
    # Another application's tables, or a schema revision that the installed MLflow does not have.
    UNKNOWN = enum.auto()


def get_schema_state(uri: str) -> SchemaState:
    """Only reads. It does not create a missing SQLite file either."""
    url = sqlalchemy.make_url(uri)
    is_plain_sqlite_path = url.get_backend_name() == "sqlite" and "uri" not in url.query
    if is_plain_sqlite_path and not Path(url.database or "").is_file():
        return SchemaState.EMPTY
    with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).connect() as connection:
        table_names = set(sqlalchemy.inspect(connection).get_table_names())
        revisions = MigrationContext.configure(connection).get_current_heads()
    if not table_names:
        return SchemaState.EMPTY
    head_revision, *older_revisions = _list_revisions()
    if revisions == (head_revision,) and table_names >= set(Base.metadata.tables):
        return SchemaState.CURRENT
    if revisions and set(revisions) <= set(older_revisions):
        return SchemaState.OLDER
    return SchemaState.UNKNOWN


def create_database(path: Path, artifact_directory: Path) -> None:
    # `MlflowClient` would give the default experiment the artifact root ./mlruns.
    with create_database_atomically(path) as temporary_path:
        if temporary_path:
            store = SqlAlchemyStore(get_sqlite_uri(temporary_path), artifact_directory.as_uri())
            store.engine.dispose()


def is_truncated(path: Path) -> bool:
    """SQLite detects missing pages by itself, but not an empty file or an incomplete last page."""
    with _connect(path) as connection:
        (page_size,) = connection.execute("PRAGMA page_size").fetchone()
    file_size = path.stat().st_size
    return file_size == 0 or file_size % page_size != 0


def is_own_database(path: Path) -> bool:
    """Whether it has a study, and nothing else but MLflow's empty default experiment.

    The name mlflow.db proves nothing: it is also the default of MLflow itself.
    """
    query = f"""
        SELECT EXISTS ({OWN_EXPERIMENT_IDS}) AND NOT EXISTS (
            SELECT 1 FROM experiments
            WHERE experiment_id NOT IN ({OWN_EXPERIMENT_IDS})
            AND (experiment_id != 0 OR experiment_id IN (SELECT experiment_id FROM runs))
        )"""
    with _connect(path) as connection:
        return bool(connection.execute(query).fetchone()[0])


def migrate_database(path: Path) -> None:
    """Back the database up, migrate a copy, and write the copy back in one transaction.

    MLflow's migrations are not transactional, so they never run on the original.
    """
    with _connect(path) as original, tempfile.TemporaryDirectory() as directory:
        # In this mode the lock outlasts the transaction, so no other process's write is lost.
        original.execute("BEGIN EXCLUSIVE")
        original.execute("PRAGMA locking_mode = EXCLUSIVE")
        original.commit()
        (revision,) = original.execute("SELECT version_num FROM alembic_version").fetchone()
        if revision == _list_revisions()[0]:
            return  # Another process has just migrated it.
        copy_path = Path(directory, path.name)
        _copy_database(original, copy_path)
        mlflow.db.upgrade([get_sqlite_uri(copy_path)], standalone_mode=False)
        backup_path = path.with_name(f"{path.name}.{revision}.bak")
        with replace_atomically(backup_path) as temporary_path:
            _copy_database(original, temporary_path)
        with _connect(copy_path) as migrated:
            migrated.backup(original)
    logger.warning("Migrated %s to the installed MLflow. The original is %s.", path, backup_path)


def relocate_artifacts(path: Path, artifact_directory: Path) -> None:
    """Update MLflow's absolute artifact paths, after the store was moved or copied."""
    query = f"""
        SELECT experiment_id, artifact_location FROM experiments
        WHERE experiment_id IN ({OWN_EXPERIMENT_IDS}) AND artifact_location LIKE 'file:%'"""
    with _connect(path) as connection:
        for experiment_id, old_uri in connection.execute(query).fetchall():
            directory = artifact_directory / old_uri.rpartition("/")[2]
            if old_uri == directory.as_uri() or not directory.is_dir():
                continue
            parameters = {"old": old_uri, "new": directory.as_uri(), "id": experiment_id}
            for table, column, condition in ARTIFACT_COLUMNS:
                assignment = f"{column} = replace({column}, :old, :new)"
                connection.execute(f"UPDATE {table} SET {assignment} WHERE {condition}", parameters)
        connection.commit()


def list_logged_model_ids(path: Path, experiment_id: str) -> list[str]:
    """Of the models that ood-tuner logged. Unlike MLflow's search, this includes deleted ones."""
    query = """
        SELECT model_id FROM logged_model_tags
        WHERE experiment_id = ? AND tag_key = ? AND tag_value = ?"""
    (source_tag,) = SOURCE_TAGS.items()
    with _connect(path) as connection:
        return [row[0] for row in connection.execute(query, [experiment_id, *source_tag])]


def purge_runs(path: Path, experiment_id: str, run_ids: list[str], model_ids: list[str]) -> None:
    """Remove the rows of the runs, their inputs and the logged models, and shrink the file.

    `mlflow gc` would purge other entities too.
    """
    parameters = {"id": experiment_id, "runs": json.dumps(run_ids), "models": json.dumps(model_ids)}
    with _connect(path) as connection:
        for table, condition in PURGED_ROWS.items():
            connection.execute(f"DELETE FROM {table} WHERE {condition}", parameters)
        connection.commit()
        connection.execute("VACUUM")


@functools.cache
def _list_revisions() -> list[str]:
    """The schema revisions of the installed MLflow, newest first."""
    scripts = ScriptDirectory(db_migrations.__path__[0])
    return [script.revision for script in scripts.walk_revisions()]


def _connect(path: Path) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(WaitingConnection(path))


def _copy_database(source: sqlite3.Connection, path: Path) -> None:
    with _connect(path) as destination:
        source.backup(destination)
