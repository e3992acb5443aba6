"""The `init` and `check` commands."""

import os
from pathlib import Path

import pytest
from helpers import SLOW_OBJECTIVE, generate_patterns, write_image_directory
from typer.testing import CliRunner

from tuner import api
from tuner.cli.app import app
from tuner.config.loader import load_study
from tuner.errors import BadInput


def test_init_and_check_estimate_a_search_on_directories_and_store_nothing(workspace, monkeypatch):
    monkeypatch.chdir(workspace.directory)
    names = ["my photos: #1 {é}", "svhn", "yes"]
    write_image_directory(Path(names[0]), *generate_patterns([0, 1], 50, 1))
    for seed, name in enumerate(names[1:], 5):
        images, _ = generate_patterns([seed], 100, seed)
        write_image_directory(Path(name), images)
    assert "check study.yaml" in CliRunner().invoke(app, ["init", *names]).stdout
    study = load_study(Path("study.yaml"))
    assert study.name == names[0]
    test_paths = [Path(source.source) for source in study.data.test_ood]
    assert test_paths == [workspace.directory / name for name in names[1:]]

    one_cpu = ("taskset", "--cpu-list", str(min(os.sched_getaffinity(0))))
    result = workspace.run("check", "study.yaml", "--set", "model.name=wrn-10-1", before=one_cpu)
    lines = {" ".join(line.split()) for line in result.stdout.splitlines()}
    assert {"class é 1 27 13 10", "svhn training 30", "svhn*† test 20", "yes test 100"} <= lines
    assert "1 at a time, the search needs about" in result.stdout
    assert result.stderr == ""
    assert not workspace.store.exists()


def test_init_writes_paths_relative_to_the_study_file(workspace, monkeypatch):
    monkeypatch.chdir(workspace.data_directory)
    path = api.init("inside.npz", "CIFAR-100", output=workspace.directory / "nested/study.yaml")
    data = load_study(path).data
    assert Path(data.in_distribution.source) == workspace.data_directory / "inside.npz"
    assert data.outliers.source == "cifar100"


def test_init_writes_nothing_for_invalid_input_and_replaces_nothing(tmp_path):
    with pytest.raises(BadInput, match="^data.outliers: 'missing' is not a known name"):
        api.init("digits", "missing", output=tmp_path / "nested/study.yaml")
    assert not list(tmp_path.iterdir())
    (tmp_path / "digits").mkdir()
    path = api.init(output=tmp_path / "study.yaml")
    with pytest.raises(BadInput, match="would be lost"):
        api.init("cifar10", "svhn", output=path)
    assert load_study(path).data.in_distribution.source == "digits"


def test_check_counts_the_epochs_that_the_search_trains(search_copy):
    estimate = api.check(search_copy.write_study())
    trials = api.results("patterns", store=search_copy.store)
    epoch_counts = {name: each.epoch_count for name, each in estimate.objectives.items()}
    assert epoch_counts == trials.groupby("objective").epochs.sum().to_dict()


def test_check_adds_the_baseline_and_the_warm_start(workspace):
    study_path = workspace.write_study(objectives=["contreg"], training={"warm_start": True})
    estimate = api.check(study_path)
    trial_counts = {name: each.trial_count for name, each in estimate.objectives.items()}
    assert trial_counts == {"warm_start": 1, "cross_entropy": 1, "contreg": 8}


def test_check_executes_code_files_only_on_request(workspace):
    marker_path = workspace.directory / "executed"
    source = SLOW_OBJECTIVE.replace('["pause"])', '["typo"])')
    source += f"\nopen({str(marker_path)!r}, 'w').close()\n"
    (workspace.directory / "mine.py").write_text(source)
    search = {"min_accuracy": 0.5, "score": {"mine": "energy"}}
    study_path = workspace.write_study(code="mine.py", objectives=["mine"], search=search)

    output = CliRunner().invoke(app, ["check", str(study_path)]).stdout
    assert "Not checked, and not in the estimate: mine. --run-code" in output
    assert api.check(study_path).skipped_objectives == ("mine",)
    with pytest.raises(BadInput, match="unknown objective 'contrenk'"):
        api.check(study_path, ["objectives.contrenk={}"])
    assert not marker_path.exists()

    error = CliRunner().invoke(app, ["check", str(study_path), "--run-code"]).exception
    assert "mine fails at its first step, with KeyError: 'typo'" in str(error)
    assert marker_path.exists()
