"""Connects to a Ray cluster, or starts a private one on this machine."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray

from tuner.device import check_gpu, count_usable_cpus, count_usable_gpus
from tuner.errors import BadInput, Unfinished
from tuner.execution import ray_compat
from tuner.execution.scratch import ScratchDirectory
from tuner.redaction import format_one_line

LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # At Ray's default of 15, any other busy process starves the trials.
    "RAY_worker_niceness": "0",
}
# Torch's optimizers import `torch._dynamo` when the first is created, which takes seconds.
PRELOADED_MODULES = "tuner.execution.worker,torch._dynamo"

# Set inside `isolate_local_ray`.
_local_scratch: ScratchDirectory | None = None


def is_local_cluster() -> bool:
    """Whether the connected Ray is a private one, which cannot grow."""
    return _local_scratch is not None


def keep_local_logs() -> Path | None:
    """Keep a private Ray's logs after it has stopped, and return their directory."""
    if not _local_scratch:
        return None
    _local_scratch.should_keep = True
    return _local_scratch.path / "ray/session_latest/logs"


@contextlib.contextmanager
def connect_to_ray(use_gpus: bool) -> Iterator[None]:
    """Use the caller's Ray session, or else the cluster at RAY_ADDRESS, or else a private Ray.

    With `use_gpus`, a private Ray at once starts a process per GPU, which imports the trainable.
    """
    if ray.is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS") or "local"
    if "://" in address:
        raise BadInput(
            f"RAY_ADDRESS is {address}. Use 'ood-tuner submit' for a cluster's dashboard, or on "
            "one of its nodes, set it to auto."
        )
    with contextlib.ExitStack() as stack:
        local_resources = {}
        if address == "local":
            # Ray's own counts ignore CPU affinity, and include GPUs that torch cannot use.
            local_resources = {"num_cpus": count_usable_cpus(), "num_gpus": count_usable_gpus()}
            gpu_worker_count = local_resources["num_gpus"] if use_gpus else 0
            for index in range(gpu_worker_count):
                check_gpu(index)
            stack.enter_context(isolate_local_ray(prestart_count=gpu_worker_count))
        stack.callback(ray_compat.shut_down_ray)
        _initialize_ray(address, local_resources)
        yield


@contextlib.contextmanager
def isolate_local_ray(prestart_count: int = 0) -> Iterator[None]:
    """A Ray that is started inside uses only loopback, and leaves no process or file behind."""
    global _local_scratch
    environment = dict(LOCAL_ENVIRONMENT)
    if prestart_count:
        environment["RAY_preload_python_modules"] = PRELOADED_MODULES
    with (
        ScratchDirectory() as scratch,
        ray_compat.override_environment(environment | {"RAY_TMPDIR": str(scratch.path)}),
        ray_compat.use_ephemeral_token(),
        ray_compat.bind_to_loopback(),
        ray_compat.disable_api_server(),
        ray_compat.customize_raylet(prestart_count),
    ):
        _local_scratch = scratch
        try:
            yield
        finally:
            _local_scratch = None


def _initialize_ray(address: str, local_resources: dict[str, Any]) -> None:
    try:
        with ray_compat.disable_uv_runtime_env():
            ray.init(
                address,
                job_config=ray_compat.DriverPathJobConfig(),
                log_to_driver=False,
                logging_level=logging.CRITICAL,
                **local_resources,
            )
    except Exception as error:  # Ray raises this base class when a node fails to start.
        message = f"could not start or reach Ray at '{address}': {format_one_line(error)}"
        logs_directory = keep_local_logs()
        if logs_directory:
            message += f" Its logs are in {logs_directory}."
        raise Unfinished(message) from None
