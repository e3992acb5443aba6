"""Sends a plan's tasks to workers, and turns their results into state changes and retries."""

import json
import time
from collections import Counter

from tuner.config import plugins
from tuner.config.digests import compute_setup_digest
from tuner.core.run import WARM_START_ROLE
from tuner.core.state import TrialState
from tuner.core.trial import EvaluationRecord, Trial
from tuner.core.watcher import Watcher
from tuner.errors import Unfinished
from tuner.redaction import redact_secrets
from tuner.search.failures import FailureTracker
from tuner.search.messages import Instructions, TrialRequest, TrialResult, WorkerStatus
from tuner.search.placement import Placement, SlotCounter, WorkerState
from tuner.search.plans.base import Plan, Task
from tuner.search.task_queue import TaskQueue
from tuner.training.calibration import count_epochs_of_batch_shape

# A trial fails after losing this many workers of its own, with no new epoch between them.
MAX_WORKER_LOSSES = 3
PROGRESS_INTERVAL_SECONDS = 1.0


class Coordinator:
    """Workers are identified by Tune's trial ids."""

    def __init__(self, plan: Plan, capacity: SlotCounter, watcher: Watcher) -> None:
        self._plan, self._repository = plan, plan.repository
        self._capacity, self._watcher = capacity, watcher
        self._queue = TaskQueue(plan)
        self.placement = Placement(self._queue, capacity, plan.resources.parallel)
        self._failure_tracker = FailureTracker(plan.repository.previously_failed_keys)
        self._loss_counts: Counter[str] = Counter()
        self._progress = plan.get_progress()
        self._last_progress_time = 0.0
        self._shown_messages: set[str] = set()
        self._is_projection_failing = False
        self._update_worker_count()

    def request_worker(self, worker_id: str) -> bool:
        """Return whether there is a task for one more worker."""
        if self._failure_tracker.is_limit_exceeded:
            return False
        task = self.placement.request_worker(worker_id)
        if task:
            self._activate_trial(task.trial, TrialState.WAITING)
        return task is not None

    def handle_status(self, worker_id: str, status: WorkerStatus) -> Instructions | None:
        """Record a worker's results, and reply. None means that it has no task, and stops."""
        worker, instructions = self.placement.workers[worker_id], Instructions()
        if not worker.has_started:
            worker.has_started = True
            instructions.new_trials = [self._start_task(task) for task in worker.tasks.values()]
        worker.trial_limit = status.trial_limit
        for message in status.messages:
            if message not in self._shown_messages:
                self._shown_messages.add(message)
                self._watcher.on_message(redact_secrets(message))
        for result in status.results:
            is_task_over = self._handle_result(worker.tasks[result.key], result)
            if is_task_over:
                worker.remove_task(result.key)
                instructions.cancelled.append(result.key)
            elif result.awaits_decision:
                instructions.continued.append(result.key)
        instructions.evicted = [
            key
            for key, task in worker.tasks.items()
            if task.is_speculative and self._plan.should_evict(task.trial)
        ]
        if not self._failure_tracker.is_limit_exceeded:
            while task := self.placement.assign_task(worker):
                instructions.new_trials.append(self._start_task(task))
        if not worker.tasks:
            del self.placement.workers[worker_id]
            return None
        # Tune asks for tasks between two results, so a slot that is still idle after a status
        # that changed nothing has no queued task to run.
        if not instructions and (key := self.placement.select_eviction(worker)):
            instructions.evicted.append(key)
        return instructions

    def handle_worker_loss(self, worker_id: str, cause: str) -> None:
        """The loss of a shared worker is attributed to none of its trials: any may be the cause."""
        worker = self.placement.workers.pop(worker_id, WorkerState({}))
        loss_counts = self._loss_counts if len(worker.tasks) == 1 else self.placement.shared_losses
        for key, task in worker.tasks.items():
            loss_counts[key] += 1
            if self._loss_counts[key] >= MAX_WORKER_LOSSES:
                reason = f"its worker died {MAX_WORKER_LOSSES} times in a row: {cause}"
                failure = TrialResult(
                    key, outcome=TrialState.FAILED, reason=reason, error_type="WorkerLost"
                )
                self._handle_result(task, failure)
            else:
                name = task.trial.name
                self._watcher.on_message(f"{name} lost its worker, and resumes on another: {cause}")
                self._requeue_task(task)

    def report_progress(self) -> None:
        if time.monotonic() - self._last_progress_time < PROGRESS_INTERVAL_SECONDS:
            return
        self._update_worker_count()
        self._plan.on_tick()
        self._progress = self._plan.get_progress()
        self._watcher.on_progress(self._progress)
        self._last_progress_time = time.monotonic()
        error = self._repository.projection.last_error
        if error and not self._is_projection_failing:
            self._watcher.on_message(f"MLflow is not accepting results; they are queued. {error}")
        self._is_projection_failing = bool(error)

    def report_failures(self) -> None:
        """Call at the end. Raises `Unfinished` unless the plan tolerates every failure."""
        failures = self._failure_tracker.failures
        if not failures:
            return
        last_trial, last_reason = failures[-1]
        message = (
            f"{len(failures)} failed; the same command tries them again. "
            f"The last was {last_trial.name}: {last_reason}"
        )
        if self._failure_tracker.is_limit_exceeded and self._plan.count_remaining_tasks():
            raise Unfinished(f"stopped, because trials keep failing with one error type. {message}")
        if not all(self._plan.is_failure_tolerable(trial) for trial, _ in failures):
            raise Unfinished(message)
        self._watcher.on_message(message)

    def _start_task(self, task: Task) -> TrialRequest:
        trial, warm_start = task.trial, self._queue.get_warm_start(task)
        if warm_start:
            trial.tags["warm_start"] = warm_start.key
        plugin_fingerprint = plugins.get_plugin_fingerprint(trial.objective)
        if plugin_fingerprint:
            trial.tags["code"] = plugin_fingerprint
        self._activate_trial(trial, TrialState.RUNNING)
        is_warm_start = trial.role == WARM_START_ROLE
        return TrialRequest(
            key=trial.key,
            recipe=trial.recipe,
            training_data_key=task.training_data.key,
            test_data_key=task.test_data.key if task.test_data else None,
            warm_start_key=warm_start.key if warm_start else None,
            rungs=frozenset() if is_warm_start else self._plan.get_rungs(trial),
            keep_last=is_warm_start,
            uses_format_1_metrics=self._plan.uses_format_1_metrics,
            expected_epochs=self._estimate_worker_epochs(trial),
        )

    def _estimate_worker_epochs(self, trial: Trial) -> int:
        worker_epochs = {
            objective.spec.objective: objective.remaining_epoch_count // self._plan.worker_count
            for objective in self._progress.objectives
            if objective.remaining_count
        }
        return count_epochs_of_batch_shape(trial.recipe, worker_epochs)

    def _handle_result(self, task: Task, result: TrialResult) -> bool:
        """Return whether the task is over."""
        trial, outcome, is_paused = task.trial, result.outcome, False
        reason = result.reason and redact_secrets(result.reason)
        if not trial.state.is_final:
            self._repository.add_logs(trial, result.logs)
            is_paused = self._record_epochs(trial, result)
            if outcome:
                self._repository.set_state(trial, outcome, reason, result.best_epoch)
                if trial.role != WARM_START_ROLE:
                    self._plan.on_trial_end(trial)
                self._watcher.on_trial_end(trial)
        elif outcome is TrialState.DIVERGED:
            outcome = TrialState.FAILED  # It completed before, and was retrained for evaluation.

        if outcome is TrialState.FAILED:
            self._failure_tracker.record_failure(trial, result.error_type, str(reason))
        else:
            self._failure_tracker.record_success(trial)
        if result.test_metrics is not None:
            self._repository.set_evaluation(trial, _create_evaluation_record(task, result))
            return True
        if outcome and trial.role == WARM_START_ROLE:
            if outcome is not TrialState.COMPLETED:
                raise Unfinished(f"the shared network {outcome}: {reason}")
            self._queue.complete_warm_start(trial)
        if result.is_evicted and task.is_speculative:
            self._pause_trial(trial)
        elif result.is_evicted:
            self._requeue_task(task)
        if outcome is TrialState.COMPLETED:
            return task.test_data is None
        return is_paused or result.is_evicted or outcome is not None

    def _record_epochs(self, trial: Trial, result: TrialResult) -> bool:
        """Return whether the trial pauses at a rung."""
        previous_epoch_count = trial.epoch_count
        self._repository.add_epochs(trial, result.epochs, result.tags)
        if trial.epoch_count == previous_epoch_count:
            return False
        del self._loss_counts[trial.key]
        del self.placement.shared_losses[trial.key]
        if not (result.awaits_decision and self._plan.should_pause(trial)):
            return False
        self._pause_trial(trial)
        return True

    def _pause_trial(self, trial: Trial) -> None:
        self._repository.set_state(trial, TrialState.WAITING)
        self._plan.on_trial_pause(trial)

    def _update_worker_count(self) -> None:
        slot_count = max(1, self._capacity.slot_count)
        self._plan.worker_count = min(slot_count, self._plan.resources.parallel or slot_count)

    def _requeue_task(self, task: Task) -> None:
        self._activate_trial(task.trial, TrialState.WAITING)
        self._queue.requeue_task(task)

    def _activate_trial(self, trial: Trial, state: TrialState) -> None:
        """A completed trial keeps its state while a task evaluates it."""
        if not trial.state.is_final:
            self._repository.set_state(trial, state)


def _create_evaluation_record(task: Task, result: TrialResult) -> EvaluationRecord:
    recipe, test_data = task.trial.recipe, task.test_data
    assert test_data
    assert result.test_metrics is not None
    tags = {
        "title": plugins.get_title(recipe.objective),
        "score": recipe.score,
        "in_distribution": recipe.data.in_distribution.label,
        "outliers": recipe.data.outliers.label if recipe.data.outliers else "none",
        # Two runs are comparable if their tags `setup` and `test_data` are equal.
        "setup": compute_setup_digest(recipe, task.training_data.fingerprint),
        "test_data": test_data.fingerprint,
        "test_ood": json.dumps(test_data.marks, ensure_ascii=False),
        "detectors": json.dumps(result.detectors),
    }
    if test_data.corrupted:
        tags["corruptions"] = test_data.corrupted.name
    return EvaluationRecord(result.test_metrics, tags, time.time())
