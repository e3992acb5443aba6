"""Explains why trials are waiting for a node."""

import re
import time

import ray
from ray.autoscaler.v2.schema import LaunchRequest
from ray.autoscaler.v2.sdk import get_cluster_status

from tuner.core.state import TrialState
from tuner.core.watcher import Watcher
from tuner.execution import cluster, ray_compat
from tuner.execution.capacity import Capacity, format_request
from tuner.redaction import format_one_line
from tuner.search.placement import Placement
from tuner.storage.trial_repository import TrialRepository

FIRST_WAIT_MESSAGE_SECONDS = 30
WAIT_MESSAGE_INTERVAL_SECONDS = 300
AUTOSCALER_POLL_SECONDS = 5
# The autoscaler also lists old failures. It retries, so a cause that persists has a recent one.
MAX_LAUNCH_FAILURE_AGE_SECONDS = 300
SETUP_FAILURE = (
    "A launched node ended before it joined the cluster: its setup commands failed, or it was "
    "reclaimed. See /tmp/ray/session_latest/logs/monitor.* on the head."
)


class WaitMonitor:
    """A launch failure goes to the log, and to `status` as the `reason` of the waiting trials."""

    def __init__(
        self,
        placement: Placement,
        repository: TrialRepository,
        capacity: Capacity,
        watcher: Watcher,
    ) -> None:
        self._placement, self._repository = placement, repository
        self._capacity, self._watcher = capacity, watcher
        self._next_message_time = time.monotonic() + FIRST_WAIT_MESSAGE_SECONDS
        self._next_poll_time = 0.0
        self._launched_instance_ids: set[str] = set()
        self._logged_failures: set[str] = set()

    def poll(self) -> None:
        if not cluster.is_local_cluster() and time.monotonic() >= self._next_poll_time:
            self._next_poll_time = time.monotonic() + AUTOSCALER_POLL_SECONDS
            self._report_launch_failure()
        if any(worker.has_started for worker in self._placement.workers.values()):
            self._next_message_time = time.monotonic() + FIRST_WAIT_MESSAGE_SECONDS
        elif time.monotonic() >= self._next_message_time:
            self._next_message_time += WAIT_MESSAGE_INTERVAL_SECONDS
            cause = "all are in use" if self._capacity.slot_count else "the cluster has none now"
            request = format_request(self._capacity.request)
            self._watcher.on_message(f"Waiting for a node with {request} free: {cause}.")

    def _report_launch_failure(self) -> None:
        failure = self._find_launch_failure()
        if failure and failure not in self._logged_failures:
            self._logged_failures.add(failure)
            self._watcher.on_message(failure)
        for worker in self._placement.workers.values():
            for task in worker.tasks.values():
                if task.trial.state is TrialState.WAITING and task.trial.reason != failure:
                    self._repository.set_state(task.trial, TrialState.WAITING, failure)

    def _find_launch_failure(self) -> str | None:
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        pending_ids = {str(node.instance_id) for node in status.pending_nodes}
        self._launched_instance_ids |= pending_ids
        if self._capacity.slot_count:
            self._launched_instance_ids.clear()
        latest = max(status.failed_launches, key=lambda each: each.failed_ts_s or 0, default=None)
        if latest and time.time() - (latest.failed_ts_s or 0) < MAX_LAUNCH_FAILURE_AGE_SECONDS:
            return _describe_failed_launch(latest)
        # The autoscaler does not report a failed setup; it only replaces the instance.
        if self._launched_instance_ids - pending_ids:
            return SETUP_FAILURE
        return None


def _describe_failed_launch(launch: LaunchRequest) -> str:
    # Without its request id, the text is the same for every retry.
    summary = re.sub(r" with request id [^:]*", "", launch.details or "")
    cause = ray_compat.read_launch_error(launch.ray_node_type_name) or summary
    node_type = launch.instance_type_name or launch.ray_node_type_name
    return f"The autoscaler cannot launch {node_type}, and retries: {format_one_line(cause)}"
