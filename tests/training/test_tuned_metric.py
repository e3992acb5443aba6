"""Validation AUPR and FPR95, against scikit-learn and against their spread over fresh samples."""

import numpy as np
import pytest

from tuner.config.metrics import METRICS
from tuner.evaluation.metrics import compute_detection_metrics
from tuner.training.tuned_metric import compute_fpr95, compute_tuned_utility


@pytest.mark.parametrize("name", ["aupr", "fpr95"])
@pytest.mark.parametrize("decimal_count", [0, 8])
def test_value_is_the_mean_of_the_test_metric_over_ood_sets(name, decimal_count):
    rng, metric = np.random.default_rng(0), METRICS[name]
    id_scores, *ood_sets = (
        rng.normal(mean, 1, count).round(decimal_count)
        for mean, count in [(0, 200), (1, 70), (2, 333)]
    )
    expected = [compute_detection_metrics(id_scores, each)[metric.test_name] for each in ood_sets]
    utility, _ = compute_tuned_utility(name, id_scores, ood_sets)
    assert metric.convert_utility(utility) == pytest.approx(np.mean(expected))
    if name == "fpr95":
        assert compute_fpr95(id_scores, ood_sets) == pytest.approx(np.mean(expected))


@pytest.mark.parametrize("name", ["aupr", "fpr95"])
def test_standard_error_matches_the_spread_over_samples(name):
    rng = np.random.default_rng(0)
    results = [
        compute_tuned_utility(name, rng.normal(0, 1, 300), [rng.normal(1.5, 1, 300)])
        for _ in range(100)
    ]
    utilities, standard_errors = np.transpose(results)
    assert standard_errors.mean() == pytest.approx(utilities.std(), rel=0.25)
