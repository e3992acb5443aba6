"""Creating and addressing SQLite databases, and waiting for other processes' locks on them.

The databases keep SQLite's rollback journal, because write-ahead logging needs shared memory and
is unsafe on NFS. With a rollback journal a reader blocks every commit, so a writer waits for it.
"""

import contextlib
import functools
import logging
import re
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from filelock import FileLock

from tuner.atomic_io import TEMPORARY_SUFFIX, replace_atomically

# SQLite handles no signal while it waits, so it waits briefly and Python retries.
BUSY_TIMEOUT_SECONDS = 0.5
LOCK_RETRY_SECONDS = 0.05
LOCK_WARNING_SECONDS = 5.0

logger = logging.getLogger(__name__)


def get_sqlite_uri(path: Path) -> str:
    return "sqlite:///" + re.sub("[%?]", lambda match: quote(match[0]), str(path))


@contextlib.contextmanager
def create_database_atomically(path: Path) -> Iterator[Path | None]:
    """Yield a temporary path at which to build the database, or None if `path` exists.

    MLflow and Optuna create their tables in many transactions, and cannot open a database whose
    creation was killed between two of them.
    """
    with FileLock(path.with_suffix(".lock")):
        if path.exists():
            yield None
            return
        # The database and journal of a process that was killed here.
        for stale_path in path.parent.glob(f".*{TEMPORARY_SUFFIX}*"):
            stale_path.unlink(missing_ok=True)
        with replace_atomically(path) as temporary_path:
            yield temporary_path


def is_lock_error(error: BaseException) -> bool:
    return _get_error_code(error) == sqlite3.SQLITE_BUSY


def is_corruption_error(error: BaseException) -> bool:
    return _get_error_code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def retry_while_locked[T](operation: Callable[[], T], database_name: object) -> T:
    """Repeat `operation` until no other connection's lock blocks it. There is no timeout."""
    start_time, has_warned = time.monotonic(), False
    while True:
        try:
            return operation()
        except Exception as error:
            if not is_lock_error(error):
                raise
        if not has_warned and time.monotonic() - start_time >= LOCK_WARNING_SECONDS:
            logger.warning("Waiting for another process to release its lock on %s.", database_name)
            has_warned = True
        time.sleep(LOCK_RETRY_SECONDS)


def wait_for_readers(path: Path) -> None:
    """Unlike a waiting commit, this keeps no new reader out meanwhile."""
    with contextlib.closing(sqlite3.connect(path, timeout=0)) as connection:
        retry_while_locked(lambda: connection.execute("BEGIN EXCLUSIVE"), path)


class WaitingConnection(sqlite3.Connection):
    """Retries a statement or a commit that a lock blocks. Neither has had any effect."""

    def __init__(self, path: str | Path, **options: Any) -> None:
        options["timeout"] = BUSY_TIMEOUT_SECONDS
        super().__init__(path, **options)
        self.path = path

    def cursor(self) -> sqlite3.Cursor:  # type: ignore[override]
        return _WaitingCursor(self)

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        return self.cursor().execute(sql, parameters)

    def commit(self) -> None:
        retry_while_locked(super().commit, self.path)


class _WaitingCursor(sqlite3.Cursor):
    def __init__(self, connection: WaitingConnection) -> None:
        super().__init__(connection)
        self._path = connection.path

    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        return retry_while_locked(functools.partial(super().execute, sql, parameters), self._path)


# Keyword arguments for SQLAlchemy's `create_engine`.
ENGINE_OPTIONS = {"connect_args": {"factory": WaitingConnection}}


def _get_error_code(error: BaseException | None) -> int | None:
    """SQLite's primary result code, which SQLAlchemy and MLflow wrap in errors of their own."""
    while error:
        if isinstance(error, sqlite3.Error) and hasattr(error, "sqlite_errorcode"):
            return error.sqlite_errorcode & 0xFF
        error = error.__cause__
    return None
