"""Stores, exported configs and models that release 0.1.0 wrote remain usable.

See fixtures/format1/README.md for their contents.
"""

import json
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import safetensors.numpy
import yaml

from tuner import api
from tuner.config.loader import load_study
from tuner.data.splits import prepare_data

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text(encoding="utf-8"))
STORED_RUNS = {run["name"]: run for run in EXPECTED["runs"]}
STUDY_NAME = "format1"
PAUSED_TRIALS = ["ce_l1-000", "ce_l1-001", "ce_l1-002"]
# The best paused trial is promoted regardless of the fourth trial's result.
BEST_PAUSED_TRIAL = "ce_l1-001"
CONTREG_WINNER = "contreg-002"
FINAL_RUN = "contreg final, seed 0"
RUNG_EPOCH = 4
EPOCH_COUNT = 8
# fp32 kernels round differently on different CPU types.
FLOAT_TOLERANCE = 1e-3


@pytest.fixture(autouse=True)
def _extract_archive(tmp_path, monkeypatch):
    """Run each test in its own copy of the archive, whose `ood-runs` is the default store."""
    with tarfile.open(FIXTURE_DIRECTORY / "store.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def read_runs():
    runs = api.results(STUDY_NAME)
    assert runs["name"].is_unique
    return runs.set_index("name", drop=False)


def create_mlflow_client():
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{Path('ood-runs/mlflow.db').resolve()}")


def read_losses(run_id):
    history = create_mlflow_client().get_metric_history(run_id, "train_loss")
    history.sort(key=lambda point: point.step)
    assert [point.step for point in history] == list(range(1, len(history) + 1))
    return [point.value for point in history]


def assert_runs_unchanged(runs, names, ignored_columns=()):
    for name in names:
        for column, expected in STORED_RUNS[name].items():
            if column in ignored_columns:
                continue
            actual = runs.loc[name, column]
            if expected is None:
                assert pd.isna(actual), (name, column)
            else:
                assert actual == pytest.approx(expected), (name, column)


def get_ended_run_names():
    return [name for name in STORED_RUNS if name not in PAUSED_TRIALS]


def zero_checkpoint_weights():
    """Zero the network in each checkpoint that has optimizer state; return their count."""
    modified_count = 0
    for path in Path("ood-runs").glob("studies/*/search/checkpoints/*/checkpoint.safetensors"):
        tensors = safetensors.numpy.load(path.read_bytes())
        if not any(name.startswith("optimiser.") for name in tensors):
            continue
        for name, tensor in tensors.items():
            if name.startswith("network."):
                tensors[name] = tensor * 0
        safetensors.numpy.save_file(tensors, path, metadata={"format": "1"})
        modified_count += 1
    return modified_count


def test_results_returns_the_stored_runs():
    runs = read_runs()
    assert set(runs.index) == set(STORED_RUNS)
    assert set(runs["outcome"]) == {"completed", "pruned", "waiting"}
    assert_runs_unchanged(runs, STORED_RUNS)


def test_search_resumes_with_the_losses_of_release_0_1_0():
    api.search("study.yaml")

    runs = read_runs()
    assert set(runs.index) == {*STORED_RUNS, "ce_l1-003"}
    assert set(runs["outcome"]) == {"completed", "pruned"}
    assert_runs_unchanged(runs, get_ended_run_names())
    assert runs.loc[BEST_PAUSED_TRIAL, "epochs"] == EPOCH_COUNT
    for name in PAUSED_TRIALS:
        assert runs.loc[name, "run_id"] == STORED_RUNS[name]["run_id"]
    losses = read_losses(runs.loc[BEST_PAUSED_TRIAL, "run_id"])
    expected_losses = EXPECTED["resumed_losses"][BEST_PAUSED_TRIAL]
    assert losses == pytest.approx(expected_losses, abs=FLOAT_TOLERANCE)


def test_search_extends_and_paused_trials_continue_from_their_checkpoints():
    # Training from scratch gives the same losses as resuming, unless the checkpoint is modified.
    assert zero_checkpoint_weights() == len(PAUSED_TRIALS)

    api.search("study.yaml", ["search.trials=5", "search.early_stopping=false"])

    runs = read_runs()
    new_names = ["ce_l1-003", "ce_l1-004", "contreg-004"]
    assert set(runs.index) == {*STORED_RUNS, *new_names}
    assert set(runs.loc[[*PAUSED_TRIALS, *new_names], "outcome"]) == {"completed"}
    assert_runs_unchanged(runs, get_ended_run_names(), ignored_columns=["winner"])
    for name in PAUSED_TRIALS:
        losses = read_losses(STORED_RUNS[name]["run_id"])
        assert len(losses) == EPOCH_COUNT
        assert losses[:RUNG_EPOCH] == EXPECTED["resumed_losses"][name][:RUNG_EPOCH]
        # A zeroed network stays near the loss of a uniform prediction, ln(4) = 1.386.
        assert min(losses[RUNG_EPOCH:]) > 1.35


def test_train_reuses_the_stored_final_run_and_adds_a_seed():
    data_paths = [
        f"data.in_distribution={Path('data/inside.npz').resolve()}",
        f"data.outliers={Path('data/outliers.npz').resolve()}",
    ]
    api.train("configs/contreg.yaml", seeds=2, overrides=[*data_paths, "seed=0"])

    runs = read_runs()
    new_name = "contreg final, seed 1"
    assert set(runs.index) == {*STORED_RUNS, new_name}
    assert runs.loc[new_name, "outcome"] == "completed"
    assert_runs_unchanged(runs, STORED_RUNS)
    client = create_mlflow_client()
    stored_tags = client.get_run(runs.loc[FINAL_RUN, "run_id"]).data.tags
    new_tags = client.get_run(runs.loc[new_name, "run_id"]).data.tags
    for digest_tag in "variant", "setup", "test_data":
        assert new_tags[digest_tag] == stored_tags[digest_tag], digest_tag


def test_export_writes_the_stored_config_and_model():
    config_path = api.export(STUDY_NAME, "exported")["contreg"]

    expected_config = yaml.safe_load(Path("configs/contreg.yaml").read_bytes())
    config = yaml.safe_load(config_path.read_bytes())
    assert config.pop("source_data")
    assert config == expected_config
    weights_path = "contreg/data/weights.safetensors"
    assert Path("exported", weights_path).read_bytes() == Path("configs", weights_path).read_bytes()


def test_report_shows_the_stored_test_accuracy():
    page_path = api.report(STUDY_NAME, "report")

    assert "ContReg" in page_path.read_text(encoding="utf-8")
    table = Path("report/tables/table2_accuracy.md").read_text(encoding="utf-8")
    assert f"{100 * STORED_RUNS[FINAL_RUN]['test_accuracy']:.2f}" in table


@pytest.mark.parametrize(
    "model",
    [
        pytest.param("configs/contreg", id="exported_model"),
        pytest.param(STORED_RUNS[CONTREG_WINNER]["run_id"], id="winner_run"),
        pytest.param(STORED_RUNS[FINAL_RUN]["run_id"], id="final_run"),
    ],
)
def test_score_returns_the_scores_of_release_0_1_0(model):
    rows = api.score(model, "images").rows

    assert rows == [pytest.approx(row, abs=FLOAT_TOLERANCE) for row in EXPECTED["scores"]]


def test_mlflow_loads_the_exported_model():
    import mlflow.pyfunc

    expected = pd.DataFrame(EXPECTED["scores"])
    model = mlflow.pyfunc.load_model("configs/contreg")
    predictions = model.predict(list(expected["image"]))

    expected_scores = list(expected["ood_score"])
    assert list(predictions["ood_score"]) == pytest.approx(expected_scores, abs=FLOAT_TOLERANCE)


def test_small_validation_split_of_release_0_1_0_is_reproduced(workspace):
    study = load_study(workspace.write_study(data={"validation_fraction": 0.05}))
    stored_fingerprint = "4014d14cbe5ab155"  # Computed by commit e64d815.
    resumed, _ = prepare_data(study, stored_fingerprint=stored_fingerprint)
    new, _ = prepare_data(study)
    assert resumed.fingerprint == stored_fingerprint
    assert len(resumed.validation_ood["outliers"]) < len(new.validation_ood["outliers"]) == 50
    assert prepare_data(study, stored_fingerprint=new.fingerprint)[0].fingerprint == new.fingerprint
