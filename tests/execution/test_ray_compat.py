"""Each patch and each use of Ray's internals, on one real Ray. Its actors import no torch."""

import contextlib
import ctypes
import gc
import json
import logging
import os
import re
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import ray
from helpers import wait_until
from ray import tune
from ray._raylet import AuthenticationTokenLoader
from ray.autoscaler.node_launch_exception import NodeLaunchException
from ray.autoscaler.v2.instance_manager import node_provider
from ray.core.generated import autoscaler_pb2
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.job_config import JobConfig
from search_helpers import create_coordinator, open_local_repository

from tuner.config.loader import load_study
from tuner.config.recipe import Resources
from tuner.execution import capacity, cluster, ray_compat, tune_runner, wait_monitor
from tuner.execution.tune_hooks import WorkerLossCallback
from tuner.execution.worker_loss import describe_worker_loss

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="inspects Linux processes")

PR_GET_PDEATHSIG = 2


@pytest.fixture(scope="module")
def local_ray(tmp_path_factory):
    """Started from an empty home directory, which is also the working directory."""
    home = tmp_path_factory.mktemp("home")
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HOME", str(home))
            patch.chdir(home)
            patch.setattr(sys, "path", [entry for entry in sys.path if entry])
            patch.setattr(cluster, "PRELOADED_MODULES", "colorsys")
            stack.enter_context(cluster.isolate_local_ray(prestart_count=1))
            stack.callback(ray_compat.shut_down_ray)
            cluster._initialize_ray("local", {"num_cpus": 2, "num_gpus": 0})
        (raylet,) = (process for process in list_ray_processes() if process.name() == "raylet")
        workers = wait_until(lambda: [each for each in raylet.children() if each.name() != "cat"])
        yield SimpleNamespace(home=home, initial_worker_count=len(workers))


def list_ray_processes():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if child.status() != psutil.STATUS_ZOMBIE]


def fit_tuner(trainable, trial_count, stopper, callback=None):
    """Runs with the product's own Tune settings and patches."""

    class CountingSearcher(ray_compat.ExcludedFromSnapshots, tune.search.Searcher):
        suggestion_count = running_count = 0

        def suggest(self, trial_id):
            if self.suggestion_count == trial_count:
                return self.FINISHED
            if self.running_count == 2:
                return None
            self.suggestion_count += 1
            self.running_count += 1
            return {"index": self.suggestion_count - 1}

        def on_trial_complete(self, trial_id, result=None, error=False):
            self.running_count -= 1

        def save(self, checkpoint_path):
            pass

    class FunctionStopper(ray_compat.ExcludedFromSnapshots, tune.Stopper):
        def __call__(self, trial_id, result):
            with ray_compat.abort_tune_on_error():
                return stopper(result)

        def stop_all(self):
            return False

    trainable = tune.with_resources(trainable, tune.PlacementGroupFactory([{"CPU": 1}]))
    tune_runner._fit_tuner(
        trainable, CountingSearcher(), FunctionStopper(), callback or tune.Callback()
    )


def test_no_dashboard_or_agent_is_started(local_ray):
    """The dashboard process is the one that probes metadata addresses."""
    commands = [process.cmdline() for process in list_ray_processes()]
    assert [command[0] for command in commands].count("cat") == 2
    assert not ray.get_runtime_context().worker.node.all_processes.get("dashboard")
    for command in commands:
        assert not any(argument.endswith(("dashboard.py", "agent.py")) for argument in command[:3])


def test_servers_listen_on_loopback_although_ray_was_imported_first(local_ray):
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
    addresses = {
        connection.laddr.ip
        for process in list_ray_processes()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}


def test_only_the_requested_workers_are_prestarted(local_ray):
    """Ray would start one for each of its 2 CPUs."""
    assert local_ray.initial_worker_count == 1


def test_worker_dies_with_raylet_and_does_not_import_from_the_working_directory(local_ray):
    @ray.remote
    def inspect_worker():
        death_signal = ctypes.c_int()
        ctypes.CDLL(None).prctl(PR_GET_PDEATHSIG, ctypes.byref(death_signal))
        return death_signal.value, sys.path, "colorsys" in sys.modules

    death_signal, worker_path, is_preloaded = ray.get(inspect_worker.remote())
    assert death_signal == signal.SIGKILL
    assert str(local_ray.home) not in worker_path
    assert is_preloaded


def test_token_is_required_but_not_written_to_the_home_directory(local_ray):
    assert ray._raylet.get_authentication_mode() == ray._raylet.AuthenticationMode.TOKEN
    assert AuthenticationTokenLoader.instance().get_raw_token() == os.environ["RAY_AUTH_TOKEN"]
    assert not list(local_ray.home.iterdir())


def test_starting_actor_is_not_replaced_and_gets_no_aws_keys(local_ray, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-test-secret")
    release_file = tmp_path / "release"

    class SlowToStart(tune.Trainable):
        def setup(self, config):
            (tmp_path / f"actor-{config['index']}").touch()
            while config["index"] > 0 and not release_file.exists():
                time.sleep(0.01)

        def reset_config(self, new_config):
            return True

        def step(self):
            second_actor_file = tmp_path / "actor-1"
            while not second_actor_file.exists():
                time.sleep(0.01)
            runtime_env = ray.get_runtime_context().get_runtime_env_string()
            return {"index": self.config["index"], "runtime_env": runtime_env}

    results = []

    def record_result(result):
        results.append(result)
        if len(results) == 4:
            release_file.touch()
        return True

    fit_tuner(SlowToStart, 6, record_result)
    assert [result["index"] for result in results[:4]] == [0, 2, 3, 4]
    assert {path.name for path in tmp_path.glob("actor-*")} == {"actor-0", "actor-1"}
    assert {result["runtime_env"] for result in results} == {"{}"}


def test_abort_does_not_wait_for_steps_and_frees_the_cluster(local_ray):
    class Blocking(tune.Trainable):
        def step(self):
            time.sleep(600 if self.config["index"] else 0)
            return {"loss": 0}

    def raise_error(result):
        raise OSError("the disk is full")

    with pytest.raises(ray_compat.TuneAbort) as abort:
        fit_tuner(Blocking, 2, raise_error)
    assert str(abort.value.error) == "the disk is full"
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


def test_death_in_setup_reaches_the_coordinator_with_its_cause(local_ray):
    class Failing(tune.Trainable):
        def setup(self, config):
            raise ValueError("no usable\nGPU")

    causes = []
    coordinator = SimpleNamespace(handle_worker_loss=lambda worker_id, cause: causes.append(cause))
    fit_tuner(Failing, 1, lambda result: True, WorkerLossCallback(coordinator))
    assert causes == ["ValueError: no usable GPU"]


@pytest.mark.parametrize(
    ("statement", "expected_cause"),
    [
        ("import ctypes; ctypes.string_at(0)", r"^it crashed with SIGSEGV in .* string_at\.$"),
        (
            "print('allocating', file=sys.stderr); os.kill(os.getpid(), 9)",
            "SIGKILL.*OOM.*allocating$",
        ),
        ("os.kill(os.getpid(), 15); time.sleep(60)", "^Worker exits.*SIGTERM"),
        ("import absent_module", "^ModuleNotFoundError: No module named 'absent_module'$"),
    ],
)
def test_death_of_a_worker_is_described(local_ray, statement, expected_cause):
    @ray.remote
    class Executor:
        def execute(self):
            exec(statement, {"os": os, "sys": sys, "time": time})

    executor = Executor.remote()
    with pytest.raises(ray.exceptions.RayError) as error:
        ray.get(executor.execute.remote())
    assert re.search(expected_cause, describe_worker_loss(str(error.value)))


def test_death_on_another_node_names_it(local_ray):
    report = "The actor died unexpectedly.\n\tpid: 41\n\tip: 127.0.0.2\nThe actor is dead: {}"
    cause = describe_worker_loss(report.format("exits with a connection error code 2."))
    assert cause.startswith("on node 127.0.0.2: it crashed, or was killed")
    assert "worker-*-41.err" in cause
    cause = describe_worker_loss(report.format("its node was terminated."))
    assert cause == "on node 127.0.0.2: The actor is dead: its node was terminated."


def report_autoscaler_state(**fields):
    """As the autoscaler does. The GCS ignores a state whose version has not increased."""
    state = autoscaler_pb2.AutoscalingState(autoscaler_state_version=time.time_ns(), **fields)
    internal_kv_get_gcs_client().report_autoscaling_state(state.SerializeToString())


@pytest.mark.parametrize("is_feasible", [True, False])
def test_verdict_of_the_autoscaler_is_read(local_ray, monkeypatch, is_feasible):
    read_state = ray_compat.read_autoscaler_state

    def judge_requests_and_read_state():
        reply = internal_kv_get_gcs_client().get_cluster_status()
        state = autoscaler_pb2.GetClusterStatusReply.FromString(reply).cluster_resource_state
        infeasible_requests = [] if is_feasible else state.pending_gang_resource_requests
        report_autoscaler_state(
            last_seen_cluster_resource_state_version=state.cluster_resource_state_version,
            infeasible_gang_resource_requests=infeasible_requests,
        )
        return read_state()

    assert read_state() is None
    monkeypatch.setattr("ray.autoscaler.v2.utils.cached_is_autoscaler_v2", True)
    monkeypatch.setattr(cluster, "is_local_cluster", lambda: False)
    monkeypatch.setattr(capacity, "AUTOSCALER_POLL_SECONDS", 0.1)
    monkeypatch.setattr(ray_compat, "read_autoscaler_state", judge_requests_and_read_state)
    request = capacity.Capacity(Resources()).request
    assert request == ({"CPU": 1, "GPU": 1} if is_feasible else {"CPU": 1})


def launch_without_quota(request_id):
    """Runs the autoscaler's own launch code, which logs the error and returns its summary."""

    def create_node(*arguments):
        raise NodeLaunchException("MaxSpotInstanceCountExceeded", "No quota", None)

    config = SimpleNamespace(get_config=lambda name, default: default)
    config.get_cloud_node_config = config.get_node_resources = config.get_node_labels = lambda _: {}
    adapter = node_provider.NodeProviderAdapter(
        SimpleNamespace(create_node_with_resources_and_labels=create_node),
        SimpleNamespace(get_cached_autoscaling_config=lambda: config),
    )
    handler = logging.FileHandler(ray_compat.get_logs_directory() / "monitor.log")
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(handler):
        patch.setattr(node_provider, "logger", logging.Logger("autoscaler"))
        node_provider.logger.addHandler(handler)
        adapter._launch_nodes_by_type("gpu", 1, request_id)
    (error,) = adapter.poll_errors()
    return error


def test_failed_launch_is_logged_once_and_shown_on_waiting_trials(
    local_ray, workspace, monkeypatch
):
    monkeypatch.setattr(cluster, "is_local_cluster", lambda: False)
    monkeypatch.setattr(wait_monitor, "AUTOSCALER_POLL_SECONDS", 0)
    messages = []
    with open_local_repository(workspace.directory) as repository:
        coordinator = create_coordinator(load_study(workspace.write_study()), repository)[1]
        coordinator.request_worker("worker")
        monitor = wait_monitor.WaitMonitor(
            coordinator.placement,
            repository,
            SimpleNamespace(slot_count=0),
            SimpleNamespace(on_message=messages.append),
        )

        def poll_reason(**autoscaler_state):
            report_autoscaler_state(**autoscaler_state)
            monitor.poll()
            return repository.trials[0].reason

        def fail_launch(request_id, age_seconds=0):
            failure = autoscaler_pb2.FailedInstanceRequest(
                instance_type_name="g6e.xlarge",
                ray_node_type_name="gpu",
                failed_ts=int(time.time()) - age_seconds,
                reason=str(launch_without_quota(request_id)),
            )
            return poll_reason(failed_instance_requests=[failure])

        assert fail_launch("old", age_seconds=3600) is None
        assert [fail_launch("first")] == [fail_launch("retry")] == messages
        assert re.search(
            "cannot launch g6e.xlarge.*MaxSpotInstanceCountExceeded.*No quota", messages[0]
        )
        assert poll_reason(pending_instances=[{"instance_id": "i-1"}]) is None
        assert poll_reason() == wait_monitor.SETUP_FAILURE


def test_uv_run_hook_is_not_called(monkeypatch):
    monkeypatch.setattr("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)
    hook_module = "ray._private.runtime_env.uv_runtime_env_hook"
    monkeypatch.setattr(f"{hook_module}._get_uv_run_cmdline", lambda: ["uv", "run"])
    monkeypatch.setattr(f"{hook_module}.hook", lambda runtime_env: {"working_dir": "."})
    runtime_envs = []

    def initialize(*args, **kwargs):
        runtime_envs.append(ray._private.worker._maybe_modify_runtime_env(None, False))

    monkeypatch.setattr(ray, "init", initialize)
    initialize()
    cluster._initialize_ray("local", {})
    assert runtime_envs == [{"working_dir": "."}, None]


def test_runtime_env_of_a_job_is_cleared(monkeypatch):
    variable = ray._private.worker.RAY_JOB_CONFIG_JSON_ENV_VAR
    job_config = {"runtime_env": {"working_dir": "gcs://bundle.zip"}, "metadata": {"job": "1"}}
    monkeypatch.setenv(variable, json.dumps(job_config))
    ray_compat.clear_job_runtime_env()
    parsed_config = JobConfig.from_json(json.loads(os.environ[variable]))
    assert (parsed_config.runtime_env, parsed_config.metadata) == ({}, {"job": "1"})


def test_garbage_collection_is_paused_during_shutdown(monkeypatch):
    gc_states = []
    monkeypatch.setattr(ray, "shutdown", lambda: gc_states.append(gc.isenabled()))
    ray_compat.shut_down_ray()
    assert gc_states == [False]
    assert gc.isenabled()


COLLECTING_SCRIPT = """
import gc, threading, time
import ray
from tuner.execution import cluster

def collect_references():
    while references:
        time.sleep(0.0005)
        if gc.isenabled():
            references.pop()

with cluster.connect_to_ray(use_gpus=False):
    references = [ray.put(1) for _ in range(6000)]
    threading.Thread(target=collect_references, daemon=True).start()
"""


@pytest.mark.slow
def test_references_collected_by_another_thread_do_not_abort_shutdown():
    assert subprocess.run([sys.executable, "-c", COLLECTING_SCRIPT], timeout=120).returncode == 0
