"""Trials that raise or diverge, full disks, random kills and concurrent searches."""

import contextlib
import functools
import random
import signal
import time

import psutil
import pytest
import safetensors
from helpers import SLOW_OBJECTIVE, assert_search_complete, wait_until
from machines import Machine
from tracking_helpers import create_store

from tuner import api
from tuner.redaction import redact_secrets

SECRET = "s3cr3t/and+more"
FAULTY_OBJECTIVE = """
import os

import torch

from objectives.contreg import ContReg


class {class_name}(ContReg):
    def loss(self, model, batch):
        if self.values["lambda"] != -1 or {fails_published_values}:
            {statement}
        return super().loss(model, batch)
"""


def write_faulty_objective(workspace, name, statement, fails_published_values=False):
    """Write `name`.py, whose loss runs `statement` in every trial after the first."""
    source = FAULTY_OBJECTIVE.format(
        class_name=name.title(), statement=statement, fails_published_values=fails_published_values
    )
    (workspace.directory / f"{name}.py").write_text(source)
    return f"{name}.py"


def test_trials_that_raise_run_out_of_memory_or_diverge_do_not_stop_the_search(
    workspace, monkeypatch
):
    monkeypatch.setenv("LAB_API_TOKEN", SECRET)
    create_store(workspace.store)
    statements = {
        "raising": 'raise KeyError(os.environ["LAB_API_TOKEN"])',
        "allocating": "torch.empty(2**50)",
        "diverging": "return super().loss(model, batch) * torch.nan",
    }
    study = workspace.write_study(
        code=[write_faulty_objective(workspace, *item) for item in statements.items()],
        objectives=list(statements),
        search={"trials": 2, "early_stopping": False},
        training={"epochs": 4},
    )
    messages, watcher = [], api.Watcher()
    watcher.on_message = messages.append
    api.search(study, store=workspace.store, watcher=watcher)

    (progress,) = api.status(store=workspace.store)
    for objective, outcome, reason in (
        ("raising", "failed", "KeyError: '***'"),
        ("allocating", "failed", "allocate memory"),
        ("diverging", "diverged", "not finite"),
    ):
        published_run, faulty_run = workspace.get_runs("trial", objective)
        assert progress.winners[objective].run_id == published_run.info.run_id
        assert progress.winners[objective].test_metrics
        assert faulty_run.data.tags["outcome"] == outcome
        assert reason in faulty_run.data.tags["reason"]
        assert not workspace.get_metric_history(faulty_run)
    output = "\n".join(messages)
    assert "the same command tries them again" in output
    stored = b"".join(path.read_bytes() for path in workspace.store.rglob("*") if path.is_file())
    assert SECRET.encode() not in stored + output.encode()


@pytest.mark.slow
def test_a_search_whose_trials_all_fail_stops_and_resumes_once_fixed(workspace):
    code = write_faulty_objective(workspace, "faulty", "1 / 0", fails_published_values=True)
    search = {"trials": 12, "min_accuracy": 0}
    study = workspace.write_study(code=code, objectives=["faulty"], search=search)
    errors = workspace.run("search", study, status=1).stderr
    assert "keep failing" in errors
    assert "ZeroDivisionError" in errors
    assert 5 <= len(workspace.get_runs("trial", "faulty")) < 12

    write_faulty_objective(workspace, "faulty", "pass")
    workspace.run("search", study)
    outcomes = [run.data.tags["outcome"] for run in workspace.get_runs("trial", "faulty")]
    assert len(outcomes) == 12
    assert set(outcomes) == {"completed", "pruned"}


@pytest.mark.parametrize(
    "uri",
    [
        "postgresql://me:{}@127.0.0.1:{}/runs",
        "postgresql://127.0.0.1:{1}/runs?password={0}",
        "http://me:{}@127.0.0.1:{}",
    ],
)
def test_a_password_is_redacted_from_messages(monkeypatch, uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.format("p%40ssword", 1))
    assert "ssword" not in redact_secrets("cannot log in with p@ssword")
    assert redact_secrets(f"no answer from {uri.format('x@y', 2)} today") == (
        f"no answer from {uri.format('***', 2)} today"
    )


def test_unwritable_checkpoint_storage_is_refused_before_training(workspace, monkeypatch):
    blocking_path = workspace.directory / "checkpoints"
    blocking_path.write_text("a file instead of the directory")
    monkeypatch.setenv("OOD_TUNER_CHECKPOINTS", str(blocking_path))
    with pytest.raises(api.BadInput, match="OOD_TUNER_CHECKPOINTS"):
        api.search(workspace.write_study(), store=workspace.store)


@pytest.mark.slow
@pytest.mark.parametrize("stores", [("one", "one"), ("one", "other")])
def test_the_second_of_two_concurrent_searches_of_a_study_is_refused(workspace, long_study, stores):
    workspace.environment = {"MLFLOW_TRACKING_URI": create_store(workspace.directory / "team").uri}
    searches = [workspace.start("search", long_study, "--store", store) for store in stores]
    outputs = [search.communicate(timeout=200) for search in searches]
    assert sorted(search.returncode for search in searches) == [0, 2], outputs
    assert_search_complete(workspace)


@pytest.mark.slow
def test_twenty_sigkills_at_random_times_lose_and_repeat_nothing(workspace):
    (workspace.directory / "slow.py").write_text(SLOW_OBJECTIVE)
    study = workspace.write_study(
        code="slow.py", objectives={"slow": {"pause": 0.05}}, search={"trials": 32}
    )

    def count_epochs():
        runs = workspace.get_runs("trial") if (workspace.store / "mlflow.db").exists() else []
        return sum(run.data.metrics.get("epoch", 0) for run in runs)

    def has_more_epochs(epoch_count):
        return count_epochs() > epoch_count

    def list_process_names():
        return set(machine.run_command("ps", "-e", "-o", "comm=").split())

    with Machine(workspace.data_directory) as machine:
        idle_process_names = list_process_names()
        rng = random.Random(0)
        for kill_index in range(20):
            with machine.start("search", study, "--store", workspace.store) as launcher:
                # Half of the kills hit start-up and half hit training, at any machine speed.
                if kill_index % 2:
                    wait_until(functools.partial(has_more_epochs, count_epochs()))
                    time.sleep(rng.uniform(0, 5))
                else:
                    time.sleep(rng.uniform(1, 10))
                (driver,) = psutil.Process(launcher.pid).children()
                driver.send_signal(signal.SIGKILL)
            wait_until(lambda: list_process_names() <= idle_process_names, 15)
    assert 0 < workspace.get_status()["objectives"]["slow"]["ended"] < 32
    workspace.run("search", study)
    trials = workspace.get_runs("trial", "slow")
    assert [run.info.run_name for run in trials] == [f"slow-{number:03}" for number in range(32)]
    assert len({run.data.params["lambda"] for run in trials}) == 32
    assert [run.info.status for run in workspace.get_runs()] == ["FINISHED"] * (2 + 1 + 32)
    for run in trials:
        epoch_count = {"completed": 8, "pruned": 4}[run.data.tags["outcome"]]
        steps = [step for step, _ in workspace.get_metric_history(run)]
        assert steps == list(range(1, epoch_count + 1))
    assert not list(workspace.store.rglob("*.draft"))


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["OOD_TUNER_CHECKPOINTS", "OOD_TUNER_STORE"])
def test_a_full_disk_leaves_intact_checkpoints_and_a_clear_message(data_directory, variable):
    with Machine(data_directory, **{variable: "/mnt/disk"}) as machine:
        machine.run_command("mount", "--mkdir", "-t", "tmpfs", "-o", "size=20m", "none", "disk")
        (machine.directory / "slow.py").write_text(SLOW_OBJECTIVE)
        machine.write_study(
            code="slow.py",
            objectives={"slow": {"pause": 0.02}},
            search={"trials": 2},
            training={"epochs": 30},
        )
        disk = machine.directory / "disk"
        with machine.start("search", "study.yaml") as search:
            wait_until(lambda: len(list(disk.rglob("*.safetensors"))) == 3)
            with (disk / "filler").open("wb", buffering=0) as filler:
                while search.poll() is None:
                    with contextlib.suppress(OSError):
                        filler.write(bytes(2**20))
                    time.sleep(0.01)
            errors = search.communicate()[1]
        assert search.returncode == 1
        assert "Traceback" not in errors
        assert "is intact" in errors
        assert "No space left" in errors or "disk is full" in errors
        checkpoints = list(disk.rglob("*.safetensors"))
        assert len(checkpoints) == 3
        assert all(safetensors.deserialize(path.read_bytes()) for path in checkpoints)
        (disk / "filler").unlink()
        assert "finished, 3 of 3 trials" in machine.run("search", "study.yaml").stdout
