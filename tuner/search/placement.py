"""Which worker trains which task. A GPU's worker takes several, once no GPU is idle."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

from tuner.search.plans.base import Task
from tuner.search.task_queue import TaskQueue

# A task that has waited this long for its own worker to start may join another worker's trials.
START_TIMEOUT_SECONDS = 30
# After losing this many shared workers with no new epoch between them, a task trains alone, which
# shows whether it is the cause. One loss is more likely to be a reclaimed node.
LOSSES_BEFORE_ISOLATION = 2


class SlotCounter(Protocol):
    @property
    def slot_count(self) -> int:
        """How many workers the cluster has resources for now."""


@dataclass
class WorkerState:
    """One Tune trial. Until it has started, `tasks` has the one task that it was requested for."""

    tasks: dict[str, Task]
    requested_at: float = field(default_factory=time.monotonic)
    has_started: bool = False
    trial_limit: int | None = None
    evicting_key: str | None = None

    def remove_task(self, key: str) -> None:
        del self.tasks[key]
        if key == self.evicting_key:
            self.evicting_key = None


class Placement:
    """Workers are known by Tune's trial ids, and tasks by their trials' keys."""

    def __init__(self, queue: TaskQueue, capacity: SlotCounter, max_task_count: int | None) -> None:
        self._queue, self._capacity, self._max_task_count = queue, capacity, max_task_count
        self.workers: dict[str, WorkerState] = {}
        self.shared_losses: Counter[str] = Counter()

    @property
    def task_count(self) -> int:
        return sum(len(worker.tasks) for worker in self.workers.values())

    def request_worker(self, worker_id: str) -> Task | None:
        """Reserve the next task for a new worker."""
        task = self._take_queued_task(exclusive=True)
        if task:
            self.workers[worker_id] = WorkerState({task.trial.key: task})
        return task

    def assign_task(self, worker: WorkerState) -> Task | None:
        """Give a started worker one more task, if it should have one."""
        if not worker.tasks:
            task = (
                self._take_queued_task(exclusive=True)
                or self._take_reserved_task(exclusive=True)
                or self._take_speculative_task()
            )
        elif self._should_share(worker):
            task = self._take_reserved_task(exclusive=False) or self._take_queued_task(
                exclusive=False
            )
        else:
            return None
        if task:
            worker.tasks[task.trial.key] = task
        return task

    def select_eviction(self, worker: WorkerState) -> str | None:
        """The key of a task to move to an idle GPU. Ask only when the queue has none for it."""
        evicting_count = sum(other.evicting_key is not None for other in self.workers.values())
        if len(worker.tasks) < 2 or worker.evicting_key:
            return None
        if len(self.workers) + evicting_count >= self._capacity.slot_count:
            return None
        worker.evicting_key = next(reversed(worker.tasks))
        return worker.evicting_key

    def _should_share(self, worker: WorkerState) -> bool:
        if worker.trial_limit is None or not self._has_capacity(worker):
            return False
        if len(self.workers) < self._capacity.slot_count:
            return False
        peers = [other for other in self.workers.values() if other.has_started]
        return all(
            len(worker.tasks) <= len(peer.tasks) for peer in peers if self._has_capacity(peer)
        )

    def _has_capacity(self, worker: WorkerState) -> bool:
        if any(map(self._is_isolated, worker.tasks.values())):
            return False
        return worker.trial_limit is None or len(worker.tasks) < worker.trial_limit

    def _is_isolated(self, task: Task) -> bool:
        return self.shared_losses[task.trial.key] >= LOSSES_BEFORE_ISOLATION

    def _take_queued_task(self, exclusive: bool) -> Task | None:
        if self._is_at_task_limit():
            return None
        return self._queue.take_task(lambda task: exclusive or not self._is_isolated(task))

    def _take_speculative_task(self) -> Task | None:
        """Only a started worker gets one, so that no node is launched for it."""
        return None if self._is_at_task_limit() else self._queue.take_speculative_task()

    def _is_at_task_limit(self) -> bool:
        return self._max_task_count is not None and self.task_count >= self._max_task_count

    def _take_reserved_task(self, exclusive: bool) -> Task | None:
        """From a worker that has not started. It stays requested, so the autoscaler goes on."""
        for worker in self.workers.values():
            has_timed_out = time.monotonic() - worker.requested_at >= START_TIMEOUT_SECONDS
            if worker.has_started:
                continue
            for key, task in worker.tasks.items():
                if exclusive or (has_timed_out and not self._is_isolated(task)):
                    return worker.tasks.pop(key)
        return None
