"""Distances to class-conditional Gaussians with a tied covariance.

Mahalanobis (Lee, Lee, Lee and Shin, 2018), the same on L2-normalized features, and the relative
Mahalanobis distance (Ren et al., 2021). pytorch-ood inverts the covariance in fp32, where that of
a LayerNorm's outputs is singular, so the Gaussians are fitted here, in float64.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from tuner.evaluation.posthoc.base import (
    FeatureBatch,
    PosthocDetector,
    Settings,
    State,
    TrainingSet,
)
from tuner.evaluation.posthoc.input_perturbation import score_perturbed

# Added to the diagonal of the scatter matrix, as in pytorch-ood.
SCATTER_EPSILON = 1e-6
# Relative to the largest. A smaller variance is the rounding noise of fp32 features.
MIN_RELATIVE_VARIANCE = 1e-7


class Mahalanobis(PosthocDetector):
    grid = [{"epsilon": epsilon} for epsilon in (0, 0.001, 0.002, 0.005, 0.01)]

    @classmethod
    def compute_state(cls, training_set: TrainingSet) -> State:
        return _fit_gaussians(training_set.features, training_set.labels)

    def compute_scores(self, batch: FeatureBatch, grid: Sequence[Settings]) -> list[Tensor]:
        epsilons = [settings["epsilon"] for settings in grid]
        results = score_perturbed(self.extractor, batch, epsilons, self._score_features)
        return [results[epsilon] for epsilon in epsilons]

    def _score_features(self, features: Tensor) -> Tensor:
        return _compute_distances(features, self.state)


class NormalizedMahalanobis(PosthocDetector):
    grid = [{}]

    @classmethod
    def compute_state(cls, training_set: TrainingSet) -> State:
        return _fit_gaussians(F.normalize(training_set.features), training_set.labels)

    def compute_scores(self, batch: FeatureBatch, grid: Sequence[Settings]) -> list[Tensor]:
        return [_compute_distances(F.normalize(batch.features), self.state)]


class RelativeMahalanobis(PosthocDetector):
    grid = [{}]

    @classmethod
    def compute_state(cls, training_set: TrainingSet) -> State:
        features, labels = training_set.features, training_set.labels
        background = _fit_gaussians(features, torch.zeros_like(labels), "background.")
        return _fit_gaussians(features, labels) | background

    def compute_scores(self, batch: FeatureBatch, grid: Sequence[Settings]) -> list[Tensor]:
        background_distances = _compute_distances(batch.features, self.state, "background.")
        return [_compute_distances(batch.features, self.state) - background_distances]


def _fit_gaussians(features: Tensor, labels: Tensor, prefix: str = "") -> State:
    """In whitened space a distance costs O(d) per class, not O(d²)."""
    features = features.double()
    classes, class_indices = labels.unique(return_inverse=True)
    means = torch.stack([features[labels == label].mean(0) for label in classes])
    residuals = features - means[class_indices]
    scatters, axes = torch.linalg.eigh(residuals.T @ residuals)
    variances = (scatters + SCATTER_EPSILON) / len(features)
    whitening = axes / variances.clamp(min=MIN_RELATIVE_VARIANCE * variances.max()).sqrt()
    return {f"{prefix}whitening": whitening, f"{prefix}means": means @ whitening}


def _compute_distances(features: Tensor, state: State, prefix: str = "") -> Tensor:
    """Return the squared distance to the nearest mean."""
    whitened = features.double() @ state[f"{prefix}whitening"]
    return torch.cdist(whitened, state[f"{prefix}means"]).amin(1).square()
