"""Searches with a fine-tuned and with a frozen backbone, through to the exported model's scores."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from backbone_helpers import FACTORY_FEATURE_COUNT, write_factory
from helpers import CliWorkspace, write_image_directory
from huggingface_hub import hf_hub_download

from tuner import api
from tuner.config.loader import load_recipe, load_study
from tuner.data.loaders import DeviceData
from tuner.data.splits import prepare_data
from tuner.device import Device
from tuner.evaluation.scores import compute_softmax_entropy
from tuner.execution import cluster
from tuner.execution.feature_cache import FeatureCache
from tuner.execution.preparation import prepare_inputs, preview_inputs
from tuner.training.trainer import Trainer

SCORED_IMAGE_COUNT = 12
ONE_TRIAL = {"search": {"trials": 1, "min_accuracy": 0}, "objectives": ["outlier_exposure"]}


class RayStarted(Exception):
    pass


def write_test_images(workspace):
    study = load_study(workspace.directory / "study.yaml")
    _, test_data = prepare_data(study, max_image_size=study.data.image_size)
    write_image_directory(workspace.directory / "images", test_data.inputs[:SCORED_IMAGE_COUNT])


def assert_exported_scores_match_the_search(workspace, **environment):
    """`score` runs with no hub, no hub cache and no feature cache."""
    empty_directory = str(workspace.directory / "empty")
    scorer = CliWorkspace(workspace.directory, workspace.data_directory)
    scorer.environment = environment | {"HF_HUB_OFFLINE": "1"}
    scorer.environment |= {"HF_HUB_CACHE": empty_directory, "OOD_TUNER_DATA": empty_directory}
    output = scorer.run("score", "configs/outlier_exposure", "images").stdout
    (run,) = workspace.get_runs("trial")
    path = workspace.mlflow.download_artifacts(run.info.run_id, "scores.npz", workspace.directory)
    expected = np.load(path)["id/entropy"][:SCORED_IMAGE_COUNT]
    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(pd.read_csv(io.StringIO(output))["ood_score"], expected, atol=1e-4)


def test_fine_tuned_resnet18_scores_the_same_offline(workspace):
    study_path = workspace.write_study(
        model={"name": "timm/resnet18.a1_in1k", "dropout": 0},
        data={
            "in_distribution": {
                "source": str(workspace.data_directory / "inside.npz"),
                "limit": 200,
            },
            "test_ood": [{"source": str(workspace.data_directory / "unseen.npz"), "limit": 20}],
            "image_size": 16,
        },
        training={"epochs": 1, "lr": 1e-3, "precision": "fp32"},
        **ONE_TRIAL,
    )
    workspace.run("search", study_path)
    workspace.run("export", "patterns", "-o", "configs")
    write_test_images(workspace)
    assert_exported_scores_match_the_search(workspace)

    published_path = hf_hub_download(
        "timm/resnet18.a1_in1k", "model.safetensors", local_files_only=True
    )
    published = safetensors.numpy.load_file(published_path)["conv1.weight"]
    exported_path = workspace.directory / "configs/outlier_exposure/data/weights.safetensors"
    exported = safetensors.numpy.load_file(exported_path)["body.model.conv1.weight"]
    assert 0 < np.abs(exported - published).max() < 1e-3


@pytest.fixture(scope="module")
def frozen_search(create_shared_directory, data_directory):
    """An exported search of a user's frozen model. Its feature cache is in `cache`."""

    def run_search(directory):
        workspace = CliWorkspace(directory, data_directory)
        workspace.environment = {"OOD_TUNER_DATA": str(directory / "cache")}
        keys = write_factory(directory)
        keys["model"]["freeze"] = True
        study_path = workspace.write_study(training={"epochs": 4, "lr": 0.01}, **keys, **ONE_TRIAL)
        workspace.output = workspace.run("search", study_path).stdout
        workspace.run("export", "patterns", "-o", "configs")
        write_test_images(workspace)

    return CliWorkspace(create_shared_directory("frozen_search", run_search), data_directory)


@pytest.fixture
def cache_directory(frozen_search, tmp_path, monkeypatch):
    """A copy of the search's feature cache. A cache miss raises `RayStarted`."""

    def refuse_connection(use_gpus):
        raise RayStarted

    monkeypatch.setattr(cluster, "connect_to_ray", refuse_connection)
    directory = shutil.copytree(frozen_search.directory / "cache", tmp_path / "cache")
    monkeypatch.setenv("OOD_TUNER_DATA", str(directory))
    return directory


def load_frozen_study(frozen_search, *overrides):
    return load_study(frozen_search.directory / "study.yaml", overrides)


def test_frozen_search_learns_and_its_model_needs_consent_to_run_code(frozen_search):
    (run,) = frozen_search.get_runs("trial")
    assert run.data.metrics["test_accuracy"] > 0.7
    result = frozen_search.run("score", "configs/outlier_exposure", "images", status=2)
    assert "OOD_TUNER_TRUST_CODE=1" in result.stderr
    assert_exported_scores_match_the_search(frozen_search, OOD_TUNER_TRUST_CODE="1")


def test_cached_features_serve_other_objectives_heads_and_splits(frozen_search, cache_directory):
    first, _ = prepare_inputs(load_frozen_study(frozen_search))
    assert first.inputs.shape[1:] == (FACTORY_FEATURE_COUNT,)
    config_path = frozen_search.directory / "configs/outlier_exposure.yaml"
    recipe = load_recipe(config_path, ["model.head_width=0"])
    second, _ = prepare_inputs(recipe)
    assert second.fingerprint == recipe.source_data
    np.testing.assert_array_equal(second.inputs, first.inputs)
    linear_network = Trainer(recipe, DeviceData(second, Device.select("fp32", gpu=False))).network
    shapes = [weight.shape for weight in linear_network.parameters()]
    assert shapes == [(4, FACTORY_FEATURE_COUNT), (4,)]

    smaller_set = f"{{source: {frozen_search.data_directory / 'inside.npz'}, limit: 300}}"
    study = load_frozen_study(
        frozen_search, f"data.in_distribution={smaller_set}", "objectives=[contrank]"
    )
    assert 0 < len(prepare_inputs(study)[0].inputs) < len(first.inputs)


@pytest.mark.parametrize("override", ["data.image_size=10", "training.precision=bf16"])
def test_other_settings_do_not_reuse_cached_features(frozen_search, cache_directory, override):
    with pytest.raises(RayStarted):
        prepare_inputs(load_frozen_study(frozen_search, override))


def test_damaged_shard_counts_as_missing_and_check_does_not_extract(frozen_search, cache_directory):
    study = load_frozen_study(frozen_search)
    assert preview_inputs(study, print).extraction_seconds == 0
    shard_path = next(cache_directory.glob("features/*/*.npy"))
    shard_path.write_bytes(shard_path.read_bytes()[:1000])
    assert preview_inputs(study, print).extraction_seconds > 0
    with pytest.raises(RayStarted):
        prepare_inputs(study)


def test_unwritable_cache_is_reported_once(tmp_path):
    (tmp_path / "file").touch()
    messages = []
    cache = FeatureCache(tmp_path / "file/features", 2, messages.append)
    for key in b"a", b"b":
        cache.write_shard([key * 16], np.ones((1, 2), np.float32))
    assert len(messages) == 1
    assert "cannot be written" in messages[0]


def test_loaded_module_includes_the_frozen_backbone(frozen_search, monkeypatch):
    monkeypatch.setenv("OOD_TUNER_TRUST_CODE", "1")
    model = api.load_model(frozen_search.directory / "configs/outlier_exposure")
    images = sorted((frozen_search.directory / "images").iterdir())
    entropies = compute_softmax_entropy(model.module(model.preprocess(images)).detach())
    np.testing.assert_allclose(entropies, model.predict(images)["ood_score"], atol=0.03)
