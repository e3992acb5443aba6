"""A categorical parameter in a report: compared in pairs, and adjusted for as a covariate."""

import numpy as np
from report_helpers import UNIT_RANGE, create_run, create_study

from tuner.config.ranges import Choices
from tuner.reports.analysis.findings import describe_finding
from tuner.reports.analysis.results import StudyResults
from tuner.reports.tables.choices import create_choices_table


def create_results(effects):
    """`effects` has each choice's gain of AUROC. The parameter `x` adds 5 points over its range."""
    rng, runs = np.random.default_rng(0), []
    for number in range(90):
        choice, x = list(effects)[number % len(effects)], rng.uniform()
        auroc = 0.6 + effects[choice] + 0.05 * x + rng.normal(0, 0.005)
        runs.append(create_run("cross_entropy", number, {"kind": choice, "x": x}, auroc=auroc))
    space = {"kind": Choices(choices=tuple(effects)), "x": UNIT_RANGE}
    return StudyResults(create_study(runs, {"cross_entropy": space}))


def test_only_the_choice_with_an_effect_is_reported_and_it_hides_no_other_effect():
    results = create_results({"mean": 0, "max": 0.2, "sum": 0})
    (comparison,), (strength,) = results.choice_comparisons, results.strengths
    finding = comparison.describe_finding()
    assert "higher with max than with mean" in finding
    assert "higher with max than with sum" in finding
    assert finding.count("higher") == 2
    assert "AUROC rises" in describe_finding(strength)
    assert "| max (winner)" in create_choices_table([results]).to_markdown()


def test_numeric_choices_are_not_interpolated():
    results = create_results({-1: 0, -0.5: 0, 0: 0})
    assert [strength.parameter for strength in results.strengths] == ["x"]
    assert "no significant difference" in results.choice_comparisons[0].describe_finding()
