"""One study with every kind of search space, through the command line and then the API."""

import csv
import json

import pytest
import yaml
from helpers import CliWorkspace
from optuna_helpers import get_dashboard_name, load_optuna_study, read_dashboard_study

from tuner import api
from tuner.errors import BadInput

PLUGIN = """
from objectives import Parameter
from objectives.contreg import ContReg


class Mine(ContReg):
    parameters = ContReg.parameters | {"mode": Parameter.categorical("on", "zero")}

    def loss(self, model, batch):
        return {"on": 1.0, "zero": 0.0}[self.values["mode"]] * super().loss(model, batch)
"""


@pytest.fixture(scope="module")
def steered_search(create_shared_directory, data_directory):
    """Searched on the command line. `mine` is then edited, and searched again through the API."""

    def run_searches(directory):
        workspace = CliWorkspace(directory, data_directory)
        (directory / "mine.py").write_text(PLUGIN)
        path = workspace.write_study(
            code="mine.py",
            search={
                "trials": {"contreg": 6, "default": 2},
                "space": {"weight_decay": 0},
                "metric": "fpr95",
                "repeats": {"top": 2, "seeds": 1},
            },
            objectives={
                "contreg": {
                    "lambda": {"low": -1, "high": 0, "step": 0.25},
                    "training.batch_size": {"low": 16, "high": 64, "log": True},
                    "model.name": ["mlp-16", "mlp-32"],
                },
                "mine@labelled": {"lambda": -1},
                "contreg@adamw": {"lambda": -1, "lr": 0.01, "training.optimizer": "adamw"},
            },
        )
        workspace.output = workspace.run("search", path).stdout
        (directory / "mine.py").write_text(PLUGIN.replace("1.0", "0.5"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("tuner.config.plugins.PLUGINS", {})
            api.search(path, store=workspace.store)

    return CliWorkspace(create_shared_directory("steered_search", run_searches), data_directory)


def get_trials(workspace, objective):
    return api.trials("patterns", objective=objective, store=workspace.store)


def get_winner(workspace, objective):
    return get_trials(workspace, objective).query("winner").iloc[0]


def read_column(path, label, column):
    """Return the text of a report table's `column`, by the rows' `label`."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        return {row[label]: row["note"] for row in csv.DictReader(file) if row["column"] == column}


def test_trials_train_with_values_from_their_domains(steered_search):
    runs = steered_search.get_runs("trial", "contreg")
    assert len(runs) == 6
    for run in runs:
        params = run.data.params
        assert float(params["lambda"]) in (-1, -0.75, -0.5, -0.25, 0)
        assert float(params["weight_decay"]) == 0
        assert 16 <= int(params["batch_size"]) == float(params["training.batch_size"]) <= 64
        assert params["model"] == params["model.name"]
    assert len({run.data.params["batch_size"] for run in runs}) > 1
    assert list(get_trials(steered_search, "contreg@adamw")["training.optimizer"]) == ["adamw"]


def test_winner_is_selected_on_fpr95_over_seeds(steered_search):
    assert "val FPR95" in steered_search.output
    assert "over 2 seeds" in steered_search.output
    repeated = get_trials(steered_search, "contreg").dropna(subset="seed_mean_val_fpr95")
    repeats = steered_search.get_runs("repeat", "contreg")
    assert len(repeats) == len(repeated) == 2
    assert repeated["winner"].sum() == 1
    for run in repeats:
        trial = repeated.set_index("name").loc[run.data.tags["repeat_of"]]
        expected_mean = (trial["val_fpr95"] + run.data.metrics["best_val_fpr95"]) / 2
        assert trial["seed_mean_val_fpr95"] == pytest.approx(expected_mean)
        assert run.data.params["seed"] == "10000"


def test_only_the_edited_objective_has_new_trials_and_only_they_count(steered_search):
    assert len(steered_search.get_runs("trial", "mine@labelled")) == 4
    listed = json.loads(steered_search.run("trials", "patterns", "--json").stdout)
    assert len(listed) == 1 + 6 + 2 + 1
    trials = get_trials(steered_search, "mine@labelled")
    assert list(trials["name"]) == ["mine@labelled-002", "mine@labelled-003"]
    assert list(trials["mode"]) == ["on", "zero"]
    assert list(trials["winner"]) == [True, False]
    assert trials["val_accuracy"][1] < 0.5 < trials["val_accuracy"][0]
    assert trials["val_fpr95"][0] < 0.5 < trials["val_fpr95"][1]


def test_optuna_and_its_dashboard_show_every_trial_and_the_winner(steered_search):
    (path,) = steered_search.store.glob("studies/*/search/record.db")
    winner, study = get_winner(steered_search, "contreg"), load_optuna_study(path, "contreg")
    assert study.direction.name == "MINIMIZE"
    assert study.best_trial.user_attrs["name"] == winner["name"]
    assert study.best_value == pytest.approx(winner["val_fpr95"])
    for trial, run in zip(study.trials, steered_search.get_runs("trial", "contreg"), strict=True):
        history = steered_search.get_metric_history(run, "val_fpr95")
        assert sorted(trial.intermediate_values.items()) == history
    dashboard = read_dashboard_study(path, "contreg")
    assert list(map(get_dashboard_name, dashboard["best_trials"])) == [winner["name"]]
    assert all(trial["values"] and trial["intermediate_values"] for trial in dashboard["trials"])


def test_exported_winners_retrain_and_share_one_table(steered_search, tmp_path):
    store, configs = steered_search.store, tmp_path / "configs"
    api.export("patterns", configs, store=store)
    config = yaml.safe_load((configs / "contreg.yaml").read_text())
    winner = get_winner(steered_search, "contreg")
    assert config["training"]["batch_size"] == winner["training.batch_size"]
    assert api.load_model(configs / "mine@labelled")
    final_runs = api.train(
        [configs / "contreg.yaml", configs / "mine@labelled.yaml"], seeds=1, store=store
    )
    assert set(final_runs["outcome"]) == {"completed"}

    api.report("patterns", tmp_path / "report", store=store)
    tables = tmp_path / "report/tables"
    assert not list(tables.glob("*setup2*"))
    winners = read_column(tables / "winners.csv", "Objective", "FPR95")
    assert set(winners) == {"Cross-entropy", "ContReg", "ContReg (adamw)", "mine (labelled)"}
    assert winners["ContReg"] == f"{100 * winner['val_fpr95']:.2f}"
    choices = [
        label.split()[0] for label in read_column(tables / "choices.csv", "Choice", "Trials")
    ]
    assert choices == ["mlp-16", "mlp-32", "on", "zero"]
    assert len(read_column(tables / "repeats.csv", "Trial", "Mean")) == 2
    assert (tmp_path / "report/figures/choices_contreg.png").exists()
    assert "2 trials of other revisions" in (tmp_path / "report/index.html").read_text()


def test_misplaced_key_is_refused_with_its_location(workspace):
    path = workspace.write_study()
    errors = workspace.run("check", path, "--set", "search.epochs=3", status=2).stderr
    assert "It belongs at training.epochs." in " ".join(errors.split())
    with pytest.raises(BadInput, match=r"It belongs at search\.trials"):
        api.check(path, {"trials": 3})
