"""A search on a detector's score, with data that exceeds the memory limit."""

import csv

import numpy as np

from tuner import api


def test_workers_stream_mapped_data_and_the_export_keeps_the_detector(workspace, monkeypatch):
    root, store = workspace.directory, workspace.store
    monkeypatch.setenv("OOD_TUNER_DATA", str(root / "cache"))
    monkeypatch.setattr("tuner.data.images.MAX_DATASET_BYTES", 20_000)
    monkeypatch.setattr("tuner.data.mapped_rows.CHUNK_BYTES", 5000)
    search = {"trials": 1, "min_accuracy": 0, "score": "rmds"}
    api.search(workspace.write_study(objectives=["contreg"], search=search), store=store)
    assert len(list((root / "cache/mapped").glob("*.rows"))) == 6

    (run,) = workspace.get_runs("trial", "contreg")
    assert run.data.metrics["best_val_auroc"] == run.data.metrics["detector_val_auroc/rmds"] > 0.7
    api.export("patterns", root / "configs", store=store)
    scores = api.score(root / "configs/contreg", workspace.data_directory / "inside.npz")
    expected = np.load(workspace.mlflow.download_artifacts(run.info.run_id, "scores.npz", root))
    actual = [row["ood_score"] for row in scores.rows if "x_test" in row["image"]]
    np.testing.assert_allclose(actual, expected["id/rmds"], rtol=1e-3, atol=1e-3)

    page_path = api.report("patterns", root / "report", store=store)
    with (page_path.parent / "tables/objective_by_detector.csv").open(encoding="utf-8") as file:
        assert any(cell["column"] == "RMDS" and cell["mean"] for cell in csv.DictReader(file))
