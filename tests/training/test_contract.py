"""The contract that every objective meets, in the shared training loop."""

import csv

import numpy as np
import pytest
import torch
from helpers import CliWorkspace
from training_helpers import ALL_OBJECTIVES, SMALL_VALUES

import objectives
from tuner import api
from tuner.config.catalog import DETECTORS
from tuner.config.loader import load_recipe, load_study
from tuner.data.loaders import DeviceData
from tuner.data.splits import prepare_data
from tuner.device import Device
from tuner.errors import BadInput
from tuner.evaluation.exported_model import ExportedModel
from tuner.training.checkpoint import Checkpoint
from tuner.training.trainer import Trainer


def write_comparison_study(workspace, **changes):
    embeddings = [str(workspace.data_directory / f"words-{seed}.npy") for seed in (0, 1)]
    spaces = {name: SMALL_VALUES.get(name, {}) for name in ALL_OBJECTIVES}
    return workspace.write_study(
        data={"label_embeddings": embeddings}, objectives=spaces, **changes
    )


@pytest.fixture(scope="module")
def comparison(tmp_path_factory, data_directory):
    """A workspace in which every objective was searched, exported and retrained."""
    workspace = CliWorkspace(tmp_path_factory.mktemp("comparison"), data_directory)
    search = {"trials": 1, "min_accuracy": 0}
    workspace.run("search", write_comparison_study(workspace, search=search, detectors="all"))
    api.export("patterns", workspace.directory / "configs", store=workspace.store)
    workspace.run("train", "configs", "--seeds", 1, "--set", "detectors=null")
    return workspace


@pytest.mark.parametrize("name", ALL_OBJECTIVES)
def test_objective_learns_exports_and_retrains(comparison, name, tmp_path):
    (trial,) = comparison.get_runs("trial", name)
    (final_run,) = comparison.get_runs("final", name)
    score = load_recipe(comparison.directory / f"configs/{name}.yaml").score
    assert score == objectives.get_builtin_objectives()[name].score
    for run in trial, final_run:
        assert run.data.metrics["test_accuracy"] > 0.9
        assert run.data.metrics[f"test_auroc/unseen/{score}"] > 0.7

    stored = np.load(
        comparison.mlflow.download_artifacts(trial.info.run_id, "scores.npz", tmp_path)
    )
    images = np.load(comparison.data_directory / "inside.npz")["x_test"]
    outputs = ExportedModel(comparison.directory / "configs" / name / "data").predict(images)
    np.testing.assert_allclose(outputs.scores, stored[f"id/{score}"], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ALL_OBJECTIVES)
def test_exported_score_is_independent_of_the_batch(comparison, name):
    model = ExportedModel(comparison.directory / "configs" / name / "data")
    images = np.load(comparison.data_directory / "inside.npz")["x_test"]
    expected = model.predict(images).scores
    generator = np.random.default_rng(0)
    for batch_size in 1, 3, 130:
        indices = generator.integers(len(images), size=batch_size)
        np.testing.assert_array_equal(model.predict(images[indices]).scores, expected[indices])


@pytest.mark.parametrize("name", ALL_OBJECTIVES)
def test_objective_resumes_to_the_same_result(workspace, name):
    path = write_comparison_study(
        workspace, model={"name": "wrn-10-1"}, training={"epochs": 3, "batch_size": 16}
    )
    source = workspace.data_directory / "inside.npz"
    study = load_study(path, [f"data.in_distribution={{source: {source}, limit: 80}}"])
    recipe = study.create_recipe(name, study.get_published_values(name))
    data = DeviceData(prepare_data(study)[0], Device.select(gpu=False))
    original, resumed = Trainer(recipe, data), Trainer(recipe, data)
    original.run_epoch()
    original.run_epoch()
    resumed.restore_checkpoint(Checkpoint.deserialize(original.create_checkpoint().serialize()))
    for trainer in original, resumed:
        trainer.run_epoch()
    for metric in "number", "loss", "accuracy", "auroc":
        assert getattr(resumed.history[-1], metric) == getattr(original.history[-1], metric)
    torch.testing.assert_close(
        resumed.network.state_dict(), original.network.state_dict(), rtol=0, atol=0
    )


def test_report_has_every_objective_with_every_detector(comparison):
    for run in comparison.get_runs("final"):
        comparison.mlflow.delete_run(run.info.run_id)
    page_path = api.report("patterns", comparison.directory / "report", store=comparison.store)

    def read_cells(table):
        with (page_path.parent / f"tables/{table}.csv").open(encoding="utf-8") as file:
            return list(csv.DictReader(file))

    measured_pairs = {
        (cell["Objective"], cell["column"])
        for cell in read_cells("objective_by_detector")
        if cell["OOD set"] == "unseen" and cell["mean"]
    }
    titles = {objective.title for objective in objectives.get_builtin_objectives().values()}
    assert measured_pairs >= {(title, name) for title in titles for name in DETECTORS.values()}
    assert all(cell["mean"] for cell in read_cells("table3_confidence_auroc"))
    assert {cell["Objective"] for cell in read_cells("compute")} == titles


def test_study_can_override_an_objective_score(workspace):
    study = load_study(write_comparison_study(workspace), ["search.score={dpn: energy}"])
    assert [study.get_score(name) for name in ("dpn", "msrep")] == ["energy", "output_norm"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("search.score=output_norm", "has no score 'output_norm'"),
        ("search.score={dnp: energy}", "Did you mean 'dpn'"),
        ("data.label_embeddings=null", "data.label_embeddings: .*msrep"),
        ("objectives.msrep.heads=3", "at most 2"),
        ("objectives.swag.rank=2.5", "integer"),
        ("training.warm_start=true", "jem has no BatchNorm"),
        ("detectors=[odin, mahalanobi]", "Did you mean 'mahalanobis'"),
    ],
)
def test_unsupported_configuration_is_refused(workspace, override, message):
    with pytest.raises(BadInput, match=message):
        load_study(write_comparison_study(workspace), [override])
