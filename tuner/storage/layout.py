"""The directory layout of a store, and the locks on its work directories."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from tuner.errors import BadInput
from tuner.hashing import compute_digest

DEFAULT_DIRECTORY = "ood-runs"
# A new store is private to its owner. An existing directory keeps its mode.
STORE_MODE = 0o700
LOCK_FILE = "lock"
# `is_abandoned` holds the lock for an instant, so a command that is starting waits this long.
LOCK_TIMEOUT_SECONDS = 1


class StoreLayout:
    """A `workflow` is `search`, `sweep` or `final`. A study has one work directory for each."""

    def __init__(self, directory: str | Path | None = None) -> None:
        directory = directory or os.environ.get("OOD_TUNER_STORE") or DEFAULT_DIRECTORY
        self.directory = Path(directory).expanduser().resolve()
        self.database_path = self.directory / "mlflow.db"
        self.artifact_directory = self.directory / "artifacts"

    def get_work_directory(self, study: str, workflow: str) -> Path:
        return self.directory / "studies" / slugify(study) / workflow

    def create_directory(self, directory: Path) -> None:
        """Create the store, if it is missing, and `directory` inside it."""
        try:
            self.directory.mkdir(mode=STORE_MODE, parents=True, exist_ok=True)
            directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadInput(
                f"the store {self.directory} cannot be written ({error.strerror}). "
                "Name another with --store."
            ) from None

    @contextlib.contextmanager
    def lock_work_directory(self, study: str, workflow: str) -> Iterator[Path]:
        """The operating system releases the lock if the process dies."""
        directory = self.get_work_directory(study, workflow)
        self.create_directory(directory)
        lock = FileLock(directory / LOCK_FILE)
        try:
            lock.acquire(timeout=LOCK_TIMEOUT_SECONDS)
        except Timeout:
            raise BadInput(
                f"'{study}' is being run by another process. Wait for it, or stop it."
            ) from None
        try:
            yield directory
        finally:
            lock.release()

    def is_abandoned(self, study: str, workflow: str, default: bool) -> bool:
        """Whether no process holds the lock.

        Returns `default` if the work was started from another store, or this one is read-only.
        """
        directory = self.get_work_directory(study, workflow)
        if not os.access(directory, os.W_OK):
            return default
        try:
            with FileLock(directory / LOCK_FILE, timeout=0):
                return True
        except Timeout:
            return False
        except PermissionError:
            return default


def slugify(study: str) -> str:
    """A directory name that is unique to the study's name."""
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', study)[:40]}-{compute_digest(study)[:6]}"
