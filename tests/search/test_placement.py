"""Which worker gets which task."""

from types import SimpleNamespace

import pytest

from tuner.search import placement as placement_module
from tuner.search.placement import LOSSES_BEFORE_ISOLATION, Placement


class ListQueue(list):
    def take_task(self, is_acceptable):
        task = next(filter(is_acceptable, self), None)
        if task:
            self.remove(task)
        return task


def create_placement(task_count, slot_count, worker_count=None, max_task_count=None):
    tasks = [SimpleNamespace(trial=SimpleNamespace(key=key)) for key in range(task_count)]
    placement = Placement(ListQueue(tasks), SimpleNamespace(slot_count=slot_count), max_task_count)
    for worker_id in range(worker_count or slot_count):
        placement.request_worker(worker_id)
    return placement


def start_workers(placement, worker_ids, trial_limit):
    workers = [placement.workers[worker_id] for worker_id in worker_ids]
    for worker in workers:
        worker.has_started, worker.trial_limit = True, trial_limit
    for worker in workers * 10:
        while placement.assign_task(worker):
            pass
    return [list(worker.tasks) for worker in workers]


@pytest.mark.parametrize(
    ("task_count", "trial_limit", "max_task_count", "expected"),
    [(20, 4, None, [4, 4]), (6, 8, None, [3, 3]), (20, 8, 5, [2, 3]), (20, None, None, [1, 1])],
)
def test_tasks_are_spread_up_to_the_limits(task_count, trial_limit, max_task_count, expected):
    placement = create_placement(task_count, slot_count=2, max_task_count=max_task_count)
    assert sorted(map(len, start_workers(placement, [0, 1], trial_limit))) == expected


def test_no_gpu_is_shared_while_another_is_idle():
    placement = create_placement(5, slot_count=2, worker_count=1)
    assert start_workers(placement, [0], trial_limit=4) == [[0]]


def test_task_of_a_worker_that_does_not_start_joins_another(monkeypatch):
    placement = create_placement(2, slot_count=1, worker_count=2)
    assert start_workers(placement, [0], trial_limit=4) == [[0]]
    monkeypatch.setattr(placement_module, "START_TIMEOUT_SECONDS", 0)
    assert start_workers(placement, [0], trial_limit=4) == [[0, 1]]
    assert not placement.workers[1].tasks


def test_one_task_is_evicted_for_each_idle_gpu():
    placement = create_placement(6, slot_count=3)
    start_workers(placement, [0, 1, 2], trial_limit=2)
    first, second = placement.workers[0], placement.workers[1]
    assert placement.select_eviction(first) is None
    del placement.workers[2]
    assert placement.select_eviction(first) == 3
    assert placement.select_eviction(first) is None
    assert placement.select_eviction(second) is None


@pytest.mark.parametrize(("isolated_key", "expected"), [(0, [0]), (1, [0, 2])])
def test_task_that_keeps_losing_shared_workers_trains_alone(isolated_key, expected):
    placement = create_placement(3, slot_count=1)
    placement.shared_losses[isolated_key] = LOSSES_BEFORE_ISOLATION
    assert start_workers(placement, [0], trial_limit=4) == [expected]
