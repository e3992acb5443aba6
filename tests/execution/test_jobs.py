"""`submit`, `logs` and `stop` against a real head."""

import os
import shutil
import socket
from pathlib import Path

import pytest
import yaml
from helpers import SLOW_OBJECTIVE, wait_until
from machines import Machine

from tuner import api
from tuner.config.loader import load_recipe, load_study
from tuner.jobs import bundle, entrypoint, events, submission

STUDY_NAME = "it's $(touch hacked); `id`"
FAKE_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
NO_QUOTA_PROVIDER = """
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.node_launch_exception import NodeLaunchException

class Provider(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, *arguments, **options):
        raise NodeLaunchException("MaxSpotInstanceCountExceeded", "No spot quota", None)
"""
# The simulated nodes' GPUs do not exist, so unpickling this objective disables the worker's check.
GPU_OBJECTIVE = (
    SLOW_OBJECTIVE.replace("time.sleep(", "assert __import__('ray').get_gpu_ids(); time.sleep(")
    + """
class GpuCheckRemover:
    def __reduce__(self):
        return exec, ("import tuner.execution.worker as w; w.check_gpu = lambda index: None",)

Slow.remover = GpuCheckRemover()
"""
)


def test_only_small_local_data_is_bundled(workspace, monkeypatch):
    size_limit = (workspace.data_directory / "inside.npz").stat().st_size + 1000
    monkeypatch.setattr(bundle, "MAX_DATA_BYTES", size_limit)
    path = workspace.write_study(data={"test_ood": ["svhn", "there.npz", "/data/far"]})
    messages = []
    job_bundle = bundle.Bundle(workspace.directory / "bundle", messages.append)
    bundled_path = job_bundle.add_setup(load_study(path, submitted=True), "study.yaml")
    data = load_study(job_bundle.directory / bundled_path, submitted=True).data
    assert Path(data.in_distribution.source).is_relative_to(job_bundle.directory)
    assert data.outliers.source == str(workspace.data_directory / "outliers.npz")
    assert [source.source for source in data.test_ood] == ["svhn", "~/there.npz", "/data/far"]
    assert ["too large" in message for message in messages] == [True]


def test_head_gets_the_command_and_the_overridden_keys(workspace, monkeypatch):
    study = load_study(workspace.write_study())
    config = workspace.directory / "contreg.yaml"
    config.write_text(
        study.create_recipe("contreg", study.get_published_values("contreg")).to_yaml()
    )

    class LocalJobClient:
        def __init__(self, address):
            pass

        def submit_job(self, study, command_name, bundle_directory, on_message):
            monkeypatch.chdir(bundle_directory)
            return entrypoint.install_bundle()

    monkeypatch.setattr(os, "environ", dict(os.environ, RAY_JOB_CONFIG_JSON_ENV_VAR="{}"))
    monkeypatch.setattr(submission, "JobClient", LocalJobClient)
    *command, head_config = api.submit_train(config, 2, ["seed=7"], store=str(workspace.store))
    assert command == ["train", "--seeds=2"]
    assert load_recipe(workspace.store / "submitted" / head_config).seed == 7
    assert entrypoint.get_overridden_keys() == {"seed"}


def test_events_are_separated_from_the_text_of_a_log(monkeypatch, capsys):
    events.emit_event("started")
    assert not capsys.readouterr().out
    monkeypatch.setenv(events.EVENTS_VARIABLE, "1")
    print("Error: only text")
    events.emit_event("started")
    events.emit_event("error", "first line\nsecond line")
    print("last line")
    log = capsys.readouterr().out
    expected_events = {"started": "", "error": "first line\nsecond line"}
    assert events.parse_log(log) == ("Error: only text\nlast line\n", expected_events)
    assert events.parse_log(log[:25]) == ("Error: only text\n", {})


def test_unreachable_dashboard_is_reported_without_its_password(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "a-test-token")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://me:hunter22@127.0.0.1:{listener.getsockname()[1]}"
    with pytest.raises(api.Unfinished, match="did not answer") as error:
        api.logs(address=address)
    assert "hunter22" not in str(error.value)


@pytest.mark.slow
def test_job_is_submitted_stopped_and_resumed(data_directory):
    with Machine(data_directory) as head:
        head.start_ray("127.0.0.1", "--head", "--num-cpus=2")
        project = head.directory / "project"
        project.mkdir()
        (project / "slow.py").write_text(SLOW_OBJECTIVE)
        changes = {"objectives": {"slow": {"pause": 0.03}}, "search": {"trials": 2}}
        head.write_study(name=STUDY_NAME, code="slow.py", **changes).rename(project / "study.yaml")
        assert "Running up to 2" in head.run("submit", "project/study.yaml").stdout
        assert "stopped" in head.run("stop", STUDY_NAME).stdout
        assert "Interrupted" in head.run("logs").stdout
        assert head.get_status(STUDY_NAME)["state"] == "stopped"

        head.run("submit", "project/study.yaml")
        shutil.rmtree(project)
        assert "finished, 3 of 3 trials" in head.run("logs", STUDY_NAME, "--follow").stdout
        head.run("submit", "sweep", STUDY_NAME, "slow", "weight_decay", "--value", 0, "--seeds", 1)
        assert "slow sweep weight_decay=0, seed 1 completed" in head.run("logs", "-f").stdout
        assert not list(head.directory.rglob("hacked"))

        head.write_study()
        errors = head.run("submit", "study.yaml", "--set", "data.outliers=x", status=2).stderr
        assert "on the head" in errors
        assert "/mnt/x does not exist" in errors
        head.environment["RAY_AUTH_TOKEN"] = "another-token"
        assert "no Ray token that" in head.run("logs", status=2).stderr


def start_autoscaling_head(head, provider_class):
    head_id = "f" * 51 + "00000"
    config = {
        "cluster_name": "test",
        "max_workers": 2,
        "provider": {
            # Under its own type name, the fake provider needs a file that Ray's wheel lacks.
            "type": "external",
            "module": provider_class,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": True,
            "head_node_id": head_id,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 2}, "node_config": {}, "max_workers": 0},
            "gpu": {
                "resources": {"CPU": 1, "GPU": 1, "object_store_memory": 200_000_000},
                "node_config": {},
                "min_workers": 0,
                "max_workers": 2,
            },
        },
        "auth": {},
        "upscaling_speed": 1.0,
        "idle_timeout_minutes": 5,
        "docker": {},
        "file_mounts": {},
        "file_mounts_sync_continuously": False,
        **{key: [] for key in ("cluster_synced_files", "rsync_exclude", "rsync_filter")},
        **{f"{key}_commands": [] for key in ("initialization", "setup", "head_setup")},
        **{f"{key}_commands": [] for key in ("worker_setup", "head_start_ray", "worker_start_ray")},
    }
    (head.directory / "scaling.yaml").write_text(yaml.safe_dump(config))
    head.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    head.start_ray(
        *("127.0.0.1", "--head", "--num-cpus=2", "--autoscaling-config=/mnt/scaling.yaml"),
        PYTHONPATH=os.pathsep.join(["/mnt", os.environ.get("PYTHONPATH", "/mnt")]),
        RAY_FAKE_CLUSTER="1",
        RAY_enable_autoscaler_v2="1",
        RAY_CLOUD_INSTANCE_ID=head_id,
        RAY_OVERRIDE_NODE_ID_FOR_TESTING=head_id,
    )


@pytest.mark.slow
def test_search_waits_for_gpu_nodes_instead_of_training_on_the_head(data_directory):
    with Machine(data_directory) as head:
        start_autoscaling_head(head, FAKE_PROVIDER)
        (head.directory / "on_gpu.py").write_text(GPU_OBJECTIVE)
        head.write_study(
            code="on_gpu.py", objectives={"on_gpu": {"pause": 0.05}}, search={"trials": 6}
        )
        errors = head.run("submit", "study.yaml", "--set", "resources.cpus=8", status=2).stderr
        assert "no node has that or can be started with it" in errors
        assert "Waiting for the autoscaler" in head.run("submit", "study.yaml").stdout
        wait_until(lambda: "/2.0 GPU" in head.run_command("ray", "status"))
        log = head.run("logs", "--follow").stdout
        assert "finished, 7 of 7 trials" in log
        assert "failed" not in log
        assert "before it joined" not in log


@pytest.mark.slow
def test_failed_launch_is_shown_by_logs_and_status(data_directory):
    with Machine(data_directory) as head:
        (head.directory / "no_quota.py").write_text(NO_QUOTA_PROVIDER)
        start_autoscaling_head(head, "no_quota.Provider")
        head.write_study()
        assert "Waiting for the autoscaler" in head.run("submit", "study.yaml").stdout
        wait_until(lambda: "MaxSpotInstanceCountExceeded" in head.run("logs").stdout)
        wait_until(lambda: "No spot quota" in str(head.get_status()["waiting_reason"]))
        assert "No spot quota" in head.run("status", "patterns").stdout
