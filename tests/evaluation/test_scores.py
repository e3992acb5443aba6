import mpmath
import numpy as np
import pytest
import torch
from torch import nn

from objectives import Network
from objectives.cross_entropy import CrossEntropy
from tuner.core.input_spec import InputSpec
from tuner.data.loaders import Normalizer
from tuner.device import Device
from tuner.evaluation import metrics, scores
from tuner.evaluation.inference import Predictor
from tuner.evaluation.threshold import compute_threshold


def compute_exact_scores(logits):
    """The definitions, evaluated with 400 digits."""
    with mpmath.workdps(400):
        alphas = [mpmath.exp(float(logit)) for logit in logits]
        total = sum(alphas)
        entropy = -sum(alpha / total * mpmath.log(alpha / total) for alpha in alphas)
        expected_entropy = -sum(
            alpha / total * (mpmath.digamma(alpha + 1) - mpmath.digamma(total + 1))
            for alpha in alphas
        )
        return {
            "confidence": float(mpmath.log(total / max(alphas) - 1)),
            "entropy": float(entropy),
            "mutual_information": float(entropy - expected_entropy),
            "energy": float(-mpmath.log(total)),
        }


def test_scores_match_the_reference_values():
    actual = scores.score_logits(torch.tensor([[2, 0, -1], [0.5, 1.5, 0]])).scores
    assert actual["entropy"] == pytest.approx([0.5242666, 0.9059593], abs=1e-7)
    assert actual["mutual_information"] == pytest.approx([0.0861055, 0.1215940], abs=1e-7)
    assert 1 / (1 + np.exp(actual["confidence"])) == pytest.approx([0.8437947, 0.6285317], abs=1e-7)


@pytest.mark.parametrize(
    "logits",
    [[60, -20, -30], [3, -50, -45], [-5, -60, -90], [200, 90, 5], [9, -4, -7], [7, -8, -9]],
)
def test_scores_of_a_saturated_softmax_are_accurate(logits):
    actual = scores.score_logits(torch.tensor([logits], dtype=torch.float32)).scores
    for name, expected in compute_exact_scores(logits).items():
        assert actual[name][0] == pytest.approx(expected, rel=1e-5, abs=0), name


@pytest.mark.parametrize("sample_count", [1, 3])
@pytest.mark.parametrize("score", ["confidence", "entropy"])
def test_scaling_the_logits_does_not_reduce_auroc(score, sample_count):
    margins = torch.randn(2, 500, generator=torch.Generator().manual_seed(0))
    margins += torch.tensor([[10], [7.5]])

    def score_margins(values):
        logits = torch.stack([values, 0 * values], 1)
        if sample_count == 1:
            return scores.score_logits(logits).scores[score]
        summary = scores.average_samples(logits.expand(sample_count, -1, -1))
        return scores.score_samples(*summary).scores[score]

    expected = metrics.compute_auroc(*-margins.numpy())
    assert metrics.compute_auroc(*map(score_margins, 20 * margins)) == expected > 0.95


def test_every_score_decreases_with_the_top_logit():
    top_logits = torch.arange(0, 700.0)
    logits = torch.stack([top_logits, 0 * top_logits, 0 * top_logits], 1)
    for values in scores.score_logits(logits).scores.values():
        assert (np.diff(values) < 0).all()


def test_extreme_logits_give_finite_scores():
    actual = scores.score_logits(torch.tensor([[2000.0, -2000.0], [-900.0, -900.0]])).scores
    assert all(np.isfinite(values).all() for values in actual.values())


def test_sampled_mutual_information_is_the_disagreement_between_passes():
    logits = torch.tensor([[[50.0, 0.0], [0.0, 0.0]], [[0.0, 50.0], [0.0, 0.0]]])
    prediction = scores.score_samples(*scores.average_samples(logits))
    assert prediction.scores["mutual_information"] == pytest.approx([np.log(2), 0])
    np.testing.assert_allclose(prediction.probabilities, 0.5)


@pytest.mark.parametrize(("rate", "is_stochastic"), [(0.5, True), (0, False)])
def test_mc_dropout_enables_torch_dropout_layers(rate, is_stochastic):
    network = Network(nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(rate)), 6, 3)
    spec = InputSpec(shape=(6,), classes=list("abc"), mean=[0], std=[1])
    normalizer = Normalizer(spec, Device.select("fp32", gpu=False))
    predictor, rows = Predictor(network, CrossEntropy({}), normalizer), torch.randn(5, 6)
    information = predictor.predict_with_dropout(rows).scores["mutual_information"]
    assert predictor.has_dropout == is_stochastic
    assert list(information > 1e-6) == [is_stochastic] * len(rows)
    assert network.body[0].num_batches_tracked == 0


@pytest.mark.parametrize(("count", "rank"), [(19, 19), (38, 38), (39, 38), (100, 96), (999, 950)])
def test_threshold_is_the_conformal_order_statistic(count, rank):
    id_scores = np.random.default_rng(0).permutation(count) + 1.0
    assert compute_threshold(id_scores) == rank


@pytest.mark.parametrize("count", [19, 30, 64])
def test_leave_one_out_false_positive_rate_is_at_most_five_percent(count):
    """Over all choices of the new score, this is the exact probability under exchangeability."""
    id_scores = np.random.default_rng(0).normal(size=count + 1)
    is_flagged = [
        score > compute_threshold(np.delete(id_scores, index))
        for index, score in enumerate(id_scores)
    ]
    assert 0.05 - 1 / (count + 1) < np.mean(is_flagged) <= 0.05


def test_eighteen_scores_give_no_threshold():
    assert compute_threshold(np.arange(18.0)) is None


def test_the_two_fpr95_metrics_take_opposite_classes_as_positive():
    id_scores, ood_scores = np.arange(100.0), np.array([49.5] * 2 + [200.0] * 18)
    actual = metrics.compute_detection_metrics(id_scores, ood_scores)
    assert actual["auroc"] == pytest.approx(0.95)
    assert actual["fpr95_ood_positive"] == pytest.approx(0.5)
    assert actual["fpr95_id_positive"] == pytest.approx(0.1)
    assert actual["aupr"] == pytest.approx(0.9 + 0.1 * 20 / 70)


def test_balanced_accuracy_is_the_mean_recall_of_the_classes_present():
    labels = np.array([0] * 8 + [2] * 2)
    assert metrics.compute_balanced_accuracy(np.array([0] * 8 + [1, 2]), labels) == 0.75


def test_calibration_error_weights_the_gap_of_each_bin():
    probabilities = np.array([[0.9, 0.1]] * 2 + [[0.4, 0.6]] * 2)
    error = metrics.compute_calibration_error(probabilities, np.array([0, 1, 1, 1]))
    assert error == pytest.approx(0.5 * 0.4 + 0.5 * 0.4)
