"""The paired bootstrap, against scikit-learn's metrics and SciPy's bootstrap."""

import numpy as np
import pytest
import scipy.stats

from tuner.config.metrics import METRICS
from tuner.evaluation.metrics import compute_detection_metrics
from tuner.reports.analysis import bootstrap


@pytest.mark.parametrize("metric", METRICS)
def test_a_weighted_metric_equals_that_of_the_resampled_scores(metric):
    generator = np.random.default_rng(0)
    # Rounding makes ties within and between the sets.
    id_scores, ood_scores = generator.normal(0, 1, 60).round(1), generator.normal(1, 1, 37).round(1)
    id_weights, ood_weights = (bootstrap.draw_weights(generator, 20, size) for size in (60, 37))
    ranked = bootstrap.RankedScores(id_scores, ood_scores)
    expected = [
        compute_detection_metrics(id_scores.repeat(id_row), ood_scores.repeat(ood_row))
        for id_row, ood_row in zip(id_weights, ood_weights, strict=True)
    ]
    actual = bootstrap.METRIC_FUNCTIONS[metric](ranked, id_weights, ood_weights)
    assert actual == pytest.approx([each[METRICS[metric].test_name] for each in expected])


def test_the_detection_interval_is_paired_and_matches_scipy():
    generator = np.random.default_rng(0)
    sets = [generator.normal(mean, 1, size) for mean, size in [(0, 200), (1, 150), (2, 80)]]
    improved = [sets[0] + generator.normal(0, 0.1, 200), sets[1] + 0.2, sets[2] + 0.1]

    def compute_gain(id_rows, *ood_rows):
        aurocs = [
            [np.mean(run[n][rows, None] > run[0][id_rows]) for n, rows in enumerate(ood_rows, 1)]
            for run in (sets, improved)
        ]
        return np.mean(aurocs[1]) - np.mean(aurocs[0])

    indices = [np.arange(len(scores)) for scores in sets]
    options = {"method": "percentile", "n_resamples": 1000, "rng": generator}
    expected = scipy.stats.bootstrap(indices, compute_gain, **options).confidence_interval
    before, after = (bootstrap.SetScores(run[0], run[1:]) for run in (sets, improved))
    low, high = bootstrap.bootstrap_detection_gain(before, after, "auroc")
    assert (low, high) == pytest.approx(expected, abs=0.002)
    assert 0 < low < high - 0.005
    assert bootstrap.bootstrap_detection_gain(before, before, "auroc") == (0, 0)


def test_the_accuracy_interval_depends_only_on_the_changed_predictions():
    before = np.arange(1000) < 500
    after = np.arange(1000) < 550
    expected = scipy.stats.binom.interval(0.95, 1000, 0.05)
    actual = 1000 * np.array(bootstrap.bootstrap_accuracy_gain(before, after))
    assert actual == pytest.approx(expected, abs=2)
