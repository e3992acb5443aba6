"""Balanced accuracy, and the standard error of the validation AUROC."""

import numpy as np
import pytest
from helpers import generate_patterns
from sklearn.metrics import balanced_accuracy_score

from tuner.config.loader import load_study
from tuner.data.loaders import DeviceData
from tuner.data.splits import prepare_data
from tuner.device import Device
from tuner.evaluation.metrics import compute_auroc, compute_balanced_accuracy
from tuner.training.trainer import Trainer
from tuner.training.validation import compute_auroc_standard_error


def test_balanced_accuracy_equals_that_of_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.choice([0, 1, 3], 500, p=[0.9, 0.06, 0.04])
    predicted = np.where(rng.uniform(size=500) < 0.5, labels, 0)
    expected = balanced_accuracy_score(labels, predicted)
    assert compute_balanced_accuracy(predicted, labels) == pytest.approx(expected)


def test_network_that_predicts_the_majority_class_has_chance_accuracy(workspace):
    images, labels = generate_patterns(range(3), [900, 60, 60], seed=0)
    np.savez(workspace.directory / "skewed", x_train=images, y_train=labels)
    study = load_study(workspace.write_study(data={"in_distribution": "skewed.npz"}))
    recipe = study.create_recipe("contreg", study.get_published_values("contreg"))
    trainer = Trainer(recipe, DeviceData(prepare_data(study)[0], Device.select(gpu=False)))
    trainer.network.head.bias.data[0] = 100
    assert trainer.run_validation().accuracy == pytest.approx(1 / 3)
    trainer.uses_format_1_metrics = True
    assert trainer.run_validation().accuracy > 0.8


@pytest.mark.parametrize("ood_counts", [[40], [400], [100, 30]])
def test_standard_error_matches_the_spread_of_resampled_aurocs(ood_counts):
    rng, aurocs, estimates = np.random.default_rng(0), [], []
    for _ in range(200):
        id_scores = rng.normal(size=150)
        ood_score_sets = [rng.normal(1, size=count) for count in ood_counts]
        aurocs.append(np.mean([compute_auroc(id_scores, scores) for scores in ood_score_sets]))
        estimates.append(compute_auroc_standard_error(id_scores, ood_score_sets))
    assert np.mean(estimates) == pytest.approx(np.std(aurocs), rel=0.15)


def test_perfect_separation_of_few_images_is_not_certain():
    assert compute_auroc_standard_error(np.zeros(500), [np.ones(20)]) == 1 / 20
