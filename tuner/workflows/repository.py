"""Opens a study's `record.db` with MLflow as its projection, and flushes MLflow at the end."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from tuner.errors import Unfinished
from tuner.jobs.events import is_job
from tuner.storage.checkpoint_storage import CheckpointStorage
from tuner.storage.trial_repository import TrialRepository
from tuner.storage.trial_storage import RECORD_FILE, TrialStorage, translate_storage_errors
from tuner.tracking.overview.update import update_overview, update_overview_periodically
from tuner.tracking.projection import (
    MlflowProjection,
    list_expected_keys,
    reconcile_with_mlflow,
    record_delivery,
)
from tuner.tracking.store import Store
from tuner.tracking.writer import MlflowWriter

# How long finished work waits for an MLflow that is down. No user is waiting for a submitted job.
FLUSH_TIMEOUT_SECONDS = 30
JOB_FLUSH_TIMEOUT_SECONDS = 24 * 3600
ABORT_FLUSH_TIMEOUT_SECONDS = 4


@contextlib.contextmanager
def open_repository(store: Store, study: str, workflow: str) -> Iterator[TrialRepository]:
    """`workflow` is `search`, `sweep`, `final` or `export`. Each has its own record and lock."""
    with (
        store.lock_work_directory(study, workflow) as directory,
        translate_storage_errors(directory / RECORD_FILE),
        contextlib.closing(TrialStorage(directory / RECORD_FILE)) as storage,
    ):
        checkpoints = CheckpointStorage.from_environment(directory)
        checkpoints.write_marker()
        trials = storage.load_trials()
        records = directory.parent.glob(f"*/{RECORD_FILE}")
        sibling_records = [path for path in records if path.parent != directory]
        owner = storage.attributes["id"] if workflow == "search" else None
        writer = MlflowWriter(store, study, owner, list_expected_keys(storage))
        save_delivery = functools.partial(record_delivery, storage, writer, workflow)
        with (
            _flush_on_exit(writer, store, save_delivery),
            update_overview_periodically(store, lambda: writer.experiment_id),
        ):
            deleted_keys = reconcile_with_mlflow(storage, trials, writer, study, workflow)
            save_delivery()  # A killed command could not.
            projection = MlflowProjection(writer, checkpoints)
            repository = TrialRepository(
                storage, checkpoints, projection, trials, deleted_keys, sibling_records
            )
            yield repository
        for trial in repository.trials:
            if trial.key in writer.remote_runs:
                trial.run_id = writer.remote_runs[trial.key].run_id


@contextlib.contextmanager
def _flush_on_exit(
    writer: MlflowWriter, store: Store, on_delivered: Callable[[], None]
) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        is_interrupt = isinstance(error, KeyboardInterrupt)
        total_timeout = ABORT_FLUSH_TIMEOUT_SECONDS if is_interrupt else None
        if writer.close(ABORT_FLUSH_TIMEOUT_SECONDS, total_timeout):
            with contextlib.suppress(Exception):  # It must not hide `error`.
                on_delivered()
                if not is_interrupt:
                    update_overview(store, writer.experiment_id)
        raise
    if not writer.close(JOB_FLUSH_TIMEOUT_SECONDS if is_job() else FLUSH_TIMEOUT_SECONDS):
        raise Unfinished(
            f"MLflow at {store} has not accepted all results ({writer.last_error}). "
            "Nothing is lost: the same command again delivers the rest."
        )
    on_delivered()
    update_overview(store, writer.experiment_id)
