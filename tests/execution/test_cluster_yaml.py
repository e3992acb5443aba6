"""`cluster.yaml` against Ray's launcher, with moto instead of AWS, and its commands in bash."""

import json
import os
import re
import subprocess
import tomllib
from pathlib import Path

import boto3
import moto
import pytest
import yaml
from packaging.requirements import Requirement
from ray.autoscaler._private.aws import utils as aws_utils
from ray.autoscaler._private.aws.config import bootstrap_aws
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.util import prepare_config, validate_config

from tuner.jobs.aws_head import configure_head

ROOT = Path(__file__).parents[2]


@pytest.fixture
def config():
    return prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))


@pytest.fixture
def fake_aws(tmp_path, monkeypatch):
    """moto answers inside this process, so no request is sent."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # Ray waits for IAM to propagate.
    with moto.mock_aws(config={"iam": {"load_aws_managed_policies": True}}):
        yield
    aws_utils.resource_cache.cache_clear()
    aws_utils.client_cache.cache_clear()


def find_command(commands, text):
    (command,) = (command for command in commands if text in command)
    return command


def run_command(command, home, programs):
    """`programs` maps paths under `home` to the shell scripts that replace them."""
    for name, script in programs.items():
        path = home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
    environment = {"HOME": str(home), "PATH": f"{home}/bin:{os.environ['PATH']}"}
    return subprocess.run(["bash", "-c", f"({command})"], env=environment, cwd=home).returncode


def test_config_is_valid_and_listens_on_loopback(config):
    validate_config(config)
    node_types = dict(config["available_node_types"])
    assert node_types.pop(config["head_node_type"])["resources"] == {"CPU": 0}
    for node_type in node_types.values():
        assert (node_type["min_workers"], node_type["resources"]["GPU"]) == (0, 1)
        assert node_type["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot"
    assert config["auth_mode"] == "token"
    assert set(re.findall(r"host[= ]([\d.]+)", json.dumps(config))) == {"127.0.0.1"}
    assert "ray-wheels" not in json.dumps(config)
    for key in "head_setup", "worker_setup", "head_start_ray", "worker_start_ray":
        subprocess.run(["bash", "-nc", "\n".join(config[f"{key}_commands"])], check=True)


def test_pins_and_mounted_files_match_pyproject(config):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    requirements = map(Requirement, project["project"]["dependencies"])
    specifiers = {requirement.name: requirement.specifier for requirement in requirements}
    pins = dict(re.findall(r"(\w+)==([\d.]+)", " ".join(config["head_setup_commands"])))
    assert pins.pop("uv")
    assert set(pins) == {"ray", "torch", "torchvision", "optuna", "mlflow"}
    assert all(version in specifiers[name] for name, version in pins.items())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    expected_files = {*packages, "pyproject.toml", "README.md", ".python-version"}
    assert set(config["file_mounts"].values()) == expected_files


def test_workers_launch_from_the_image_of_the_head(config, fake_aws, tmp_path, capsys):
    config = bootstrap_aws(config)
    policies = boto3.resource("iam").Role("ray-autoscaler-v1").attached_policies.all()
    actions = json.dumps([policy.default_version.document for policy in policies])
    assert '"ec2:*"' in actions
    assert "ssm:" not in actions

    provider = AWSNodeProvider(config["provider"], config["cluster_name"])
    head_type, worker_type = config["available_node_types"].values()
    # `ray up` has the user's permissions, so AWS resolves the alias. moto does not.
    image_id = next(iter(provider.ec2.images.all())).id
    head_config = head_type["node_config"] | {"ImageId": image_id}

    def launch_head(launch_hash):
        tags = {"ray-node-type": "head", "ray-launch-config": launch_hash}
        (instance_id,) = provider.create_node(head_config, tags, 1)
        return instance_id

    first_head_id = launch_head("first")
    provider.terminate_node(first_head_id)
    second_head_id = launch_head("changed")
    subnet_ids = worker_type["node_config"]["SubnetIds"] = worker_type["node_config"]["SubnetIds"][
        :2
    ]
    config_path, exports_path = tmp_path / "bootstrap.yaml", tmp_path / "exports"
    config_path.write_text(json.dumps(config))
    for _ in "setup", "start":
        configure_head(config_path, exports_path)

    node_types = yaml.safe_load(config_path.read_text())["available_node_types"]
    assert node_types["head"] == head_type
    assert "ssm" not in json.dumps(node_types["gpu"])
    tags = {"ray-node-type": "worker", "ray-launch-config": "worker"}
    (worker,) = provider.create_node(node_types["gpu"]["node_config"], tags, 1).values()
    assert worker.image_id == image_id
    blocks = {provider.ec2.Subnet(subnet_id).cidr_block for subnet_id in subnet_ids}
    directory, *clients = exports_path.read_text().split()
    assert (directory, set(clients)) == ("/mnt/checkpoints", {f"{b}(rw,sync)" for b in blocks})

    # The replaced head is named, and returns with the configuration that it was launched with.
    assert f"another head, {first_head_id}, which is stopped" in capsys.readouterr().out
    provider.terminate_node(second_head_id)
    assert launch_head("first") == first_head_id


@pytest.mark.parametrize(("failure_count", "expected_status"), [(3, 0), (1000, 1)])
def test_apt_update_is_retried_after_cloud_init(config, tmp_path, failure_count, expected_status):
    for commands in config["head_setup_commands"], config["worker_setup_commands"]:
        assert "cloud-init status --wait" in commands[0]
    command = find_command(config["worker_setup_commands"], "apt-get update")
    programs = {
        "bin/sudo": f'echo "$@" >> calls; [ $(wc -l < calls) -gt {failure_count} ]',
        "bin/sleep": "",
    }
    assert run_command(command, tmp_path, programs) == expected_status
    assert len((tmp_path / "calls").read_text().splitlines()) == min(failure_count + 1, 60)


def test_workers_install_the_exact_versions_of_the_head(config, tmp_path):
    head_programs = {"venv/bin/python": "echo 3.14.9", "venv/bin/pip": "echo numpy==2.5.7"}
    command = find_command(config["head_setup_commands"], "pip freeze")
    assert run_command(command, tmp_path, head_programs) == 0
    assert config["cluster_synced_files"] == ["~/head-versions"]
    assert (tmp_path / "head-versions/requirements.txt").read_text() == "numpy==2.5.7\n"

    worker_programs = dict.fromkeys(["uv/bin/uv", "venv/bin/pip"], 'echo "$@" >> calls')
    for command in config["worker_setup_commands"]:
        if command.startswith(("~/uv/", "~/venv/")):
            assert run_command(command, tmp_path, worker_programs) == 0
    create_venv, install = (tmp_path / "calls").read_text().splitlines()
    assert "--python 3.14.9 " in create_venv
    assert f"--no-deps -r {tmp_path}/head-versions/requirements.txt" in install


def test_mlflow_server_and_jobs_get_the_token(config, tmp_path):
    record_call = 'echo "$MLFLOW_TRACKING_TOKEN $*" >> calls'
    programs = dict.fromkeys(["bin/setsid", "bin/ray"], record_call)
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").write_text("a-test-token\n")
    for text in "--port 5000", "ray start":
        command = find_command(config["head_start_ray_commands"], text)
        assert run_command(command, tmp_path, programs) == 0
    server, head = (tmp_path / "calls").read_text().splitlines()
    assert server.startswith("a-test-token -f nohup python -P -m tuner.tracking.server ")
    assert head.startswith("a-test-token start --head ")
