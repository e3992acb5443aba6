"""Tune's extension points, through which the `Coordinator` requests workers and gets results."""

import threading
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.search import Searcher

from tuner.core.state import TrialState
from tuner.execution.capacity import Capacity
from tuner.execution.ray_compat import ExcludedFromSnapshots, abort_tune_on_error
from tuner.execution.wait_monitor import WaitMonitor
from tuner.execution.worker_loss import describe_worker_loss
from tuner.search.coordinator import Coordinator
from tuner.search.messages import WorkerStatus


class WorkerSearcher(ExcludedFromSnapshots, Searcher):
    """Each suggestion is a worker, and is made only when a slot is free and a task is ready."""

    def __init__(self, coordinator: Coordinator, capacity: Capacity) -> None:
        super().__init__()
        self._coordinator, self._capacity = coordinator, capacity

    def suggest(self, trial_id: str) -> Any:
        placement = self._coordinator.placement
        if len(placement.workers) >= self._capacity.worker_limit:
            return None
        with abort_tune_on_error():
            has_task = self._coordinator.request_worker(trial_id)
        if has_task:
            return {"worker_id": trial_id}
        return None if placement.task_count else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        pass


class ResultStopper(ExcludedFromSnapshots, tune.Stopper):
    """Passes each worker's status to the coordinator, whose reply may be to stop that worker.

    A `Callback` could not do this: Tune calls it only after deciding whether to stop the trial.
    """

    def __init__(
        self, coordinator: Coordinator, wait_monitor: WaitMonitor, interrupt: threading.Event
    ) -> None:
        self._coordinator, self._wait_monitor = coordinator, wait_monitor
        self._interrupt = interrupt
        self._actors: dict[str, Any] = {}
        self.has_failed_trial = False

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        status: WorkerStatus = result["status"]
        if status.actor:
            self._actors[trial_id] = status.actor
        if any(each.outcome is TrialState.FAILED for each in status.results):
            self.has_failed_trial = True
        with abort_tune_on_error():
            instructions = self._coordinator.handle_status(trial_id, status)
        if instructions is None:
            del self._actors[trial_id]
            return True
        if instructions:
            # Ray runs one caller's calls in order, so this precedes Tune's next step.
            self._actors[trial_id].send_instructions.remote(instructions)
        return False

    def stop_all(self) -> bool:
        """Tune calls this in every iteration of its event loop."""
        if self._interrupt.is_set():
            raise KeyboardInterrupt
        with abort_tune_on_error():
            self._coordinator.report_progress()
            self._wait_monitor.poll()
        return False


class WorkerLossCallback(ExcludedFromSnapshots, tune.Callback):
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self.has_lost_worker = False

    def on_trial_error(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self.has_lost_worker = True
        with abort_tune_on_error():
            # `get_error` reads a copy of this file, which Tune makes only with its next snapshot.
            cause = describe_worker_loss(Path(trial.error_file).read_text(errors="replace"))
            self._coordinator.handle_worker_loss(trial.trial_id, cause)
