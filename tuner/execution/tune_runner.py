"""Runs a plan on Ray Tune.

Tune places workers on reused actors and steps them. It never restores anything: its snapshots do
not survive a SIGKILL, so every command creates a new `Tuner`, and resumes from `record.db`.
"""

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

import ray
from ray import tune

from tuner.config import plugins
from tuner.config.recipe import Resources
from tuner.core.watcher import Watcher
from tuner.device import count_usable_gpus
from tuner.execution import cluster, ray_compat
from tuner.execution.capacity import Capacity
from tuner.execution.scratch import ScratchDirectory
from tuner.execution.tune_hooks import ResultStopper, WorkerLossCallback, WorkerSearcher
from tuner.execution.wait_monitor import WaitMonitor
from tuner.execution.worker import Worker
from tuner.jobs.events import emit_event
from tuner.search.coordinator import Coordinator
from tuner.search.messages import WorkerConfig
from tuner.search.plans.base import Plan

TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",
    "TUNE_MAX_PENDING_TRIALS_PG": "100000",  # `WorkerSearcher` sets the limit.
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
}
S3_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_ENDPOINT_URL",
    "AWS_DEFAULT_REGION",
    "AWS_REGION",
)


@contextlib.contextmanager
def prestart_workers(resources: Resources) -> Iterator[None]:
    """Enter before loading data: GPU workers then start meanwhile, and a request that no node can
    meet is refused before anything is stored.

    The default request on a machine with no GPU starts Ray later, since CPU workers would only
    take cores from the loading.
    """
    use_gpus = resources.gpus != 0
    has_gpu = use_gpus and count_usable_gpus() > 0
    if not (has_gpu or resources.gpus or resources.cpus > 1):
        yield
        return
    with cluster.connect_to_ray(use_gpus):
        Capacity(resources)
        yield


def run_plan(plan: Plan, watcher: Watcher) -> None:
    """Raises `Unfinished` at the end if a task failed that the plan requires."""
    if not plan.count_remaining_tasks():
        return
    try:
        with cluster.connect_to_ray(use_gpus=plan.resources.gpus != 0):
            capacity = Capacity(plan.resources)
            watcher.on_message(capacity.describe_parallelism())
            emit_event("started")
            coordinator = Coordinator(plan, capacity, watcher)
            _run_workers(plan, coordinator, capacity, watcher)
    except ray_compat.TuneAbort as abort:
        raise abort.error from abort.error.__cause__
    finally:
        plan.repository.interrupt_active_trials()
    coordinator.report_failures()


def _run_workers(
    plan: Plan, coordinator: Coordinator, capacity: Capacity, watcher: Watcher
) -> None:
    trainable = tune.with_parameters(Worker, worker_config=_create_worker_config(plan))
    trainable = tune.with_resources(trainable, tune.PlacementGroupFactory([capacity.request]))
    wait_monitor = WaitMonitor(coordinator.placement, plan.repository, capacity, watcher)
    loss_callback = WorkerLossCallback(coordinator)
    with _defer_interrupts() as interrupt:
        stopper = ResultStopper(coordinator, wait_monitor, interrupt)
        try:
            _fit_tuner(trainable, WorkerSearcher(coordinator, capacity), stopper, loss_callback)
        finally:
            has_errors = stopper.has_failed_trial or loss_callback.has_lost_worker
            if has_errors and cluster.is_local_cluster():
                logs_directory = cluster.keep_local_logs()
                watcher.on_message(f"Until the next run, workers' logs are in {logs_directory}.")


def _create_worker_config(plan: Plan) -> WorkerConfig:
    """Moves the plan's data sets into Ray's object store."""
    checkpoint_root = plan.repository.checkpoints.root
    credentials = {}
    if "://" in checkpoint_root:
        credentials = {name: os.environ[name] for name in S3_VARIABLES if name in os.environ}
    references = {dataset.key: ray.put(dataset) for dataset in plan.datasets}
    for dataset in plan.datasets:
        dataset.release()  # Otherwise this node would hold it twice.
    return WorkerConfig(references, checkpoint_root, credentials, plugins.PLUGINS)


def _fit_tuner(
    trainable: Any, searcher: WorkerSearcher, stopper: ResultStopper, callback: WorkerLossCallback
) -> None:
    with (
        _silence_logger("ray.tune"),
        ray_compat.override_environment(TUNE_ENVIRONMENT),
        ray_compat.disable_actor_environment(),
        ray_compat.keep_starting_actors(),
        ray_compat.remove_placement_groups_on_exit(),
        ScratchDirectory() as scratch,
    ):
        tune_config = tune.TuneConfig(
            search_alg=searcher,
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: str(trial.trial_id),
        )
        run_config = tune.RunConfig(
            storage_path=str(scratch.path),
            verbose=0,
            stop=stopper,
            callbacks=[callback],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        )
        tune.Tuner(trainable, tune_config=tune_config, run_config=run_config).fit()


@contextlib.contextmanager
def _defer_interrupts() -> Iterator[threading.Event]:
    """SIGINT and SIGTERM only set the event, so that neither interrupts a trial's state change."""
    interrupt = threading.Event()
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in signal.SIGINT, signal.SIGTERM:
                previous_handler = signal.signal(signal_number, lambda *_: interrupt.set())
                stack.callback(signal.signal, signal_number, previous_handler)
        yield interrupt


@contextlib.contextmanager
def _silence_logger(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    previous_level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
