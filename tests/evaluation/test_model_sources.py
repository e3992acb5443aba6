"""A detector as a model's score, the sources that `score` reads, and the loaded module."""

import numpy as np
import pytest
import torch
from helpers import CliWorkspace
from table_helpers import write_csv, write_parquet

from tuner import api
from tuner.config.catalog import DETECTORS
from tuner.config.loader import load_study
from tuner.data.loaders import DeviceData
from tuner.data.splits import prepare_data
from tuner.device import Device
from tuner.errors import BadInput
from tuner.evaluation.evaluator import evaluate_on_test_sets
from tuner.evaluation.exported_model import ExportedModel
from tuner.evaluation.loaded_model import LoadedModel
from tuner.evaluation.scores import MAX_SCORE, compute_softmax_entropy
from tuner.training.trainer import DivergenceError, Trainer

GAUSSIANS = {
    "in_distribution": {"source": "gaussians", "limit": 300},
    "outliers": {"source": "gaussians-uniform", "limit": 300},
    "test_ood": [],
}


def create_trainer(workspace, score, **changes):
    path = workspace.write_study(search={"score": score}, training={"epochs": 2}, **changes)
    study = load_study(path)
    data, test = prepare_data(study)
    recipe = study.create_recipe("contreg", study.get_published_values("contreg"))
    return Trainer(recipe, DeviceData(data, Device.select())), test


def train_and_export(workspace, score, **changes):
    trainer, test = create_trainer(workspace, score, **changes)
    while not trainer.is_finished:
        trainer.run_epoch()
    evaluation = evaluate_on_test_sets(trainer, test)
    (workspace.directory / "model/data").mkdir(parents=True)
    for name, content in evaluation.files.items():
        (workspace.directory / name).write_bytes(content)
    return trainer, test, evaluation


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory, data_directory):
    workspace = CliWorkspace(tmp_path_factory.mktemp("model"), data_directory)
    train_and_export(workspace, "entropy")
    return workspace.directory / "model"


@pytest.mark.parametrize("name", DETECTORS)
def test_a_detector_selects_the_epoch_and_is_the_exported_score(workspace, name):
    trainer, test, evaluation = train_and_export(workspace, name)
    assert trainer.best_epoch.auroc == evaluation.metrics[f"detector_val_auroc/{name}"]
    expected = np.load(workspace.directory / "scores.npz")[f"id/{name}"]
    model = ExportedModel(workspace.directory / "model/data")
    outputs = model.predict(test.inputs)
    np.testing.assert_allclose(outputs.scores, expected, rtol=1e-3, atol=1e-3)
    assert 10 <= outputs.verdicts.count("ood") <= 13
    np.testing.assert_array_equal(model.predict(test.inputs[5:8]).scores, outputs.scores[5:8])


def test_a_network_that_diverges_is_reported_before_a_detector_is_fitted(workspace):
    trainer, _ = create_trainer(workspace, "knn")
    for weight in trainer.network.parameters():
        weight.detach().fill_(torch.nan)
    with pytest.raises(DivergenceError, match="not finite"):
        trainer.run_validation()


def test_score_reads_every_source_of_a_study(model_directory, data_directory, tmp_path):
    images = np.load(data_directory / "inside.npz")["x_test"][:20]
    expected = ExportedModel(model_directory / "data").predict(images).scores.tolist()
    np.savez(tmp_path / "set.npz", x_test=images / 255)
    write_csv(tmp_path / "set.csv", images)
    write_parquet(tmp_path / "hub/data/test-0.parquet", images)
    last_names = {
        "set.npz": "set.npz:x_test[19]",
        "set.csv": "set-files/19, é.png",
        "hub": "hub/data/test-0.parquet[19]",
    }
    for source, last_name in last_names.items():
        rows = api.score(model_directory, tmp_path / source).rows
        assert [row["ood_score"] for row in rows] == expected
        assert rows[-1]["image"] == f"{tmp_path}/{last_name}"
    assert api.score(model_directory, "digits").rows[-1]["image"] == "digits:train[1796]"


def test_score_continues_after_an_unreadable_parquet_row(model_directory, tmp_path):
    path = write_parquet(tmp_path / "set.parquet", [b"text", np.zeros((8, 8), np.uint8)])
    scores = api.score(model_directory, path)
    assert [row["verdict"] == "unreadable" for row in scores.rows] == [True, False]
    assert scores.unreadable[0].startswith(f"{path}[0]: ")


def test_score_reads_feature_vectors(workspace, model_directory):
    train_and_export(workspace, "knn", data=GAUSSIANS)
    path = workspace.directory / "points.npz"
    np.savez(path, x=np.array([[0, 0], [3e38, -3e38]]))
    near, extreme = api.score(workspace.directory / "model", path).rows
    assert (near["class"], extreme["class"], extreme["ood_score"]) == ("0", None, MAX_SCORE)
    with pytest.raises(BadInput, match=r"rows of shape \(2,\)"):
        api.score(model_directory, path)


def test_the_loaded_module_and_preprocessing_give_the_scores(model_directory, data_directory):
    images = np.load(data_directory / "inside.npz")["x_test"]
    model = LoadedModel(ExportedModel(model_directory / "data"))
    expected = model.predict(images)
    logits = model.module(model.preprocess(images)).detach()
    np.testing.assert_allclose(compute_softmax_entropy(logits), expected["ood_score"], atol=0.03)
    model.module.head.reset_parameters()
    assert model.predict(images).equals(expected)
