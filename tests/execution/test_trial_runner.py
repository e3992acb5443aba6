"""A trial on a worker: when it writes checkpoints, what it reports, and what it resumes from."""

import json
import tarfile
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from training_helpers import create_recipe_and_data, register_objective

from objectives.contreg import ContReg
from tuner.config.loader import load_recipe
from tuner.data.loaders import DeviceData
from tuner.data.splits import prepare_data
from tuner.device import Device
from tuner.execution import trial_runner
from tuner.execution.trial_runner import TrialRunner, WorkerContext
from tuner.search.messages import TrialRequest
from tuner.storage.checkpoint_storage import CHECKPOINT_FILE, CheckpointStorage
from tuner.training import step
from tuner.training.calibration import Calibration
from tuner.training.checkpoint import Checkpoint
from tuner.training.step import StepMode
from tuner.training.trial_group import TrialGroup

CPU = Device(torch.device("cpu"), torch.float32)
FORMAT_1 = Path(__file__).parents[1] / "fixtures/format1"


class RecordingCheckpoints(CheckpointStorage):
    def __init__(self, root):
        super().__init__(str(root))
        self.saved_epochs, self.may_write = [], threading.Event()
        self.may_write.set()

    def write_file(self, key, name, content):
        assert self.may_write.wait(timeout=60)
        super().write_file(key, name, content)
        self.saved_epochs.append(len(Checkpoint.deserialize(content).history))


class RunnerHarness:
    def __init__(self, recipe, data, directory, **job_fields):
        self.checkpoints = RecordingCheckpoints(directory / "checkpoints")
        self.context = WorkerContext(self.checkpoints, lambda request: data, load_test_data=None)
        self.runner = TrialRunner(TrialRequest("key", recipe, "data", **job_fields), self.context)
        self.group = TrialGroup(CPU)
        self.group.add(self.runner)

    @property
    def epochs(self):
        return [epoch for result in self.context.results for epoch in result.epochs]

    def run_until(self, condition=lambda: False):
        while self.group.members and not condition():
            self.group.advance()


@pytest.fixture
def create_harness(workspace):
    def create_job_harness(objective="contreg", **job_fields):
        recipe, data = create_recipe_and_data(workspace, objective, CPU, model="mlp-32", epochs=6)
        return RunnerHarness(recipe, data, workspace.directory, **job_fields)

    return create_job_harness


def test_short_epochs_are_saved_only_at_rungs_and_at_the_end(create_harness, monkeypatch):
    monkeypatch.setattr(trial_runner, "MIN_CHECKPOINT_INTERVAL_SECONDS", 3600)
    harness = create_harness(rungs=frozenset({2}))
    harness.run_until(lambda: harness.runner.awaits_decision)
    assert harness.checkpoints.saved_epochs == [2]
    for _ in range(100):
        harness.group.advance()
    assert len(harness.epochs) == 2
    harness.runner.awaits_decision = False
    harness.run_until()
    assert harness.checkpoints.saved_epochs == [2, 6]
    assert harness.context.results[-1].outcome == "completed"


def test_training_continues_during_a_slow_write_and_completion_waits(create_harness, monkeypatch):
    monkeypatch.setattr(trial_runner, "MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
    harness = create_harness()
    harness.checkpoints.may_write.clear()
    harness.run_until(lambda: len(harness.epochs) == 5)
    for _ in range(100):
        harness.group.advance()
    assert not harness.checkpoints.saved_epochs
    assert not any(result.outcome for result in harness.context.results)
    harness.checkpoints.may_write.set()
    harness.run_until()
    assert harness.checkpoints.saved_epochs == [1, 6]


def test_evicted_trial_resumes_to_the_same_losses(create_harness):
    evicted = create_harness()
    evicted.run_until(lambda: evicted.epochs)
    evicted.runner.should_evict = True
    evicted.run_until()
    assert evicted.context.results[-1].is_evicted
    assert evicted.checkpoints.saved_epochs[-1] == len(evicted.epochs) < 6
    resumed = create_harness()
    resumed.run_until()
    resumed.checkpoints.delete_directory("key")
    uninterrupted = create_harness()
    uninterrupted.run_until()
    assert resumed.epochs[0] == evicted.epochs[0]
    assert [x.loss for x in resumed.epochs] == [x.loss for x in uninterrupted.epochs]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("injected"), RuntimeError("injected")])
def test_error_in_a_faster_mode_retries_eagerly_and_reports_why(create_harness, monkeypatch, error):
    def raise_error(body, inputs):
        raise error

    calibration = Calibration(StepMode(compiled=True), trial_limit=1)
    monkeypatch.setattr(trial_runner, "calibrate", lambda *arguments: calibration)
    monkeypatch.setattr(step, "_compile_forward", lambda: raise_error)
    harness = create_harness()
    harness.run_until()
    result = harness.context.results[-1]
    assert result.outcome == "completed"
    assert result.tags["step_mode"] == "eager"
    assert f"{type(error).__name__}: injected" in result.tags["step_mode_reason"]
    assert "contreg uses the eager step" in harness.context.messages[0]


def test_values_read_by_equip_get_their_own_calibration(create_harness):
    class Copying(ContReg):
        def equip(self, model, problem):
            self.is_enabled = self.values["lambda"] < 0

    harness = create_harness(register_objective(Copying))
    request = harness.runner.request
    for key, values in enumerate([{"lambda": 0}, {"lambda": 0, "lr": 0.01}]):
        other_job = replace(request, key=str(key), recipe=request.recipe.replace_values(values))
        harness.group.add(TrialRunner(other_job, harness.context))
    harness.run_until()
    (calibrations,) = harness.context.calibrations.values()
    assert [dict(values) for values in calibrations] == [{"lambda": -1}, {"lambda": 0}]


def test_format_1_checkpoint_resumes_to_its_recorded_losses(workspace):
    stored = json.loads((FORMAT_1 / "checkpoint.json").read_text())
    for name in "inside.npz", "outliers.npz", "unseen.npz":
        (workspace.directory / name).symlink_to(workspace.data_directory / name)
    (workspace.directory / "recipe.yaml").write_text(yaml.safe_dump(stored["recipe"]))
    recipe = load_recipe(workspace.directory / "recipe.yaml")
    with tarfile.open(FORMAT_1 / "checkpoint.tar.xz") as archive:
        archive.extract(CHECKPOINT_FILE, workspace.directory / "checkpoints/key", filter="data")
    harness = RunnerHarness(recipe, DeviceData(prepare_data(recipe)[0], CPU), workspace.directory)
    harness.run_until()
    assert [epoch.loss for epoch in harness.epochs] == pytest.approx(stored["losses"], abs=1e-4)
    # Format 1 stored no throughput, which tells restored epochs from newly trained ones.
    restored_count = sum(epoch.images_per_second is None for epoch in harness.epochs)
    assert restored_count == stored["checkpoint_epoch"]
