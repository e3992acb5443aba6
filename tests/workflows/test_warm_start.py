"""Trials that start from one shared cross-entropy network."""

import shutil

import numpy as np
import pytest
import yaml
from helpers import CliWorkspace, generate_patterns

from tuner import api
from tuner.config.loader import load_study
from tuner.tracking.store import Store
from tuner.workflows.repository import open_repository

WARM_START = {"epochs": 2, "lr": 1e-5, "fraction": 0.5}


def test_warm_start_defaults_follow_the_shared_stage(workspace):
    def load_warm_start(value):
        return load_study(
            workspace.write_study(), [f"training.warm_start={value}"]
        ).training.warm_start

    assert load_warm_start("true").model_dump() == {"epochs": 8, "lr": 0.05, "fraction": 0.5}
    assert load_warm_start("{epochs: 5}").model_dump() == {"epochs": 5, "lr": 0.05, "fraction": 1}
    assert load_warm_start("false") is None


@pytest.fixture(scope="module")
def warm_search(tmp_path_factory, data_directory):
    workspace = CliWorkspace(tmp_path_factory.mktemp("warm_start"), data_directory)
    # AUROC against these is at chance, so the best epoch is seldom the last.
    np.savez(workspace.directory / "similar", x_train=generate_patterns(range(4), 60, 9)[0])
    study = workspace.write_study(
        data={"validation_ood": "similar.npz"},
        training={"warm_start": WARM_START},
        objectives=["contrank"],
        search={"trials": 3},
    )
    api.search(study, store=workspace.store)
    return workspace


@pytest.fixture(scope="module")
def exported_config(warm_search):
    return api.export("patterns", warm_search.directory / "configs", store=warm_search.store)[
        "contrank"
    ]


def get_warm_start_durations(workspace):
    """Only a copied network has exactly the epoch durations of another."""
    return [
        workspace.get_metric_history(run, "seconds") for run in workspace.get_runs("warm_start")
    ]


def test_trials_start_from_the_last_epoch_of_one_shared_network(warm_search):
    shared = warm_search.get_runs("warm_start")[0]
    assert (shared.data.metrics["epoch"], shared.data.metrics["best_epoch"]) == (8, 8)
    trials = warm_search.get_runs("trial")
    assert len(trials) == 4
    for run in trials:
        assert run.data.tags["warm_start"] == shared.data.tags["key"]
        assert run.data.metrics["epoch"] == 2
        # At this learning rate a trial stays where the shared network ended.
        expected_auroc = shared.data.metrics["val_auroc"]
        assert run.data.metrics["val_auroc"] == pytest.approx(expected_auroc, abs=0.005)


def test_exported_config_has_both_stages(exported_config):
    training = yaml.safe_load(exported_config.read_text())["training"]
    assert (training["epochs"], training["warm_start"]) == (8, WARM_START)


def test_final_run_with_the_search_seed_copies_the_network_and_repeats_the_winner(
    warm_search, exported_config
):
    api.train(exported_config, 2, ["seed=0"], store=warm_search.store)
    first, second = warm_search.get_runs("final")
    assert first.data.tags["warm_start"] != second.data.tags["warm_start"]
    durations = get_warm_start_durations(warm_search)
    assert (len(durations), durations.count(durations[0])) == (3, 2)
    if first.data.tags["device"].startswith("cpu"):
        source = warm_search.mlflow.get_run(first.data.tags["source_run"])
        assert first.data.metrics["train_loss"] == source.data.metrics["train_loss"]
        assert first.data.metrics["test_accuracy"] == source.data.metrics["test_accuracy"]


def test_network_whose_checkpoint_is_missing_is_not_copied(warm_search, tmp_path):
    shutil.copytree(warm_search.store, tmp_path / "store")
    store = Store(tmp_path / "store")
    with open_repository(store, "patterns", "search") as repository:
        recipe = repository.trials[0].recipe
        fingerprint = repository.storage.attributes["identity"]["data"]
    for path in store.directory.rglob("checkpoint.safetensors"):
        path.unlink()
    with open_repository(store, "patterns", "sweep") as repository:
        trial = repository.get_or_create_warm_start(recipe, fingerprint)
        assert trial.state.is_active
        assert trial.key not in repository.checkpoints.list_keys()
