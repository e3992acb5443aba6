"""The command line on a real GPU: a search that is killed and resumed, and what follows it."""

import csv

import numpy as np
import pytest
from helpers import write_image_directory

pytestmark = pytest.mark.gpu

EPOCH_COUNT = 80
TRIAL_COUNT = 8


def test_killed_search_resumes_then_exports_trains_and_scores(workspace):
    study = workspace.write_study(
        model={"name": "wrn-10-1"},
        training={"epochs": EPOCH_COUNT, "batch_size": 16},
        search={"trials": TRIAL_COUNT},
        objectives=["contreg", "contrank"],
        detectors="all",
    )
    with workspace.start("search", study) as process:
        try:
            workspace.wait_for_epochs(process, ended=2, epochs=12)
        finally:
            process.kill()
    assert workspace.get_status()["state"] == "stopped"

    assert "on GPU" in workspace.run("search", study).stdout
    assert {run.info.status for run in workspace.get_runs()} == {"FINISHED"}
    trials = workspace.get_runs("trial", "contreg") + workspace.get_runs("trial", "contrank")
    assert len(trials) == 2 * TRIAL_COUNT
    for run in trials:
        assert run.data.tags["outcome"] in ("completed", "pruned")
        assert run.data.tags["device"].startswith("cuda")
        assert run.data.metrics["images_per_second"] > 0
        assert run.data.metrics["peak_memory_bytes"] > 0
        epoch_count = int(run.data.metrics["epoch"])
        assert [step for step, _ in workspace.get_metric_history(run)] == list(
            range(1, epoch_count + 1)
        )
    assert any(run.data.tags["step_mode"].endswith("cuda_graph") for run in trials)
    assert max(run.data.metrics["concurrent_trials"] for run in trials) > 1

    workspace.run("export", "patterns", "-o", "configs")
    workspace.run("train", "configs/contreg.yaml", "--seeds", 2, "--set", "detectors=null")
    finals = workspace.get_runs("final")
    assert len(finals) == 2
    assert all(run.data.metrics["test_accuracy"] > 0.9 for run in finals)

    for name in "inside", "outliers":
        write_image_directory(
            workspace.directory / name, np.load(workspace.data_directory / f"{name}.npz")["x_test"]
        )
    workspace.run("score", "configs/contreg", "inside", "outliers", "-o", "scores.csv")
    with (workspace.directory / "scores.csv").open(encoding="utf-8") as file:
        is_ood = np.array([row["verdict"] == "ood" for row in csv.DictReader(file)])
    inside_rate, outlier_rate = is_ood.reshape(2, -1).mean(1)
    assert inside_rate < 0.2
    assert outlier_rate > 0.7
