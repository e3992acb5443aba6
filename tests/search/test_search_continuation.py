"""Simulated searches that are interrupted, that 0.1.0 began, or that follow a related study."""

import contextlib
import itertools
import json
from collections import Counter

import pytest
from search_helpers import open_local_repository, simulate_search

from tuner.config.loader import load_study
from tuner.search import schedulers
from tuner.search.related_studies import WINNERS_FILE, load_related_values
from tuner.search.samplers.policy import select_sampler

EPOCH_COUNT = 16


def create_study(workspace, trial_count):
    training = {"batch_size": 8, "epochs": EPOCH_COUNT}
    search = {"trials": trial_count}
    return load_study(
        workspace.write_study(objectives=["contreg"], search=search, training=training)
    )


def compute_metrics(recipe):
    """The finalist misses the floor, so a fallback trial resumes."""
    strength = -recipe.parameters.get("lambda", 0)
    return 0.85 - 0.03 * strength, 0.6 + 0.15 * strength


def run_rounds(study, directory, round_count):
    """Return the progress, or None if the search is interrupted after `round_count` rounds."""
    rounds = itertools.count()

    def on_round(plan, requests):
        if next(rounds) == round_count:
            raise KeyboardInterrupt

    directory.mkdir(exist_ok=True)
    with open_local_repository(directory) as repository, contextlib.suppress(KeyboardInterrupt):
        return simulate_search(study, repository, compute_metrics, 1, on_round)
    return None


def summarize_trials(progress):
    return [(run.name, run.values, run.state, run.epoch_count) for run in progress.runs]


def test_search_interrupted_at_every_stage_equals_an_uninterrupted_one(workspace, tmp_path):
    study = create_study(workspace, 13)
    expected = run_rounds(study, tmp_path / "whole", None)
    assert expected.objectives[1].state_counts == {"completed": 3, "pruned": 10}
    while not (progress := run_rounds(study, tmp_path / "interrupted", 3)):
        pass
    assert summarize_trials(progress) == summarize_trials(expected)


def test_stored_trials_keep_their_first_rung(workspace, tmp_path, monkeypatch):
    study = create_study(workspace, 8)
    with monkeypatch.context() as patch:
        patch.setattr(schedulers, "RUNG_FRACTIONS", (1 / 8, 1 / 4, 1 / 2))  # Those of 0.1.0.
        assert not run_rounds(study, tmp_path, 2 * EPOCH_COUNT + 7)
    objective = run_rounds(study, tmp_path, None).objectives[1]
    assert objective.spec.rungs == (2, 4)
    assert min(run.epoch_count for run in objective.runs) == 2
    assert objective.winner


def test_related_winners_precede_the_neighborhood_and_are_not_repeated(workspace, tmp_path):
    winners = {
        "near": ("same", -0.5),
        "copy": ("same", -0.5),
        "far": ("other", -1.5),
        "own": ("same", 0),
    }
    for name, (fingerprint, value) in winners.items():
        directory = tmp_path / "studies" / name / "search"
        directory.mkdir(parents=True)
        content = {"data": fingerprint, "winners": {"contreg": {"lambda": value}}}
        (directory / WINNERS_FILE).write_text(json.dumps(content))
    related_values = load_related_values(tmp_path / "studies/own/search", "same")["contreg"]
    assert [values["lambda"] for values in related_values] == [-0.5, -0.5, -1.5]

    objective = run_rounds(create_study(workspace, 12), tmp_path, None).objectives[1]
    assert Counter(run.tags.get("sampler") for run in objective.runs)["near_published"] == 3
    trials = objective.runs[:2]
    for trial, expected in zip(objective.runs[2:], [-0.5, -1.5], strict=False):
        sampler = select_sampler("tpe", objective.spec, trials, [], related_values)
        trial.values = sampler.suggest_values(objective.spec.space, trials, 0, 0)
        trial.tags["sampler"] = sampler.name
        assert trial.values["lambda"] == pytest.approx(expected)
        trials.append(trial)
