"""Searches whose workers train several trials at once, on real Ray."""

import re

import pytest
import ray
from helpers import SLOW_OBJECTIVE

from tuner import api
from tuner.execution import cluster


class MessageCollector(api.Watcher):
    def __init__(self):
        self.messages = []

    def on_message(self, message):
        self.messages.append(message)


@pytest.fixture
def run_search(workspace):
    def run(study, worker_count, overrides=()):
        watcher = MessageCollector()
        if not ray.is_initialized():
            ray.init("local", num_cpus=worker_count, num_gpus=0, log_to_driver=False)
        api.search(study, overrides, store=workspace.store, watcher=watcher)
        return watcher.messages

    with cluster.isolate_local_ray():
        yield run
        ray.shutdown()


def test_trials_that_share_a_worker_equal_trials_alone(workspace, run_search):
    study = workspace.write_study(
        objectives=["contreg"], training={"epochs": 16}, search={"trials": 6}
    )
    run_search(study, 1, ["name=alone"])
    messages = run_search(study, 1, ["name=shared", "resources.trials_per_worker=4"])
    assert "Running up to 4 at a time, on CPU." in messages
    alone, shared = (workspace.get_runs("trial", name=name) for name in ("alone", "shared"))
    assert {run.data.tags["outcome"] for run in shared} == {"completed", "pruned"}
    assert len(shared) == 1 + 6
    for expected, actual in zip(alone, shared, strict=True):
        expected_losses = workspace.get_metric_history(expected, "train_loss")
        assert workspace.get_metric_history(actual, "train_loss") == expected_losses
        assert actual.data.tags["step_mode"] == "eager"
        assert actual.data.metrics["images_per_second"] > 0
        assert actual.data.metrics["peak_memory_bytes"] > 10**8
    histories = [workspace.get_metric_history(run, "concurrent_trials") for run in shared]
    assert max(count for history in histories for _, count in history) > 2


@pytest.mark.slow
def test_trial_that_kills_a_shared_worker_fails_alone(workspace, run_search):
    crash = 'if self.values["lambda"] == -1: os._exit(1)'
    source = SLOW_OBJECTIVE.replace('time.sleep(self.values["pause"])', crash)
    (workspace.directory / "crashing.py").write_text(f"import os\n{source}")
    study = workspace.write_study(
        code="crashing.py",
        objectives=["contreg", "crashing"],
        training={"epochs": 30},
        search={"trials": 2, "early_stopping": False, "min_accuracy": 0},
        resources={"trials_per_worker": 3},
    )
    messages = run_search(study, 1)
    assert any(re.match("contreg-000 lost its worker.*SIGKILL", message) for message in messages)
    runs = {run.info.run_name: run for run in workspace.get_runs("trial")}
    assert "its worker died" in runs.pop("crashing-000").data.tags["reason"]
    assert [run.data.tags["outcome"] for run in runs.values()] == ["completed"] * 3


@pytest.mark.slow
def test_trial_moves_from_a_shared_worker_to_an_idle_one(workspace, run_search):
    """Workers take tasks in turn, so each gets the two trials of one objective."""
    (workspace.directory / "slow.py").write_text(SLOW_OBJECTIVE)
    (workspace.directory / "quick.py").write_text(SLOW_OBJECTIVE)
    study = workspace.write_study(
        code=["slow.py", "quick.py"],
        objectives={"slow": {"pause": 0.03}, "quick": {"pause": 0.003}},
        training={"epochs": 40},
        search={"trials": 2, "early_stopping": False, "min_accuracy": 0},
        resources={"trials_per_worker": 4},
    )
    run_search(study, 2)
    slow_runs = workspace.get_runs("trial", "slow")
    assert len({run.data.tags["worker"] for run in slow_runs}) == 2
    for run in slow_runs:
        assert [step for step, _ in workspace.get_metric_history(run)] == list(range(1, 41))
        assert run.data.metrics["concurrent_trials"] == 1
