"""The order of tasks: requeued ones come first, and a warm start waits for its shared network."""

from collections.abc import Callable

from tuner.core.trial import Trial
from tuner.search.plans.base import Plan, Task


class TaskQueue:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._queued: list[Task] = []
        self._running_warm_starts: set[Trial] = set()
        self._completed_warm_starts: set[Trial] = set()

    def take_task(self, is_acceptable: Callable[[Task], bool]) -> Task | None:
        """`is_acceptable` filters only the tasks that were queued earlier."""
        for task in self._queued:
            if self._is_ready(task) and is_acceptable(task):
                self._queued.remove(task)
                return task
        # Sampling more trials while several wait for one network would use no results.
        if len(self._queued) > len(self._running_warm_starts):
            return None
        new_task = self._plan.get_next_task()
        if not new_task or self._is_ready(new_task):
            return new_task
        self._queued.append(new_task)
        warm_start = self.get_warm_start(new_task)
        if not warm_start or warm_start in self._running_warm_starts:
            return None
        # Even a completed one is run: it finds its checkpoint, or else trains again.
        self._running_warm_starts.add(warm_start)
        return Task(warm_start, new_task.training_data)

    def take_speculative_task(self) -> Task | None:
        """Its trial has a checkpoint of its own, so it waits for no shared network."""
        return self._plan.get_speculative_task()

    def requeue_task(self, task: Task) -> None:
        self._queued.append(task)

    def complete_warm_start(self, trial: Trial) -> None:
        self._running_warm_starts.remove(trial)
        self._completed_warm_starts.add(trial)

    def get_warm_start(self, task: Task) -> Trial | None:
        fingerprint = task.training_data.fingerprint
        return self._plan.repository.get_or_create_warm_start(task.trial.recipe, fingerprint)

    def _is_ready(self, task: Task) -> bool:
        warm_start = self.get_warm_start(task)
        return not warm_start or warm_start in self._completed_warm_starts
