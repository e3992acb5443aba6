"""`train` and `sweep`."""

import numpy as np
import pytest
import yaml

from tuner import api
from tuner.data.corruptions import CORRUPTIONS
from tuner.tracking.store import Store
from tuner.workflows import final_training


def get_first_final_run(workspace, objective="contreg"):
    return workspace.get_runs("final", objective)[0]


def test_final_seeds_exclude_the_seed_of_the_search(trained_study):
    assert len(trained_study.get_runs("final")) == 8
    for objective in "cross_entropy", "contrank":
        runs = trained_study.get_runs("final", objective)
        source = trained_study.mlflow.get_run(runs[0].data.tags["source_run"])
        assert [run.data.params["seed"] for run in [source, *runs]] == ["0", "1", "2"]
        losses = {run.data.metrics["train_loss"] for run in [source, *runs]}
        assert len(losses) == 3


def test_changed_data_is_refused_unless_it_is_named(trained_study_copy, monkeypatch):
    workspace = trained_study_copy
    config_path = workspace.directory / "configs/contreg.yaml"
    arrays = dict(np.load(workspace.data_directory / "inside.npz"))
    for split in "train", "test":
        is_retained = arrays[f"y_{split}"] != 3
        arrays |= {f"{axis}_{split}": arrays[f"{axis}_{split}"][is_retained] for axis in "xy"}
    data_path = workspace.directory / "three-classes.npz"
    np.savez(data_path, **arrays)
    config = yaml.safe_load(config_path.read_bytes())
    config["data"]["in_distribution"] = str(data_path)
    format_1_config = {key: value for key, value in config.items() if key != "source_data"}
    for content in config, format_1_config:
        config_path.write_text(yaml.safe_dump(content))
        for overrides in [], ["data.test_ood=[]"]:
            with pytest.raises(api.BadInput, match="not those that this config was searched on"):
                api.train(config_path, 1, overrides, store=workspace.store)

    requests = []
    monkeypatch.setattr(
        final_training, "run_requests", lambda _, batch, *__: requests.extend(batch)
    )
    overrides = [f"data.in_distribution={data_path}", "seed=7"]
    final_training.run_final_training(
        [config_path], 2, overrides, Store(workspace.store), api.Watcher()
    )
    assert [request.recipe.seed for request in requests] == [7, 8]
    assert len(requests[0].training_data.spec.classes) == 3


def test_final_run_has_every_metric_and_its_score_arrays(trained_study, tmp_path):
    run = get_first_final_run(trained_study)
    arrays = np.load(
        trained_study.mlflow.download_artifacts(run.info.run_id, "scores.npz", tmp_path)
    )
    for suffix in "", "_mcd":
        assert run.data.metrics[f"test_accuracy{suffix}"] > 0.9
        assert 0 < run.data.metrics[f"test_ece{suffix}"] < 1
        for score in "confidence", "entropy", "mutual_information":
            inside, outside = arrays[f"id/{score}{suffix}"], arrays[f"ood/unseen/{score}{suffix}"]
            pairs = np.mean(outside[:, None] > inside)
            assert run.data.metrics[f"test_auroc/unseen/{score}{suffix}"] == pytest.approx(pairs)
            for metric in "aupr", "fpr95_ood_positive", "fpr95_id_positive":
                assert f"test_{metric}/outliers/{score}{suffix}" in run.data.metrics


def test_repeated_train_adds_only_new_runs(trained_study_copy):
    workspace, config = trained_study_copy, trained_study_copy.directory / "configs/contreg.yaml"
    before = [run.info.run_id for run in workspace.get_runs("final", "contreg")]
    assert list(api.train(config, 2, store=workspace.store).run_id) == before

    labels = np.load(workspace.data_directory / "inside.npz")["y_test"]
    corruptions_directory = workspace.directory / "Black-C"
    corruptions_directory.mkdir()
    np.save(corruptions_directory / "labels.npy", labels)
    for name in CORRUPTIONS:
        np.save(corruptions_directory / f"{name}.npy", np.zeros((len(labels), 8, 8, 3), np.uint8))
    changes = ["--set", "training.epochs=3", "--set", f"data.corruptions={corruptions_directory}"]
    workspace.run("train", config, "--seeds", "1", *changes)
    *earlier, changed = workspace.get_runs("final", "contreg")
    assert [run.info.run_id for run in earlier] == before
    assert len(workspace.get_metric_history(changed)) == 3
    assert changed.data.metrics["test_mce"] == 0.75


def test_sweep_varies_one_parameter_around_the_winner(trained_study):
    runs = trained_study.get_runs("sweep")
    points = sorted((float(run.data.params["lambda"]), run.data.params["seed"]) for run in runs)
    assert points == [(value, seed) for value in (-2, -1, 0) for seed in "12"]
    assert {run.data.params["weight_decay"] for run in runs} == {
        get_first_final_run(trained_study).data.params["weight_decay"]
    }
    assert all(len(trained_study.get_metric_history(run)) == 8 for run in runs)
    assert not any("test_accuracy" in run.data.metrics for run in runs)


@pytest.mark.parametrize(
    ("objective", "parameter", "message"),
    [
        ("contrek", "lambda", "Did you mean"),
        ("contreg", "gamma", "no parameter 'gamma'"),
        ("contreg", "lr", "--value"),
    ],
)
def test_sweep_refuses_unknown_objective_or_parameter(
    completed_search, objective, parameter, message
):
    with pytest.raises(api.BadInput, match=message):
        api.sweep("patterns", objective, parameter, store=completed_search.store)
