"""Trials built in memory, and a search simulated on a real record without Ray or training."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

from tuner.config.recipe import Recipe
from tuner.core.epoch import EpochMetrics
from tuner.core.state import TrialState
from tuner.core.trial import Trial
from tuner.core.watcher import Watcher
from tuner.data.splits import prepare_data
from tuner.search.coordinator import Coordinator
from tuner.search.messages import TrialResult, WorkerStatus
from tuner.search.plans.search import SearchPlan
from tuner.storage.checkpoint_storage import CheckpointStorage
from tuner.storage.trial_repository import TrialRepository
from tuner.storage.trial_storage import TrialStorage


def create_trial(*forecasts, values=None, recipe=None, **fields):
    """A trial with one epoch for each of `forecasts`."""
    defaults = dict.fromkeys(["study", "name", "role", "objective", "key"], "") | {"number": 0}
    trial = Trial(**defaults | fields, values=values or {}, start_time=0, recipe=recipe)
    for forecast in forecasts:
        add_epoch(trial, forecast)
    return trial


def create_completed_trial(accuracy, auroc, **fields):
    return create_trial(state=TrialState.COMPLETED, accuracy=accuracy, auroc=auroc, **fields)


def add_epoch(trial, forecast):
    trial.add_epoch(EpochMetrics(trial.epoch_count + 1, 0, 0, 0, 0, 0, forecast))


def create_recipe(epoch_count):
    data = {"in_distribution": "cifar10", "outliers": "cifar100"}
    training = {"epochs": epoch_count}
    return Recipe(name="a", data=data, training=training, objective="contreg", parameters={})


class RecordingProjection:
    last_error = None

    def __init__(self):
        self.published = []

    def publish_trial(self, trial):
        self.published.append((trial.name, trial.state, trial.epoch_count))

    def publish_search(self, progress, tags, study_yaml, is_running):
        pass


@contextlib.contextmanager
def open_local_repository(directory):
    with contextlib.closing(TrialStorage(directory / "record.db")) as storage:
        checkpoints = CheckpointStorage(str(directory / "checkpoints"))
        yield TrialRepository(storage, checkpoints, RecordingProjection(), storage.load_trials())


def create_coordinator(study, repository, worker_count=1):
    plan = SearchPlan(study, *prepare_data(study), repository, Watcher())
    return plan, Coordinator(plan, SimpleNamespace(slot_count=worker_count), Watcher())


def simulate_search(study, repository, compute_metrics, worker_count=2, on_round=None):
    """Workers take turns at one epoch each. `compute_metrics(recipe)` is (accuracy, AUROC).

    A trial fails if that is None. `on_round(plan, requests)` is called before each round.
    """
    plan, coordinator = create_coordinator(study, repository, worker_count)
    requests, evicted_keys = {}, set()
    while True:
        for worker_id in set(range(worker_count)) - set(requests):
            if coordinator.request_worker(worker_id):
                (requests[worker_id],) = coordinator.handle_status(
                    worker_id, WorkerStatus()
                ).new_trials
        if not requests:
            coordinator.report_failures()
            return plan.get_progress()
        if on_round:
            on_round(plan, requests)
        for worker_id, request in list(requests.items()):
            (trial,) = [trial for trial in repository.trials if trial.key == request.key]
            metrics = compute_metrics(request.recipe)
            result = TrialResult(request.key, outcome=TrialState.FAILED, error_type="ValueError")
            if metrics:
                result = simulate_epoch(request, trial.epoch_count + 1, *metrics)
            if request.key in evicted_keys and not (result.outcome or result.awaits_decision):
                result = replace(result, is_evicted=True)
            instructions = coordinator.handle_status(worker_id, WorkerStatus([result]))
            if instructions is None:
                del requests[worker_id]
            elif instructions.new_trials:
                (requests[worker_id],) = instructions.new_trials
                evicted_keys.discard(requests[worker_id].key)
            else:
                evicted_keys.update(instructions.evicted)


def simulate_epoch(request, number, accuracy, auroc):
    if request.test_data_key:
        metrics = {"test_accuracy": accuracy}
        return TrialResult(request.key, outcome=TrialState.COMPLETED, test_metrics=metrics)
    is_rung, is_last = number in request.rungs, number == request.recipe.training.epochs
    forecast = (accuracy, auroc) if is_rung else None
    epoch = EpochMetrics(number, 1.0, accuracy, auroc, 1, 1, forecast, auroc_standard_error=1e-3)
    outcome = TrialState.COMPLETED if is_last else None
    return TrialResult(request.key, [epoch], epoch, outcome, awaits_decision=is_rung)
