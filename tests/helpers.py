"""Small synthetic data sets, and a workspace that runs the command line as a subprocess."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

COMMAND = str(Path(sys.executable).with_name("ood-tuner"))
LONG_EPOCHS = 100
SLOW_OBJECTIVE = """
import time

from objectives import Parameter
from objectives.contreg import ContReg


class Slow(ContReg):
    title = "Slow"
    parameters = ContReg.parameters | {"pause": Parameter(0, low=0, high=0)}

    def loss(self, model, batch):
        time.sleep(self.values["pause"])
        return super().loss(model, batch)
"""


def generate_patterns(classes, images_per_class, seed, size=8):
    """Noisy images of one fixed random pattern for each class."""
    templates = np.random.default_rng(0).uniform(60, 195, (20, size, size, 3))
    labels = np.repeat(classes, images_per_class)
    noise = np.random.default_rng(seed).normal(0, 70, (len(labels), size, size, 3))
    return (templates[labels] + noise).clip(0, 255).astype(np.uint8), labels


def write_patterns(directory):
    for seed in 0, 1:
        np.save(directory / f"words-{seed}", np.random.default_rng(seed).normal(size=(4, 16)))
    sets = {"inside": range(4), "outliers": range(4, 16), "unseen": range(16, 20)}
    for seed, (name, classes) in enumerate(sets.items()):
        x_train, y_train = generate_patterns(classes, 600 // len(classes), 2 * seed + 1)
        x_test, y_test = generate_patterns(classes, 240 // len(classes), 2 * seed + 2)
        np.savez(directory / name, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)


def write_image_directory(directory, images, labels=None):
    for index, image in enumerate(images):
        class_directory = directory if labels is None else directory / f"class é {labels[index]}"
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(class_directory / f"{index:04}.PNG")


class CliWorkspace:
    """A working directory with a store in it."""

    def __init__(self, directory, data_directory):
        self.directory, self.data_directory = directory, data_directory
        self.store = directory / "ood-runs"
        self.environment = {}

    @property
    def output(self):
        """What a fixture's command printed. It is a file, so that other processes see it."""
        return (self.directory / "output.txt").read_text(encoding="utf-8")

    @output.setter
    def output(self, text):
        (self.directory / "output.txt").write_text(text, encoding="utf-8")

    def write_study(self, **changes):
        content = {
            "name": "patterns",
            "data": {
                "in_distribution": str(self.data_directory / "inside.npz"),
                "outliers": str(self.data_directory / "outliers.npz"),
                "test_ood": [
                    str(self.data_directory / "outliers.npz"),
                    str(self.data_directory / "unseen.npz"),
                ],
                "validation_fraction": 0.3,
            },
            "model": {"name": "mlp-32", "dropout": 0.1},
            "training": {"epochs": 8, "batch_size": 32, "lr": 0.05, "crop": False, "mirror": False},
            "search": {"trials": 8},
            "objectives": {"cross_entropy": {}, "ce_l1": {}, "contreg": {}, "contrank": {}},
        }
        for key, value in changes.items():
            should_merge = isinstance(value, dict) and key in content and key != "objectives"
            content[key] = content[key] | value if should_merge else value
        path = self.directory / "study.yaml"
        path.write_text(yaml.safe_dump(content, sort_keys=False))
        return path

    def start(self, *arguments, before=()):
        return subprocess.Popen(
            [*before, COMMAND, *map(str, arguments)],
            cwd=self.directory,
            env=os.environ | self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments, status=0, before=()):
        process = self.start(*arguments, before=before)
        try:
            output, errors = process.communicate(timeout=300)
        finally:
            process.kill()
        assert process.returncode == status, output + errors
        assert "Traceback" not in output + errors
        return subprocess.CompletedProcess(arguments, status, output, errors)

    def get_status(self, name="patterns"):
        return json.loads(self.run("status", name, "--json").stdout)

    @property
    def mlflow(self):
        from mlflow import MlflowClient

        default = f"sqlite:///{self.store / 'mlflow.db'}"
        return MlflowClient(self.environment.get("MLFLOW_TRACKING_URI", default))

    def get_runs(self, role=None, objective=None, name="patterns"):
        """Read with MLflow's own client, oldest first."""
        experiment = self.mlflow.get_experiment_by_name(name)
        runs = self.mlflow.search_runs([experiment.experiment_id]) if experiment else []
        return [
            run
            for run in sorted(runs, key=lambda run: run.info.start_time)
            if role in (None, run.data.tags["role"])
            and objective in (None, run.data.tags.get("objective"))
        ]

    def get_metric_history(self, run, metric="val_auroc"):
        history = self.mlflow.get_metric_history(run.info.run_id, metric)
        return sorted((point.step, point.value) for point in history)

    def wait_for_epochs(self, process, ended=0, epochs=2):
        """Wait until `ended` trials have ended, and a running one has trained `epochs` epochs."""

        def has_progressed():
            assert process.poll() is None, process.communicate()
            trials = self.get_runs("trial") if (self.store / "mlflow.db").exists() else []
            running = [run for run in trials if run.info.status == "RUNNING"]
            has_epochs = any(run.data.metrics.get("epoch", 0) >= epochs for run in running)
            return has_epochs and sum("outcome" in run.data.tags for run in trials) >= ended

        wait_until(has_progressed)


def assert_search_complete(workspace):
    """`long_study` has every trial and every epoch exactly once."""
    trials = workspace.get_runs("trial", "contreg")
    assert [run.info.run_name for run in trials] == [f"contreg-{n:03}" for n in range(4)]
    assert len({run.data.params["lambda"] for run in trials}) == 4
    assert {run.info.status for run in workspace.get_runs()} == {"FINISHED"}
    assert len(workspace.get_runs()) == 2 + 1 + 4
    for run in workspace.get_runs("trial"):
        assert run.data.tags["outcome"] == "completed"
        assert [step for step, _ in workspace.get_metric_history(run)] == list(
            range(1, LONG_EPOCHS + 1)
        )


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result
