"""What the strength study concludes from a first rung, on recorded learning curves."""

import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from report_helpers import create_run, create_study

from tuner.config.ranges import Range
from tuner.core.state import TrialState
from tuner.reports.analysis.findings import describe_collapse, describe_finding, format_importance
from tuner.reports.analysis.strength import analyze_strengths

CURVES_PATH = Path(__file__).parents[2] / "benchmarks/curves/fashion-mlp.csv.gz"
EPOCH_COUNT = 128


@pytest.fixture(scope="module")
def curves():
    table = pd.read_csv(CURVES_PATH).query("objective == 'contrank' and stage == 'scratch'")
    return table.set_index(["split", "epoch", "setting"]).sort_index()


def analyze_pruned_settings(curves, rung, stored_rungs):
    """Every recorded setting is a trial that is pruned at `rung`."""
    trials = []
    for setting, row in curves.loc["forecast", rung].iterrows():
        metrics = row["accuracy"], row["auroc"]
        fields = {"state": TrialState.PRUNED, "first_rung_metrics": metrics}
        trials.append(
            create_run("contrank", setting, json.loads(row["values"]), *metrics, **fields)
        )
    values = pd.DataFrame([trial.values for trial in trials])
    space = {name: Range(low=column.min(), high=column.max()) for name, column in values.items()}
    study = create_study(trials, {"contrank": space})
    spec = study.specs["contrank"]
    study.specs["contrank"] = replace(spec, epoch_count=EPOCH_COUNT, rungs=stored_rungs)
    return {strength.parameter: strength for strength in analyze_strengths(study)}["lambda2"]


def test_a_very_early_rung_establishes_no_collapse_and_no_final_effect(curves):
    strength = analyze_pruned_settings(curves, 2, (2, 4, 8))
    accuracies = curves.loc["validation", EPOCH_COUNT]["accuracy"]
    final_accuracies = accuracies.reindex([trial.number for trial in strength.undecided_trials])
    assert (final_accuracies > 0.75 * accuracies.max()).sum() >= 5
    assert strength.collapsed_trials == []
    collapse, finding = describe_collapse(strength), describe_finding(strength)
    assert collapse.startswith("not established: 11 trials at ")
    assert "had low accuracy after 2 of 128 epochs, and may recover" in collapse
    assert " trials after 2 of 128 epochs)" in finding
    assert finding.endswith("early training only; a sweep shows the final effect.")
    importance = format_importance(strength.importance, strength.progress.spec)
    assert importance.endswith("% (after 2 of 128 epochs)")


@pytest.mark.parametrize(("rung", "stored_rungs", "count"), [(16, (16, 32), 7), (2, (), 11)])
def test_a_later_or_unrecorded_rung_shows_collapses(curves, rung, stored_rungs, count):
    strength = analyze_pruned_settings(curves, rung, stored_rungs)
    assert len(strength.collapsed_trials) == count
    assert "not established" not in describe_collapse(strength)
    assert " trials at the first rung)" in describe_finding(strength)
    assert "early training" not in describe_finding(strength)
