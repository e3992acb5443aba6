"""Brings a study's overview up to date with its runs.

An update writes only what differs, so any later update repairs one that was interrupted.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

from filelock import FileLock

from tuner.errors import BadInput, Unfinished
from tuner.redaction import format_one_line
from tuner.tracking.experiments import iterate_runs
from tuner.tracking.overview.description import update_description
from tuner.tracking.overview.logged_models import log_winner_models
from tuner.tracking.overview.views import update_views
from tuner.tracking.overview.winners import update_parent_runs, update_winner_tags
from tuner.tracking.reader import TrackedStudy, parse_study_runs
from tuner.tracking.store import Store

LOCK_FILE = "overview.lock"
MIN_INTERVAL_SECONDS = 30
# The interval is at least this multiple of the last update's duration, which grows with the study.
INTERVAL_FACTOR = 50

logger = logging.getLogger(__name__)


def update_overview(store: Store, experiment_id: str) -> None:
    """A failure is only a warning: no result depends on the overview."""
    with _warn_on_failure(experiment_id):
        _write_overview(store, experiment_id)


def link_report(study: TrackedStudy) -> None:
    """Update the description, and the views that it links to, after a report was logged."""
    with _warn_on_failure(study.experiment_id):
        study.store.call_mlflow(lambda: _write_standings(study))


@contextlib.contextmanager
def _warn_on_failure(experiment_id: str) -> Iterator[None]:
    try:
        yield
    except (BadInput, Unfinished, OSError) as error:
        logger.warning(
            "MLflow's overview of experiment %s is out of date, until the same command is run "
            "again: %s",
            experiment_id,
            format_one_line(error),
        )


@contextlib.contextmanager
def update_overview_periodically(
    store: Store, get_experiment_id: Callable[[], str]
) -> Iterator[None]:
    """`get_experiment_id` returns "" until MLflow is reached. The block never waits for it."""
    has_ended = threading.Event()

    def repeat_updates() -> None:
        duration = 0.0
        while not has_ended.wait(max(MIN_INTERVAL_SECONDS, INTERVAL_FACTOR * duration)):
            start_time, experiment_id = time.monotonic(), get_experiment_id()
            # `MlflowWriter` reports an outage, and the next update is the retry.
            with contextlib.suppress(Exception):
                if experiment_id:
                    _write_overview(store, experiment_id)
                    duration = time.monotonic() - start_time

    threading.Thread(target=repeat_updates, name="mlflow-overview", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def _write_standings(study: TrackedStudy) -> None:
    update_winner_tags(study)  # A view filters on them.
    update_views(study)
    update_description(study)


def _write_overview(store: Store, experiment_id: str) -> None:
    def attempt_update() -> None:
        experiment = store.client.get_experiment(experiment_id)
        mlflow_runs = list(iterate_runs(store, experiment_id))
        study = parse_study_runs(
            store, experiment.name, experiment_id, experiment.tags, mlflow_runs
        )
        active_runs = {
            run.info.run_id: run for run in mlflow_runs if run.info.lifecycle_stage == "active"
        }
        _write_standings(study)
        update_parent_runs(study, active_runs)
        log_winner_models(study)

    # Two concurrent updates would each create a winner's logged model.
    with FileLock(store.directory / LOCK_FILE):
        store.call_mlflow(attempt_update)
