"""Searches that are killed, interrupted or lose a worker, and then resume."""

import contextlib
import signal
import sqlite3
from types import SimpleNamespace

import psutil
import pytest
from helpers import CliWorkspace, assert_search_complete, wait_until
from tracking_helpers import create_store, hold_read_transaction

from tuner import api
from tuner.config.loader import load_study
from tuner.data.loaders import DeviceData
from tuner.data.splits import prepare_data
from tuner.device import Device
from tuner.training.trainer import Trainer

EPOCH_COUNT = 30
TRIAL_COUNT = 3
# The trial with the published λ trains slowly while the file exists. The others end quickly.
SLOW_TRIAL = "throttled-000"
THROTTLED_OBJECTIVE = """
import os
import time

from objectives.contreg import ContReg


class Throttled(ContReg):
    def loss(self, model, batch):
        if self.values["lambda"] == -1 and os.path.exists({throttle_path!r}):
            time.sleep(0.1)
        return super().loss(model, batch)
"""


@contextlib.contextmanager
def start_search(workspace, study):
    with workspace.start("search", study) as process:
        try:
            yield process
        finally:
            process.kill()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for_slow_trial(workspace, process):
    """Return the worker of `process` that has reported an epoch of the slow trial."""

    def find_worker():
        assert process.poll() is None, process.communicate()
        for run in workspace.get_runs("trial", "throttled"):
            if run.info.run_name == SLOW_TRIAL and run.data.metrics:
                children = psutil.Process(process.pid).children(recursive=True)
                workers = {str(child.pid): child for child in children}
                return workers.get(run.data.tags.get("worker"))
        return None

    return wait_until(find_worker)


@pytest.fixture(scope="module")
def disrupted_search(tmp_path_factory, data_directory):
    """One search in three commands: it gets SIGKILL, then SIGTERM, and then loses a worker."""
    workspace = CliWorkspace(tmp_path_factory.mktemp("disrupted"), data_directory)
    create_store(workspace.store)
    throttle_path = workspace.directory / "throttle"
    throttle_path.touch()
    source = THROTTLED_OBJECTIVE.format(throttle_path=str(throttle_path))
    (workspace.directory / "throttled.py").write_text(source)
    study = workspace.write_study(
        code="throttled.py",
        objectives=["throttled"],
        search={"trials": TRIAL_COUNT, "early_stopping": False},
        training={"epochs": EPOCH_COUNT, "batch_size": 128},
    )
    observed = SimpleNamespace(workspace=workspace, study=study)

    with start_search(workspace, study) as process:
        wait_for_slow_trial(workspace, process)
        wait_until(lambda: any("outcome" in run.data.tags for run in workspace.get_runs("trial")))
        (observed.running_progress,) = api.status(store=workspace.store)
        observed.children = psutil.Process(process.pid).children(recursive=True)
    (observed.killed_progress,) = api.status(store=workspace.store)

    with start_search(workspace, study) as process:
        wait_for_slow_trial(workspace, process)
        process.terminate()
        observed.sigterm_output = "".join(process.communicate(timeout=30))
    observed.sigterm_status = process.returncode
    observed.sigterm_runs = workspace.get_runs()
    page_path = api.report("patterns", workspace.directory / "report", store=workspace.store)
    observed.sigterm_page = page_path.read_text(encoding="utf-8")

    with start_search(workspace, study) as process:
        wait_for_slow_trial(workspace, process).kill()
        throttle_path.unlink()
        observed.last_output = "".join(process.communicate(timeout=200))
    assert process.returncode == 0, observed.last_output
    return observed


def test_sigkill_shows_as_stopped_and_leaves_no_process(disrupted_search):
    assert disrupted_search.running_progress.state == "running"
    assert disrupted_search.killed_progress.state == "stopped"
    assert disrupted_search.children
    assert not any(map(is_alive, disrupted_search.children))


def test_sigterm_marks_trials_interrupted_and_says_how_to_resume(disrupted_search):
    assert disrupted_search.sigterm_status == 130
    assert "same command" in disrupted_search.sigterm_output
    assert "Traceback" not in disrupted_search.sigterm_output
    runs = {run.info.run_name: run for run in disrupted_search.sigterm_runs}
    assert not {"RUNNING", "SCHEDULED"} & {run.info.status for run in runs.values()}
    assert runs[SLOW_TRIAL].data.tags["outcome"] == "interrupted"
    assert "not finished" in disrupted_search.sigterm_page


def test_a_killed_worker_costs_no_trial(disrupted_search):
    assert f"{SLOW_TRIAL} lost its worker" in disrupted_search.last_output
    outcomes = [run.data.tags["outcome"] for run in disrupted_search.workspace.get_runs("trial")]
    assert outcomes == ["completed"] * (1 + TRIAL_COUNT)


def test_no_trial_or_epoch_is_lost_or_repeated(disrupted_search):
    workspace = disrupted_search.workspace
    trials = workspace.get_runs("trial", "throttled")
    expected_names = [f"throttled-{number:03}" for number in range(TRIAL_COUNT)]
    assert [run.info.run_name for run in trials] == expected_names
    assert len({run.data.params["lambda"] for run in trials}) == TRIAL_COUNT
    assert {run.info.status for run in workspace.get_runs()} == {"FINISHED"}
    for run in workspace.get_runs("trial"):
        steps = [step for step, _ in workspace.get_metric_history(run)]
        assert steps == list(range(1, EPOCH_COUNT + 1))


def test_a_resumed_trial_has_the_metrics_of_an_uninterrupted_one(disrupted_search):
    run = disrupted_search.workspace.get_runs("trial", "throttled")[0]
    if not run.data.tags["device"].startswith("cpu"):
        pytest.skip("only training on a CPU is bitwise reproducible")
    study = load_study(disrupted_search.study)
    values = {name: float(run.data.params[name]) for name in study.get_space("throttled")}
    data = DeviceData(prepare_data(study)[0], Device.select(gpu=False))
    trainer = Trainer(study.create_recipe("throttled", values), data)
    while not trainer.is_finished:
        trainer.run_epoch()
    expected_history = [(epoch.number, epoch.auroc) for epoch in trainer.history]
    assert disrupted_search.workspace.get_metric_history(run) == expected_history


@pytest.mark.slow
def test_a_search_resumes_after_sigint(workspace, long_study):
    with start_search(workspace, long_study) as process:
        workspace.wait_for_epochs(process)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=30)
    assert process.returncode == 130
    assert "Traceback" not in errors
    workspace.run("search", long_study)
    assert_search_complete(workspace)


@pytest.mark.slow
def test_training_continues_while_the_mlflow_database_is_locked(workspace, long_study):
    with start_search(workspace, long_study) as process:
        workspace.wait_for_epochs(process)
        path = workspace.store / "mlflow.db"
        with contextlib.closing(sqlite3.connect(path, timeout=30)) as connection:
            connection.execute("BEGIN EXCLUSIVE")
            completion_lines = (line for line in process.stdout if " completed " in line)
            assert len([next(completion_lines) for _ in range(4)]) == 4
            assert "another process" in workspace.run("search", long_study, status=2).stderr
        process.communicate(timeout=200)
    assert process.returncode == 0
    assert_search_complete(workspace)


@pytest.mark.slow
def test_a_search_outlasts_a_long_read_transaction_on_its_record(workspace, long_study):
    with start_search(workspace, long_study) as process:
        workspace.wait_for_epochs(process)
        (path,) = workspace.store.glob("studies/*/search/record.db")
        with hold_read_transaction(path):
            assert any(f"lock on {path}" in line for line in process.stderr)
        process.communicate(timeout=200)
    assert process.returncode == 0
    assert_search_complete(workspace)


@pytest.mark.slow
def test_a_lost_mlflow_database_is_rebuilt_from_the_record(search_copy):
    def get_trial_metrics():
        return {run.info.run_name: run.data.metrics for run in search_copy.get_runs("trial")}

    expected_metrics = get_trial_metrics()
    uri = f"sqlite:///{search_copy.directory / 'elsewhere.db'}"
    search_copy.environment = {"MLFLOW_TRACKING_URI": uri}
    search_copy.run("search", search_copy.write_study())
    assert get_trial_metrics() == expected_metrics
