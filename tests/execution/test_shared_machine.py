"""A local search under the limits of Slurm, containers and shared servers."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import CliWorkspace

from tuner import api
from tuner.execution import scratch
from tuner.execution.scratch import ScratchDirectory


@pytest.fixture
def short_directory():
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="") as directory:
        yield Path(directory)


@pytest.fixture
def scratch_parent(short_directory, monkeypatch):
    monkeypatch.delenv("RAY_TMPDIR", raising=False)
    monkeypatch.delenv("TMPDIR", raising=False)
    monkeypatch.setattr(scratch, "FALLBACK_PARENTS", [short_directory])
    return short_directory


@pytest.fixture(scope="module")
def restricted_search(tmp_path_factory, data_directory):
    """One search with every restriction, since each start of Ray and torch takes seconds."""
    if not (shutil.which("strace") and shutil.which("taskset")):
        pytest.skip("needs strace and taskset")
    workspace = CliWorkspace(tmp_path_factory.mktemp("restricted"), data_directory)
    for module in "objectives", "tuner", "torch":
        (workspace.directory / f"{module}.py").write_text("raise ImportError('shadowed')")
    long_directory = workspace.directory / ("job-" + "1" * 100)
    long_directory.mkdir()
    workspace.environment = {
        "TMPDIR": str(long_directory),
        "HOME": "/proc/no-home",  # Not even root can create it.
        "CUDA_VISIBLE_DEVICES": "-1",
    }
    prefix = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    prefix += ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind,sendto", "-o", "calls"]
    study = workspace.write_study(objectives=["contreg"], search={"trials": 1})
    workspace.output = workspace.run("search", study, before=prefix).stdout
    workspace.system_calls = (workspace.directory / "calls").read_text()
    return workspace


def test_search_runs_with_shadowing_modules_a_long_tmpdir_and_no_home(restricted_search):
    assert [run.data.tags["outcome"] for run in restricted_search.get_runs("trial")] == [
        "completed"
    ] * 2
    assert "lost its worker" not in restricted_search.output


def test_search_uses_only_the_allowed_core(restricted_search):
    assert "Running up to 1 at a time, on CPU." in restricted_search.output


def test_search_uses_no_address_but_loopback(restricted_search):
    pattern = r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"'
    addresses = set(re.findall(pattern, restricted_search.system_calls))
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_search_removes_the_temporary_directory_of_ray(restricted_search):
    pattern = r'sun_path="([^"]+)/ray/session_'
    (directory,) = set(re.findall(pattern, restricted_search.system_calls))
    assert not Path(directory).exists()


def test_unsatisfiable_request_is_refused_before_anything_is_stored(workspace):
    study = workspace.write_study(resources={"cpus": 4096})
    with pytest.raises(api.BadInput, match=r"Lower resources\.cpus"):
        api.search(study, store=workspace.store)
    assert not workspace.store.exists()


def test_scratch_directory_is_private_and_prefers_tmpdir(scratch_parent, monkeypatch):
    (scratch_parent / "a").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch_parent / "a"))
    with ScratchDirectory() as directory:
        assert directory.path.parent == scratch_parent / "a"
        assert directory.path.stat().st_mode & 0o777 == 0o700
    assert not directory.path.exists()


@pytest.mark.parametrize("unusable_path", ["/proc/no", "/dev/null"])
def test_unwritable_tmpdir_is_skipped(scratch_parent, monkeypatch, unusable_path):
    monkeypatch.setenv("TMPDIR", unusable_path)
    with ScratchDirectory() as directory:
        assert directory.path.parent == scratch_parent
    monkeypatch.setattr(scratch, "FALLBACK_PARENTS", [])
    with pytest.raises(api.BadInput, match=f"in {unusable_path}. Set RAY_TMPDIR"):
        ScratchDirectory()


def test_directory_of_a_process_is_removed_only_after_it_is_killed(scratch_parent):
    script = f"""
from tuner.execution import scratch
scratch.FALLBACK_PARENTS = [{str(scratch_parent)!r}]
directory = scratch.ScratchDirectory()
print(directory.path, flush=True)
input()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as process:
        directory = Path(process.stdout.readline().strip())
        with ScratchDirectory():
            assert directory.parent == scratch_parent
            assert directory.exists()
        process.kill()
    with ScratchDirectory():
        assert not directory.exists()


def test_directories_of_other_users_hosts_and_programs_are_kept(scratch_parent, monkeypatch):
    (scratch_parent / "ood-runs").mkdir()
    with ScratchDirectory() as abandoned:
        abandoned.should_keep = True
    for module, name, value in (os, "getuid", os.getuid() + 1), (socket, "gethostname", "other"):
        with monkeypatch.context() as patch:
            patch.setattr(module, name, lambda value=value: value)
            with ScratchDirectory():
                assert abandoned.path.exists()
    with ScratchDirectory() as current:
        assert set(scratch_parent.iterdir()) == {scratch_parent / "ood-runs", current.path}
