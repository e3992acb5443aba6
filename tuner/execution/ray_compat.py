"""Every patch of Ray, and every use of its internals. They are why Ray's version is pinned.

None has a public equivalent, and each has a test in tests/execution/test_ray_compat.py. `submit`
imports this module too, so Tune and the autoscaler are imported only where they are used.
"""

import contextlib
import gc
import json
import os
import re
import secrets
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray._private import node, ray_constants, services
from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.job_config import JobConfig

# Ray's two agents are unused here, and would outlive a SIGKILL by a minute. Raylet requires a
# process for each, and `cat` exits when raylet does. Given ports, raylet does not wait for any.
DISABLED_AGENT_OPTIONS = [
    "--dashboard_agent_command=cat",
    "--runtime_env_agent_command=cat",
    "--metrics-agent-port=-1",
    "--metrics_export_port=-1",
    "--dashboard_agent_listen_port=-1",
    "--runtime_env_agent_port=-1",
]
# prctl(PR_SET_PDEATHSIG, SIGKILL): a starting worker would otherwise outlive raylet by a minute.
PARENT_DEATH_SCRIPT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); "
    "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
)
LOG_TAIL_BYTES = 2**20


@contextlib.contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Ray takes many settings only from environment variables."""
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Raises `AttributeError` if Ray no longer has the attribute."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


# Starting and stopping Ray


def disable_api_server() -> contextlib.AbstractContextManager[None]:
    """Even with the dashboard and usage statistics off, Ray starts a dashboard process, whose one
    task is then to probe the clouds' metadata addresses.
    """
    return _override_attribute(node.Node, "start_api_server", lambda *args, **kwargs: None)


@contextlib.contextmanager
def bind_to_loopback() -> Iterator[None]:
    """Despite its name, the variable works on Linux too. Ray reads it once, on import, so it
    reaches only child processes: a caller may have imported Ray before this package.
    """
    with (
        override_environment({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}),
        _override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


def disable_uv_runtime_env() -> contextlib.AbstractContextManager[None]:
    """Under `uv run`, Ray would upload the working directory and build an environment from it.

    The variable of this name is also read only on import.
    """
    return _override_attribute(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


@contextlib.contextmanager
def use_ephemeral_token() -> Iterator[None]:
    """Ray would create ~/.ray/auth_token, which fails without a writable home directory.

    It caches the token for the process, which may connect to a cluster before or afterwards.
    """
    token_loader = AuthenticationTokenLoader.instance()
    with override_environment({"RAY_AUTH_TOKEN": secrets.token_hex()}):
        token_loader.reset_cache()
        try:
            yield
        finally:
            token_loader.reset_cache()


def customize_raylet(prestart_count: int) -> contextlib.AbstractContextManager[None]:
    """Leave no process behind a killed driver, and start `prestart_count` workers at once."""
    start_ray_process = services.start_ray_process

    def start_process(command: list[str], process_type: str, *args: Any, **kwargs: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_RAYLET:
            command = [*map(_add_parent_death_signal, command), *DISABLED_AGENT_OPTIONS]
            if prestart_count:
                # Ray's own value is the CPU count, and the last of two equal options counts.
                command.append(f"--num_prestart_python_workers={prestart_count}")
        return start_ray_process(command, process_type, *args, **kwargs)

    return _override_attribute(services, "start_ray_process", start_process)


def _add_parent_death_signal(option: str) -> str:
    """Raylet removes `setup_worker.py` from a worker's command, and runs the rest."""
    if sys.platform != "linux" or not option.startswith("--python_worker_command="):
        return option
    return re.sub(r'setup_worker\.py"?', rf'\g<0> -IS -c "{PARENT_DEATH_SCRIPT}"', option, count=1)


class DriverPathJobConfig(JobConfig):
    """Ray puts the working directory first on workers' `sys.path`, even if the driver does not
    import from it. A user's `objectives.py` or `torch.py` there would shadow the package.
    """

    def _serialize(self) -> Any:
        driver_paths = {Path(entry).resolve() for entry in sys.path}
        self._py_driver_sys_path = [
            entry for entry in self._py_driver_sys_path if Path(entry).resolve() in driver_paths
        ]
        return super()._serialize()


def shut_down_ray() -> None:
    """Ray aborts the process if another thread collects an object reference during shutdown."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        ray.shutdown()
    finally:
        if was_enabled:
            gc.enable()


def get_logs_directory() -> Path:
    local_node = ray._private.worker.global_worker.node
    assert local_node
    return Path(local_node.get_logs_dir_path())


def find_worker_error_log(process_id: int) -> Path | None:
    """The stderr of a worker on this node. The state API would need the dashboard."""
    return next(get_logs_directory().glob(f"worker-*-{process_id}.err"), None)


# Tune


@contextlib.contextmanager
def disable_actor_environment() -> Iterator[None]:
    """Tune gives its actors a runtime environment with the driver's AWS keys, which Ray logs.

    Any runtime environment would also need Ray's agent, and could not use a prestarted worker.
    """
    from ray.tune.execution import class_cache

    with (
        _override_attribute(class_cache, "DEFAULT_ENV_VARS", {}),
        _override_attribute(class_cache, "ENV_VARS_TO_PROPAGATE", ()),
    ):
        yield


def keep_starting_actors() -> contextlib.AbstractContextManager[None]:
    """Tune gives a freed actor to the oldest pending trial, and kills the one starting for it.

    If trials end more often than an actor takes to start, most slots would never get an actor.
    """
    from ray.tune.execution.tune_controller import TuneController

    reuse_cached_actor = TuneController._maybe_reuse_cached_actor

    def reuse_unless_starting(controller: TuneController, trial: Any) -> bool:
        placed_actors = controller._actor_manager._live_actors_to_ray_actors_resources
        if controller._trial_to_actor.get(trial) in placed_actors:
            return False
        return reuse_cached_actor(controller, trial)

    return _override_attribute(TuneController, "_maybe_reuse_cached_actor", reuse_unless_starting)


@contextlib.contextmanager
def remove_placement_groups_on_exit() -> Iterator[None]:
    """An aborted Tune run would leave its placement groups, and their actors, in a caller's Ray."""
    from ray.tune import PlacementGroupFactory

    create_group = PlacementGroupFactory.to_placement_group
    with contextlib.ExitStack() as removals:

        def create_tracked_group(factory: PlacementGroupFactory) -> Any:
            group = create_group(factory)
            removals.callback(ray.util.remove_placement_group, group)
            return group

        with _override_attribute(PlacementGroupFactory, "to_placement_group", create_tracked_group):
            yield


class TuneAbort(BaseException):
    """Bypasses Tune's `except Exception`, whose cleanup waits for every running step to end."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextlib.contextmanager
def abort_tune_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TuneAbort(error) from None


class ExcludedFromSnapshots:
    """Tune pickles its hooks into snapshots. Ours hold open databases, and are never restored."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


# The autoscaler


class AutoscalerState(NamedTuple):
    """The autoscaler has seen a request once `seen_version` exceeds the `version` of that time."""

    version: int
    seen_version: int
    infeasible_group_ids: set[str]


def read_autoscaler_state() -> AutoscalerState | None:
    """None without autoscaler v2. Its SDK omits which requests are infeasible."""
    from ray.autoscaler.v2.utils import is_autoscaler_v2
    from ray.core.generated import autoscaler_pb2
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    if not is_autoscaler_v2():
        return None
    reply = internal_kv_get_gcs_client().get_cluster_status()
    status = autoscaler_pb2.GetClusterStatusReply.FromString(reply)  # type: ignore[attr-defined]
    infeasible_requests = status.autoscaling_state.infeasible_gang_resource_requests
    return AutoscalerState(
        status.cluster_resource_state.cluster_resource_state_version,
        status.autoscaling_state.last_seen_cluster_resource_state_version,
        {request.details.partition(":")[0] for request in infeasible_requests},
    )


def read_launch_error(node_type: str) -> str | None:
    """On the head, the provider's last error. The autoscaler logs it, but its status omits it."""
    log_file = get_logs_directory() / ray_constants.MONITOR_LOG_FILE_NAME
    if not log_file.exists():
        return None
    with log_file.open("rb") as file:
        file.seek(max(0, log_file.stat().st_size - LOG_TAIL_BYTES))
        log = file.read().decode(errors="replace")
    errors = re.findall(rf"Failed to launch \d+ nodes of type {re.escape(node_type)}: (.+)", log)
    return errors[-1] if errors else None


# Jobs


def clear_job_runtime_env() -> None:
    """Workers would inherit a job's runtime environment, and each node would fetch its bundle."""
    job_config = json.loads(os.environ[RAY_JOB_CONFIG_JSON_ENV_VAR])
    os.environ[RAY_JOB_CONFIG_JSON_ENV_VAR] = json.dumps(job_config | {"runtime_env": {}})
