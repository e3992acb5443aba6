"""The resources of one worker, and how many workers the cluster can run now or after scaling."""

import math
import time

import ray
from ray.util import placement_group, remove_placement_group

from tuner.config.recipe import Resources
from tuner.errors import BadInput
from tuner.execution import cluster, ray_compat

type ResourceRequest = dict[str, float]

SLOT_REFRESH_SECONDS = 2.0
AUTOSCALER_TIMEOUT_SECONDS = 60
AUTOSCALER_POLL_SECONDS = 0.5


class Capacity:
    """Raises `BadInput` if no node has a worker's resources, and none can be launched."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self.request = _select_request(resources)
        self._slot_count, self._refresh_time = 0, -math.inf

    @property
    def slot_count(self) -> int:
        if time.monotonic() - self._refresh_time >= SLOT_REFRESH_SECONDS:
            self._slot_count = _count_slots(self.request)
            self._refresh_time = time.monotonic()
        return self._slot_count

    @property
    def worker_limit(self) -> int:
        """How many workers to request. An autoscaler adds nodes for those that find no slot."""
        if cluster.is_local_cluster():
            return self._limit_to_parallel(self.slot_count)
        return self._limit_to_parallel(self.slot_count + max(2, self.slot_count // 4))

    def describe_parallelism(self) -> str:
        if not self.slot_count:
            return (
                f"Waiting for the autoscaler to start a node with {format_request(self.request)}."
            )
        worker_count = self._limit_to_parallel(self.slot_count)
        trials_per_worker = self._resources.trials_per_worker
        if self.request.get("GPU") == 1 and not trials_per_worker:
            return (
                f"Running up to {worker_count} at a time, on GPU, and more if they can share one."
            )
        trial_count = self._limit_to_parallel(worker_count * (trials_per_worker or 1))
        device_name = "GPU" if "GPU" in self.request else "CPU"
        return f"Running up to {trial_count} at a time, on {device_name}."

    def _limit_to_parallel(self, count: int) -> int:
        return min(count, self._resources.parallel or count)


def format_request(request: ResourceRequest) -> str:
    return f"{request.get('CPU', 0):g} CPUs and {request.get('GPU', 0):g} GPUs"


def _select_request(resources: Resources) -> ResourceRequest:
    """Without `resources.gpus`, a worker takes a GPU if the cluster has one or can launch one."""
    gpu_amounts = (1, 0) if resources.gpus is None else (resources.gpus,)
    for gpu_amount in gpu_amounts:
        request = {"CPU": float(resources.cpus)}
        if gpu_amount:
            request["GPU"] = gpu_amount
        if _count_slots(request) or _can_autoscaler_provide(request):
            return request
    raise BadInput(
        f"resources: a worker needs {format_request(request)}, and no node has that or can be "
        f"started with it (the cluster has {format_request(ray.cluster_resources())}). "
        "Lower resources.cpus or resources.gpus, or add a node."
    )


def _count_slots(request: ResourceRequest) -> int:
    live_nodes = [node for node in ray.nodes() if node["Alive"]]
    return sum(_count_node_slots(request, node["Resources"]) for node in live_nodes)


def _count_node_slots(request: ResourceRequest, node_resources: dict[str, float]) -> int:
    cpu_slot_count = int(node_resources.get("CPU", 0) // request["CPU"])
    if "GPU" not in request:
        return cpu_slot_count
    # A fraction of a GPU cannot span two GPUs.
    slots_per_gpu = int(1 / request["GPU"] + 1e-9)
    return min(cpu_slot_count, int(node_resources.get("GPU", 0)) * slots_per_gpu)


def _can_autoscaler_provide(request: ResourceRequest) -> bool:
    """Request a placement group, and wait until the autoscaler has judged its feasibility."""
    if cluster.is_local_cluster() or not ray_compat.read_autoscaler_state():
        return False
    group = placement_group([request])
    deadline = time.monotonic() + AUTOSCALER_TIMEOUT_SECONDS
    request_version = None
    try:
        while not group.wait(AUTOSCALER_POLL_SECONDS) and time.monotonic() < deadline:
            state = ray_compat.read_autoscaler_state()
            assert state
            if request_version is None:
                request_version = state.version
            elif state.seen_version > request_version:
                return group.id.hex() not in state.infeasible_group_ids
        return _count_slots(request) > 0
    finally:
        remove_placement_group(group)
