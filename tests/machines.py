"""Machines made of Linux namespaces, with no route out. Each has its own processes and /mnt."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import CliWorkspace, wait_until

USER_NAMESPACE_OPTIONS = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
TOKEN = "a-token-for-the-test-cluster"
PYTHON = sys.executable


class Machine(CliWorkspace):
    """Its home and working directory is /mnt, which the test sees at `directory`."""

    def __init__(self, data_directory, **environment):
        unshare = ["unshare", *USER_NAMESPACE_OPTIONS, "--net", "--mount", "--pid"]
        unshare += ["--mount-proc", "--kill-child"]
        setup = "mount -t tmpfs none /mnt && mount -t tmpfs none /dev/shm && ip link set lo up"
        if subprocess.run([*unshare, "bash", "-c", setup]).returncode:
            pytest.skip("needs iproute2, and permission to create namespaces")
        self._unshare_process = subprocess.Popen(
            [*unshare, "bash", "-c", f"{setup} && echo && while :; do sleep 1000 & wait; done"],
            stdout=subprocess.PIPE,
        )
        with self._unshare_process.stdout:
            assert self._unshare_process.stdout.readline()
        (self._init_process,) = psutil.Process(self._unshare_process.pid).children()
        self.pid = self._init_process.pid
        super().__init__(Path(f"/proc/{self.pid}/root/mnt"), data_directory)
        user_options = ["--user", "--preserve-credentials"] if USER_NAMESPACE_OPTIONS else []
        self._command_prefix = ["nsenter", f"--target={self.pid}", *user_options]
        self._command_prefix += ["--net", "--mount", "--pid", "env", "--chdir=/mnt"]
        self.environment = {
            "HOME": "/mnt",
            "TMPDIR": "/mnt",
            "PATH": f"{Path(PYTHON).parent}:{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": TOKEN,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",
            **environment,
        }
        self._daemons = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_node()

    def kill_node(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._init_process.kill()
        for process in [*self._daemons, self._unshare_process]:
            process.wait()

    def start(self, *arguments, before=()):
        return super().start(*arguments, before=[*self._command_prefix, *before])

    def run_command(self, *command):
        result = subprocess.run(
            [*self._command_prefix, *map(str, command)],
            env=os.environ | self.environment,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def start_daemon(self, name, *command, **environment):
        with (self.directory / f"{name}.log").open("ab") as log:
            environment = os.environ | self.environment | environment
            command = [*self._command_prefix, *map(str, command)]
            self._daemons.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))

    def wait_for_port(self, port):
        wait_until(lambda: f":{port} " in self.run_command("ss", "-Hltn"))

    def start_ray(self, address, *options, **environment):
        node_options = ["--object-store-memory=200000000", f"--node-ip-address={address}"]
        self.start_daemon("ray", "ray", "start", "--block", *node_options, *options, **environment)
        log = self.directory / "ray.log"
        wait_until(lambda: "Ray runtime started" in log.read_text())

    def connect_bridge(self, host, address):
        """`host` is a machine with the bridge `lan`."""
        interface = f"to{self.pid}"
        veth_pair = [
            interface,
            "netns",
            host.pid,
            "type",
            "veth",
            "peer",
            "eth0",
            "netns",
            self.pid,
        ]
        subprocess.run(["ip", "link", "add", *map(str, veth_pair)], check=True)
        host.run_command("ip", "link", "set", interface, "master", "lan", "up")
        self.run_command("ip", "address", "add", f"{address}/24", "dev", "eth0")
        self.run_command("ip", "link", "set", "eth0", "up")
