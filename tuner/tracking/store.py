"""A store's connection to MLflow: its own mlflow.db, or whatever `MLFLOW_TRACKING_URI` names."""

import contextlib
import functools
import logging
import os
import re
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from tuner.errors import BadInput, Unfinished
from tuner.redaction import format_one_line, redact_secrets
from tuner.storage.layout import StoreLayout, slugify
from tuner.storage.sqlite import get_sqlite_uri, is_corruption_error, retry_while_locked

if TYPE_CHECKING:
    from mlflow import MlflowClient

MLFLOW_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # `MlflowWriter` has its own retries, and a read command should fail fast.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "60",
}
DATABASE_SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")
DIRECTORY_SCHEMES = ("", "file")
AUTHENTICATION_ERROR_CODES = ("UNAUTHENTICATED", "CUSTOMER_UNAUTHORIZED", "PERMISSION_DENIED")


def configure_mlflow() -> None:
    """Call this before importing MLflow."""
    for name, value in MLFLOW_SETTINGS.items():
        os.environ.setdefault(name, value)
    import mlflow  # noqa: F401  (it sets its logger's level on import)

    logging.getLogger("mlflow").setLevel(logging.CRITICAL)


class Store(StoreLayout):
    def __init__(self, directory: str | Path | None = None) -> None:
        super().__init__(directory)
        self.external_uri = os.environ.get("MLFLOW_TRACKING_URI") or None
        self.uri = self.external_uri or get_sqlite_uri(self.database_path)
        scheme_match = re.match(r"([a-z][a-z0-9.-]*)(\+\w+)?:", self.uri, re.IGNORECASE)
        self._scheme = scheme_match[1].lower() if scheme_match else ""

    def __str__(self) -> str:
        """The location of the runs, without credentials."""
        if not self.external_uri:
            return str(self.directory)
        return redact_secrets(re.sub(r"(?<=://).*@", "", self.external_uri))

    @property
    def is_remote_server(self) -> bool:
        """Whether the URI names a server or a plugin, which chooses its own artifact location."""
        is_local = self._scheme in DATABASE_SCHEMES + DIRECTORY_SCHEMES
        return not is_local or self.uri.startswith("databricks")

    @property
    def exists(self) -> bool:
        """Whether there is an MLflow to read from. Check this first: `client` creates mlflow.db."""
        if self.external_uri:
            return not self._is_external_database_empty()
        try:
            self.database_path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return False
        except PermissionError:
            raise BadInput(
                f"no permission to read the store {self}. Its owner can share it with chmod."
            ) from None
        return True

    @functools.cached_property
    def client(self) -> "MlflowClient":
        return self.call_mlflow(self._connect)

    def get_study_directory(self, study: str) -> Path:
        return self.get_work_directory(study, "search").parent

    def get_input_directory(self, study: str) -> Path:
        """Holds the arrays and the objective classes that the Python API was given, as files."""
        return self.get_study_directory(study) / "inputs"

    def get_artifact_location(self, study: str) -> str | None:
        if self.is_remote_server:
            return None
        return (self.artifact_directory / slugify(study)).as_uri()

    def call_mlflow[T](self, operation: Callable[[], T]) -> T:
        """Run an idempotent `operation`, waiting for any SQLite lock and translating errors."""
        with translate_mlflow_errors(self):
            return retry_while_locked(operation, self.database_name)

    @property
    def database_name(self) -> str:
        return str(self) if self.external_uri else str(self.database_path)

    def create_external_tables(self) -> None:
        """Let MLflow create its tables in an external database, if that has no tables at all."""
        if not self.external_uri or self.is_remote_server:
            return
        self.create_directory(self.directory)
        # MLflow cannot create them from two processes at once.
        with FileLock(self.directory / "mlflow.lock"):
            if self._is_external_database_empty():
                self.call_mlflow(self._create_client)

    def _is_external_database_empty(self) -> bool:
        if self._scheme not in DATABASE_SCHEMES or "client" in vars(self):
            return False
        configure_mlflow()
        from tuner.tracking.database import SchemaState, get_schema_state

        return self.call_mlflow(lambda: get_schema_state(self.uri)) is SchemaState.EMPTY

    def _connect(self) -> "MlflowClient":
        if not self.external_uri:
            self._prepare_own_database()
        elif self._scheme in DATABASE_SCHEMES:
            self._check_schema(can_migrate=False)
        elif not self.is_remote_server:
            raise BadInput(
                f"MLFLOW_TRACKING_URI is the directory {self}, and MLflow no longer writes to "
                "directories. Unset it, or name a server or a database."
            )
        return self._create_client()

    def _create_client(self) -> "MlflowClient":
        from mlflow import MlflowClient

        return MlflowClient(self.uri)

    def _prepare_own_database(self) -> None:
        from tuner.tracking import database

        if not self.exists:
            self.create_directory(self.directory)
            database.create_database(self.database_path, self.artifact_directory)
        if database.is_truncated(self.database_path):
            raise _create_damage_error(self, "the file is truncated")
        self._check_schema(can_migrate=True)
        database.relocate_artifacts(self.database_path, self.artifact_directory)

    def _check_schema(self, can_migrate: bool) -> None:
        from tuner.tracking import database

        state = database.get_schema_state(self.uri)
        if state is database.SchemaState.CURRENT:
            return
        if state is database.SchemaState.EMPTY:
            raise BadInput(f"{self.database_name} has no MLflow tables.")
        if state is database.SchemaState.UNKNOWN:
            raise BadInput(
                f"{self.database_name} has a schema that the installed MLflow does not know, and "
                "was not changed. If a newer MLflow wrote it, upgrade MLflow. Otherwise use "
                "another --store or MLFLOW_TRACKING_URI."
            )
        if not (can_migrate and database.is_own_database(self.database_path)):
            raise BadInput(
                f"{self.database_name} has the schema of an older MLflow. It is not ood-tuner's "
                "own database, so it was not migrated. Connect through its MLflow server, or have "
                "its owner back it up and run 'mlflow db upgrade', after which an older MLflow "
                "cannot use it."
            )
        database.migrate_database(self.database_path)


@contextlib.contextmanager
def translate_mlflow_errors(store: Store) -> Iterator[None]:
    """Turn a failure of MLflow or of its database into one message."""
    configure_mlflow()
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    try:
        yield
    except ModuleNotFoundError as error:
        raise BadInput(
            f"MLflow at {store} needs a package that is not installed ({error}). The extra "
            "[cluster] has the PostgreSQL and S3 drivers."
        ) from None
    except (MlflowException, SQLAlchemyError, sqlite3.Error) as error:
        if is_corruption_error(error):
            raise _create_damage_error(store, "SQLite reports corruption") from None
        if hasattr(error, "supported_uri_schemes"):
            raise BadInput(
                f"MLFLOW_TRACKING_URI is {store}, and no installed MLflow plugin handles its "
                "scheme. Install the plugin, or correct the URI."
            ) from None
        if getattr(error, "error_code", None) in AUTHENTICATION_ERROR_CODES:
            raise BadInput(
                f"MLflow at {store} denied access. Set MLFLOW_TRACKING_TOKEN, or the other "
                f"credentials that it requires: {format_one_line(error)}"
            ) from None
        message = f"a request to MLflow at {store.database_name} failed: {format_one_line(error)}"
        raise Unfinished(message) from None


def _create_damage_error(store: Store, cause: str) -> BadInput:
    return BadInput(
        f"{store.database_name} is damaged ({cause}). Restore it from a backup. Or move it away "
        "and repeat each search, train and sweep command, which rebuilds it from the records."
    )
